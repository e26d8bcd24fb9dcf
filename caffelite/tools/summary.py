"""What each layer of a net makes and costs."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from caffelite.ir.tensor import topological
from caffelite.layers import OpLayer
from caffelite.net import Net
from caffelite.net.site import Site
from caffelite.tools.survey import Surveyed


class LayerSummary(NamedTuple):
    name: str
    type: str
    shapes: list[tuple[int, ...]] | None
    """Of its tops. It is None, and the counts are 0, for a layer that could not be set up."""
    parameters: int
    """Shared ones count for their first layer."""
    multiply_adds: int
    """Of convolutions and matrix products, for the whole batch, by the direct algorithm."""
    memory: int
    """The bytes of its tops, unless it works in place. The engine needs less, since it fuses and reuses them."""


def summarize(net: Net) -> list[LayerSummary]:
    """A row for each layer but the Splits."""
    net.reshape()
    multiply_adds = {}
    for site in net.wiring.sites:
        multiply_adds[site] = _multiply_adds(site)
        site.reshape()  # again, since a later layer that works in place may have changed its tops' shapes
    owned = Counter[str]()
    for parameter in net.wiring.parameters:
        owned[parameter.owner] += parameter.blob.count
    return [
        LayerSummary(
            site.layer.name,
            site.layer.type or site.layer.layer_param.type,
            [tuple(top.shape) for top in site.top],
            owned.pop(site.layer.name, 0) if site.layer.blobs else 0,
            multiply_adds[site],
            sum(4 * top.count for top in site.top if top not in site.bottom),
        )
        for site in net.wiring.sites
        if site.layer.type != "Split"
    ]


def summarize_survey(steps: Iterable[Surveyed]) -> list[LayerSummary]:
    """A row for each layer of a net that cannot be built whole."""
    rows, shared = [], set[str]()
    for _, param, site, _ in steps:
        if site is None:
            rows.append(LayerSummary(param.name, param.type, None, 0, 0, 0))
            continue
        names = {number: spec.name for number, spec in enumerate(param.param) if spec.name}
        owned = sum(blob.count for number, blob in enumerate(site.layer.blobs) if names.get(number) not in shared)
        shared.update(names.values())
        memory = sum(4 * top.blob.count for top in site.tops if top.name not in param.bottom)
        shapes = [tuple(top.shape) for top in site.top]
        rows.append(LayerSummary(param.name, param.type, shapes, owned, _multiply_adds(site), memory))
    return rows


def _multiply_adds(site: Site) -> int:
    if not isinstance(site.layer, OpLayer):
        return 0
    _, tops = site.layer.on_placeholders(site.bottom)
    return sum(y.op.multiply_adds(y, *y.inputs) for y in topological(tops))
