"""Convolution and pooling in ONNX's terms."""

from collections.abc import Sequence
from dataclasses import replace

from caffelite.engine import Convolution, Pool, Shape, Tensor, TransposedConvolution, Window, pad
from caffelite.errors import ShapeError
from caffelite.formats.onnx.operator import Attribute, node
from caffelite.ir.sizes import same


def convolution(op: Convolution | TransposedConvolution, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor:
    shape, transposed = op.result_shape(x, weights), isinstance(op, TransposedConvolution)
    if not op.windows and op.groups == 1:
        return node("Gemm", shape, x, weights, *bias, transB=int(not transposed))
    if not op.windows:
        x, weights = x.reshape(*x.shape, 1), weights.reshape(*weights.shape, 1)
        return convolution(type(op)((Window(1),), (1,), op.groups), x, weights, *bias).reshape(*shape)

    if not transposed and all(w.size == 1 for w in op.windows) and any(w.pad for w in op.windows):
        # OpenCV 5 gives zeros for such a convolution at some sizes, so make the padding real.
        pads, windows = [w.pad for w in op.windows], tuple(w._replace(pad=0) for w in op.windows)
        padded = pad(x, 2, pads, [size + 2 * cells for size, cells in zip(x.shape[2:], pads, strict=True)])
        return convolution(replace(op, windows=windows), padded, weights, *bias)

    settings: dict[str, Attribute] = {"group": op.groups, "dilations": tuple(w.dilation for w in op.windows)}
    if not transposed:
        after = [w.pad for w in op.windows]
        for axis, (w, cells) in enumerate(zip(op.windows, _beyond(op.windows, op.space, x.shape), strict=True)):
            if not w.pad - w.stride < cells <= w.pad:  # that pad would give another number of outputs
                after[axis] = max(cells, 0)
        return node("Conv", shape, x, weights, *bias, **_geometry(op.windows, after), **settings)
    beyond = _beyond(op.windows, x.shape[2:], shape)
    settings["output_padding"] = tuple(max(-cells, 0) for cells in beyond)
    after = [max(cells, 0) for cells in beyond]
    return node("ConvTranspose", shape, x, weights, *bias, **_geometry(op.windows, after), **settings)


def pooling(op: Pool, x: Tensor) -> Tensor | None:
    """None where no pooling of ONNX has these windows."""
    shape, space, kind = op.result_shape(x), x.shape[2:], "AveragePool" if op.average else "MaxPool"
    if all(same(w.size, size) for w, size in zip(op.windows, space, strict=True)) and not _is_padded(op):
        return node(f"Global{kind}", shape, x)
    beyond = _beyond(op.windows, op.space, x.shape)
    if any(cells >= w.size or w.dilation > 1 for w, cells in zip(op.windows, beyond, strict=True)):
        return None

    overhangs = [cells - after for cells, after in zip(beyond, op.pads_after, strict=True)]
    rounds_up = any(o > 0 for o in overhangs)
    if not all(0 <= (o if rounds_up else -o) < w.stride for w, o in zip(op.windows, overhangs, strict=True)):
        # No one rounding gives the size on every axis, so pad just as far as the windows go.
        return None if op.average else node(kind, shape, x, **_geometry(op.windows, [max(n, 0) for n in beyond]))
    return _rounded(op, x, rounds_up=rounds_up)


def pooling_of_any_size(op: Pool, x: Tensor, *, rounds_up: bool) -> Tensor:
    """Pooling that rounds as Caffe's does, whatever the size of x."""
    rounds_up = rounds_up and any(w.stride > 1 for w in op.windows)
    reaches = [after + w.stride - 1 for w, after in zip(op.windows, op.pads_after, strict=True)]
    if not rounds_up or all(cells < w.size for w, cells in zip(op.windows, reaches, strict=True)):
        return _rounded(op, x, rounds_up=rounds_up)
    if op.average or not _is_padded(op):
        raise ShapeError("at some sizes its last window lies outside the input")
    after = [min(cells, w.size - 1) for w, cells in zip(op.windows, reaches, strict=True)]  # Caffe drops that window
    return node("MaxPool", op.result_shape(x), x, **_geometry(op.windows, after))


def _is_padded(op: Pool) -> bool:
    return any(w.pad for w in op.windows) or any(op.pads_after)


def _rounded(op: Pool, x: Tensor, *, rounds_up: bool) -> Tensor:
    shape, space, kind = op.result_shape(x), x.shape[2:], "AveragePool" if op.average else "MaxPool"
    if op.average and rounds_up and _is_padded(op):
        # Runtimes disagree on the divisor of a window that hangs over the padding, so make the padding real.
        sizes = [w.pad + size + after for w, size, after in zip(op.windows, space, op.pads_after, strict=True)]
        geometry = _geometry([w._replace(pad=0) for w in op.windows], [0] * len(space))
        return node(kind, shape, pad(x, 2, [w.pad for w in op.windows], sizes), **geometry, ceil_mode=1)
    divisor = {"count_include_pad": int(_is_padded(op))} if op.average else {}
    return node(kind, shape, x, **_geometry(op.windows, op.pads_after), ceil_mode=int(rounds_up), **divisor)


def _beyond(windows: Sequence[Window], outputs: Shape, image: Shape) -> list[int]:
    """How far the last window reaches past the end of each of the image's spatial axes."""
    return [w.reach(count) - w.pad - size for w, count, size in zip(windows, outputs, image[2:], strict=True)]


def _geometry(windows: Sequence[Window], pads_after: Sequence[int]) -> dict[str, Attribute]:
    sizes, strides, _, pads = zip(*windows, strict=True)
    return {"kernel_shape": sizes, "strides": strides, "pads": (*pads, *pads_after)}
