"""Finding the groups of lowered ops for which PyTorch has one call.

Such a call rounds in a way of its own. So this sees a whole program, whichever of its results a plan will compute.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from caffelite.engine.gpu.primitives import (
    BatchNorm,
    BatchNormGradients,
    Biased,
    ConvolutionGradients,
    Part,
    RectifierGradient,
)
from caffelite.ir.dtypes import FLOAT
from caffelite.ir.ops.convolution import Convolution, TransposedConvolution, WeightGradient
from caffelite.ir.ops.leaves import full
from caffelite.ir.ops.normalization import Moment, Standardize, StandardizeGradient
from caffelite.ir.ops.pointwise import Affine, Pointwise, fma, maximum, sum_to
from caffelite.ir.tensor import Tensor, rewrite, topological

Substitutes = Iterator[tuple[Tensor, Tensor]]
"""Nodes, each with a way to compute it from other nodes of the same graph."""


def fused(results: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """What stands for each node that the results need."""
    nodes = topological(results)
    finder, replacements = _Finder(nodes), dict[Tensor, Tensor]()
    substitutes = dict(pair for node in nodes for pair in finder.substitutes(node))
    for node in nodes:
        (replacements[node],) = rewrite([substitutes.get(node, node)], replacements)
    return replacements


class _Finder:
    def __init__(self, nodes: Sequence[Tensor]) -> None:
        self._readers: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
        for node in nodes:
            for x in node.inputs:
                self._readers[x].append(node)

    def substitutes(self, node: Tensor) -> Substitutes:
        """For this node, and for others whose work the same call does."""
        match node.op:
            case Standardize(eps):
                (x,), scaled = node.inputs, self._scaled(node)
                yield node, Part.of(BatchNorm(eps)(x), 0, node)
                if scaled is not None:
                    yield scaled, Part.of(self._batch_norm(x, eps), 0, scaled)
            case Moment(eps, variance):
                mean, scale = self._statistics(*node.inputs, eps=eps)
                yield node, maximum(1 / (scale * scale) - eps, 0) if variance else mean
            case StandardizeGradient(eps):
                yield from self._batch_norm_gradients(node, eps)
            case WeightGradient(windows, groups) if windows:
                yield from self._convolution_gradients(node, Convolution(windows, node.inputs[1].shape[2:], groups))
            case Affine():
                yield from self._biased(node)
            case Pointwise(function="add"):
                yield from _sum_of_affines(node)
            case Pointwise(function="where"):
                yield from _rectifier_gradient(node)

    def _scaled(self, y: Tensor) -> Tensor | None:
        """The first reader of y that multiplies each channel by a weight and adds another."""
        affines = (reader for reader in self._readers[y] if isinstance(reader.op, Affine) and reader.inputs[0] is y)
        return next((reader for reader in affines if all(_is_by_channel(c, y) for c in reader.inputs[1:])), None)

    def _batch_norm(self, x: Tensor, eps: float) -> Tensor:
        scaled = self._scaled(Standardize(eps)(x))
        return BatchNorm(eps)(x, *(() if scaled is None else scaled.inputs[1:]))

    def _statistics(self, x: Tensor, *, eps: float) -> list[Tensor]:
        """The means, and 1 / sqrt(variance + eps)."""
        results, like = self._batch_norm(x, eps), Moment(eps, variance=False)(x)
        return [Part.of(results, number, like) for number in (1, 2)]

    def _batch_norm_gradients(self, dx: Tensor, eps: float) -> Substitutes:
        x, y, dy = dx.inputs
        gradients, statistics = BatchNormGradients(eps), self._statistics(x, eps=eps)
        if dy.op != Pointwise("multiply") or dy.inputs[0].shape != x.shape or not _is_by_channel(dy.inputs[1], x):
            yield dx, Part.of(gradients(dy, x, *statistics), 0, dx)
            return
        dy, scale = dy.inputs
        results = gradients(dy, x, *statistics, scale)
        for number, node in enumerate([dx, sum_to(dy * y, scale.shape), sum_to(dy, scale.shape)]):
            yield node, Part.of(results, number, node)

    def _convolution_gradients(self, dw: Tensor, op: Convolution) -> Substitutes:
        x, dy = dw.inputs
        transposed = TransposedConvolution(op.windows, x.shape[2:], op.groups)
        for dx in self._readers[dy] if x.depth <= dy.depth else ():  # or else x may depend on dx, as in a Deconvolution
            if dx.op == transposed and dx.inputs[0] is dy and dx.inputs[1].shape == dw.shape:
                results = ConvolutionGradients(op)(dy, x, dx.inputs[1])
                yield from ((node, Part.of(results, number, node)) for number, node in enumerate([dx, dw]))
                return

    def _biased(self, node: Tensor) -> Substitutes:
        y, scale, shift = node.inputs
        alone = isinstance(y.op, Convolution) and len(self._readers[y]) == 1 and y.inputs[0].dtype == FLOAT
        if alone and scale is full((), 1) and _is_by_channel(shift, y):
            assert isinstance(y.op, Convolution)
            yield node, Biased(y.op)(*y.inputs, shift)


def _is_by_channel(weights: Tensor, x: Tensor) -> bool:
    return weights.learned and weights.shape == (1, x.shape[1], *[1] * (x.ndim - 2))


def _sum_of_affines(node: Tensor) -> Substitutes:
    """Two multiply-adds instead of three calls, as where a residual block meets a projection."""
    if all(map(_is_a_call_of_its_own, node.inputs)):
        (a, first_scale, first_shift), (b, second_scale, second_shift) = (x.inputs for x in node.inputs)
        yield node, fma(b, second_scale, fma(a, first_scale, first_shift + second_shift))


def _is_a_call_of_its_own(node: Tensor) -> bool:
    """Whether it is a multiply-add with a learned shift, of a kind that no BatchNorm or convolution takes over."""
    if not isinstance(node.op, Affine):
        return False
    x, scale, shift = node.inputs
    return shift.learned and scale is not full((), 1) and not isinstance(x.op, Standardize)


def _rectifier_gradient(node: Tensor) -> Substitutes:
    condition, dy, otherwise = node.inputs
    zero = full((), 0)
    if condition.op == Pointwise("less") and condition.inputs[0] is zero and otherwise is zero:
        y = condition.inputs[1]
        if y.op == Pointwise("maximum") and y.shape == dy.shape:
            yield node, RectifierGradient()(dy, y)
