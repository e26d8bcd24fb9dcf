import pytest

from caffelite.errors import DefinitionError
from caffelite.net.filtering import is_included
from caffelite.proto import read_layer
from caffelite.proto.caffe_pb2 import NetState

STATE = NetState(phase="TRAIN", level=2, stage=["a", "b"])

RULES = {
    "": True,
    "phase: TRAIN": True,
    "phase: TEST": False,
    "min_level: 2 max_level: 2": True,
    "min_level: 3": False,
    "max_level: 0": False,
    'stage: ["a", "b"]': True,
    'stage: ["a", "c"]': False,
    'not_stage: "c"': True,
    'not_stage: ["c", "a"]': False,
    'phase: TRAIN stage: "c"': False,
}


@pytest.mark.parametrize(("rule", "matches"), RULES.items())
def test_any_matching_rule_includes_or_excludes(rule, matches):
    assert is_included(read_layer(f"include {{ phase: TEST }} include {{ {rule} }}"), STATE) == matches
    assert is_included(read_layer(f"exclude {{ phase: TEST }} exclude {{ {rule} }}"), STATE) != matches


def test_a_layer_without_rules_is_kept():
    assert is_included(read_layer('name: "a"'), STATE)


def test_both_kinds_of_rule_are_refused():
    with pytest.raises(DefinitionError, match="not both"):
        is_included(read_layer("include {} exclude {}"), STATE)
