"""What a layer's gradient takes from the forward pass, whatever has been written to the blobs since.

Many of Caffe's layers keep something of their own for the backward pass, such as a difference or the places of the
maxima. Here a layer keeps the data that this comes from, in hidden blobs that cost nothing until they are read.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from caffelite.engine import Blob

T = TypeVar("T")

ALL, _NONE = slice(None), slice(0)


class Keeps(NamedTuple):
    """Whose data a layer keeps."""

    bottoms: slice = _NONE
    parameters: slice = _NONE
    tops: slice = _NONE
    only_derived: bool = False
    """Whether it serves only for intermediate values. The gradient takes the blobs themselves, but for labels, anew."""


class Kept:
    """One layer's hidden blobs. Each method takes three sequences: for the bottoms, the parameters and the tops."""

    def __init__(self, keeps: Keeps, *groups: Sequence[Blob]) -> None:
        parts = keeps.bottoms, keeps.parameters, keeps.tops
        self._blobs = [{n: Blob() for n in range(len(group))[part]} for group, part in zip(groups, parts, strict=True)]

    def beside(self, *groups: Sequence[T]) -> Iterator[tuple[T, Blob]]:
        """Each item that is kept, with its hidden blob."""
        for group, blobs in zip(groups, self._blobs, strict=True):
            yield from ((group[number], blob) for number, blob in blobs.items())

    def instead_of(self, *groups: Sequence[Blob]) -> list[Blob]:
        """All of these blobs in a row, with the hidden one in place of each that is kept."""
        pairs = zip(groups, self._blobs, strict=True)
        return [blobs.get(number, blob) for group, blobs in pairs for number, blob in enumerate(group)]
