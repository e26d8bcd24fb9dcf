"""A blob always holds what Caffe would have there, and a write to it is always seen.

Random scripts run on a net and on a model of Caffe: the same layers one at a time, on blobs that are plain arrays.
"""

import gc
import weakref

import numpy as np
import pytest

import caffelite
from caffelite import Blob, Net
from caffelite.layers import create_layer
from caffelite.net.calibration import calibrate
from tests.engine.running import assert_near


def layer(name, kind, bottoms, top, fields=""):
    return f'layer {{ name: "{name}" type: "{kind}" bottom: {bottoms.split()} top: "{top}" {fields} }}'


def conv(name, bottom, fields):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.1 }'
    return layer(name, "Convolution", bottom, name, f"convolution_param {{ num_output: 8 {fields} {fillers} }}")


NET = "\n".join(
    [
        'force_backward: true input: "x" input_shape { dim: [2, 3, 6, 6] }',
        conv("a", "x", "kernel_size: 3 pad: 1"),
        layer("norm", "BatchNorm", "a", "a"),
        layer("scale", "Scale", "a", "a", "scale_param { bias_term: true }"),
        layer("squash", "TanH", "a", "a"),
        conv("b", "a", "kernel_size: 3 pad: 1"),
        layer("c", "Scale", "b", "c", 'scale_param { filler { type: "uniform" } }'),
        layer("sum", "Eltwise", "c a", "sum"),
        layer("gate", "Sigmoid", "sum", "sum"),
        conv("d", "a", "kernel_size: 1"),
        layer("both", "Concat", "sum d", "both"),
        layer("pool", "Pooling", "both", "pool", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }"),
        layer("flat", "Flatten", "pool", "flat"),
        layer(
            "y", "InnerProduct", "flat", "y", 'inner_product_param { num_output: 4 weight_filler { type: "xavier" } }'
        ),
    ]
)


NARROW = "bf16", "f16", "int8", "int16"


def new_net(precision="f32"):
    caffelite.set_random_seed(0)
    scales = None
    if precision.startswith("int"):
        exact = new_net()
        scales = calibrate(NET, exact.to_proto().SerializeToString(), [{"x": exact.blobs["x"].data}])
        caffelite.set_random_seed(0)
    net = Net(NET, caffelite.TEST, precision=precision, scales=scales)
    for blob, value in zip(net.params["norm"], (0.3, 1.5, 2), strict=True):
        blob.data[...] = value
    net.blobs["x"].data[...] = np.random.default_rng(0).standard_normal((2, 3, 6, 6))
    return net


class Unfused:
    """Each layer gets blobs of its own, which arrays are copied into and out of."""

    def __init__(self, net):
        self.data = {name: blob.data.copy() for name, blob in net.blobs.items()}
        self.diff = {name: np.zeros_like(array) for name, array in self.data.items()}
        self.steps, self.aliases = [], {}
        for theirs in net.layers[1:]:
            param, ours = theirs.layer_param, create_layer(theirs.layer_param)
            bottom, top = [Blob(net.blobs[name].shape) for name in param.bottom], [Blob() for _ in param.top]
            ours.setup(bottom, top)
            for mine, other in zip(ours.blobs, theirs.blobs, strict=True):
                mine.assign(other.peek())
            self.steps.append(
                (ours, list(zip(param.bottom, bottom, strict=True)), list(zip(param.top, top, strict=True)))
            )
            if ours.type in ("Split", "Flatten"):
                self.aliases |= dict.fromkeys(param.top, param.bottom[0])
        self.layers = {ours.name: ours for ours, _, _ in self.steps}
        self._alias()

    def forward(self, first=1, last=None):
        for ours, bottoms, tops in self.steps[first - 1 : last]:
            for name, blob in bottoms:
                blob.adopt(self.data[name].copy())
            ours.forward([blob for _, blob in bottoms], [blob for _, blob in tops])
            self.data |= {name: blob.peek() for name, blob in tops}
            self._alias()

    def backward(self):
        for ours, bottoms, tops in reversed(self.steps):
            for name, blob in tops:
                blob.diff[...] = self.diff[name]
            ours.backward([blob for _, blob in tops], [True] * len(bottoms), [blob for _, blob in bottoms])
            self.diff |= {name: blob.peek(diff=True) for name, blob in bottoms}

    def _alias(self):
        for name, original in self.aliases.items():
            array = self.data[original]
            self.data[name] = array.reshape(len(array), -1) if name == "flat" else array


