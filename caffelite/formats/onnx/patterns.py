"""Groups of ops that are one operator in ONNX. Runtimes have their fast kernels for these forms."""

from collections.abc import Mapping

from caffelite.engine import Convolution, Tensor, TransposedConvolution, full
from caffelite.formats.onnx.operator import node
from caffelite.formats.onnx.quantization import integer_product, rounding_of
from caffelite.formats.onnx.windows import convolution
from caffelite.ir.ops.convolution import swapped
from caffelite.ir.ops.leaves import Literal
from caffelite.ir.ops.pointwise import Affine, Pointwise


def recognise(y: Tensor, readers: Mapping[Tensor, int]) -> Tensor:
    """y as one operator if it is the end of such a group, and otherwise y itself."""
    match y:
        case Tensor(learned=True):
            return y
        case Tensor(op=Convolution() | TransposedConvolution(), inputs=(x, _)) if rounding_of(x):
            return _folded(y, y, full((), 1), full((), 0))
        case Tensor(op=Affine(), inputs=(x, scale, shift)) if readers[x] == 1:
            return _folded(y, x, scale, shift)
        case Tensor(op=Pointwise("maximum"), inputs=(x, Tensor(op=Literal((), 0)))):
            return node("Relu", y.shape, x)
        case Tensor(
            op=Pointwise("minimum"),
            inputs=(
                Tensor(op=Pointwise("maximum"), inputs=(x, Tensor(op=Literal(())) as low)),
                Tensor(op=Literal(())) as high,
            ),
        ):
            return node("Clip", y.shape, x, low, high)
        case Tensor(
            op=Pointwise("where"),
            inputs=(
                Tensor(op=Pointwise("less"), inputs=(Tensor(op=Literal((), 0)), tested)),
                x,
                Tensor(op=Pointwise("multiply"), inputs=(Tensor(op=Literal((), slope)), scaled)),
            ),
        ) if tested is x is scaled:
            return node("LeakyRelu", y.shape, x, alpha=slope)
    return y


def _folded(y: Tensor, product: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """y = product * scale + shift as a convolution with scaled weights and a bias, where it is one."""
    op = product.op
    if not isinstance(op, Convolution | TransposedConvolution):
        return y
    (x, weights), outputs = product.inputs, product.shape[1]
    per_channel = (1, outputs, *[1] * len(op.windows))
    if not weights.learned or not all(c.learned and c.shape in ((), per_channel) for c in (scale, shift)):
        return y
    scale, shift = (c.broadcast(per_channel).reshape(outputs) for c in (scale, shift))
    if rounding_of(x):
        return integer_product(product, scale, shift)
    if isinstance(op, Convolution):
        return convolution(op, x, weights * scale.aligned(0, weights.ndim), shift)
    return convolution(op, x, swapped(swapped(weights, op.groups) * scale.aligned(0, weights.ndim), op.groups), shift)
