"""Folding the layers that scale and shift each channel into the weights of the layer before them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.deploy.graph import Graph, Node
from caffelite.engine import canonical_axis
from caffelite.layers.arithmetic.bias import Bias
from caffelite.layers.arithmetic.inner_product import InnerProduct
from caffelite.layers.arithmetic.scale import Scale
from caffelite.layers.normalization.batch_norm import BN, BatchNorm
from caffelite.layers.vision.convolution import Convolution, Deconvolution
from caffelite.net.site import Site
from caffelite.proto.caffe_pb2 import BNParameter

Doubles = NDArray[np.float64]

_FOLDABLE = BatchNorm, BN, Scale, Bias


class Affine(NamedTuple):
    """y = x * scale + shift, with a number for each channel or one for all."""

    scale: Doubles
    shift: Doubles

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)


def fold(graph: Graph, sites: dict[Node, Site]) -> tuple[list[Node], dict[str, list[Node]]]:
    """Fold all that can be. Returns the layers that went, and those that stay, by the cause.

    The nodes have their weights, if they are trained. `sites` are the same layers in a net that has been set up.
    """
    readers = graph.readers()
    chains: dict[Node, Affine] = {}
    folded: list[Node] = []
    left: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node not in sites or type(sites[node].layer) not in _FOLDABLE or len(node.bottoms) != 1:
            continue
        (bottom,), (top,) = node.bottoms, node.tops
        product = bottom.producer
        if product not in sites or not _is_product(sites[product]):
            cause = "no convolution or inner product comes right before"
        elif len(readers[bottom]) > 1 or bottom in graph.outputs:
            cause = "the blob before is needed as it is"
        elif isinstance(affine := _affine(sites[node]), str):
            cause = affine
        else:
            chains[product] = chains[product].then(affine) if product in chains else affine
            product.tops, top.producer = [top], product
            folded.append(node)
            continue
        left.setdefault(cause, []).append(node)
    for product, affine in chains.items():
        _absorb(product, sites[product], affine)
    gone = set(folded)
    graph.nodes = [node for node in graph.nodes if node not in gone]
    return folded, left


def _is_product(site: Site) -> bool:
    """Whether each channel of its one top is linear in weights of its own."""
    layer = site.layer
    if not type(layer).__module__.startswith("caffelite.") or not isinstance(layer, Convolution | InnerProduct):
        return False
    if isinstance(layer, InnerProduct) and layer.param.normalize:
        return False
    return len(site.tops) == 1 and canonical_axis(layer.param.axis, site.bottom[0].shape) == 1


def _affine(site: Site) -> Affine | str:
    """What the layer does to each channel, or else why that is no Affine."""
    layer, blobs = site.layer, [blob.peek().astype(np.float64).ravel() for blob in site.layer.blobs]
    one, zero = np.ones(1), np.zeros(1)
    if isinstance(layer, Scale | Bias):
        shape = layer.blobs[0].shape
        if shape and (len(shape) > 1 or canonical_axis(layer.param.axis, site.bottom[0].shape) != 1):
            return "they work along another axis than the channels"
        affine = Affine(one, *blobs) if isinstance(layer, Bias) else Affine(*(*blobs, zero)[:2])
    elif isinstance(layer, BatchNorm) and layer.uses_stored:
        means, variances, (weight,), *scale_bias = blobs
        share = 1 / weight if weight else 1 if scale_bias else 0
        affine = _standardizing(means * share, variances * share, layer.param.eps).then(
            Affine(*scale_bias or (one, zero))
        )
    elif isinstance(layer, BN) and len(blobs) == 4:
        affine = _standardizing(blobs[2], blobs[3], layer.param.eps).then(Affine(*blobs[:2]))
    elif isinstance(layer, BN) and layer.param.bn_mode == BNParameter.INFERENCE:
        affine = Affine(*blobs)
    else:
        return "they use each batch's own statistics"
    return affine if all(np.isfinite(part).all() for part in affine) else "their scale or shift is not finite"


def _standardizing(means: Doubles, variances: Doubles, eps: float) -> Affine:
    with np.errstate(all="ignore"):
        scale = 1 / np.sqrt(variances + eps)
        return Affine(scale, -means * scale)


def _absorb(product: Node, site: Site, affine: Affine) -> None:
    """The layer gets a bias, and weights that are its own if it shared them."""
    layer = product.layer
    param = layer.inner_product_param if isinstance(site.layer, InnerProduct) else layer.convolution_param
    param.ClearField("bias_term")
    layer.ClearField("param")
    if not product.weights:
        return
    weights, *bias = product.weights
    scale, shift = (np.broadcast_to(part, param.num_output) for part in affine)
    if isinstance(site.layer, Deconvolution):  # (inputs, outputs of one group, ...)
        groups = layer.convolution_param.group
        scaled = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1) * scale.reshape(groups, 1, -1, 1)
    elif layer.inner_product_param.transpose:
        scaled = weights * scale
    else:
        scaled = weights.reshape(len(weights), -1) * scale[:, None]
    folded = scaled.reshape(weights.shape), bias[0] * scale + shift if bias else shift
    product.weights = [array.astype(np.float32) for array in folded]
