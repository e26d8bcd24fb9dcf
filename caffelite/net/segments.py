"""Cutting partial passes into segments that they have in common.

A script that calls `forward(end=k)` for every layer k would otherwise have a number of layers traced that is quadratic
in the net's depth. The cuts depend on nothing but a pass's first and last layer, so that no result depends on history.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise

from caffelite.engine import Blob
from caffelite.net.site import Site, Version

_RADIX = 12


class Segments:
    """Between two possible cuts lies a unit. A segment is 1, 12, 144... units from a multiple of its length."""

    def __init__(self, sites: Sequence[Site], *, cut: bool) -> None:
        """Without `cut`, every pass is one segment."""
        self._sites = sites
        self._cuts = [number for number, site in enumerate(sites) if cut and _starts_afresh(site)]

    def of(self, first: int, last: int | None) -> list[range]:
        """The numbers of the layers in each segment of the pass from `first` to `last`."""
        layers = range(len(self._sites))[first : None if last is None else last + 1]
        if len(layers) in (0, len(self._sites)):
            return [layers]
        unit, end = bisect_left(self._cuts, layers.start), bisect_right(self._cuts, layers.stop) - 1
        edges = {layers.start, layers.stop}
        while unit <= end:
            edges.add(self._cuts[unit])
            length = 1
            while unit % (length * _RADIX) == 0 and unit + length * _RADIX <= end:
                length *= _RADIX
            unit += length
        return [range(start, stop) for start, stop in pairwise(sorted(edges))]

    def versions(self, segment: range) -> list[Version]:
        return [version for n in segment for version in (*self._sites[n].bottoms, *self._sites[n].tops)]

    def outputs(self, segment: range) -> list[Blob]:
        """The blobs that a segment writes and does not read. Later layers want their data."""
        read = {version for n in segment for version in self._sites[n].bottoms}
        return [version.blob for n in segment for version in self._sites[n].tops if version not in read]

    def inputs(self, segment: range) -> list[Blob]:
        """The blobs that a segment takes from earlier layers, which want their diffs."""
        written = {version for n in segment for version in self._sites[n].tops}
        return [version.blob for n in segment for version in self._sites[n].bottoms if version not in written]


def _starts_afresh(site: Site) -> bool:
    """Whether the layer has a matrix, or filters of more than one pixel. Nothing fuses into these: a cut is free."""
    return any(len(blob.shape) > 1 and blob.shape[2:] != (1, 1) for blob in site.layer.blobs[:1])
