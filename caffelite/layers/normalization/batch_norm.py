"""Batch normalisation."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from caffelite.engine import (
    Blob,
    Shape,
    Tensor,
    affine,
    constant,
    current_graph,
    equal,
    full,
    sqrt,
    where,
    with_gradient,
)
from caffelite.errors import DefinitionError, FormatError, ShapeError
from caffelite.ir.ops.normalization import Moment, Standardize, moments, standardizing_gradient
from caffelite.layers.base import TEST
from caffelite.layers.extensible import Extensible
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.normalization import scale_first
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto import StoredBlob
from caffelite.proto.caffe_pb2 import BatchNormParameter, BNParameter, FillerParameter

_LEAST_SHARE = 2.0**-24  # of a batch in an average: a smaller one would be rounded away


def standardized(x: Tensor, axes: Sequence[int], spread: Callable[[Tensor], Tensor]) -> Tensor:
    """(x - mean) / spread(variance) along the axes."""
    mean, variance = moments(x, axes)
    scale = 1 / spread(variance)
    return with_gradient((x - mean) * scale, [x], lambda y, dy: [standardizing_gradient(y, dy, scale, axes)])


def _by_channel(x: Tensor, values: Tensor) -> Tensor:
    return values.reshape(values.count).aligned(min(1, x.ndim - 1), x.ndim)


def _by_stored(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    """Standardised by statistics that have no gradient."""
    scale = 1 / sqrt(variance + eps)
    scale, shift = _by_channel(x, scale), _by_channel(x, -mean * scale)
    return with_gradient(affine(x, scale, shift), [x], lambda _, dy: [dy * scale])


def _by_batch(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Standardised by its own statistics, with its mean and its biased variance."""
    return Standardize(eps)(x), Moment(eps, variance=False)(x), Moment(eps, variance=True)(x)


def _freeze(layer: OpLayer, numbers: range) -> None:
    """Keep solvers away from these blobs."""
    specs = layer.layer_param.param
    while len(specs) < numbers.stop:
        specs.add()
    for number in numbers:
        specs[number].lr_mult = 0


