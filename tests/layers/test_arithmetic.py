from math import prod

import numpy as np
import pytest

from caffelite.errors import ShapeError
from caffelite.testing import DOT_PRODUCT, EXACT, NORMALIZATION, assert_close, check_gradients
from tests.layers.harness import Alone, Case, Differentiable, InPlace

IMAGE = (2, 3, 4, 5)
AWAY_FROM_ZERO = np.random.default_rng(0).choice([-2, -0.7, 0.3, 1.1], IMAGE)


class TestInnerProduct(Differentiable):
    type, field, tolerance = "InnerProduct", "inner_product_param", DOT_PRODUCT
    cases = {
        "image": Case(IMAGE, "num_output: 7"),
        "one row": Case((1, 40), "num_output: 10"),
        "one input, one output": Case((3, 1), "num_output: 1"),
        "inner axis, no bias": Case((2, 3, 20), "num_output: 7 axis: -1 bias_term: false"),
        "axis 0": Case((4, 5), "num_output: 3 axis: 0"),
        "transposed": Case(IMAGE, "num_output: 7 transpose: true"),
        "beyond a tile": Case((29, 131), "num_output: 65"),
    }
    mistakes = {"num_output is missing": Case(IMAGE), "axis 4 is out of range": Case(IMAGE, "num_output: 1 axis: 4")}

    def reference(self, layer, x, weights, bias=0):
        rows = x.reshape(*x.shape[: layer.param.axis], prod(x.shape[layer.param.axis :]))
        return rows @ (weights if layer.param.transpose else weights.T) + bias

    def test_a_bottom_of_another_size_is_explained(self):
        run = self.build(self.cases["one row"])
        run.bottom[0].reshape(1, 41)
        with pytest.raises(ShapeError, match=r"\(10, 40\).*\(10, 41\)"):
            run.forward()


class TestEltwise(InPlace):
    type, field = "Eltwise", "eltwise_param"
    cases = {
        "sum": Case([IMAGE] * 2),
        "weighted sum": Case([(3, 37)] * 3, "coeff: 1 coeff: -0.5 coeff: 2"),
        "one bottom": Case(IMAGE, "coeff: 20"),
        "coefficient 0": Case([IMAGE] * 2, "coeff: 0 coeff: 1"),
        "product": Case([IMAGE] * 3, "operation: PROD"),
        "product with zeros": Case([np.eye(4), (4, 4)], "operation: PROD stable_prod_grad: false"),
        "maximum": Case([IMAGE] * 3, "operation: MAX"),
        "scalars": Case([np.array(2), np.array(3)]),
    }
    mistakes = {
        "at least 2 bottom": Case(IMAGE),
        "same shape": Case([(2, 3), (1, 3)]),
        "once for each of the 2 bottoms": Case([IMAGE] * 2, "coeff: 1"),
        "coeff is for a SUM": Case([IMAGE] * 2, "operation: PROD coeff: 1 coeff: 1"),
    }

    def reference(self, layer, *xs):
        param = layer.param
        if param.operation == param.SUM:
            return sum(c * x for c, x in zip(param.coeff or [1] * len(xs), xs, strict=True))
        return (np.prod if param.operation == param.PROD else np.max)(xs, axis=0)

    def test_a_tie_goes_to_the_second_bottom_and_then_to_the_earliest(self, target):
        run = self.build(Case(list(np.array([[1, 1, 0, 1], [1, 0, 1, 1], [0, 1, 1, 1]])), "operation: MAX"))
        run.forward()
        assert_close(run.backward(1), [[0, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]], EXACT)


