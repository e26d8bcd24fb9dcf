"""The FloData layer."""

from collections.abc import Iterator, Sequence

import numpy as np

from caffelite.data.flows import read_flow
from caffelite.data.lists import numbered_lines
from caffelite.data.order import numbered_batches
from caffelite.device import Share
from caffelite.engine import Array, Shape
from caffelite.errors import DataError, ShapeError, blaming
from caffelite.files import describe
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import ImageDataParameter


class FloData(PrefetchingLayer, type="FloData", bottoms=0, tops=1):
    """Batches (N, 2, H, W) of the Middlebury `.flo` files that a text file lists, in step with ImageData layers.

    It reads only `source`, `root_folder`, `batch_size`, `shuffle` and `rand_skip`.
    """

    param: ImageDataParameter
    transforms = ()

    def open_feed(self) -> Feed:
        self.check_source(self.param)
        return _FlowFeed(self.param)


class _FlowFeed(Feed):
    def __init__(self, param: ImageDataParameter) -> None:
        self._param = param
        self._listed = list(numbered_lines(param.source))
        if not self._listed:
            raise DataError(f"{describe(param.source)} lists no flows")

    def shapes(self) -> Sequence[Shape]:
        return [(self._param.batch_size, *self._read(0).shape)]

    def example_names(self) -> Iterator[str]:
        return (name for _, name in self._listed)

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        param, size = self._param, self._param.batch_size * share.solvers
        position = keys.skipped(param.rand_skip) + first * size
        for indices in numbered_batches(len(self._listed), size, position, keys.order if param.shuffle else None):
            leader, *others = share.of(indices)
            flow = self._read(leader)
            yield [np.array([flow, *(self._read(index, flow.shape) for index in others)], np.float32, order="C")]

    def _read(self, index: int, shape: Shape | None = None) -> Array:
        line, name = self._listed[index]
        with blaming(f"{describe(self._param.source)}, line {line}"):
            flow = read_flow(self._param.root_folder + name)
            if shape not in (None, flow.shape):
                raise ShapeError(f"The flow has shape {flow.shape}, but the first in the same batch has {shape}")
        return flow
