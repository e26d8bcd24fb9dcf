"""What each layer of a net makes and costs."""

import math
from collections import Counter
from typing import NamedTuple

from caffelite.net import Net
from caffelite.net.site import Site


class LayerSummary(NamedTuple):
    name: str
    type: str
    shapes: list[tuple[int, ...]]
    """Of its tops."""
    parameters: int
    """Shared ones count for their first layer."""
    multiply_adds: int
    """Of convolutions and matrix products, for the whole batch, by the direct algorithm."""
    memory: int
    """The bytes of its tops, unless it works in place. The engine needs less, since it fuses and reuses them."""


def summarize(net: Net) -> list[LayerSummary]:
    """A row for each layer but the Splits."""
    net.reshape()
    owned = Counter[str]()
    for parameter in net.wiring.parameters:
        owned[parameter.owner] += parameter.blob.count
    return [
        LayerSummary(
            site.layer.name,
            site.layer.type or site.layer.layer_param.type,
            [tuple(top.shape) for top in site.top],
            owned.pop(site.layer.name, 0) if site.layer.blobs else 0,
            _multiply_adds(site),
            sum(4 * top.count for top in site.top if top not in site.bottom),
        )
        for site in net.wiring.sites
        if site.layer.type != "Split"
    ]


def _multiply_adds(site: Site) -> int:
    kind, blobs = site.layer.type, site.layer.blobs
    if kind == "InnerProduct":
        return int(site.top[0].count * blobs[0].count // site.layer.param.num_output)
    if kind.startswith(("Convolution", "Deconvolution", "Depthwise")):
        pixels = site.bottom if kind == "Deconvolution" else site.top
        return sum(blob.count for blob in pixels) * math.prod(blobs[0].shape[1:])
    if kind in ("RNN", "LSTM"):
        return math.prod(site.bottom[0].shape[:2]) * sum(blob.count for blob in blobs if len(blob.shape) == 2)
    return 0
