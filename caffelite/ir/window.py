"""The geometry of a sliding window."""

from typing import NamedTuple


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