class TestScale(InPlace):
    type, field = "Scale", "scale_param"
    cases = {
        "channels, bias": Case(IMAGE, "bias_term: true"),
        "batch of one": Case((1, 19, 1, 2)),
        "two axes": Case(IMAGE, "num_axes: 2 bias_term: true"),
        "all axes": Case(IMAGE, "axis: 0 num_axes: -1"),
        "last axis": Case(IMAGE, "axis: -1"),
        "scalar": Case(IMAGE, "num_axes: 0 bias_term: true"),
        "second bottom": Case([IMAGE, (2, 3)], "axis: 0"),
        "second bottom, bias": Case([IMAGE, (3, 4)], "bias_term: true"),
        "scalar bottom": Case([IMAGE, np.array(1.5)]),
    }
    mistakes = {
        r"\(4,\) does not match \(2, 3, 4, 5\) from axis 1": Case([IMAGE, (4,)]),
        "num_axes 4 from axis 1": Case(IMAGE, "num_axes: 4"),
        "num_axes -2": Case(IMAGE, "num_axes: -2"),
    }

    def reference(self, layer, x, scale, bias=0):
        trailing = (..., *[None] * (x.ndim - layer.param.axis % x.ndim - scale.ndim))
        return x * scale[trailing] + np.asarray(bias)[trailing]


class TestBias(InPlace):
    type, field = "Bias", "bias_param"
    cases = {name: case for name, case in TestScale.cases.items() if "bias_term" not in case.settings} | {
        "scalar": Case(IMAGE, "num_axes: 0")
    }
    mistakes = TestScale.mistakes

    def reference(self, layer, x, bias):
        return TestScale().reference(layer, x, np.ones_like(bias), bias)


class TestReduction(Differentiable):
    type, field, tolerance = "Reduction", "reduction_param", NORMALIZATION
    cases = {
        f"{operation} {settings}": Case(AWAY_FROM_ZERO, f"operation: {operation} {settings}")
        for operation in ("SUM", "ASUM", "SUMSQ", "MEAN")
        for settings in ("axis: 1 coeff: -2.5", "", "axis: -1")
    }
    mistakes = {"axis 4 is out of range": Case(IMAGE, "axis: 4")}

    def reference(self, layer, x):
        param, axes = layer.param, tuple(range(x.ndim)[layer.param.axis :])
        terms = {param.ASUM: abs(x), param.SUMSQ: x**2}.get(param.operation, x)
        return param.coeff * (terms.mean(axes) if param.operation == param.MEAN else terms.sum(axes))


class TestArgMax(Differentiable):
    type, field, tolerance = "ArgMax", "argmax_param", EXACT
    cases = {
        "items": Case(IMAGE),
        "rows, with values": Case((3, 7), "top_k: 3 out_max_val: true", smooth=False),
        "channels": Case(IMAGE, "axis: 1 top_k: 2"),
        "many, with ties": Case(np.arange(200).reshape(2, 100) % 7, "top_k: 90", smooth=False),
        "infinities": Case(np.array([[-np.inf, 1, -np.inf, np.inf]]), "top_k: 4", smooth=False),
        "values": Case(IMAGE, "axis: -1 out_max_val: true", smooth=False),
        **{f"ties, top {k}": Case(np.eye(3)[[0, 1, 0, 2]].T, f"top_k: {k}", smooth=False) for k in (1, 3)},
    }
    mistakes = {f"3 values to choose from, not {k}": Case(IMAGE, f"axis: 1 top_k: {k}") for k in (0, 4)}

    def reference(self, layer, x):
        def best(line):
            return np.array(sorted(zip(line, range(len(line)), strict=True), reverse=True)[: param.top_k]).T[::-1]

        param = layer.param
        if param.HasField("axis"):
            return np.apply_along_axis(lambda line: best(line)[int(param.out_max_val)], param.axis, x)
        rows = 1 + param.out_max_val
        return np.reshape([best(item.ravel())[:rows] for item in x], (len(x), rows, param.top_k, *[1] * (x.ndim - 3)))


def test_parameter_shows_its_blob_and_learns():
    run = Alone('type: "Parameter" parameter_param { shape { dim: [2, 3] } }', [])
    assert_close(run.forward(), [np.zeros((2, 3))], EXACT)
    run.layer.blobs[0].data[...] = [1, 2, 3]
    assert_close(run.forward(), [[[1, 2, 3]] * 2], EXACT)
    check_gradients(run.layer, run.bottom, run.top)
