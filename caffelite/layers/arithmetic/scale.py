"""Multiplying by a blob that is broadcast along the other axes."""

from collections.abc import Iterator

from caffelite.engine import Shape, Tensor, affine, canonical_axis
from caffelite.errors import ShapeError
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import FillerParameter, ScaleParameter


def operand_shape(shape: Shape, axis: int, num_axes: int) -> Shape:
    """The `num_axes` sizes from `axis` on, or all of them for -1."""
    axis = canonical_axis(axis, shape) if num_axes else 0
    if not -1 <= num_axes <= len(shape) - axis:
        raise ShapeError(f"num_axes {num_axes} from axis {axis} on is out of range for shape {shape}")
    return shape[axis:] if num_axes == -1 else shape[axis : axis + num_axes]


def aligned_with(x: Tensor, operand: Tensor, axis: int) -> Tensor:
    """The operand, ready to broadcast against x's axes from `axis` on."""
    if not operand.ndim:
        return operand
    axis = canonical_axis(axis, x.shape)
    if operand.shape != x.shape[axis : axis + operand.ndim]:
        raise ShapeError(f"shape {operand.shape} does not match {x.shape} from axis {axis} on")
    return operand.aligned(axis, x.ndim)


class Scale(OpLayer, type="Scale", bottoms=(1, 2), tops=1):
    """y = x * scale + bias. The scale is the second bottom, or else learned."""

    param: ScaleParameter
    narrows = "as an epilogue"

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        param = self.param
        shape = shapes[1] if len(shapes) > 1 else operand_shape(shapes[0], param.axis, param.num_axes)
        if len(shapes) == 1:
            yield Learned(shape, param.filler if param.HasField("filler") else FillerParameter(value=1))
        if param.bias_term:
            yield Learned(shape, param.bias_filler)

    def value(self, x: Tensor, *operands: Tensor) -> Tensor:
        return affine(x, *(aligned_with(x, operand, self.param.axis) for operand in operands))
