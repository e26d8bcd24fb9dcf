"""Laying out the operands of products.

Packing weights is graph like any other: it is done once if they stay, and in each pass if they learn.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from caffelite.engine.cpu.primitives import Copy, Product
from caffelite.ir.ops.assembly import Slice, Slide, pad, slide
from caffelite.ir.ops.leaves import constant
from caffelite.ir.ops.named_axes import rearrange
from caffelite.ir.ops.narrowing import narrowed
from caffelite.ir.ops.views import ViewOp
from caffelite.ir.sizes import ceil_div
from caffelite.ir.tensor import Shape, Tensor, channels_last, plain
from caffelite.ir.window import Window
from caffelite.kernels.machine import Machine
from caffelite.kernels.tile import best_tile
from caffelite.kernels.toom_cook import Filtering

FEW_CHANNELS = 8
"""With fewer channels than this, as in a photo, a pixel is too short a run and the planes are read where they lie."""


def pixelwise(x: Tensor) -> Tensor:
    """x with each pixel's channels next to each other."""
    order = channels_last(x.ndim)
    whole = x.inputs[0] if isinstance(x.op, Slice) and x.op.ranges[1].step == 1 else x
    return x if whole.order == order and not isinstance(whole.op, ViewOp) else Copy(order)(x)


def dense(x: Tensor) -> Tensor:
    return Copy(plain(x.ndim))(x)


def windows_of(x: Tensor, windows: Sequence[Window], space: Shape, groups: int) -> tuple[Tensor, list[int]]:
    """x as (image, group, channel, *space, *taps), and a kernel's axes (1 and up) in the order that they lie in x."""
    # Windows with a stride and no pad end inside x. It takes a guard to know that of every size, and spares a copy.
    axes = zip(windows, space, x.shape[2:], strict=True)
    inside = all(w.stride > 1 and not w.pad and w.reach(count) <= size for w, count, size in axes)
    taps = Slide(2, tuple(windows), space)(x) if inside else slide(x, windows, space)
    patches = taps.reshape(x.shape[0], groups, x.shape[1] // groups, *taps.shape[2:])
    spatial = list(range(2, x.ndim))
    return patches, [1, *spatial] if x.shape[1] < FEW_CHANNELS else [*spatial, 1]


def as_panels(b: Tensor, batch_rank: int, width: int) -> Tensor:
    """b (*batch, *depth, columns) as (batch, panel, depth, width)."""
    *outer, columns = b.shape
    count = ceil_div(columns, width)
    split = pad(b, len(outer), [0], [count * width]).reshape(*outer, count, width)
    packed = dense(split.transpose(*range(batch_rank), len(outer), *range(batch_rank, len(outer)), len(outer) + 1))
    return packed.reshape(prod(outer[:batch_rank]), count, prod(outer[batch_rank:]), width)


@cache
def filter_matrix(filtering: Filtering) -> Tensor:
    return constant(filtering.filter_matrix())


def contract(machine: Machine, a: Tensor, b: Tensor, batch_rank: int) -> Tensor:
    """a (*batch, *rows, *depth) times b (*batch, *depth, columns), as in `Product`."""
    columns = b.shape[-1]
    panels = as_panels(b, batch_rank, best_tile(prod(b.shape[batch_rank:-1]), columns, machine).width)
    return Product(batch_rank, b.ndim - batch_rank - 1, columns)(a, panels)


def contract_groups(machine: Machine, a: Tensor, b: Tensor, group: int) -> Tensor:
    """As `contract` with one batch axis, for narrow numbers that an instruction takes a `group` of depth at a time."""
    _, *depth, columns = b.shape
    panels = as_panels(b, 1, best_tile(prod(depth) // group, columns, machine).width)
    words = rearrange(panels, "batch panel (word n) width -> batch panel word width n", n=group)
    return Product(1, len(depth), columns)(a, dense(words))


def outside(x: Tensor, value: float) -> Tensor:
    """A pixel to stand beyond the edges of x."""
    return narrowed(constant(np.full(x.shape[1], value)), x.dtype)
