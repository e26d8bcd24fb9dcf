"""Dropping items from a batch."""

from collections.abc import Sequence

import numpy as np

from caffelite.engine import Blob
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.base import Layer


class Filter(Layer, type="Filter", bottoms=(2, None), tops=(1, None)):
    """The items of each bottom for which the last bottom, the selector, is not zero.

    Until the first forward pass, the tops have the whole batch.
    """

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        if len(top) != len(bottom) - 1:
            raise DefinitionError(f"each bottom but the selector needs a top: {len(bottom) - 1}, not {len(top)}")
        self._kept: np.ndarray | None = None
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        *sources, selector = bottom
        if any(blob.shape[:1] != (selector.count,) for blob in bottom):
            raise ShapeError("the last bottom must have one value for each item of the others")
        for source, result in zip(sources, top, strict=True):
            result.reshape(selector.count if self._kept is None else len(self._kept), *source.shape[1:])

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._kept = np.flatnonzero(bottom[-1].data)
        for source, result in zip(bottom[:-1], top, strict=True):
            result.adopt(source.data.take(self._kept, axis=0))

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        for number in np.flatnonzero(propagate_down).tolist():
            bottom[number].diff[...] = 0
            if number < len(top):
                bottom[number].diff[self._kept] = top[number].diff