@pytest.mark.parametrize(("seed", "precision"), [*((seed, "f32") for seed in range(12)), (12, "f64"), (13, "f64")])
def test_any_script_sees_what_caffe_would_show(seed, precision):
    random, net = np.random.default_rng(seed), new_net(precision)
    model, held, results = Unfused(net), {}, []
    names = [layer.name for layer in net.layers]

    def choose():
        """A blob of the net, and a function that gives the model's array for it."""
        if random.random() < 0.35:
            name = random.choice([name for name in net.params if name != "norm"])
            return net.params[name][0], lambda: model.layers[name].blobs[0].data
        name = random.choice(list(net.blobs))
        return net.blobs[name], lambda: model.data[name]

    def forward():
        y = net.forward()["y"]
        model.forward()
        results.append((y, model.data["y"].copy()))

    def forward_part():
        first, last = sorted(random.integers(1, len(names), 2))
        net.forward(start=names[first], end=names[last])
        model.forward(first, last)

    def backward():
        forward()
        model.diff["y"] = np.float32(random.standard_normal(net.blobs["y"].shape))
        net.backward(y=model.diff["y"])
        model.backward()
        write()  # must not reach back into the pass that has run
        for name in random.choice(list(net.blobs), 2):
            assert_near(net.blobs[name].diff, model.diff[name], 1e-4)
        for name in "a", "scale":
            assert_near(net.params[name][0].diff, model.layers[name].blobs[0].diff, 1e-4)

    def read():
        blob, expected = choose()
        assert_near(blob.data, expected(), 1e-4)

    def write():
        blob, expected = choose()
        array = held[blob][0] if blob in held else blob.data
        array[0] = expected()[0] = random.uniform(-0.3, 0.3, array.shape[1:])

    def hold():
        blob, expected = choose()
        held[blob] = blob.data[:], expected

    def resize():
        held.clear()
        x = np.float32(random.standard_normal((random.integers(1, 4), 3, 6, 6)))
        net.blobs["x"].reshape(*x.shape)
        net.blobs["x"].data[...] = model.data["x"] = x
        forward()

    forward()
    for action in random.choice(
        [forward, forward, forward_part, backward, read, read, write, hold, held.clear, resize], 50
    ):
        action()
        results[:] = [(y, expected) for y, expected in results if y is not results[-1][0] or action is not write]
        for array, expected in held.values():
            assert_near(array, expected(), 1e-4)
    for y, expected in results:
        assert_near(y, expected, 1e-4)
    for name, blob in net.blobs.items():
        assert_near(blob.data, model.data[name], 1e-4)


@pytest.mark.parametrize("look", ["b", "c", "d", "both", "a"])
def test_looking_changes_no_bit_of_any_result(look):
    def run(looking):
        net, seen = new_net(), []
        for _ in range(5):
            seen.append(net.forward()["y"])
            looked = net.blobs[look].data.copy() if looking else None
            seen += net.backward(y=np.ones((2, 4)))["x"], net.params["b"][0].diff.copy()
        return [*seen, net.blobs[look].data if looked is None else looked]

    for quiet, watched in zip(run(False), run(True), strict=True):
        np.testing.assert_array_equal(quiet, watched)


@pytest.mark.parametrize("precision", NARROW)
class TestInFewerBits:
    def test_a_blob_that_is_read_late_is_the_one_that_the_pass_had(self, precision):
        eager, lazy = new_net(precision), new_net(precision)
        expected = eager.forward(list(eager.blobs))
        lazy.forward()
        lazy.blobs["x"].data[...] = lazy.params["b"][0].data[...] = 0  # too late for that pass
        for name in list(lazy.blobs)[1:]:
            assert lazy.blobs[name].data.dtype == np.float32
            np.testing.assert_array_equal(lazy.blobs[name].data, expected[name], name)

    @pytest.mark.parametrize("start", ["b", "sum", "d", "both", "pool", "y"])
    def test_a_pass_in_two_parts_gives_the_same(self, precision, start):
        net = new_net(precision)
        whole = net.forward()["y"]
        assert_near(net.forward(start=start)["y"], whole, 1e-6)

    def test_writes_are_seen_and_held_arrays_follow(self, precision):
        net, fresh = new_net(precision), new_net(precision)
        before = net.forward()["y"]
        weights, held = net.params["d"][0].data, net.blobs["both"].data
        net.forward()
        weights[0] *= -1
        fresh.params["d"][0].data[0] *= -1
        after, expected = net.forward()["y"], fresh.forward(["both"])
        assert not np.array_equal(after, before)
        np.testing.assert_array_equal(after, expected["y"])
        np.testing.assert_array_equal(held, expected["both"])
        held[...] = 0
        assert not net.forward(start="pool")["y"].any()


def test_a_blob_is_stored_only_while_it_is_being_read():
    net = new_net()

    def stored_after(passes, reading):
        for _ in range(passes):
            net.forward()
            stored = net.blobs["c"].data_storage.pending is None
            if reading:
                _ = net.blobs["c"].data
        return stored

    assert [stored_after(1, True), stored_after(2, False), stored_after(3, True), stored_after(5, False)] == [
        False,
        False,
        True,
        False,
    ]


def test_a_net_is_freed_without_the_cycle_collector():
    net = new_net()
    net.forward()
    net.backward()
    _ = net.blobs["c"].data
    weights = weakref.ref(net.params["b"][0].data_storage.value(0, None))
    gc.disable()
    try:
        del net
        assert weights() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("during", ["engine.backend.Program.plan", "engine.storage.Storage.refresh"])
def test_ctrl_c_leaves_a_net_and_its_arrays_usable(during, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    net, twin = new_net(), new_net()
    held = net.blobs["b"].data
    for _ in range(2):  # so that the next pass changes its plan, to store this blob
        net.forward()
        net.blobs["d"].peek()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"caffelite.{during}", interrupt)
        net.forward()
    x = np.ones((2, 3, 6, 6))
    np.testing.assert_equal(net.forward(x=x), twin.forward(x=x))
    np.testing.assert_equal([held, net.blobs["d"].data], [twin.blobs["b"].data, twin.blobs["d"].data])
