"""The lines that Caffe logs under `debug_info`: the mean magnitude of all that each layer computes."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from caffelite.engine import Blob
from caffelite.log import logger
from caffelite.net.hooks import Hooks
from caffelite.net.site import Site
from caffelite.net.wiring import Wiring


def hooks(wiring: Wiring) -> tuple[Hooks, Hooks]:
    """Those of the forward pass, and those of the backward pass."""
    return Hooks(after=(partial(_after_forward, wiring.sites),)), Hooks(after=(partial(_after_backward, wiring),))


def _after_forward(sites: Sequence[Site], number: int) -> None:
    site = sites[number]
    layer, names = site.layer, {n: spec.name for n, spec in enumerate(site.layer.layer_param.param)}
    for top in site.tops:
        logger.info(f"    [Forward] Layer {layer.name}, top blob {top.name} data: {_magnitude(top.blob):g}")
    for n, blob in enumerate(layer.blobs):
        logger.info(f"    [Forward] Layer {layer.name}, param blob {names.get(n) or n} data: {_magnitude(blob):g}")


def _after_backward(wiring: Wiring, number: int) -> None:
    site = wiring.sites[number]
    if site.flow.needed:
        blobs = [(f"bottom blob {bottom.name}", bottom.blob) for bottom in site.bottoms]
        blobs += [(f"param blob {n}", blob) for n, blob in enumerate(site.layer.blobs)]
        for (what, blob), computed in zip(blobs, site.flow.bottoms + site.flow.params, strict=True):
            if computed:
                logger.info(f"    [Backward] Layer {site.layer.name}, {what} diff: {_magnitude(blob, diff=True):g}")
    if number == 0:
        _log_norms(parameter.blob for parameter in wiring.parameters)


def _magnitude(blob: Blob, *, diff: bool = False) -> float:
    return float(np.abs(blob.peek(diff=diff)).sum(dtype=np.float64)) / max(blob.count, 1)


def _log_norms(blobs: Iterable[Blob]) -> None:
    l1, squares = np.zeros(2), np.zeros(2)
    for blob in blobs:
        both = np.array([blob.peek().ravel(), blob.peek(diff=True).ravel()], np.float64)
        l1 += np.abs(both).sum(axis=1)
        squares += np.square(both).sum(axis=1)
    l2 = np.sqrt(squares)
    logger.info(
        "    [Backward] All net params (data, diff): "
        f"L1 norm = ({l1[0]:g}, {l1[1]:g}); L2 norm = ({l2[0]:g}, {l2[1]:g})"
    )
