"""Sums over the trailing axes."""

from caffelite.engine import Tensor, canonical_axis
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import ReductionParameter


class Reduction(OpLayer, type="Reduction", bottoms=1, tops=1):
    """`coeff` times the sum, the sum of magnitudes, the sum of squares or the mean, over `axis` and all later axes."""

    param: ReductionParameter

    def value(self, x: Tensor) -> Tensor:
        param, axis = self.param, canonical_axis(self.param.axis, x.shape)
        terms = abs(x) if param.operation == param.ASUM else x * x if param.operation == param.SUMSQ else x
        reduce = terms.mean if param.operation == param.MEAN else terms.sum
        return reduce(range(axis, x.ndim)).reshape(*x.shape[:axis]) * param.coeff
