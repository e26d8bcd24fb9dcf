"""Numbers in fewer bits. A convolution computes in the type that its input comes in."""

from collections.abc import Callable
from math import prod

from caffelite.ir.dtypes import FLOAT, INT8, INT16, UINT8, DType
from caffelite.ir.ops.assembly import Assemble, pad
from caffelite.ir.ops.leaves import Literal, constant, full
from caffelite.ir.ops.pointwise import Pointwise, affine, apply, maximum
from caffelite.ir.ops.pooling import Pool
from caffelite.ir.ops.views import ViewOp
from caffelite.ir.records import record
from caffelite.ir.tensor import Tensor


@record
class Narrow(Pointwise):
    """The nearest value of a narrow dtype, stored in that type."""

    dtype: DType

    def result_dtype(self, *inputs: Tensor) -> DType:
        return self.dtype

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        return inputs[0] if inputs[0].dtype == self.dtype else None


@record
class Dequantize(Pointwise):
    """Integers times the size of a step, which is the second input. That is what a quantised number stands for."""

    powers_of_two: bool
    """Whether the weights that it meets have such steps too."""
    error_diffusion: bool = False
    """Whether those weights are rounded by `diffused`, rather than each to the nearest step."""


def narrowed(x: Tensor, dtype: DType) -> Tensor:
    return x if dtype == FLOAT else Narrow(f"to {dtype.name}", dtype)(x)


def quantized(x: Tensor, dtype: DType, step: float, powers_of_two: bool, error_diffusion: bool = False) -> Tensor:
    if dtype == UINT8 and x.op == Pointwise("maximum") and x.inputs[1] is full((), 0):
        x = x.inputs[0]  # saturation rectifies it anyway
    integers = narrowed(x * constant(1 / step), dtype)
    return Dequantize("multiply", powers_of_two, error_diffusion)(integers, constant(step))


def widened(x: Tensor) -> Tensor:
    """The same numbers, as ordinary floats."""
    if isinstance(x.op, Dequantize):
        return apply("multiply", *x.inputs)
    return x if x.dtype == FLOAT else apply("copy", x)


def in_type_of_input(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weights: Tensor) -> Tensor:
    """The weights are rounded to the type that x comes in: for integers, in steps that suit each output channel."""
    if not isinstance(x.op, Dequantize):
        return product(x, narrowed(weights, _dtype_of_weights(x.dtype)))
    integers, step = x.inputs
    whole, steps = integer_weights(weights, _dtype_of_weights(integers.dtype), x.op)
    y = product(integers, whole)
    return affine(y, (steps * step).reshape(steps.count).aligned(1, y.ndim))


def _dtype_of_weights(of_input: DType) -> DType:
    """Integer weights are signed, whatever bytes they meet."""
    return INT8 if of_input.itemsize == 1 else of_input


def integer_weights(weights: Tensor, dtype: DType, scheme: Dequantize) -> tuple[Tensor, Tensor]:
    """Weights (outputs, ...) as signed integers, and the step of each output channel."""
    steps = maximum(abs(weights).max(range(1, weights.ndim)), 1e-30) / (2 ** (8 * dtype.itemsize - 1) - 1)
    if scheme.powers_of_two:
        steps = apply("binade", steps * (2 - 2**-22))  # the next one up
    return (diffused if scheme.error_diffusion else narrowed)(weights / steps, dtype), steps


def diffused(weights: Tensor, dtype: DType) -> Tensor:
    """Weights (outputs, channels, *taps) as integers, with each tap's rounding error carried over to the next tap.

    So the sum of every kernel is right to half a step. Neighbouring pixels are alike, and most of the error cancels.
    """
    taps = int(prod(weights.shape[2:]))
    if taps == 1:
        return narrowed(weights, dtype)

    def delayed(x: Tensor, by: int) -> Tensor:
        return pad(x[..., :-by], 2, [by], [taps])

    kernels = weights.reshape(*weights.shape[:2], taps)
    nearest = widened(narrowed(kernels, dtype))
    owed = kernels - nearest
    for level in range((taps - 1).bit_length()):  # a running sum, in an order that gives the same bits on any device
        owed = owed + delayed(owed, 2**level)
    paid = widened(narrowed(owed, INT16))
    return narrowed((nearest + paid - delayed(paid, 1)).reshape(*weights.shape), dtype)


def kept_quantized(y: Tensor) -> Tensor:
    """y, but made on the integers if it only picks from tensors that are quantised alike."""
    if not (isinstance(y.op, ViewOp | Assemble) or (isinstance(y.op, Pool) and not y.op.average)):
        return y
    parts = [x if isinstance(x.op, Literal) else kept_quantized(x) for x in y.inputs]
    kinds = {(x.op, x.inputs[0].dtype, x.inputs[1]) if isinstance(x.op, Dequantize) else None for x in parts}
    if len(kinds) > 1 or (kind := kinds.pop()) is None:
        return y
    steps, dtype, step = kind
    return steps(narrowed(y.op(*[x.inputs[0] for x in parts]), dtype), step)
