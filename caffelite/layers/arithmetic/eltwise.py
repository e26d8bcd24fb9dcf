"""Blobs of one shape, combined element by element."""

import operator
from functools import reduce

from caffelite.engine import Tensor, maximum
from caffelite.errors import DefinitionError, ShapeError, warn
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import EltwiseParameter


class Eltwise(OpLayer, type="Eltwise", bottoms=(1, None), tops=1):
    """The sum (weighted by `coeff`), product or maximum of the bottoms. With a `coeff`, one bottom is enough."""

    param: EltwiseParameter
    narrows = "as an epilogue"

    @property
    def keeps(self) -> Keeps:  # type: ignore[override]
        return Keeps(bottoms=ALL, tops=ALL) if self.param.operation == EltwiseParameter.MAX else Keeps()

    def value(self, *xs: Tensor) -> Tensor:
        operation, coefficients = self.param.operation, list(self.param.coeff)
        if len(xs) == 1 and not (coefficients and operation == EltwiseParameter.SUM):
            raise DefinitionError("Eltwise takes at least 2 bottom blob(s), not 1, unless it is a SUM with a coeff")
        if any(x.shape != xs[0].shape for x in xs):
            raise ShapeError("all bottoms must have the same shape")
        if coefficients and (len(coefficients) != len(xs) or operation == EltwiseParameter.PROD):
            raise DefinitionError(f"coeff is for a SUM, and must be given once for each of the {len(xs)} bottoms")
        if operation == EltwiseParameter.PROD:
            return reduce(operator.mul, xs)
        if operation == EltwiseParameter.MAX:
            if set(coefficients) - {1}:
                warn(f"Eltwise layer '{self.name}' ignores its coeff, as Caffe does: that is for a SUM.")
            # As in Caffe, the second bottom wins a tie with the first, and later ones lose theirs.
            return reduce(lambda best, x: maximum(x, best), xs[2:], maximum(*xs[:2]))
        first, *others = (x * c for x, c in zip(xs, coefficients or [1.0] * len(xs), strict=True))
        return sum(others, first)
