"""Softmax and local response normalisation, which other back ends and formats know by name."""

from caffelite.ir.ops.assembly import slide
from caffelite.ir.ops.pointwise import exp, fma
from caffelite.ir.ops.reductions import Reduce
from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Tensor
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
