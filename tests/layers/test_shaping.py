from math import prod

import numpy as np
import pytest

from caffelite import TRAIN, Net
from caffelite.testing import EXACT, assert_close
from tests.layers.harness import Alone, Case, Differentiable

IMAGE = (2, 3, 4, 5)


class TestConcat(Differentiable):
    type, field, tolerance = "Concat", "concat_param", EXACT
    cases = {
        "channels": Case([IMAGE, (2, 17, 4, 5), (2, 1, 4, 5)]),
        "batch": Case([IMAGE, (1, 3, 4, 5)], "axis: 0"),
        "last axis": Case([IMAGE, (2, 3, 4, 18)], "axis: -1"),
        "concat_dim": Case([IMAGE, (2, 3, 1, 5)], "concat_dim: 2"),
        "one bottom": Case(IMAGE),
        "an empty bottom": Case([(2, 3), (2, 0), (2, 4)]),
    }
    mistakes = {
        "either axis or concat_dim": Case(IMAGE, "axis: 1 concat_dim: 1"),
        "axis 4 is out of range": Case([IMAGE, IMAGE], "axis: 4"),
        "axis 1": Case([IMAGE, (2, 3, 4, 6)]),
    }

    def reference(self, layer, *xs):
        return np.concatenate(xs, layer.param.concat_dim if layer.param.HasField("concat_dim") else layer.param.axis)


class TestFlatten(Differentiable):
    type, field, tolerance = "Flatten", "flatten_param", EXACT
    cases = {
        "default": Case(IMAGE),
        "all": Case(IMAGE, "axis: 0"),
        "middle": Case(IMAGE, "axis: 1 end_axis: -2"),
        "one axis": Case(IMAGE, "axis: 2 end_axis: 2"),
    }
    mistakes = {"axis 3 comes after end_axis 1": Case(IMAGE, "axis: 3 end_axis: 1"), "out of range": Case((4,))}

    def reference(self, layer, x):
        start, stop = layer.param.axis, layer.param.end_axis % x.ndim + 1
        return x.reshape(*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:])


class TestSplit(Differentiable):
    type, tolerance = "Split", EXACT
    cases = {"three tops": Case(IMAGE, tops=3), "one top": Case(IMAGE), "scalar": Case(np.array(2), tops=2)}
    mistakes = {"at least 1 top": Case(IMAGE, tops=0)}

    def reference(self, layer, x):
        return [x, x, x]


class TestReshape(Differentiable):
    type, field, tolerance = "Reshape", "reshape_param", EXACT
    shapes = {  # NumPy's name for the result, given IMAGE
        "shape { dim: [0, -1, 2] }": (-1, 30, 2),
        "shape { dim: -1 }": (120,),
        "shape { dim: [2, 0, 10, 2] }": (2, 3, 10, 2),
        "shape { dim: [2, 2] } axis: 2 num_axes: 1": (2, 3, 2, 2, 5),
        "shape { dim: 1 } axis: -1": (2, 3, 4, 5, 1),
        "shape { dim: [1, 1] } axis: 1 num_axes: 0": (2, 1, 1, 3, 4, 5),
        "shape { dim: -1 } axis: -3": (2, 3, 20),
    }
    cases = {settings: Case(IMAGE, settings) for settings in shapes}
    mistakes = {
        r"cannot be reshaped to \(7, -1\)": Case(IMAGE, "shape { dim: [7, -1] }"),
        r"cannot be reshaped to \(2, 3\)": Case(IMAGE, "shape { dim: [2, 3] }"),
        "may have one -1": Case(IMAGE, "shape { dim: [-1, -1] }"),
        "no axis to copy": Case((2, 3), "shape { dim: [0, 0, 0] }"),
        "num_axes 3 from axis 2": Case(IMAGE, "axis: 2 num_axes: 3"),
    }

    def build(self, case):
        self.expected = self.shapes.get(case.settings)
        return super().build(case)

    def reference(self, layer, x):
        return x.reshape(self.expected)


