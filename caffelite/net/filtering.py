"""Which layers belong to a net in a given phase, level and stage."""

from caffelite.errors import DefinitionError
from caffelite.proto.caffe_pb2 import LayerParameter, NetState, NetStateRule


def is_included(layer: LayerParameter, state: NetState) -> bool:
    if layer.include and layer.exclude:
        raise DefinitionError("Specify either include rules or exclude rules; not both.")
    if layer.include:
        return any(_matches(rule, state) for rule in layer.include)
    return not any(_matches(rule, state) for rule in layer.exclude)


def _matches(rule: NetStateRule, state: NetState) -> bool:
    stages = set(state.stage)
    return (
        (not rule.HasField("phase") or state.phase == rule.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and stages.issuperset(rule.stage)
        and stages.isdisjoint(rule.not_stage)
    )
