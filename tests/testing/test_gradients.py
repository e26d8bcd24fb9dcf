import numpy as np
import pytest

from caffelite import Blob, Layer
from caffelite.testing import check_gradients


class Bent(Layer):
    """y = w |x|, whose backward pass has the named fault."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.passes = fault, 0
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 2

    def reshape(self, bottom, top):
        top[0].reshape_like(bottom[0])

    def forward(self, bottom, top):
        self.passes += 1
        top[0].data[...] = self.blobs[0].data * abs(bottom[0].data) + (self.fault == "drifts") * self.passes**3

    def backward(self, top, propagate_down, bottom):
        (x,), (w,), dy = bottom, self.blobs, top[0].diff
        dx = (
            dy
            * w.data
            * np.sign(x.data)
            * {"5% off": 1.05, "a millionth off": 1 + 1e-6, "NaN": np.nan}.get(self.fault, 1)
        )
        if self.fault == "last element":
            dx[-1] = 0
        x.diff[...] = dx + (self.fault == "adds") * x.diff
        w.diff[...] = np.vdot(dy, abs(x.data)) + (self.fault != "overwrites") * w.diff


def check(fault, size=300, precision="f32"):
    layer, bottom = Bent(fault), [Blob(size)]
    bottom[0].data[...] = values = np.linspace(-1, 1, size, dtype=np.float32)
    check_gradients(layer, bottom, [Blob()], precision=precision)
    return layer, bottom[0].data - values


@pytest.mark.parametrize("size", [3, 300, 100_001])
def test_a_right_layer_passes_despite_its_kink_in_few_passes_and_is_left_as_it_was(size):
    layer, change = check(None, size)
    assert layer.passes <= 50
    assert layer.blobs[0].data == 2
    assert not change.any()


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("5% off", "directions of bottom 0"),
        ("last element", "directions of bottom 0"),
        ("NaN", "directions of bottom 0"),
        ("adds", "directions of bottom 0"),
        ("overwrites", "directions of parameter 0"),
        ("drifts", "not repeatable"),
    ],
)
def test_a_fault_is_caught(fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(fault)


def test_only_f64_sees_a_tiny_fault():
    check(None, precision="f64")
    check("a millionth off")
    with pytest.raises(AssertionError, match="directions of bottom 0"):
        check("a millionth off", precision="f64")
