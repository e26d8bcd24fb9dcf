"""Batch normalisation."""

from collections.abc import Callable, Iterator, Sequence

from caffelite.engine import (
    Shape,
    Tensor,
    affine,
    constant,
    current_graph,
    equal,
    full,
    maximum,
    sqrt,
    where,
    with_gradient,
)
from caffelite.errors import ShapeError
from caffelite.layers.base import TEST
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import BatchNormParameter


def standardized(x: Tensor, axes: Sequence[int], spread: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / spread(variance) along the axes, with that mean and that biased variance."""
    # Both sums take one sweep. They are measured from the mean of one line through x, so that they do not cancel.
    line = x
    for axis in axes[:-1]:
        line = line.along(axis, x.shape[axis] // 2, x.shape[axis] // 2 + 1)
    guess = line.mean(axes)
    offset = (x - guess).mean(axes)
    mean, variance = guess + offset, maximum(((x - guess) * (x - guess)).mean(axes) - offset * offset, 0)
    scale = 1 / spread(variance)
    y = with_gradient((x - mean) * scale, [x], lambda y, dy: [(dy - dy.mean(axes) - y * (dy * y).mean(axes)) * scale])
    return y, mean, variance


class BatchNorm(OpLayer, type="BatchNorm", bottoms=1, tops=1):
    """y = (x - mean) / sqrt(variance + eps) in each channel, by the batch's statistics or by the stored ones.

    The blobs are running sums of the means and of the variances, and the total weight of those sums.
    """

    param: BatchNormParameter

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        specs = self.layer_param.param
        for number, shape in enumerate([shapes[0][1:2] or (1,)] * 2 + [(1,)]):
            (specs[number] if number < len(specs) else specs.add()).lr_mult = 0  # no solver may touch statistics
            yield Learned(shape)

    def value(self, x: Tensor, means: Tensor, variances: Tensor, weight: Tensor) -> Tensor:
        param = self.param
        if not x.ndim or {means.shape, variances.shape} != {x.shape[1:2] or (1,)}:
            raise ShapeError(f"the statistics are for {means.count} channels")
        if param.use_global_stats if param.HasField("use_global_stats") else self.phase == TEST:
            share = where(equal(weight, 0), 0, 1 / weight)
            scale = 1 / sqrt(variances * share + param.eps)
            scale, shift = (c.aligned(min(1, x.ndim - 1), x.ndim) for c in (scale, -means * share * scale))
            return with_gradient(affine(x, scale, shift), [x], lambda _, dy: [dy * scale])  # none for the statistics
        if not x.count:
            return x

        axes = [axis for axis in range(x.ndim) if axis != 1]
        y, mean, variance = standardized(x, axes, lambda variance: sqrt(variance + param.eps))
        samples = x.count // means.count
        unbiased = variance * constant(samples / (samples - 1) if samples > 1 else 1)
        news = mean.reshape(*means.shape), unbiased.reshape(*means.shape), full((1,), 1)
        for blob, old, new in zip(self.blobs, (means, variances, weight), news, strict=True):
            current_graph().write(blob, old * param.moving_average_fraction + new)
        return y
