"""An int8 net in ONNX's QDQ form: float operators between QuantizeLinear and DequantizeLinear.

A runtime makes one integer kernel of an operator whose inputs are all dequantised and whose result is quantised.
"""

from dataclasses import dataclass

from caffelite.engine import Convolution, Tensor, TransposedConvolution, constant, maximum
from caffelite.formats.onnx.operator import node, stored_as
from caffelite.formats.onnx.windows import convolution
from caffelite.ir.dtypes import INT8, DType
from caffelite.ir.ops.convolution import swapped
from caffelite.ir.ops.leaves import Constant
from caffelite.ir.ops.narrowing import Dequantize, integer_weights
from caffelite.ir.ops.pointwise import apply
from caffelite.ir.ops.views import Reshape
from caffelite.ir.records import record
from caffelite.ir.tensor import Op
from caffelite.layers.op_layer import Rounding

_MOST_BIAS_STEPS = 2.0**30  # half of an int32, which leaves the other half to the sum
_LEAST_STEP = 1e-30


@record
class Rounded(Op):
    """The nearest multiple of `step` that the integer type holds, as a float."""

    dtype: DType
    step: float
    scheme: Dequantize
    """It says how the weights that meet these values are rounded."""

    def simplify(self, *inputs: Tensor) -> Tensor | None:
        return inputs[0] if inputs[0].op == self else None

    def is_learned(self, *inputs: Tensor) -> bool:
        return False  # the engine cannot evaluate it


@dataclass(frozen=True)
class Marking(Rounding):
    """Puts a `Rounded` wherever a layer's own rounding would go over to integers."""

    own: Rounding
    has_weights: bool

    def bottom(self, number: int, x: Tensor) -> Tensor:
        stored = self.own.bottom(number, x)
        if isinstance(stored.op, Dequantize) or not rounding_of(x):
            return _marked(x, stored)
        # The layer is in float. ONNX Runtime would round its weights unasked if it came right after a DequantizeLinear.
        return node("Max", x.shape, x, x) if self.has_weights else apply("copy", x)

    def top(self, number: int, y: Tensor) -> Tensor:
        return _marked(y, self.own.top(number, y))


def _marked(x: Tensor, stored: Tensor) -> Tensor:
    if not isinstance(stored.op, Dequantize):
        return x
    integers, step = stored.inputs
    assert isinstance(step.op, Constant)
    return Rounded(integers.dtype, step.op.doubles.item(), stored.op)(x)


def rounding_of(x: Tensor) -> Rounded | None:
    """How x's elements were rounded, if they were."""
    return rounding_of(x.inputs[0]) if isinstance(x.op, Reshape) else x.op if isinstance(x.op, Rounded) else None


def quantize_dequantize(op: Rounded, x: Tensor) -> Tensor:
    """Every value is a uint8 with a zero point, 128 if it is signed, which is what x86's integer kernels take."""
    settings = constant(op.step), stored_as("uint8", constant(op.dtype.bias))
    return node("DequantizeLinear", x.shape, node("QuantizeLinear", x.shape, x, *settings), *settings)


def integer_product(product: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """product * scale + shift, with int8 weights and an int32 bias. Both coefficients have a value for each channel.

    The weights are rounded before they are scaled, as the engine's are.
    """
    op, (x, weights) = product.op, product.inputs
    rounding = rounding_of(x)
    assert rounding
    assert isinstance(op, Convolution | TransposedConvolution)
    by_output = swapped(weights, op.groups) if isinstance(op, TransposedConvolution) else weights
    integers, own_steps = integer_weights(by_output, INT8, rounding.scheme)
    scaled_steps = own_steps.reshape(scale.count) * scale
    steps = maximum(abs(scaled_steps), maximum(abs(shift) / _MOST_BIAS_STEPS, _LEAST_STEP) / rounding.step)
    integers *= (scaled_steps / steps).aligned(0, weights.ndim)  # by 1 or -1, unless the bias dwarfs the weights

    if isinstance(op, Convolution) or not op.windows:
        op, weights = Convolution(op.windows, op.space, op.groups), _dequantized("int8", integers, steps)
    elif op.groups == 1 or weights.shape[:2] == (op.groups, 1):
        weights = _dequantized("int8", swapped(integers, op.groups), steps, axis=int(op.groups == 1))
    else:  # no one axis of these weights counts the output channels
        weights = swapped(_dequantized("int8", integers, steps), op.groups)
    bias_steps = steps * rounding.step
    return convolution(op, rounding(x), weights, _dequantized("int32", shift / bias_steps, bias_steps))


def _dequantized(dtype: str, integers: Tensor, steps: Tensor, axis: int = 0) -> Tensor:
    zeros = stored_as(dtype, steps - steps)  # not shared: ONNX Runtime may rewrite them along with the weights
    return node("DequantizeLinear", integers.shape, stored_as(dtype, integers), steps, zeros, axis=axis)
