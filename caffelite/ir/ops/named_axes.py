"""Reshaping and transposing by the names of axes, in the notation of einops."""

import re
from functools import cache
from math import prod

from caffelite.errors import ShapeError
from caffelite.ir.sizes import exact_quotient
from caffelite.ir.tensor import Tensor


def rearrange(x: Tensor, pattern: str, **sizes: int) -> Tensor:
    """`rearrange(x, "n (c a) h w -> n c (h a) w", a=2)` splits the axes on the left, and joins them as on the right.

    Parentheses make one axis of several, the first outermost. `sizes` must give all but one of those on the left.
    """
    left, right = _sides(pattern)
    if len(left) != x.ndim:
        raise ShapeError(f"shape {x.shape} does not have the axes of '{pattern}'")
    for names, size in zip(left, x.shape, strict=True):
        unknown, known = [name for name in names if name not in sizes], prod(sizes.get(name, 1) for name in names)
        rest = exact_quotient(size, known)
        if rest is None or len(unknown) > 1 or (not unknown and rest != 1):
            raise ShapeError(f"an axis of length {size} cannot be split into ({' '.join(names)}) with {sizes}")
        sizes |= dict.fromkeys(unknown, rest)
    old, new = ([name for names in side for name in names] for side in (left, right))
    moved = x.reshape(*(sizes[name] for name in old)).transpose(*map(old.index, new))
    return moved.reshape(*(prod(sizes[name] for name in names) for names in right))


@cache
def _sides(pattern: str) -> list[list[list[str]]]:
    sides = [[axis.strip("()").split() for axis in re.findall(r"\(.*?\)|\w+", side)] for side in pattern.split("->")]
    names = [sorted(name for axis in side for name in axis) for side in sides]
    if len(sides) != 2 or names[0] != names[1] or len(set(names[0])) != len(names[0]):
        raise ValueError(f"'{pattern}' must have each name once on either side of a '->'")
    return sides
