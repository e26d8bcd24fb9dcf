"""Operations that BVLC has no layer for, as the layers that it has. The rules are written in these."""

from collections.abc import Sequence
from itertools import chain, pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Shape
from caffelite.formats.plain.builder import Builder, NoRewrite

Weights = NDArray[Any]

_LARGEST_MATRIX = 1 << 24


def affine(net: Builder, x: str, scale: float = 1, shift: float = 0) -> str:
    """scale * x + shift."""
    if (scale, shift) == (1, 0):
        return x
    return net.add("Power", x, scale=None if scale == 1 else scale, shift=shift or None)


def weighted_sum(net: Builder, xs: Sequence[str], coefficients: Sequence[float] = ()) -> str:
    return net.add("Eltwise", *xs, operation="SUM", coeff=coefficients if set(coefficients) - {1} else None)


def product(net: Builder, x: str, gate: str) -> str:
    """x * gate, where the gate has x's leading axes and is repeated along those where its length is 1."""
    shape = net.shapes[x]
    sizes = (*net.shapes[gate], *[1] * (len(shape) - len(net.shapes[gate])))
    if sizes == shape:
        return net.add("Eltwise", x, reshaped(net, gate, shape), operation="PROD")
    rank = max((axis + 1 for axis, size in enumerate(sizes) if size > 1), default=1)
    gate = reshaped(net, gate, sizes[:rank])
    for axis in range(rank):
        if sizes[axis] != shape[axis]:
            gate = net.add("Tile", gate, axis=axis, tiles=shape[axis])
    return net.add("Eltwise", x, gate, operation="PROD") if rank == len(shape) else net.add("Scale", x, gate, axis=0)


def reshaped(net: Builder, x: str, shape: Shape) -> str:
    """The first axis takes what is left, so that it follows the batch size."""
    if shape == net.shapes[x]:
        return x
    if shape == (net.shapes[x][0], prod(net.shapes[x][1:])):
        return net.add("Flatten", x)
    return net.add("Reshape", x, shape={"dim": [-1, *shape[1:]]})


def per_axis(field: str, values: Sequence[int], default: int | None = None) -> dict[str, Any]:
    """A convolution's setting in its shortest spelling."""
    if set(values) <= {default}:
        return {}
    if len(set(values)) == 1:
        return {field: values[:1]}
    if len(values) == 2 and field != "dilation":
        stem = field.removesuffix("_size")
        return {f"{stem}_h": values[0], f"{stem}_w": values[1]}
    return {field: values}


def convolved(
    net: Builder,
    x: str,
    kernels: Weights,
    *,
    transposed: bool = False,
    group: int = 1,
    stride: Sequence[int] = (),
    pad: Sequence[int] = (),
    dilation: Sequence[int] = (),
) -> str:
    """A Convolution or a Deconvolution with these weights, which do not learn."""
    y = net.add(
        "Deconvolution" if transposed else "Convolution",
        x,
        weights=[kernels],
        num_output=kernels.shape[1] * group if transposed else len(kernels),
        bias_term=False,
        group=group if group > 1 else None,
        **per_axis("kernel_size", kernels.shape[2:]),
        **per_axis("stride", stride, 1),
        **per_axis("pad", pad, 0),
        **per_axis("dilation", dilation, 1),
    )
    net.freeze()
    return y


def filtered(net: Builder, x: str, kernel: Weights, **settings: Any) -> str:
    """Each channel convolved by itself with the one kernel."""
    channels = net.shapes[x][1]
    return convolved(net, x, np.broadcast_to(kernel, (channels, 1, *kernel.shape)), group=channels, **settings)


def identity(size: int) -> Weights:
    if size * size > _LARGEST_MATRIX:
        raise NoRewrite(f"it would take a matrix of {size} x {size} weights")
    return np.eye(size, dtype=np.float32)


def mixed(net: Builder, x: str, axis: int, matrix: Weights) -> str:
    """Element i along the axis becomes the sum of matrix[i, j] times element j. It is a 1 x 1 convolution."""
    shape = net.shapes[x]
    before, after = shape[:axis], shape[axis + 1 :]
    image = after if len(after) == 2 else (1, prod(after))
    y = convolved(net, reshaped(net, x, (prod(before), shape[axis], *image)), matrix[:, :, None, None])
    return reshaped(net, y, (*before, len(matrix), *after))


def pieces(net: Builder, x: str, axis: int, points: Sequence[int]) -> list[str]:
    """x cut along the axis at these rising points."""
    if not points:
        return [x]
    return net.add_many(len(points) + 1, "Slice", x, axis=axis, slice_point=points)


def extended(net: Builder, x: str, axis: int, before: int, after: int, mode: Any) -> str:
    """As `numpy.pad` along one axis, in a mode that copies: x is sliced, and some slices are joined more than once."""
    length = net.shapes[x][axis]
    if not before and not after:
        return x
    sources = np.pad(np.arange(length), (before, after), mode).tolist()
    jumps = [(last + 1, first) for last, first in pairwise([length - 1, *sources, 0]) if first != last + 1]
    starts = sorted({0, *chain(*jumps)} - {length})
    parts = dict(zip(starts, pieces(net, x, axis, starts[1:]), strict=True))
    return net.add("Concat", *(parts[source] for source in sources if source in parts), axis=axis)


def cropped(net: Builder, x: str, starts: Sequence[int], shape: Shape) -> str:
    """The block of this shape that begins at `starts`."""
    old = net.shapes[x]
    is_image = len(shape) == 4
    for axis in range(2 if is_image else len(shape)):
        points = sorted({starts[axis], starts[axis] + shape[axis]} - {0, old[axis]})
        x = pieces(net, x, axis, points)[1 if starts[axis] else 0]
    if not is_image or old[2:] == shape[2:]:
        return x
    # Crop takes its size from a second bottom. A pooling makes one that follows the input's size.
    kernel = [size - wanted + 1 for size, wanted in zip(old[2:], shape[2:], strict=True)]
    like = net.add("Pooling", x, pool="MAX", **pooling_setting("kernel_size", kernel))
    offsets = list(starts[2:])
    return net.add("Crop", x, like, axis=2, offset=offsets[:1] if len(set(offsets)) == 1 else offsets)


def pooling_setting(field: str, values: Sequence[int], default: int | None = None) -> dict[str, Any]:
    """As `per_axis`, for a Pooling's two axes."""
    return {name: int(np.ravel(value)[0]) for name, value in per_axis(field, values, default).items()}


def zero_padded(net: Builder, x: str, before: Sequence[int], after: Sequence[int]) -> str:
    """Zeros around the spatial axes, or a cut where a margin is negative.

    The convolution pads both sides alike, and the place of its one tap skips the surplus.
    """
    if not any([*before, *after]):
        return x
    pads = [max(first, last, 0) for first, last in zip(before, after, strict=True)]
    kernel = np.zeros([2 * pad - first - last + 1 for pad, first, last in zip(pads, before, after, strict=True)])
    kernel[tuple(pad - first for pad, first in zip(pads, before, strict=True))] = 1
    return filtered(net, x, kernel, pad=pads)


def subsampled(net: Builder, x: str, steps: Sequence[int]) -> str:
    """Every nth element along each spatial axis."""
    return filtered(net, x, np.ones([1] * len(steps)), stride=steps) if max(steps) > 1 else x
