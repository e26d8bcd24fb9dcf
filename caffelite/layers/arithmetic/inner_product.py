"""The fully connected layer."""

from collections.abc import Iterator
from math import prod

from caffelite.engine import Shape, Tensor, affine, canonical_axis, linear
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.normalization.unit_length import FACE_EPS, unit_weights
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import InnerProductParameter


class InnerProduct(OpLayer, type="InnerProduct", bottoms=1, tops=1):
    """y = x Wᵀ + b, where x is the bottom flattened from `axis` on. W is (outputs, inputs) unless `transpose`.

    With `normalize`, each output's weights are first divided by sqrt(sum(w²) + 1e-6), which the gradient does not see.
    In TRAIN the result replaces the stored weights.
    """

    param: InnerProductParameter
    narrows = "by itself"

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        if not self.param.num_output:
            raise DefinitionError("num_output is missing")
        yield Learned(self._weight_shape(*shapes), self.param.weight_filler)
        if self.param.bias_term:
            yield Learned((self.param.num_output,), self.param.bias_filler)

    def value(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        axis = canonical_axis(self.param.axis, x.shape)
        if weights.shape != self._weight_shape(x.shape):
            raise ShapeError(
                f"a bottom with {prod(x.shape[axis:])} values an item does not fit weights of shape {weights.shape}, "
                f"and would need {self._weight_shape(x.shape)}. The layer keeps the size that it was set up for, "
                "so check the input's shape"
            )
        if self.param.normalize:
            weights = unit_weights(self, weights, axis=0 if self.param.transpose else 1, eps=FACE_EPS)
        y = linear(x.reshape(*x.shape[:axis], prod(x.shape[axis:])), weights, transposed=self.param.transpose)
        return y if bias is None else affine(y, shift=bias.reshape(y.shape[-1]))

    def _weight_shape(self, shape: Shape) -> Shape:
        sizes = self.param.num_output, prod(shape[canonical_axis(self.param.axis, shape) :])
        return sizes[::-1] if self.param.transpose else sizes
