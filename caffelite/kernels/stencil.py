"""Small 2-D windows over each channel by itself: pooling and depthwise convolution."""

from caffelite.jit import Launch, Target, Task, Vec, View, fma, least, vectors
from caffelite.kernels.blocks import Blocks, ceil_div, sweep
from caffelite.kernels.formula import Fusion
from caffelite.kernels.reductions import FOLDS
from caffelite.kernels.region import Region
from caffelite.kernels.window import Image, Window

MOST_TAPS = 49
"""The kernel unrolls its window."""


def stencil(
    fold: str,
    x: Region,
    outside: Region,
    weights: Region | None,
    windows: tuple[Window, Window],
    out: Fusion[Region],
    target: Target,
) -> Launch:
    """Fold each window of x, or sum it with `weights` (y, x, channel). Axes are (image, y, x, channel)."""
    images, height, width, channels = out.results[0].shape
    down, across = windows
    # Neighbouring outputs share inputs, and their chains of additions overlap. A run of them is made together.
    runs = range(1, min(width, max(2, 72 // (down.size * across.size)), target.registers // 4) + 1)
    run = min(runs, key=lambda run: ceil_div(width, run) * (run + 2))
    shape = images, height, ceil_div(width, run), channels
    blocks = Blocks.of(shape, effort=run * down.size * across.size / 2, granules=[target.lanes])
    image, taps = Image(x.view(), outside.view()), None if weights is None else weights.view()
    arguments = blocks, fold, windows, run, channels % target.lanes == 0, image, taps, out.each(Region.view)
    return Launch(_stencil, blocks.tasks, arguments)


def _stencil(
    task: Task,
    blocks: Blocks,
    fold: str,
    windows: tuple[Window, Window],
    run: int,
    whole: bool,
    image: Image,
    weights: View | None,
    out: Fusion[View],
) -> None:
    (down, across), (start, combine) = windows, FOLDS[fold]
    *outer, channels = blocks.spans(task)
    for n, y, number in sweep(outer):
        x = least(number * run, out.results[0].shape[2] - run)  # the last run of a row overlaps the one before
        columns = sorted({o * across.stride + j * across.dilation for o in range(run) for j in range(across.size)})
        pixels = [
            {
                c: image.pixel(
                    n, y * down.stride + (i * down.dilation - down.pad), x * across.stride + (c - across.pad)
                )
                for c in columns
            }
            for i in range(down.size)
        ]
        destinations = [out[n, y, x + o] for o in range(run)]
        for lanes in vectors(*channels, whole=whole):
            totals = [Vec.of(start)] * run
            for i, row in enumerate(pixels):
                cells = {column: pixel.load(lanes) for column, pixel in row.items()}
                for j in range(across.size):
                    terms = [cells[o * across.stride + j * across.dilation] for o in range(run)]
                    if weights is None:
                        totals = list(map(combine, totals, terms))
                    else:
                        weight = weights[i, j].load(lanes)
                        totals = [fma(term, weight, total) for term, total in zip(terms, totals, strict=True)]
            for destination, total in zip(destinations, totals, strict=True):
                destination.finish(lanes, total)
