"""Pooling regions of a feature map into a fixed grid of bins."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Array, Blob, Shape
from caffelite.errors import DataError, DefinitionError, ShapeError
from caffelite.jit import (
    Bits,
    Index,
    Int,
    Lanes,
    Var,
    Vec,
    View,
    Words,
    current_target,
    grid,
    loop,
    maximum,
    using,
    vectors,
)
from caffelite.jit.direct import call_alone
from caffelite.jit.words import pointer_to
from caffelite.layers.base import Layer
from caffelite.layers.detection.boxes import rounded
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import PSROIPoolingParameter, ROIPoolingParameter


class RegionPooler(Layer, bottoms=2, tops=1):
    """The bottoms are a feature map and rows (image, x1, y1, x2, y2). The top is (regions, channels, *bins)."""

    labels = (1,)
    position_sensitive: bool
    """Whether each bin is the average of channels of its own, and not the maximum of channels that all share."""
    item_shape: Callable[[int], Shape]
    """The shape of a region's result, from the number of the map's channels."""
    spans: Callable[[Array, Array], tuple[Array, Array]]
    """From corners (regions, 4) and the bins across and down: where each region starts, and its bins' size."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        top[0].reshape(bottom[1].shape[0], *self.item_shape(image_shape(bottom[0].shape)[1]))

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if prod(bottom[1].shape[1:]) != 5:  # not checked sooner, since a deploy net's shape may be a placeholder
            raise ShapeError("each region must be five numbers: image, x1, y1, x2, y2")
        x = self._pixels(bottom[0].data, top[0].shape)
        y = np.empty(top[0].shape, x.dtype)
        self._call(_pool, bottom, y.shape, x, y)
        top[0].adopt(y)

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        if propagate_down[1]:
            bottom[1].diff[...] = 0
        if propagate_down[0]:
            x = self._pixels(bottom[0].data, top[0].shape)
            dx = np.zeros_like(x)
            y, dy = np.asarray(top[0].data, x.dtype), np.asarray(top[0].diff, x.dtype)
            self._call(_unpool, bottom, y.shape, x, y, dx, dy)
            bottom[0].diff[...] = dx.transpose(0, 4, 1, 2, 3).reshape(bottom[0].shape)

    def _pixels(self, x: Array, pooled: Shape) -> Array:
        """(image, 1 or bins, height, width, channel)"""
        groups = prod(pooled[2:]) if self.position_sensitive else 1
        return x.reshape(len(x), pooled[1], groups, *x.shape[2:]).transpose(0, 2, 3, 4, 1).copy()

    def _call(self, kernel: Callable[..., None], bottom: Sequence[Blob], pooled: Shape, *arrays: Array) -> None:
        regions, channels, down, across = pooled
        bins = self._bins(bottom[1].data.reshape(regions, 5), bottom[0].shape, down, across)
        sizes = regions, down * across, channels, *bottom[0].shape[2:]
        with using(current_target().computing_in(bottom[0].data_storage.dtype)):
            call_alone(kernel, (self.position_sensitive,), *sizes, bins.ctypes.data, *(x.ctypes.data for x in arrays))

    def _bins(self, regions: Array, shape: Shape, down: int, across: int) -> NDArray[np.int64]:
        """(region, bin, [image, left, top, right, bottom]), all within the map."""
        images = regions[:, 0]
        if not (np.isfinite(regions).all() and ((images >= 0) & (images < shape[0])).all()):
            raise DataError(f"each region must have finite corners, and the number of one of the {shape[0]} image(s)")
        start, step = (a[:, None] for a in self.spans(regions[:, 1:], np.array([across, down], np.float32)))
        places = np.indices((down, across), np.float32)[::-1].reshape(2, -1).T
        bins = np.empty((len(regions), down * across, 5), np.int64)
        low, high = places * step, (places + 1) * step
        if not self.position_sensitive:  # each fork's own order of rounding
            low, high = np.floor(low), np.ceil(high)
        edges = np.concatenate([np.floor(low + start), np.ceil(high + start)], axis=-1)
        bins[..., 0], bins[..., 1:] = images[:, None], np.nan_to_num(edges).clip(0, shape[:1:-1] * 2)
        return bins


