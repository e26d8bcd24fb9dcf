"""Pooling, plain and in a pyramid."""

from collections.abc import Sequence
from math import inf, prod

from caffelite.engine import (
    Blob,
    Pool,
    Shape,
    Tensor,
    Window,
    concatenate,
    constant,
    equal,
    log,
    positions,
    slide,
    where,
)
from caffelite.errors import DefinitionError, ShapeError, warn
from caffelite.ir.sizes import ceil_div, smaller
from caffelite.layers.base import TRAIN
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.random_layer import RandomLayer
from caffelite.layers.vision.geometry import check_sweep, per_axis
from caffelite.proto.caffe_pb2 import PoolingParameter, SPPParameter

_SIDES = "pad_t", "pad_l", "pad_b", "pad_r"


def _tap_axes(taps: Tensor) -> range:
    return range(taps.ndim // 2 + 1, taps.ndim)


def _places(space: Shape, windows: Sequence[Window], outputs: Shape) -> Tensor:
    """Where in its channel each tap of each window is. A tap outside the image is at infinity."""
    return slide(positions((prod(space),), 0).reshape(1, 1, *space), windows, outputs, fill=inf)


def _first(chosen: Tensor, places: Tensor) -> Tensor:
    """The place of each window's first chosen tap."""
    return where(chosen, places, inf).min(_tap_axes(chosen))


class Pooler(RandomLayer):
    """The three ways to pool a window, of which `param.pool` names one."""

    @property
    def keeps(self) -> Keeps:  # type: ignore[override]
        return Keeps() if self.param.pool == PoolingParameter.AVE else Keeps(bottoms=ALL, tops=ALL)

    @property
    def is_random(self) -> bool:
        return bool(self.param.pool == PoolingParameter.STOCHASTIC and self.phase == TRAIN)

    def image_size(self, x: Tensor) -> Shape:
        if x.ndim < 3:
            raise ShapeError("pooling needs a batch axis, a channel axis and at least one more")
        if not all(x.shape[2:]):
            raise ShapeError("there is nothing to pool")
        return x.shape[2:]

    def pooled(self, x: Tensor, windows: tuple[Window, ...], space: Shape, pads_after: Shape) -> Tensor:
        check_sweep(windows, space, x.shape[1])
        pool = Pool(self.param.pool != PoolingParameter.MAX, windows, space, pads_after)
        if self.param.pool != PoolingParameter.STOCHASTIC:
            return pool(x)
        if not self.is_random:
            total = pool(x)
            return pool(x * x) / where(total > 0, total, inf)
        # In a race of exponential clocks, each wins in proportion to its rate.
        taps, places = pool.taps(x), _places(x.shape[2:], windows, space)
        speeds = taps / -log(self.uniform(taps))
        winner = _first(equal(speeds, speeds.max(_tap_axes(taps))), places)
        return where(equal(places, winner), taps, 0).sum(_tap_axes(taps)).reshape(*x.shape[:2], *space)


class SPP(Pooler, type="SPP", bottoms=1, tops=1):
    """Spatial pyramid pooling: each item pooled into 1, 2, 4... bins a side, whatever its size, and flattened."""

    param: SPPParameter

    def value(self, x: Tensor) -> Tensor:
        if not self.param.pyramid_height:
            raise DefinitionError("pyramid_height is missing")
        levels = [self._level(x, 2**level) for level in range(self.param.pyramid_height)]
        if len(levels) == 1:
            return levels[0]
        return concatenate([y.reshape(y.shape[0], prod(y.shape[1:])) for y in levels], axis=1)

    def _level(self, x: Tensor, bins: int) -> Tensor:
        windows = []
        for size in self.image_size(x):
            side = ceil_div(size, bins)
            windows.append(Window(side, side, pad=(side * bins - size + 1) // 2))
            if windows[-1].pad >= side:
                raise ShapeError(f"an image of size {x.shape[2:]} is too small for {bins} bins a side")
        return self.pooled(x, tuple(windows), (bins,) * len(windows), tuple(w.pad for w in windows))


class Pooling(Pooler, type="Pooling", bottoms=1, tops=(1, 2)):
    """The maximum or the average of each window, over all axes after the channels. Sizes round up by default.

    With MAX, a second top holds where in its channel each maximum is. STOCHASTIC picks a value with a probability
    in proportion to it in training, and gives the expectation of that in testing.
    """

    param: PoolingParameter
    _warned = False

    @property
    def rounds_up(self) -> bool:
        return self.param.round_mode == PoolingParameter.CEIL and self.param.ceil_mode

    @property
    def only_picks(self) -> bool:
        return self.param.pool == PoolingParameter.MAX and self.top_count == 1

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        super().setup(bottom, top)
        self.narrows = "" if len(top) > 1 else "by itself"  # a mask holds indices
        self.shows_ties = len(top) > 1

    def value(self, x: Tensor) -> list[Tensor]:
        size = self.image_size(x)
        windows, pads_after = self.windows(size)
        space = self._pooled_space(windows, pads_after, size)
        y = self.pooled(x, windows, space, pads_after)
        if self.top_count == 1:
            return [y]
        if self.param.pool != PoolingParameter.MAX:
            raise DefinitionError("only MAX pooling has a second top")
        taps = slide(x, windows, space)
        mask = _first(equal(taps, y.aligned(0, taps.ndim)), _places(size, windows, space)).reshape(*y.shape)
        return [y, where(mask < constant(prod(size)), mask, -1)]

    def _pads(self, rank: int) -> tuple[Shape, Shape]:
        """Before and after each axis."""
        param = self.param
        pads = tuple(per_axis(param, "pad", rank, 0))
        if not any(getattr(param, side) for side in _SIDES):
            return pads, pads
        if any(pads) or rank != 2:
            raise DefinitionError(f"{', '.join(_SIDES)} are for two spatial axes, and in place of the other pads")
        return (param.pad_t, param.pad_l), (param.pad_b, param.pad_r)

    def windows(self, space: Shape) -> tuple[tuple[Window, ...], Shape]:
        """The windows, and the pads after the image."""
        param, rank = self.param, len(space)
        strides, (before, after) = per_axis(param, "stride", rank, 1), self._pads(rank)
        pads = tuple(map(max, before, after))
        if not param.global_pooling:
            sizes = per_axis(param, "kernel_size", rank)
        elif (
            param.kernel_size
            or param.kernel_h
            or param.kernel_w
            or param.kernel_shape.dim
            or max(strides) > 1
            or any(pads)
        ):
            raise DefinitionError("global_pooling takes no kernel size, stride or pad")
        else:
            sizes = space
        self._check_pads(pads, tuple(sizes))
        return tuple(map(Window, sizes, strides, [1] * rank, before)), after

    def _check_pads(self, pads: Shape, kernel: Shape) -> None:
        if any(margin >= size for margin, size in zip(pads, kernel, strict=True)):
            raise DefinitionError(f"pad {pads} must be less than the kernel size {kernel}")

    def _pooled_space(self, windows: tuple[Window, ...], pads_after: Shape, space: Shape) -> Shape:
        sizes = []
        for window, after, size in zip(windows, pads_after, space, strict=True):
            last = (window.pad + size + after - window.size + self.rounds_up * (window.stride - 1)) // window.stride
            if any(w.pad for w in windows) or any(pads_after):  # the last window must start within the input
                last = smaller(last, (size + window.pad - 1) // window.stride)
            elif not self._warned and last * window.stride >= size:
                self._warn_of_empty_window()
            sizes.append(last + 1)
        if any(size < 1 for size in sizes):
            raise ShapeError(f"a kernel of size {tuple(w.size for w in windows)} does not fit into {space}")
        return tuple(sizes)

    def _warn_of_empty_window(self) -> None:
        self._warned = True
        warn(
            f"The last window of Pooling layer '{self.name}' lies wholly outside its input, and gives "
            f"{'0' if self.param.pool else '-3.4e38'}. Unless the weights depend on that, set round_mode: FLOOR."
        )
