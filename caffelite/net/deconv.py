"""The backward passes of the Deep Visualization Toolbox, which show the pixels that excite a unit.

They differ from a gradient in what a ReLU hands down. Every other layer runs backward as it always does.
"""

from collections.abc import Callable, Container

from caffelite.engine import Action, Blob, Graph, Role, Traced, maximum
from caffelite.errors import DefinitionError
from caffelite.layers import Layer
from caffelite.net.site import BackwardStep, Site, Version

DECONVNET = "Zeiler & Fergus"


def backward_step(deconv_type: str) -> BackwardStep:
    steps = {DECONVNET: _deconvnet, "Guided Backprop": _guided}
    if deconv_type not in steps:
        raise DefinitionError(f"deconv_type must be {' or '.join(map(repr, steps))}, not {deconv_type!r}")
    return steps[deconv_type]


def _deconvnet(site: Site, role: Callable[[Blob], Role], intact: Container[Version]) -> list[Action]:
    """A ReLU passes the positive part of its top's diff, wherever it was active or not."""
    if site.layer.type == "ReLU":
        return _hand_down(site, role, site.top[0], rectified=True)
    if _is_skipped(site.layer):
        return _hand_down(site, role, site.top[0], rectified=False)
    return site.backward(role, intact)


def _guided(site: Site, role: Callable[[Blob], Role], intact: Container[Version]) -> list[Action]:
    """A ReLU passes the positive part of its gradient (Springenberg et al., 2015)."""
    if site.layer.type == "ReLU":
        return site.backward(role, intact) + _hand_down(site, role, site.bottom[0], rectified=True)
    return _deconvnet(site, role, intact)


def _is_skipped(layer: Layer) -> bool:
    return layer.type == "LRN" and layer.layer_param.lrn_param.deconv_ignore


def _hand_down(site: Site, role: Callable[[Blob], Role], source: Blob, *, rectified: bool) -> list[Action]:
    """Give the layer's bottom the diff of `source`, if it is to get any."""
    (bottom,) = site.bottom

    def trace(graph: Graph) -> None:
        diff = graph.read_diff(source, graph.shape(bottom))
        graph.write_diff(bottom, maximum(diff, 0) if rectified else diff, role(bottom))

    return [Traced(site.layer.name, site.place, trace)] if site.flow.bottoms[0] else []