class ROIPooling(RegionPooler, type="ROIPooling"):
    """The maximum of each bin of each region, or 0 if the bin is empty. Regions are rows (image, x1, y1, x2, y2)."""

    param: ROIPoolingParameter
    position_sensitive = False

    def item_shape(self, channels: int) -> Shape:
        if not self.param.pooled_h or not self.param.pooled_w:
            raise DefinitionError("pooled_h and pooled_w must both be given")
        return channels, self.param.pooled_h, self.param.pooled_w

    def spans(self, corners: Array, bins: Array) -> tuple[Array, Array]:
        start, end = np.hsplit(rounded(corners * self.param.spatial_scale), 2)
        return start, np.divide(np.maximum(end - start + 1, 1), bins)


class PSROIPooling(RegionPooler, type="PSROIPooling"):
    """R-FCN's position-sensitive ROIPooling: each bin of each output is the average of a channel of its own."""

    param: PSROIPoolingParameter
    position_sensitive = True

    def item_shape(self, channels: int) -> Shape:
        shape = self.param.output_dim, self.param.group_size, self.param.group_size
        if min(shape) < 1 or prod(shape) != channels:
            raise DefinitionError(f"output_dim times the square of group_size must be the {channels} channels")
        return shape

    def spans(self, corners: Array, bins: Array) -> tuple[Array, Array]:
        start, end = np.hsplit(rounded(corners), 2)
        start, end = start * self.param.spatial_scale, (end + 1) * self.param.spatial_scale
        return start, np.maximum(end - start, 0.1) / bins


class _Bin:
    """In a kernel: one bin of one region."""

    def __init__(self, own_channels: bool, sizes: Sequence[Int], table: Int, region: Index, number: Index) -> None:
        _, self._bins, self.channels, self._height, self._width = sizes
        words = Words(pointer_to(table)).at(5 * (region * self._bins + number))
        image, self._left, self._top, right, bottom = (words[n] for n in range(5))
        self._plane = image * self._bins + number if own_channels else image
        self._region, self._number, self._size = region, number, (bottom - self._top, right - self._left)
        self.area = Bits.of(self._size[0] * self._size[1]).to_float()

    def cells(self, *maps: Int) -> Iterator[list[View]]:
        """The channels of each of the bin's cells, in each of these maps."""
        for i, j in grid(self._size):
            pixel = (self._plane * self._height + self._top + i) * self._width + self._left + j
            yield [View(pointer_to(x), (1, self.channels), (self.channels, 1))[pixel] for x in maps]

    def result(self, top: Int) -> View:
        strides = self.channels * self._bins, 1, self._bins
        return View(pointer_to(top), (1, self._bins, self.channels), strides)[self._region, self._number]


def _each_bin(own_channels: bool, sizes: Sequence[Int], table: Int) -> Iterator[tuple[_Bin, Lanes]]:
    for region in loop(sizes[0]):
        for lanes in vectors(0, sizes[2]):
            for number in loop(sizes[1]):
                yield _Bin(own_channels, sizes, table, region, number), lanes


def _pool(average: bool, *words: Int) -> None:
    *sizes, table, x, y = words
    for part, lanes in _each_bin(average, sizes, table):
        total = Var(Vec.of(0.0 if average else -np.inf))
        for (cell,) in part.cells(x):
            total.value = total.value + cell.load(lanes) if average else maximum(total.value, cell.load(lanes))
        part.result(y).store(lanes, (part.area > 0).select(total.value / part.area if average else total.value, 0))


def _unpool(average: bool, *words: Int) -> None:
    *sizes, table, x, y, dx, dy = words
    for part, lanes in _each_bin(average, sizes, table):
        best, owed = part.result(y).load(lanes), Var(part.result(dy).load(lanes))
        for cell, gradient in part.cells(x, dx):
            if average:
                share = owed.value / part.area
            else:  # the first maximum takes all
                share = cell.load(lanes).equals(best).select(owed.value, 0)
                owed.value = owed.value - share
            gradient.store(lanes, gradient.load(lanes) + share)
