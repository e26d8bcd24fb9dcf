"""The tests that every layer gets. A layer's suite gives a NumPy reference and tables in which a case is a row."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import pytest

import caffelite
from caffelite.engine import Blob
from caffelite.errors import CaffeError
from caffelite.layers import create_layer
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.testing import DOT_PRODUCT, ELEMENTWISE, assert_close, check_gradients


@dataclass
class Case:
    bottoms: object
    """One bottom or a list of them. Each is an array, or a shape to fill with normal noise."""
    settings: str = ""
    """The fields of the layer's own parameter message."""
    _: KW_ONLY
    tops: int = 1
    more: str = ""
    """Other fields of the layer's definition."""
    smooth: bool = True
    """False where differences say nothing: at ties, and at huge values."""


class Alone:
    """A layer that is set up without a net."""

    def __init__(self, definition, bottoms, tops=1, *, in_place=False):
        self.random = np.random.default_rng(0)
        self.layer, self.bottom = create_layer(definition), []
        for given in bottoms if isinstance(bottoms, list) else [bottoms]:
            values = self.random.normal(size=given) if isinstance(given, tuple) else given
            self.bottom.append(Blob(values.shape))
            self.bottom[-1].data[...] = values
        self.top = self.bottom[:1] if in_place else [Blob() for _ in range(tops)]
        self.layer.setup(self.bottom, self.top)

    def inputs(self):
        return [blob.data.astype(np.float64) for blob in (*self.bottom, *self.layer.blobs)]

    def resize(self, inputs, batch):
        for blob, values in zip(self.bottom, inputs, strict=False):
            blob.reshape(batch, *values.shape[1:])
            blob.data[...] = np.resize(values, blob.shape)

    def forward(self):
        self.layer.reshape(self.bottom, self.top)
        self.layer.forward(self.bottom, self.top)
        return [blob.data.copy() for blob in self.top]

    def backward(self, *diffs):
        for blob, diff in zip(self.top, diffs, strict=True):
            blob.diff[...] = diff
        self.layer.backward(self.top, [n not in self.layer.labels for n in range(len(self.bottom))], self.bottom)
        return [blob.diff.copy() for blob in self.bottom]

    def in_a_net(self, *, in_place):
        """The second round's outputs and gradients, with a layer before each bottom and one after each top."""
        proto = NetParameter(force_backward=True)
        for n, blob in enumerate(self.bottom):
            proto.layer.add(name=f"x{n}", type="Input", top=[f"x{n}"]).input_param.shape.add(dim=blob.shape)
            proto.layer.add(name=f"copy{n}", type="Power", bottom=[f"x{n}"], top=[f"b{n}"])
        tops = [f"{'b' if in_place else 't'}{n}" for n in range(len(self.top))]
        proto.layer.append(self.layer.layer_param)
        proto.layer[-1].bottom[:], proto.layer[-1].top[:] = [f"b{n}" for n in range(len(self.bottom))], tops
        proto.layer[-1].loss_weight[:] = [0] * len(tops)
        proto.layer[-1].blobs.extend(blob.to_proto() for blob in self.layer.blobs)
        for n, top in enumerate(tops):
            proto.layer.add(name=f"after{n}", type="AbsVal", bottom=[top], top=[top if in_place else f"y{n}"])
        caffelite.set_random_seed(0)
        net = Net(proto)
        for _ in range(2):
            outputs = net.forward(**{f"x{n}": blob.data for n, blob in enumerate(self.bottom)})
            gradients = net.backward(**{name: np.resize([1, -2, 3], y.shape) for name, y in outputs.items()})
        return [*outputs.values(), *gradients.values(), *(b.diff for blobs in net.params.values() for b in blobs)]

    def check_in_place_in_a_net(self):
        for actual, expected in zip(self.in_a_net(in_place=True), self.in_a_net(in_place=False), strict=True):
            assert_close(actual, expected, DOT_PRODUCT)


class Suite:
    """Subclasses set `type`, `reference(layer, *bottoms, *parameters)` and `cases`. The first case is a typical one."""

    field = ""
    """The field of a layer's definition that holds a case's settings."""
    tolerance = ELEMENTWISE
    mistakes: dict[str, Case]
    """Cases that must fail, by a pattern for the message."""

    def pytest_generate_tests(self, metafunc):
        if "case" in metafunc.fixturenames:
            smooth_only = metafunc.function.__name__ == "test_backward_matches_finite_differences"
            cases = {name: case for name, case in self.cases.items() if case.smooth or not smooth_only}
            metafunc.parametrize("case", cases.values(), ids=cases)
        if "complaint" in metafunc.fixturenames:
            metafunc.parametrize(("complaint", "mistake"), self.mistakes.items(), ids=list(self.mistakes))

    @property
    def typical(self):
        return next(iter(self.cases.values()))

    def parameter(self, random, shape):
        return random.normal(size=shape)

    def build(self, case, *, in_place=False):
        settings = f"{self.field} {{ {case.settings} }}" if self.field else ""
        run = Alone(
            f'name: "it" type: "{self.type}" {settings} {case.more}', case.bottoms, case.tops, in_place=in_place
        )
        for blob in run.layer.blobs:
            blob.data[...] = self.parameter(run.random, blob.shape)
        return run

    def check_forward(self, run):
        expected = self.reference(run.layer, *run.inputs())
        expected = expected[: len(run.top)] if isinstance(expected, list) else [expected]
        for number, (top, wanted) in enumerate(zip(run.forward(), expected, strict=True)):
            assert_close(top, wanted, self.tolerance, f"top {number}", infinities=True)

    def test_forward_matches_the_reference(self, case, target):
        self.check_forward(self.build(case))

    def test_the_batch_may_change_and_be_empty(self):
        run = self.build(self.typical)
        first = run.inputs()
        for batch in 1, 0, 5:
            run.resize(first, batch)
            self.check_forward(run)

    def test_working_in_place_in_a_net_changes_nothing(self):
        self.build(self.typical).check_in_place_in_a_net()

    def test_a_mistake_is_explained(self, complaint, mistake):
        with pytest.raises(CaffeError, match=complaint):
            self.build(mistake).forward()


class Differentiable(Suite):
    def test_backward_matches_finite_differences(self, case, target):
        run = self.build(case)
        check_gradients(run.layer, run.bottom, run.top)

    def test_a_batch_of_one_adds_to_the_parameters_too(self):
        run = self.build(self.typical)
        run.resize(run.inputs(), batch=1)
        diffs = [np.ones_like(y) for y in run.forward()]
        run.backward(*diffs)
        once = [blob.diff.copy() for blob in run.layer.blobs]
        run.backward(*diffs)
        for blob, diff in zip(run.layer.blobs, once, strict=True):
            assert_close(blob.diff, 2 * diff, DOT_PRODUCT)

    def test_an_empty_batch_adds_nothing_to_the_parameters(self):
        run = self.build(self.typical)
        for blob in run.bottom:
            blob.reshape(0, *blob.shape[1:])
        assert not any(diff.size for diff in run.backward(*map(np.ones_like, run.forward())))
        assert not any(blob.diff.any() for blob in run.layer.blobs)


class InPlace(Differentiable):
    def test_in_place(self):
        self.check_forward(self.build(self.typical, in_place=True))
        run = self.build(self.typical, in_place=True)
        check_gradients(run.layer, run.bottom, run.top)
