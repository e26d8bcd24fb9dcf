from math import prod

import numpy as np

from caffelite.testing import EXACT
from tests.layers.harness import Case, Differentiable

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
