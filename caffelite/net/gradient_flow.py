"""Which gradients a backward pass computes: those between something that learns and a loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from caffelite.errors import DefinitionError


@dataclass(frozen=True)
class FlowLayer:
    """What decides a layer's part in the backward pass. Blob names are those after splitting."""

    bottoms: Sequence[str]
    tops: Sequence[str]
    loss_weights: Sequence[float]  # for each top
    propagate_down: Sequence[bool]  # as written: empty, or for each bottom
    learns: Sequence[bool]  # for each parameter blob: whether its lr_mult is not 0
    forcible: Sequence[bool]  # for each bottom: whether force_backward may reach it

    def __post_init__(self) -> None:
        if len(self.propagate_down) not in (0, len(self.bottoms)):
            raise DefinitionError(
                f"propagate_down must be given once for each bottom ({len(self.bottoms)}) or not at all, "
                f"but is given {len(self.propagate_down)} times."
            )


@dataclass
class Flow:
    """Whether a layer runs backward, and which of its bottoms and parameter blobs then get a gradient."""

    needed: bool
    bottoms: list[bool]
    params: list[bool]


def gradient_flow(layers: Sequence[FlowLayer], force_backward: bool) -> list[Flow]:
    flows = _from_parameters(layers)
    _prune_from_losses(layers, flows)
    for layer, flow in zip(layers, flows, strict=True):
        if force_backward:
            flow.needed = True
            flow.bottoms = [wanted or forcible for wanted, forcible in zip(flow.bottoms, layer.forcible, strict=True)]
            flow.params = [True] * len(flow.params)
        elif not flow.needed:
            flow.bottoms = [False] * len(flow.bottoms)
            flow.params = [False] * len(flow.params)
    return flows


def _from_parameters(layers: Sequence[FlowLayer]) -> list[Flow]:
    """Going forward: everything that depends on a parameter that learns."""
    flows = []
    dependent: set[str] = set()
    for layer in layers:
        bottoms = [name in dependent for name in layer.bottoms]
        needed = any(bottoms) or any(layer.learns)
        if needed:
            dependent.update(layer.tops)
        flows.append(Flow(needed, list(layer.propagate_down) or bottoms, list(layer.learns)))
    return flows


def _prune_from_losses(layers: Sequence[FlowLayer], flows: Sequence[Flow]) -> None:
    """Going back: drop the layers that feed no loss, and those whose tops all get no gradient."""
    under_loss: set[str] = set()
    skipped: set[str] = set()
    for layer, flow in zip(reversed(layers), reversed(flows), strict=True):
        feeds_loss = any(layer.loss_weights) or not under_loss.isdisjoint(layer.tops)
        if feeds_loss:
            under_loss.update(layer.bottoms)
        if not feeds_loss or (flow.needed and skipped.issuperset(layer.tops)):
            flow.needed, flow.bottoms = False, [False] * len(flow.bottoms)
        skipped.update(name for name, wanted in zip(layer.bottoms, flow.bottoms, strict=True) if not wanted)
