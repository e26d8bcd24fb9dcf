"""Layers that pick rows by their numbers."""

from collections.abc import Iterator

from caffelite.engine import Array, Shape, Tensor, affine, current_graph, gather
from caffelite.errors import DataError, DefinitionError, ShapeError
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import EmbedParameter


class Embed(OpLayer, type="Embed", bottoms=1, tops=1):
    """For each index in the bottom, that row of the weights, plus a bias: an InnerProduct on one-hot vectors."""

    param: EmbedParameter
    labels = (0,)

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        if not self.param.num_output or not self.param.input_dim:
            raise DefinitionError("num_output and input_dim must both be given")
        yield Learned((self.param.input_dim, self.param.num_output), self.param.weight_filler)
        if self.param.bias_term:
            yield Learned((self.param.num_output,), self.param.bias_filler)

    def value(self, indices: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        y = _look_up(weights, indices.reshape(indices.count))
        return (y if bias is None else affine(y, shift=bias)).reshape(*indices.shape, y.shape[1])


class BatchReindex(OpLayer, type="BatchReindex", bottoms=2, tops=1):
    """The items of the first bottom that the second one lists, in any order and any number of times."""

    labels = (1,)

    def value(self, x: Tensor, indices: Tensor) -> Tensor:
        if not x.ndim or indices.ndim != 1:
            raise ShapeError("the first bottom must have an axis, and the indices exactly one")
        return _look_up(x, indices)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    current_graph().check(indices, _check_range, table.shape[0])
    return gather(table, indices)


def _check_range(rows: int, indices: Array) -> None:
    wrong = indices[~((indices > -1) & (indices < rows))]
    if wrong.size:
        raise DataError(f"index {wrong[0]:g} is outside the range 0..{rows - 1} of its {rows} rows")
