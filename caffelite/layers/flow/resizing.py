"""FlowNet's ways to change the size of an image."""

from collections.abc import Callable
from math import inf, nan
from typing import NamedTuple

from caffelite.engine import (
    Shape,
    Tensor,
    ceil_div,
    concatenate,
    constant,
    equal,
    gather,
    larger,
    maximum,
    positions,
    truncate,
    where,
    without_gradient,
)
from caffelite.engine.blob import MOST_ELEMENTS, checked_shape
from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.sizes import fixed
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import image_shape
from caffelite.layers.vision.resampling import stretched
from caffelite.proto.caffe_pb2 import AccumParameter, DownsampleParameter, ResampleParameter


class _Filter(NamedTuple):
    radius: int
    weight: Callable[[Tensor], Tensor]
    """From the distance to the centre."""


def _cubic(d: Tensor) -> Tensor:
    """Keys's, with a = -0.5."""
    return where(d <= 1, (1.5 * d - 2.5) * d * d + 1, where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))


_TRIANGLE = _Filter(1, lambda d: maximum(1 - d, 0))
_FILTERS = {ResampleParameter.LINEAR: _TRIANGLE, ResampleParameter.CUBIC: _Filter(2, _cubic)}


class Resample(OpLayer, type="Resample", bottoms=(1, 2), tops=1):
    """Resizes to the size of a second bottom, or else to `height` and `width`, or else by `factor`.

    Taps outside the image are dropped, and the others renormalised.
    """

    param: ResampleParameter
    labels = (1,)

    def value(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        old = _pixels(x)
        size = self._size(old) if like is None else _pixels(like)
        checked_shape((*x.shape[:2], *size))
        return self._resized(self._resized(x, 3, size[1]), 2, size[0])

    def _size(self, old: Shape) -> Shape:
        param = self.param
        if param.height and param.width:
            return param.height, param.width
        if param.height or param.width or not param.HasField("factor") or not 0 < param.factor < inf:
            raise DefinitionError("give a second bottom, or height and width, or a positive factor")
        if param.factor.is_integer():
            return tuple(n * int(param.factor) for n in old)
        size = tuple(int(round(fixed(n) * param.factor, 3)) for n in old)  # a float32's 0.7 is a little less
        if not all(size):
            raise ShapeError(f"factor {param.factor:g} leaves nothing of {old[0]} x {old[1]} pixels")
        return size

    def _resized(self, x: Tensor, axis: int, new: int) -> Tensor:
        param, old = self.param, x.shape[axis]
        if new == old:
            return x
        half = 0.5 if param.half_pixel else 0
        centres = (positions((new,), 0) + half) * (constant(old) / constant(new))
        if param.type == ResampleParameter.NEAREST:
            return _to_axis(gather(_to_front(x, axis), centres), axis)
        return _filtered(x, axis, centres - half, _FILTERS[param.type], (old, new) if param.antialias else (1, 1))


class Downsample(OpLayer, type="Downsample", bottoms=(1, 2), tops=1):
    """Shrinks a true flow to the size of a second bottom, or to `top_height` and `top_width`. It has no gradient.

    The corner pixels keep their places, and the filter is a triangle that reaches to the next result. NaNs mark
    unknown flow. They are skipped, unless they have more than a third of the weight.
    """

    param: DownsampleParameter
    labels = (0, 1)

    def value(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        size = (self.param.top_height, self.param.top_width) if like is None else _pixels(like)
        if not all(size):
            raise DefinitionError("give a second bottom, or top_height and top_width")
        checked_shape((*x.shape[:2], *size))
        if size == _pixels(x):
            return without_gradient(x)
        known = equal(x, x)
        total, weight = (_shrunk(_shrunk(y, 2, size[0]), 3, size[1]) for y in (where(known, x, 0), known))
        return without_gradient(where(weight < 2 / 3, nan, total / weight))


def _shrunk(x: Tensor, axis: int, new: int) -> Tensor:
    old_steps, new_steps = x.shape[axis] - 1, larger(new - 1, 1)
    centres = positions((new,), 0) * (constant(old_steps) / constant(new_steps))
    return _filtered(x, axis, centres, _TRIANGLE, (old_steps, new_steps))


class Accum(OpLayer, type="Accum", bottoms=(1, None), tops=1):
    """Resizes its bottoms as Interp does, and joins their channels. By default, to the largest height and width."""

    param: AccumParameter

    def value(self, *xs: Tensor) -> Tensor:
        sizes = [_pixels(x) for x in xs]
        if self.param.have_reference:
            if len(xs) < 2:
                raise DefinitionError("have_reference needs a bottom to resize, and after it the reference")
            xs, (height, width) = xs[:-1], sizes[-1]
        else:
            height, width = self._size(max(h for h, _ in sizes), max(w for _, w in sizes))
        checked_shape((xs[0].shape[0], sum(x.shape[1] for x in xs), height, width))
        return concatenate([stretched(stretched(x, 3, width), 2, height) for x in xs], 1)

    def _size(self, height: int, width: int) -> Shape:
        param = self.param
        if unit := param.size_divisible_by:
            return ceil_div(height, unit) * unit, ceil_div(width, unit) * unit
        if param.top_height > height and param.top_width > width:
            return param.top_height, param.top_width
        return height, width


def _pixels(x: Tensor) -> Shape:
    """An image's height and width."""
    if not all(size := image_shape(x.shape)[2:]):
        raise ShapeError(f"an image of shape {x.shape} has no pixels")
    return size


def _filtered(x: Tensor, axis: int, centres: Tensor, kind: _Filter, stretch: tuple[int, int]) -> Tensor:
    """Weighted means along an axis, around centres from -1 on. The fraction `stretch` widens the filter if above 1."""
    old, new = x.shape[axis], centres.count
    reach = fixed(larger(ceil_div(kind.radius * stretch[0], stretch[1]), kind.radius))
    if 2 * reach * new * larger(x.count // old, 1) > MOST_ELEMENTS:
        raise ShapeError(f"resizing {x.shape} to {new} along axis {axis} takes more taps than a blob holds")
    places = truncate(centres + 1) - reach + positions((2 * reach, new), 0)
    distances = abs(places - centres) / maximum(constant(stretch[0]) / constant(stretch[1]), 1)
    weights = kind.weight(distances) * (places >= 0) * (places < constant(old))
    weights = (weights / weights.sum([0])).aligned(0, x.ndim + 1)
    rows = _to_front(x, axis)
    taps = gather(rows, places.reshape(places.count)).reshape(*places.shape, *rows.shape[1:])
    return _to_axis(where(weights, taps * weights, 0).sum(0), axis)


def _to_front(x: Tensor, axis: int) -> Tensor:
    return x.transpose(axis, *(other for other in range(x.ndim) if other != axis))


def _to_axis(x: Tensor, axis: int) -> Tensor:
    """The inverse of `_to_front`."""
    return x.transpose(*range(1, axis + 1), 0, *range(axis + 1, x.ndim))
