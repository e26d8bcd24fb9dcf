import pytest

from caffelite import Net
from caffelite.errors import DefinitionError
from caffelite.net.splits import insert_splits
from caffelite.proto.caffe_pb2 import LayerParameter


def layer(name, bottoms, tops, **fields):
    return LayerParameter(name=name, bottom=bottoms.split(), top=tops.split(), **fields)


def split(name, bottom, **fields):
    return layer(name, bottom, f"{name}_0 {name}_1", type="Split", **fields)


CASES = {
    "one use": ([layer("a", "", "x"), layer("b", "x", "y")], [(layer("a", "", "x"), 0), (layer("b", "x", "y"), 1)]),
    "twice in one layer": (
        [layer("a", "", "w x"), layer("b", "x x", "y")],
        [
            (layer("a", "", "w x"), 0),
            (split("x_a_1_split", "x"), 0),
            (layer("b", "x_a_1_split_0 x_a_1_split_1", "y"), 1),
        ],
    ),
    "after the last in-place layer": (
        [layer("a", "", "x"), layer("r", "x", "x"), layer("b", "x", "y"), layer("c", "x", "z")],
        [
            (layer("a", "", "x"), 0),
            (layer("r", "x", "x"), 1),
            (split("x_r_0_split", "x"), 1),
            (layer("b", "x_r_0_split_0", "y"), 2),
            (layer("c", "x_r_0_split_1", "z"), 3),
        ],
    ),
    "a loss weight moves, and the others stay": (
        [layer("a", "", "x w", loss_weight=[2, 3]), layer("b", "x", "y")],
        [
            (layer("a", "", "x w", loss_weight=[0, 3]), 0),
            (split("x_a_0_split", "x", loss_weight=[2, 0]), 0),
            (layer("b", "x_a_0_split_1", "y"), 1),
        ],
    ),
}


@pytest.mark.parametrize(("layers", "expected"), CASES.values(), ids=CASES)
def test_splits(layers, expected):
    before = str(layers)
    assert insert_splits(layers) == expected
    assert str(layers) == before


@pytest.mark.parametrize(("bottom", "hint"), [("dta", "Did you mean 'data'"), ("late", "Layer 'c' produces it")])
def test_an_unknown_bottom(bottom, hint):
    layers = [layer("a", "", "data"), layer("b", f"data {bottom}", "y"), layer("c", "", "late")]
    with pytest.raises(DefinitionError) as error:
        insert_splits(layers, where=lambda index: f"#{index}")
    assert str(error.value).startswith(f"#1: Unknown bottom blob '{bottom}' (layer 'b', bottom index 1). {hint}")


def test_an_input_without_a_shape_is_explained():
    with pytest.raises(DefinitionError, match=r"Unknown bottom blob 'x'.* input_shape"):
        Net('input: "x" layer { name: "r" type: "ReLU" bottom: "x" top: "y" }')
