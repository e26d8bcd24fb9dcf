"""Convolutions as Winograd's algorithm takes them: at stride 1, with each block of a stride's size as one pixel."""

from collections.abc import Sequence
from math import prod

from caffelite.engine.cpu.packing import FEW_CHANNELS, dense, pixelwise
from caffelite.ir.ops.assembly import pad
from caffelite.ir.ops.named_axes import rearrange
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Shape, Tensor
from caffelite.ir.window import Window
from caffelite.kernels.costs import Costs
from caffelite.kernels.toom_cook import Filtering
from caffelite.kernels.winograd import Problem


def winograd_problems(
    windows: Sequence[Window], shape: Shape, groups: int, channels: int, columns: int
) -> list[Problem]:
    """Every candidate for a convolution with a result of this batch and space."""
    taps, channels = [ceil_div(window.size, window.stride) for window in windows], channels * _phases(windows)
    gapless = all(window.dilation == 1 and window.stride <= window.size for window in windows)
    if len(taps) != 2 or prod(taps) == 1 or channels < FEW_CHANNELS or not gapless:
        return []
    kernel = windows[0], windows[1]
    return [Problem(*pair, kernel, shape, groups, channels, columns) for pair in Filtering.choices(*taps)]


def folding_cycles(problem: Problem, costs: Costs) -> float:
    floats = prod(problem.shape) * problem.channels * problem.groups
    return costs.folding * floats if _phases(problem.windows) > 1 else 0


def unfolding_cycles(problem: Problem, costs: Costs) -> float:
    floats = problem.groups * problem.columns * problem.channels * problem.taps
    return costs.unfolding * floats if _phases(problem.windows) > 1 else 0


def unstrided(x: Tensor, problem: Problem) -> tuple[Tensor, tuple[int, int]]:
    """The problem's input, and the padding that is left for its kernel to add."""
    windows, (_, height, width) = problem.windows, problem.shape
    pads = windows[0].pad, windows[1].pad
    if _phases(windows) == 1:
        return pixelwise(x), pads
    sizes = height + problem.down.taps - 1, width + problem.across.taps - 1
    return folded(x, windows, pads, sizes, problem.groups), (0, 0)


def folded(
    x: Tensor, windows: Sequence[Window], before: Sequence[int], sizes: Sequence[int], groups: int = 1
) -> Tensor:
    """Images or filters with that padding `before` them, as this many blocks.

    A block's channels are (group, column, row, channel), which is a quick copy from planes and from pixels alike.
    """
    if _phases(windows) == 1:
        return x
    (a, b), (height, width) = (window.stride for window in windows), sizes
    padded = pad(x, 2, before, [height * a, width * b])
    blocks = dense(rearrange(padded, "n (g c) (h a) (w b) -> n h w g b a c", g=groups, a=a, b=b))
    return pixelwise(rearrange(blocks, "n h w g b a c -> n (g b a c) h w"))


def unfolded(filters: Tensor, windows: Sequence[Window]) -> Tensor:
    """The filters that `folded` would make these of."""
    down, across = windows
    whole = rearrange(filters, "k (b a c) h w -> k c (h a) (w b)", a=down.stride, b=across.stride)
    return dense(whole[:, :, : down.size, : across.size])


def _phases(windows: Sequence[Window]) -> int:
    return prod(window.stride for window in windows)
