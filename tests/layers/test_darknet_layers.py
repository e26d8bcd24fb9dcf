"""The layers that translated nets use. tests/formats compares Region with OpenCV."""

from itertools import product

import numpy as np

from caffelite.proto.caffe_pb2 import ReorgParameter
from tests.layers.harness import Alone, Case, Differentiable, InPlace


class TestMish(InPlace):
    type = "Mish"
    cases = {"image": Case((2, 3, 4, 5)), "extremes": Case(np.array([-1e4, -30, 0, 19, 21, 90, 1e30]), smooth=False)}
    mistakes = {"bottom": Case([(2, 3), (2, 3)])}

    def reference(self, layer, x):
        return x * np.tanh(np.logaddexp(0, x))


class TestShortcut(Differentiable):
    type, field = "Shortcut", "eltwise_param"
    cases = {
        "fewer and more": Case([(2, 3, 4, 5), (2, 2, 4, 5), (2, 7, 4, 5)], "coeff: [2, -1, 0.5]"),
        "larger and smaller": Case([(2, 3, 4, 5), (2, 2, 9, 10), (2, 4, 2, 2), (2, 3, 7, 3)], "coeff: [2, -1, 0.5, 3]"),
    }
    mistakes = {"same batch size": Case([(2, 3, 4), (1, 3, 4)]), "once for each": Case([(2, 3)] * 2, "coeff: 1")}

    def reference(self, layer, *xs):
        y = np.zeros_like(xs[0])
        for x, coefficient in zip(xs, layer.param.coeff, strict=True):
            stride, sample = (np.maximum(np.floor_divide(a.shape[2:], b.shape[2:]), 1) for a, b in [(x, y), (y, x)])
            for c, *pixel in np.ndindex(*np.minimum(x.shape, y.shape)[1:]):
                y[(..., c, *sample * pixel)] += coefficient * x[(..., c, *stride * pixel)]
        return y


class TestScaleChannels(Differentiable):
    type = "ScaleChannels"
    cases = {"channels": Case([(2, 3, 4, 5), (2, 3, 1, 1)]), "pixels": Case([(2, 3, 4, 5), (2, 1, 4, 5)])}
    mistakes = {"does not fit": Case([(2, 3, 4, 5), (2, 2, 1, 1)])}

    def reference(self, layer, x, gate):
        return x * gate


class TestSubarray(Differentiable):
    type, field = "Subarray", "subarray_param"
    cases = {"block": Case((2, 3, 4, 5), "start: [1, 1] stop: [0, 3, -2]")}
    mistakes = {"no part from 0 to 4": Case((2, 3), "stop: 4"), "out of range": Case((2, 3), "start: [0, 0]")}

    def reference(self, layer, x):
        return x[:, 1:, 1:3, :-2]


class TestReorg(Differentiable):
    type, field = "Reorg", "reorg_param"
    cases = {order: Case((2, 8, 4, 6), f"order: {order}") for order, _ in ReorgParameter.Order.items()}
    mistakes = {"must divide the size": Case((1, 4, 3, 4)), "3 channels": Case((1, 3, 2, 2), "order: PIXEL_SHUFFLE")}

    def reference(self, layer, x):
        n, c, h, w = x.shape
        corners = list(product(range(2), repeat=2))
        order = ReorgParameter.Order.Name(layer.param.order)
        if order in ("PIXEL_SHUFFLE", "DEPTH_TO_SPACE"):
            y = np.empty((n, c // 4, 2 * h, 2 * w))
            for k, (i, j) in enumerate(corners):
                y[..., i::2, j::2] = x[:, k::4] if order == "PIXEL_SHUFFLE" else np.split(x, 4, axis=1)[k]
            return y
        source = x.reshape(n, c // 4, 2 * h, 2 * w) if order == "DARKNET" else x
        corner_first = order in ("DARKNET", "SPACE_TO_DEPTH")
        y = np.stack([source[..., i::2, j::2] for i, j in corners], axis=1 if corner_first else 2)
        return y.reshape(n, 4 * c, h // 2, w // 2)


def test_region_places_a_blank_map_at_the_anchors():
    run = Alone('type: "Region" region_param { classes: 1 anchor: [3, 2] }', [np.zeros((1, 1, 2, 6)), (1, 3, 8, 12)])
    assert run.forward()[0][0].tolist() == [[0.25, 0.5, 0.25, 0.25, 0.5, 0.25], [0.75, 0.5, 0.25, 0.25, 0.5, 0.25]]


def test_region_nms_suppresses_within_a_class():
    rows = np.array([[4, 4, 2, 2, 1, 0.5, 0.75], [4.1, 4, 2, 2, 1, 0.75, 0.5], [8, 4, 2, 2, 1, 0.25, 0]])
    assert Alone('type: "RegionNMS"', rows).forward()[0][:, 5:].tolist() == [[0, 0.75], [0.75, 0], [0.25, 0]]
