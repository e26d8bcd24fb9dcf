"""Warnings of nets that train without an error and learn nothing: there is no loss, or weights are stuck at zero.

Weights are stuck if, for as long as they are zero, so is their gradient, whatever the data. That is worked out by
following zeros through the net. A layer of which we know nothing may give anything, so no warning is a guess.
"""

from collections.abc import Container, Iterator, Sequence

from caffelite.engine import Blob
from caffelite.errors import warn
from caffelite.layers import Layer, OpLayer
from caffelite.net.site import Site, Version
from caffelite.net.weights import listing
from caffelite.net.wiring import Wiring

_PRODUCTS = {
    "Convolution", "ConvolutionDepthwise", "Deconvolution", "DepthwiseConvolution", "Embed", "InnerProduct", "Scale",
}  # fmt: skip
"""The types that multiply by their first blob, and add their second if they have one."""

_KEEP_ZEROS = _PRODUCTS - {"Embed"} | {
    "AbsVal", "Concat", "Crop", "Dropout", "ELU", "Eltwise", "Flatten", "Flip", "Interp", "LRN", "Mish", "MVN",
    "Normalize", "Permute", "Pooling", "PReLU", "ReLU", "ReLU6", "Reshape", "ShuffleChannel", "Slice", "Split", "Swish",
    "TanH", "Tile", "Upsample",
}  # fmt: skip
"""The types that, but for a bias, turn bottoms of zeros into zeros."""

Zeros = Container[object]
"""The parameters' storages and the blobs' versions that hold only zeros."""


def warn_if_unsound(wiring: Wiring) -> None:
    """Go by the weights as they are now."""
    seeds = set(_seeds(wiring))
    if not seeds:
        warn(
            f"{wiring.definition.origin}: the train net has no loss, so it learns nothing. "
            "Add a loss layer, or give a top a loss_weight, which a Python layer's needs too."
        )
    elif stuck := _stuck(wiring, seeds):
        warn(
            f"{wiring.definition.origin}: the weights of {listing(stuck)} are all zero, and can never leave zero. "
            'Give each a filler, such as weight_filler { type: "xavier" }, or load weights for it.'
        )


def _seeds(wiring: Wiring) -> Iterator[Version]:
    """Where gradients start. With `force_backward`, a Python layer or the user may provide them without a loss."""
    yield from (top for _, top in wiring.losses)
    for site in wiring.sites if wiring.definition.param.force_backward else ():
        if not isinstance(site.layer, OpLayer) and site.does("backward"):
            yield from site.bottoms
        yield from (top for top in site.tops if top.name in wiring.outputs and top.blob.peek(diff=True).any())


def _stuck(wiring: Wiring, seeds: set[Version]) -> list[Layer]:
    """Suppose that every parameter of zeros stays so, and drop those that would get a gradient, until none would."""
    zeros: set[object] = {p.blob.data_storage for p in wiring.parameters if not p.blob.peek().any()}
    learned = {parameter.blob.data_storage for parameter in wiring.parameters if parameter.spec.lr_mult}
    sites = _leading_to(seeds, wiring.sites)
    while suspects := [site.layer for site in sites if _is_zero(_weights_and_bias(site)[0], zeros)]:
        moving = {blob.data_storage for blob in _with_gradients(sites, seeds, _spread(zeros, sites))} & learned & zeros
        if not moving:
            break
        zeros -= moving
    return suspects


def _leading_to(seeds: set[Version], sites: Sequence[Site]) -> list[Site]:
    wanted, found = set(seeds), []
    for site in reversed(sites):
        if not wanted.isdisjoint(site.tops):
            wanted.update(site.bottoms)
            found.append(site)
    return found[::-1]


def _spread(parameters: set[object], sites: Sequence[Site]) -> Zeros:
    """These parameters of zeros, and the versions of blobs that they make zero."""
    zeros = set(parameters)
    for site in sites:
        weights, bias = _weights_and_bias(site)
        if (_is_zero(weights, zeros) or _works_on_zeros(site, zeros)) and (bias is None or _is_zero(bias, zeros)):
            zeros.update(site.tops if site.layer.type in ("Slice", "Split") else site.tops[:1])
    return zeros


def _with_gradients(sites: Sequence[Site], seeds: set[Version], zeros: Zeros) -> Iterator[Blob]:
    """The parameter blobs whose gradient may be other than zero."""
    reached = set(seeds)
    for site in reversed(sites):
        layer, weights = site.layer, _weights_and_bias(site)[0]
        if not site.flow.needed or (isinstance(layer, OpLayer) and reached.isdisjoint(site.tops)):
            continue
        idle = _works_on_zeros(site, zeros)
        yield from (blob for blob in layer.blobs if not (idle and blob is weights))
        flat = idle and layer.type == "ReLU" and not layer.layer_param.relu_param.negative_slope
        if not flat and not _is_zero(weights, zeros):
            reached.update(bottom for bottom, wanted in zip(site.bottoms, site.flow.bottoms, strict=True) if wanted)


def _works_on_zeros(site: Site, zeros: Zeros) -> bool:
    """Whether the layer's result is zero before any weights and bias are applied."""
    layer = site.layer
    if not _is_ours(layer) or not all(bottom in zeros for bottom in site.bottoms):
        return False
    return _is_zero(layer.blobs[0], zeros) if layer.type == "BatchNorm" else layer.type in _KEEP_ZEROS


def _weights_and_bias(site: Site) -> tuple[Blob | None, Blob | None]:
    """The blob that the layer multiplies by and the one that it then adds, as far as it has such."""
    layer, blobs = site.layer, list[Blob | None]()
    if _is_ours(layer) and layer.type == "BatchNorm":
        blobs += layer.blobs[3:]
    elif _is_ours(layer) and layer.type in (*_PRODUCTS, "BN"):
        by_bottom = layer.type == "Scale" and len(site.bottoms) > 1
        blobs += [None, *layer.blobs] if by_bottom else layer.blobs
    weights, bias, *_ = *blobs, None, None
    return weights, bias


def _is_zero(blob: Blob | None, zeros: Zeros) -> bool:
    return blob is not None and blob.data_storage in zeros


def _is_ours(layer: Layer) -> bool:
    """A user's class may have taken the name of one of our types."""
    return type(layer).__module__.startswith("caffelite.")
