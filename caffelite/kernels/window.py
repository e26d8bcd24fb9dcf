"""The geometry of a sliding window, and images that a window may hang over the edge of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from caffelite.jit import Bundle, Index, Int, View


class Window(NamedTuple):
    """How a window slides along one axis: tap t of output o is at o * stride + t * dilation - pad."""

    size: int
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    """Cells before the input. Those after it follow from the number of outputs."""

    @property
    def extent(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def reach(self, outputs: int) -> int:
        """How many cells this many outputs span, padding included."""
        return (outputs - 1) * self.stride + self.extent


@dataclass(frozen=True)
class Image(Bundle):
    pixels: View
    """Axes: image, y, x, channel."""
    outside: View
    """The one pixel that lies everywhere beyond the edges."""

    def pixel(self, n: Index, y: Index, x: Index) -> View:
        _, height, width, *_ = self.pixels.shape
        return self.pixels[n, y, x].only_if(Int.of(y).within(height) & Int.of(x).within(width), self.outside)
