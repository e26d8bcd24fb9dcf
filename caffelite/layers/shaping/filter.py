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
        self._latest: np.ndarray | None = None
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        *sources, selector = bottom
        if any(blob.shape[:1] != (selector.count,) for blob in bottom):
            raise ShapeError("the last bottom must have one value for each item of the others")
        count = np.count_nonzero(self._kept(selector))
        for source, result in zip(sources, top, strict=True):
            result.reshape(count, *source.shape[1:])

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._latest = kept = bottom[-1].data.ravel() != 0
        for source, result in zip(bottom[:-1], top, strict=True):
            result.adopt(source.data.compress(kept, axis=0))

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        kept = self._kept(bottom[-1])
        for source, result, wanted in zip(bottom, top, propagate_down, strict=False):
            if wanted:
                dy, dx = result.diff, source.diff
                dx[kept] = dy.copy() if np.may_share_memory(dx, dy) else dy
                dx[~kept] = 0
        if propagate_down[-1]:
            bottom[-1].diff[...] = 0

    def _kept(self, selector: Blob) -> np.ndarray:
        return np.ones(selector.count, bool) if self._latest is None else self._latest