class BatchNorm(Extensible, type="BatchNorm", bottoms=1, tops=1):
    """y = (x - mean) / sqrt(variance + eps) in each channel, by the batch's statistics or by the stored ones.

    BVLC's three blobs are running sums of the means and of the variances, and the total weight of those sums.

    The forks' layer has five: the average mean, the average variance, a 1, a scale and a bias. It is meant if there is
    `scale_bias`, a filler or a fourth `param`, or once weights bring five blobs. Weights and `param` entries that have
    the scale and the bias first, as in DIGITS and Vitis AI, are put into this order. Statistics that come with a
    number other than 0 or 1 are sums, as in BVLC's layer.
    """

    param: BatchNormParameter
    keeps = Keeps(bottoms=ALL, parameters=slice(3), tops=ALL)
    narrows = "as an epilogue"

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        param, channels = self.param, shapes[0][1:2] or (1,)
        self._five_shapes = [channels, channels, (1,), channels, channels]
        self._total = Blob(1)
        """The total weight of the batches in the averages of the forks' layer."""
        self.carried = [self._total]
        self.after_loading()
        filled = param.HasField("scale_filler") or param.HasField("bias_filler")
        scaled = param.scale_bias or filled or len(self.layer_param.param) > 3 or len(self.blobs) == 5
        if scaled:
            scale_first.arrange_specs(self.layer_param)
            self.amend(self._five_shapes)
            for blob, stored in zip(self.blobs, self.arranged([StoredBlob(b.peek()) for b in self.blobs]), strict=True):
                blob.adopt(stored.data)
        _freeze(self, range(3))
        yield from map(Learned, self._five_shapes[:3])
        if scaled:
            yield from (Learned(channels, param.scale_filler), Learned(channels, param.bias_filler))

    def arranged(self, stored: Sequence[StoredBlob]) -> list[StoredBlob]:
        return scale_first.arrange_blobs(stored, self.layer_param) if len(stored) == 5 else list(stored)

    def shapes_for(self, offered: Sequence[Shape]) -> list[Shape]:
        return self._five_shapes if len(offered) == 5 else [blob.shape for blob in self.blobs]

    def amend(self, shapes: Sequence[Shape]) -> None:
        param = self.param
        param.eps = max(param.eps, 1e-5)  # NVCaffe's floor
        if not param.HasField("scale_filler"):
            param.scale_filler.value = 1
        self.carried = [self._total]

    def after_loading(self) -> None:
        """A caffemodel does not say how many batches its averages are of. They count as those of a long run."""
        self._set_total(1 / max(1 - self.param.moving_average_fraction, _LEAST_SHARE))

    def save_state(self) -> list[int]:
        return self._total.peek().astype(np.float64).view(np.uint64).tolist() if self._keeps_averages else []

    def load_state(self, state: Sequence[int]) -> None:
        if len(state) != len(self.save_state()):
            raise FormatError(f"the saved state {list(state)} is not that of a {self.type} layer")
        if state:
            self._set_total(np.array(state, np.uint64).view(np.float64).item())

    def skip(self, passes: int) -> None:
        if self._keeps_averages and passes and 0 <= (fraction := self.param.moving_average_fraction) < 1:
            self._set_total((1 - fraction**passes) / (1 - fraction))

    def value(self, x: Tensor, means: Tensor, variances: Tensor, weight: Tensor, *scale_bias: Tensor) -> Tensor:
        if not x.ndim or not means.shape == variances.shape == (x.shape[1:2] or (1,)):
            raise ShapeError(f"the statistics are for {means.count} channels")
        share = where(equal(weight, 0), 1 if scale_bias else 0, 1 / weight)
        if self.uses_stored:
            x = _by_stored(x, means * share, variances * share, self.param.eps)
        elif x.count:
            x, mean, variance = _by_batch(x, self.param.eps)
            samples = x.count // means.count
            unbiased = variance * (constant(samples) / constant(samples - 1)) if samples > 1 else variance
            batch = [mean.reshape(*means.shape), unbiased.reshape(*means.shape)]
            if scale_bias:
                self._add_to_averages([means * share, variances * share], weight, batch)
            else:
                self._add_to_sums([means, variances, weight], [*batch, full((1,), 1)])
        return affine(x, *(_by_channel(x, blob) for blob in scale_bias)) if scale_bias else x

    @property
    def uses_stored(self) -> bool:
        """Whether it goes by its stored statistics, and not by each batch's."""
        param = self.param
        if param.scale_bias and self.phase == TEST:  # NVCaffe goes by the phase, so its nets may say anything
            return True
        return param.use_global_stats if param.HasField("use_global_stats") else self.phase == TEST

    @property
    def _keeps_averages(self) -> bool:
        return len(self.blobs) == 5 and not self.uses_stored

    def _set_total(self, total: float) -> None:
        for blob in self.blobs:
            self._total.promote(blob.data_storage.dtype)
        self._total.assign(total)

    def _add_to_sums(self, sums: Sequence[Tensor], batch: Sequence[Tensor]) -> None:
        for blob, old, new in zip(self.blobs, sums, batch, strict=True):
            current_graph().write(blob, old * self.param.moving_average_fraction + new)

    def _add_to_averages(self, averages: Sequence[Tensor], weight: Tensor, batch: Sequence[Tensor]) -> None:
        """Each batch counts as it would in BVLC's sums, so that the averages are sound from the first one on."""
        graph = current_graph()
        total = where(equal(weight, 1), graph.read(self._total), weight) * self.param.moving_average_fraction + 1
        for blob, old, new in zip(self.blobs[:2], averages, batch, strict=True):
            graph.write(blob, old + (new - old) / total)
        graph.write(self.blobs[2], full((1,), 1))
        graph.write(self._total, total)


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
