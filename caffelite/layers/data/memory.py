"""Batches from the caller's arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine import Blob
from caffelite.errors import DataError, DefinitionError, FormatError, ShapeError
from caffelite.layers.base import Layer
from caffelite.proto.caffe_pb2 import MemoryDataParameter


class MemoryData(Layer, type="MemoryData", bottoms=0, tops=2):
    """Cycles through the arrays that `reset` was given. They are not copied, so later changes to them are seen.

    New arrays start at their first row, so to resume training, give them before the solver is restored.
    """

    param: MemoryDataParameter

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self._shape = self.param.batch_size, self.param.channels, self.param.height, self.param.width
        if not all(self._shape):
            raise DefinitionError(f"batch_size, channels, height and width must all be positive, not {self._shape}")
        self._arrays: list[np.ndarray] = []
        self._batches = 0
        top[0].reshape(self._shape)
        top[1].reshape(self.param.batch_size)

    def reset(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Start at the first row of `data` (N, C, H, W) and `labels` (N,) or (N, 1, 1, 1)."""
        data, labels, batch = np.asarray(data), np.asarray(labels), self.param.batch_size * self.share.solvers
        for name, array in ("data", data), ("labels", labels):
            if array.dtype.kind not in "biuf":
                raise DataError(f"the {name} must be numbers, not {array.dtype}")
        if data.shape[1:] != self._shape[1:]:
            raise ShapeError(f"the data must have rows of shape {self._shape[1:]}, but its shape is {data.shape}")
        if labels.shape[:1] != data.shape[:1] or labels.size != len(data):
            raise ShapeError(f"the data has {len(data)} rows, each with one label, but the labels are {labels.shape}")
        if not len(data) or len(data) % batch:
            raise ShapeError(f"the number of rows, {len(data)}, must be a positive multiple of the batch size, {batch}")
        self._arrays, self._batches = [data, labels.reshape(-1, 1, 1, 1)], 0

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if not self._arrays:
            raise DataError("it has no data yet: call net.set_input_arrays(data, labels) first")
        size = self.param.batch_size * self.share.solvers
        start = self._batches * size % len(self._arrays[0])
        for blob, array in zip(top, self._arrays, strict=True):
            rows = self.share.of(array[start : start + size])
            blob.reshape(rows.shape)
            blob.assign(rows)
        self._batches += 1

    def save_state(self) -> list[int]:
        return [self._batches]

    def load_state(self, state: Sequence[int]) -> None:
        if len(state) != 1:
            raise FormatError(f"the saved state {list(state)} is not that of a MemoryData layer")
        self.skip(*state)

    def skip(self, passes: int) -> None:
        self._batches = passes
