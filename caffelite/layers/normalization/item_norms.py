"""Normalisation by each item's own statistics, which is the same in training and in testing."""

from collections.abc import Iterator

from caffelite.engine import Shape, Tensor, affine, canonical_axis, sqrt
from caffelite.errors import DefinitionError
from caffelite.layers.arithmetic.scale import aligned_with, operand_shape
from caffelite.layers.normalization.batch_norm import standardized
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import FillerParameter, GroupNormParameter, LayerNormParameter


def _scale_and_bias(shape: Shape) -> Iterator[Learned]:
    yield Learned(shape, FillerParameter(value=1))
    yield Learned(shape)


class LayerNorm(OpLayer, type="LayerNorm", bottoms=1, tops=1):
    """y = (x - mean) / sqrt(variance + eps) * scale + bias, over `num_axes` axes from `axis` on.

    By default that is over the channels of each pixel. The scale and the bias have the shape of those axes.
    """

    param: LayerNormParameter

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        if not (shape := operand_shape(shapes[0], self.param.axis, self.param.num_axes)):
            raise DefinitionError("num_axes must not be 0")
        if self.param.affine:
            yield from _scale_and_bias(shape)

    def value(self, x: Tensor, *learned: Tensor) -> Tensor:
        first = canonical_axis(self.param.axis, x.shape)
        axes = range(first, first + len(operand_shape(x.shape, first, self.param.num_axes)))
        y = standardized(x, axes, lambda variance: sqrt(variance + self.param.eps))
        return affine(y, *(aligned_with(y, operand, first) for operand in learned)) if learned else y


class GroupNorm(OpLayer, type="GroupNorm", bottoms=1, tops=1):
    """y = (x - mean) / sqrt(variance + eps) * scale + bias, over each of `group` runs of an item's channels.

    Each channel has a scale and a bias. With a group for each channel, this is instance normalisation.
    """

    param: GroupNormParameter

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        if self.param.affine:
            yield from _scale_and_bias(operand_shape(shapes[0], 1, 1))

    def value(self, x: Tensor, *learned: Tensor) -> Tensor:
        groups = self.param.group
        if x.ndim < 2 or not groups or x.shape[1] % groups:
            raise DefinitionError(f"group {groups} must divide the channels of shape {x.shape}")
        batch, channels, *space = x.shape
        grouped = x.reshape(batch, groups, channels // groups, *space)
        y = standardized(grouped, range(2, grouped.ndim), lambda variance: sqrt(variance + self.param.eps))
        y = y.reshape(*x.shape)
        return affine(y, *(aligned_with(y, operand, 1) for operand in learned)) if learned else y
