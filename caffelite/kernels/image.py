"""Images that a window may hang over the edge of."""

from caffelite.ir.records import record
from caffelite.jit import Bundle, Index, Int, View


@record
class Image(Bundle):
    pixels: View
    """Axes: image, y, x, channel."""
    outside: View
    """The one pixel that lies everywhere beyond the edges."""

    def pixel(self, n: Index, y: Index, x: Index) -> View:
        _, height, width, *_ = self.pixels.shape
        return self.pixels[n, y, x].only_if(Int.of(y).within(height) & Int.of(x).within(width), self.outside)
