"""Checking a layer's backward pass against differences of its forward pass."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Blob
from caffelite.ir.dtypes import F64
from caffelite.layers import Layer
from caffelite.testing.comparison import Tolerance, assert_close

Doubles = NDArray[np.float64]

_DIRECTIONS = 4
_STENCIL = {-2: 1 / 12, -1: -8 / 12, 0: 0.0, 1: 8 / 12, 2: -1 / 12}
"""A central difference that is exact to fourth order, so that steps can be long enough to rise above rounding."""
_SETTINGS = {"f32": (1e-2, 5e-3), "f64": (1e-5, 1e-8)}
"""The step and the tolerance. In f64 the tolerance is below float32's rounding, so one such rounding fails it."""


def check_gradients(
    layer: Layer,
    bottom: Sequence[Blob],
    top: Sequence[Blob],
    *,
    precision: Literal["f32", "f64"] = "f32",
    step: float | None = None,
    tolerance: float | None = None,
) -> None:
    """Check a layer that is set up, at the values that its bottoms and parameters hold, or raise AssertionError.

    Each bottom that is no label and each parameter whose `lr_mult` is not 0 moves as a whole along a few random
    directions, so the number of passes does not depend on its size. Top elements that meet a kink on the way are left
    out. `tolerance` is a share of the typical slope. A backward pass that fails to overwrite the bottoms' diffs, or to
    add to those of the parameters, is caught too. With `precision="f64"` the check is exact to eight digits, and the
    blobs hold 64-bit floats from then on.
    """
    __tracebackhide__ = True
    step, tolerance = step or _SETTINGS[precision][0], tolerance or _SETTINGS[precision][1]
    if precision == "f64":
        for blob in (*bottom, *top, *layer.blobs):
            blob.promote(F64)
    probe, random = _Probe(layer, bottom, top), np.random.default_rng(0)
    frozen = [number for number, spec in enumerate(layer.layer_param.param) if spec.lr_mult == 0]
    checked = {f"bottom {n}": blob for n, blob in enumerate(bottom) if n not in layer.labels}
    checked |= {f"parameter {n}": blob for n, blob in enumerate(layer.blobs) if n not in frozen}
    for name, blob in checked.items():
        directions = random.choice([-1.0, 1.0], (_DIRECTIONS, *blob.shape)) * random.uniform(0.5, 1, blob.shape)
        samples = np.array([[probe.forward(blob, k * step * d) for d in directions] for k in _STENCIL])
        slopes = np.tensordot(list(_STENCIL.values()), samples - samples[2], 1) / step
        typical = float(np.sqrt((slopes**2).sum() / _DIRECTIONS))
        bends = abs(np.diff(samples, 3, axis=0)).max(axis=0) / step
        kinked = bends * np.sqrt(slopes.shape[1]) > tolerance * typical
        if kinked.sum() > kinked.size / 2:
            raise AssertionError(f"{layer!r} is not smooth in {name} over steps of {step:g}, or is not repeatable")
        weights = np.where(kinked, 0, random.choice([-1.0, 1.0], slopes.shape) * random.uniform(0.5, 1.5, slopes.shape))
        claimed = [np.vdot(probe.gradient(blob, w), d) for w, d in zip(weights, directions, strict=True)]
        what = f"the slope of {layer!r} along directions of {name}"
        assert_close(claimed, (weights * slopes).sum(axis=1), Tolerance(absolute=tolerance * typical), what)
    probe.rewind()


class _Probe:
    """Runs a layer again and again from the same inputs, parameters and random state."""

    def __init__(self, layer: Layer, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.layer, self.bottom, self.top = layer, bottom, top
        self.state, self.values = layer.save_state(), {blob: blob.peek() for blob in (*bottom, *layer.blobs)}

    def rewind(self) -> None:
        self.layer.load_state(self.state)
        for blob, values in self.values.items():
            blob.assign(values)

    def forward(self, moved: Blob, offset: Doubles | float) -> Doubles:
        """All the tops' elements in a row."""
        self.rewind()
        moved.assign(self.values[moved] + offset)
        self.layer.reshape(self.bottom, self.top)
        self.layer.forward(self.bottom, self.top)
        return np.concatenate([blob.peek().ravel() for blob in self.top], dtype=np.float64)

    def gradient(self, blob: Blob, weights: Doubles) -> Doubles:
        """What the backward pass says is the gradient of `weights` times the tops' elements."""
        self.forward(blob, 0)
        blob.diff[...] = 1
        for top, part in zip(self.top, np.split(weights, np.cumsum([top.count for top in self.top])), strict=False):
            top.diff[...] = part.reshape(top.shape)
        self.layer.backward(self.top, [n not in self.layer.labels for n in range(len(self.bottom))], self.bottom)
        return blob.peek(diff=True).astype(np.float64) - (blob in self.layer.blobs)
