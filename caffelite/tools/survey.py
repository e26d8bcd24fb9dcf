"""Setting up as much of a net as can be, for a net with layers or settings that caffelite does not know."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from caffelite.engine import Blob
from caffelite.errors import CaffeError, blaming
from caffelite.layers import create_layer
from caffelite.layers.base import layer_class
from caffelite.net.filtering import is_included
from caffelite.net.site import Site, Version
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import LayerParameter, NetState
from caffelite.proto.lenient import Skipped


class Surveyed(NamedTuple):
    number: int
    """Its place in the definition."""
    param: LayerParameter
    site: Site | None = None
    """None unless it was set up."""
    error: str = ""


def survey(
    definition: NetDefinition,
    state: NetState,
    skipped: Sequence[Skipped],
    avoid: Callable[[LayerParameter], bool] = lambda _: False,
) -> Iterator[Surveyed]:
    """Each layer of this state, set up if it is wholly known and so are its bottoms' shapes.

    A layer that works in place is taken to keep its blob's shape, even if it is unknown.
    """
    incomplete = {skip.layer.text_of("name") for skip in skipped if skip.layer}
    shaped: dict[str, Version] = {}
    for number, param in included(definition, state).items():
        step = Surveyed(number, param)
        if not avoid(param) and param.name not in incomplete and layer_class(param.type):
            try:
                step = step._replace(site=_set_up(param, state, shaped))
            except CaffeError as error:
                step = step._replace(error=str(error))
        for name in set(param.top) - set(param.bottom):
            shaped.pop(name, None)
        shaped |= {top.name: top for top in step.site.tops} if step.site else {}
        yield step


def included(definition: NetDefinition, state: NetState) -> dict[int, LayerParameter]:
    """The layers of this state, by their places in the definition."""
    layers = {}
    for number, layer in enumerate(definition.param.layer):
        with blaming(f"{definition.where(number)}: layer '{layer.name}'"):
            if is_included(layer, state):
                layers[number] = layer
    return layers


def _set_up(param: LayerParameter, state: NetState, shaped: dict[str, Version]) -> Site | None:
    if not param.HasField("phase"):
        param = copy.deepcopy(param)
        param.phase = state.phase
    layer = create_layer(param)
    tops = [Version(name, Blob()) for name in param.top or [""] * layer.is_loss]
    if not all(name in shaped for name in param.bottom):
        layer.check_counts([Blob() for _ in param.bottom], [top.blob for top in tops])
        return None
    site = Site(layer, "", [shaped[name] for name in param.bottom], tops, [0.0] * len(tops))
    site.setup()
    return site