class TestSlice(Differentiable):
    type, field, tolerance = "Slice", "slice_param", EXACT
    cases = {
        "equal parts": Case(IMAGE, tops=3),
        "points": Case((2, 21, 3), "slice_point: [1, 18]", tops=3),
        "batch": Case(IMAGE, "slice_dim: 0", tops=2),
        "last axis": Case(IMAGE, "axis: -1 slice_point: 2", tops=2),
        "one top": Case(IMAGE),
    }
    mistakes = {
        "3, which does not divide into 2": Case(IMAGE, tops=2),
        "3 tops need 2 slice_point": Case(IMAGE, "slice_point: 1", tops=3),
        r"\[2, 1\] must rise": Case(IMAGE, "slice_point: [2, 1]", tops=3),
        "at most 3": Case(IMAGE, "slice_point: 4", tops=2),
        "either axis or slice_dim": Case(IMAGE, "axis: 1 slice_dim: 1"),
    }

    def reference(self, layer, x):
        axis = layer.param.slice_dim if layer.param.HasField("slice_dim") else layer.param.axis
        return np.split(x, list(layer.param.slice_point) or layer.top_count, axis)


class TestCrop(Differentiable):
    type, field, tolerance = "Crop", "crop_param", EXACT
    cases = {
        "corner": Case([IMAGE, (2, 1, 2, 3)]),
        "one offset": Case([IMAGE, (2, 2, 2, 3)], "axis: 1 offset: 1"),
        "an offset each": Case([IMAGE, (1, 1, 2, 3)], "axis: 0 offset: [1, 0, 2, 1]"),
        "last axis": Case([IMAGE, (9, 9, 9, 3)], "axis: -1 offset: 2"),
    }
    mistakes = {
        "same number of axes": Case([IMAGE, (2, 3)]),
        "each of the 2 cropped axes": Case([IMAGE, IMAGE], "offset: [0, 0, 0]"),
        "too short for 4 from offset 1": Case([IMAGE, IMAGE], "offset: 1"),
    }

    def reference(self, layer, x, like):
        sizes = like.shape[layer.param.axis :]
        starts = np.broadcast_to(layer.param.offset or 0, len(sizes))
        return x[..., *map(slice, starts, starts + sizes)]


class TestTile(Differentiable):
    type, field, tolerance = "Tile", "tile_param", EXACT
    cases = {f"axis {axis}": Case(IMAGE, f"axis: {axis} tiles: 3") for axis in (1, 0, -1)}
    mistakes = {"at least 1, not 0": Case(IMAGE)}

    def reference(self, layer, x):
        return np.concatenate([x] * layer.param.tiles, layer.param.axis)


class TestFilter(Differentiable):
    type, tolerance = "Filter", EXACT
    cases = {
        "two bottoms": Case([(4, 3, 2), (4,), np.array([1, 0, -0.5, 2])], tops=2, smooth=False),
        "none kept": Case([IMAGE, np.zeros((2, 1, 1, 1))], smooth=False),
        "all kept": Case([IMAGE, np.ones(2)]),
    }
    mistakes = {"one value for each item": Case([IMAGE, (2, 2)]), "needs a top": Case([IMAGE, (2,)], tops=2)}

    def reference(self, layer, *xs):
        return [x[xs[-1].ravel() != 0] for x in xs[:-1]]

    @pytest.mark.parametrize("selector", [[1, 0, 1], [0, 0, 0]])
    def test_later_layers_follow_the_size_and_dropped_items_get_no_gradient(self, selector):
        net = Net(
            """force_backward: true
            layer { name: "in" type: "Input" top: ["x", "s"] input_param { shape { dim: 3 } } }
            layer { name: "keep" type: "Filter" bottom: ["x", "s"] top: "y" }
            layer { name: "sum" type: "Reduction" bottom: "y" top: "z" loss_weight: 1 }""",
            TRAIN,
        )
        for chosen in selector, [1, 1, 1], selector:
            assert net.forward(x=[1, 2, 4], s=chosen)["z"] == np.dot(chosen, [1, 2, 4])
            assert_close(net.backward()["x"], chosen, EXACT)


def test_silence_zeroes_the_diffs_of_its_bottoms():
    run = Alone('type: "Silence"', [IMAGE, (3,)], tops=0)
    for blob in run.bottom:
        blob.diff[...] = 1
    assert run.forward() == []
    assert not any(diff.any() for diff in run.backward())
