"""Softmax, local response normalisation and batch normalisation, which other back ends and formats know by name."""

from collections.abc import Sequence

from caffelite.ir.ops.assembly import slide
from caffelite.ir.ops.pointwise import exp, fma, maximum, sqrt
from caffelite.ir.ops.reductions import Reduce
from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Shape, Tensor
from caffelite.ir.window import Window


@record
class Softmax(Op):
    axis: int

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        powers = exp(x - x.max([self.axis]))
        return powers / powers.sum([self.axis])

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [y * (dy - (y * dy).sum([self.axis]))]


@record
class NearbySum(Op):
    """For each element, the sum over the `size` nearest channels of x or of x²."""

    size: int
    squared: bool

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        taps = slide(x * x if self.squared else x, [Window(self.size, pad=self.size // 2)], x.shape[1:2], axis=1)
        return Reduce("sum", (x.ndim,), short=True)(taps).reshape(*x.shape)


@record
class ChannelNorm(Op):
    """y = x (k + alpha / size * the sum of x² over the `size` nearest channels) ^ -beta."""

    size: int
    alpha: float
    beta: float
    k: float

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return x * self._base(x) ** -self.beta

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        (x,) = inputs
        base = self._base(x)
        spread = NearbySum(self.size, squared=False)(dy * y / base)
        return [dy * base**-self.beta - 2 * self.alpha * self.beta / self.size * spread * x]

    def _base(self, x: Tensor) -> Tensor:
        return fma(NearbySum(self.size, squared=True)(x), self.alpha / self.size, self.k)


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance along the axes."""
    # Both sums take one sweep. They are measured from the mean of one line through x, so that they do not cancel.
    line = x
    for axis in axes[:-1]:
        line = line.along(axis, x.shape[axis] // 2, x.shape[axis] // 2 + 1)
    guess = line.mean(axes)
    offset = (x - guess).mean(axes)
    return guess + offset, maximum(((x - guess) * (x - guess)).mean(axes) - offset * offset, 0)


def standardizing_gradient(y: Tensor, dy: Tensor, scale: Tensor, axes: Sequence[int]) -> Tensor:
    """That of x, where y = (x - mean) * scale has a mean of 0 and a variance of 1 along the axes."""
    return (dy - dy.mean(axes) - y * (dy * y).mean(axes)) * scale


@record
class ByBatch(Op):
    """An op that goes by the statistics of each channel of its first input. Those of a vector are its own."""

    eps: float

    def _axes(self, x: Tensor) -> list[int]:
        return [axis for axis in range(x.ndim) if axis != 1]

    def _scale(self, x: Tensor) -> Tensor:
        _, variance = moments(x, self._axes(x))
        return 1 / sqrt(variance + self.eps)


@record
class Moment(ByBatch):
    """Each channel's mean, or its biased variance. `eps` tells which Standardize shares its work."""

    variance: bool

    def result_shape(self, *inputs: Tensor) -> Shape:
        return tuple([size if axis == 1 else 1 for axis, size in enumerate(inputs[0].shape)])

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        mean, variance = moments(x, self._axes(x))
        return variance if self.variance else mean


@record
class Standardize(ByBatch):
    """y = (x - mean) / sqrt(variance + eps)."""

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        mean, _ = moments(x, self._axes(x))
        return (x - mean) * self._scale(x)

    def gradient(self, y: Tensor, dy: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [StandardizeGradient(self.eps)(*inputs, y, dy)]


@record
class StandardizeGradient(ByBatch):
    """The gradient of Standardize's input, from that input x, its result y and dy."""

    def decompose(self, *inputs: Tensor) -> Tensor:
        x, y, dy = inputs
        return standardizing_gradient(y, dy, self._scale(x), self._axes(x))
