"""Where the largest values are."""

from collections.abc import Sequence
from math import prod

import numpy as np

from caffelite.engine import Array, Blob, canonical_axis
from caffelite.errors import ShapeError
from caffelite.layers.base import Layer
from caffelite.proto.caffe_pb2 import ArgMaxParameter

_FEW = 64
"""Up to here, a search for each place is faster than a sort."""


def _ranked(x: Array, k: int) -> np.ndarray:
    """The indices of the k largest values along axis 1 of 3. Higher indices win ties."""
    if k == 1:
        return np.asarray(x.shape[1] - 1 - x[:, ::-1].argmax(axis=1, keepdims=True))
    if k > _FEW:
        return x.argsort(axis=1, kind="stable")[:, : -k - 1 : -1]
    remaining = np.maximum(x[:, ::-1], np.finfo(np.float32).min)  # -inf marks what is taken
    places = []
    for _ in range(k):
        places.append(remaining.argmax(axis=1, keepdims=True))
        np.put_along_axis(remaining, places[-1], -np.inf, axis=1)
    return np.asarray(x.shape[1] - 1 - np.hstack(places))


class ArgMax(Layer, type="ArgMax", bottoms=1, tops=1):
    """The indices of the `top_k` largest values along `axis` or, with `out_max_val`, those values.

    Without `axis` it ranks each item as a whole, and `out_max_val` gives both indices and values. The higher index wins
    a tie. Its gradient is zero.
    """

    param: ArgMaxParameter
    labels = (0,)

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        shape, k = bottom[0].shape, self.param.top_k
        axis = canonical_axis(self.param.axis, shape)
        if self.param.HasField("axis"):
            self._lines = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
            result = *shape[:axis], k, *shape[axis + 1 :]
        else:
            self._lines = shape[0], prod(shape[1:]), 1
            result = shape[0], 1 + self.param.out_max_val, k, *[1] * (len(shape) - 3)
        if not 1 <= k <= self._lines[1]:
            raise ShapeError(f"top_k must be between 1 and the {self._lines[1]} values to choose from, not {k}")
        top[0].reshape(*result)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        x = bottom[0].data.reshape(self._lines)
        result = _ranked(x, self.param.top_k)
        if self.param.out_max_val:
            values = np.take_along_axis(x, result, axis=1)
            result = values if self.param.HasField("axis") else np.hstack([result, values])
        top[0].data[...] = result.reshape(top[0].shape)

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        if propagate_down[0]:
            bottom[0].diff[...] = 0
