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
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.base import TEST
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import BatchNormParameter, BNParameter, FillerParameter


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


def _by_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(values.count).aligned(min(1, x.ndim - 1), x.ndim)


def _by_stored(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    """Standardised by statistics that have no gradient."""
    scale = 1 / sqrt(variance + eps)
    scale, shift = _by_channel(x, scale), _by_channel(x, -mean * scale)
    return with_gradient(affine(x, scale, shift), [x], lambda _, dy: [dy * scale])


def _by_batch(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    return standardized(x, [axis for axis in range(x.ndim) if axis != 1], lambda variance: sqrt(variance + eps))


def _freeze(layer: OpLayer, numbers: range) -> None:
    """Keep solvers away from these blobs."""
    specs = layer.layer_param.param
    while len(specs) < numbers.stop:
        specs.add()
    for number in numbers:
        specs[number].lr_mult = 0


class BatchNorm(OpLayer, type="BatchNorm", bottoms=1, tops=1):
    """y = (x - mean) / sqrt(variance + eps) in each channel, by the batch's statistics or by the stored ones.

    The blobs are running sums of the means and of the variances, and the total weight of those sums. With
    `scale_bias`, a scale and a bias follow.
    """

    param: BatchNormParameter
    narrows = "as an epilogue"

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        param, channels = self.param, shapes[0][1:2] or (1,)
        _freeze(self, range(3))
        yield from map(Learned, [channels, channels, (1,)])
        if param.scale_bias or param.HasField("scale_filler") or param.HasField("bias_filler"):
            param.eps = max(param.eps, 1e-5)  # NVCaffe's floor
            yield Learned(channels, param.scale_filler if param.HasField("scale_filler") else FillerParameter(value=1))
            yield Learned(channels, param.bias_filler)

    def value(self, x: Tensor, means: Tensor, variances: Tensor, weight: Tensor, *scale_bias: Tensor) -> Tensor:
        y = self._standardized(x, means, variances, weight)
        return affine(y, *(_by_channel(x, blob) for blob in scale_bias)) if scale_bias else y

    def _standardized(self, x: Tensor, means: Tensor, variances: Tensor, weight: Tensor) -> Tensor:
        param = self.param
        if not x.ndim or {means.shape, variances.shape} != {x.shape[1:2] or (1,)}:
            raise ShapeError(f"the statistics are for {means.count} channels")
        if param.use_global_stats if param.HasField("use_global_stats") else self.phase == TEST:
            share = where(equal(weight, 0), 0, 1 / weight)
            return _by_stored(x, means * share, variances * share, param.eps)
        if not x.count:
            return x

        y, mean, variance = _by_batch(x, param.eps)
        samples = x.count // means.count
        unbiased = variance * constant(samples / (samples - 1) if samples > 1 else 1)
        news = mean.reshape(*means.shape), unbiased.reshape(*means.shape), full((1,), 1)
        for blob, old, new in zip(self.blobs[:3], (means, variances, weight), news, strict=True):
            current_graph().write(blob, old * param.moving_average_fraction + new)
        return y


class BN(OpLayer, type="BN", bottoms=1, tops=1):
    """Batch normalisation with its own scale and shift, which are the first two blobs.

    SegNet's uses the batch's statistics in either phase, or none with `bn_mode: INFERENCE`. PSPNet's has two more
    blobs, a running mean and variance, which it uses in TEST or if `frozen`.
    """

    param: BNParameter
    narrows = "as an epilogue"

    def parameters(self, *shapes: Shape) -> list[Learned]:
        param, shape = self.param, (1, *shapes[0][1:2], 1, 1)
        given = {field.name for field, _ in param.ListFields()}
        segnet = given & {"scale_filler", "shift_filler", "bn_mode"}
        if given == segnet and 4 not in (len(self.blobs), len(self.layer_param.param)):
            return [Learned(shape, param.scale_filler), Learned(shape, param.shift_filler)]
        if segnet:
            raise DefinitionError(f"SegNet's {', '.join(sorted(segnet))} cannot go with PSPNet's fields or four blobs")
        _freeze(self, range(0 if param.frozen else 2, 4))
        variance = FillerParameter(value=param.frozen)
        return [Learned(shape, f) for f in (param.slope_filler, param.bias_filler, FillerParameter(), variance)]

    def value(self, x: Tensor, scale: Tensor, shift: Tensor, *statistics: Tensor) -> Tensor:
        param = self.param
        if x.shape[1:2] != (scale.count,):
            raise ShapeError(f"the scale and shift are for {scale.count} channels")
        if statistics and (param.frozen or self.phase == TEST):
            x = _by_stored(x, statistics[0], statistics[1], param.eps)
        elif x.count and param.bn_mode == BNParameter.LEARN:
            x, *batch = _by_batch(x, param.eps if statistics else 1e-9)
            for blob, old, new in zip(self.blobs[2:], statistics, batch, strict=False):
                current_graph().write(blob, old * param.momentum + new.reshape(*old.shape) * (1 - param.momentum))
        return affine(x, _by_channel(x, scale), _by_channel(x, shift))
