"""Lengthening axes at both ends."""

from caffelite.engine import Tensor, concatenate, pad
from caffelite.engine.blob import checked_shape
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import PadParameter


class Pad(OpLayer, type="Pad", bottoms=1, tops=1):
    """Adds cells `before` and `after` each of the last axes. The modes are those of `numpy.pad`."""

    param: PadParameter

    def value(self, x: Tensor) -> Tensor:
        param, first = self.param, x.ndim - len(self.param.before)
        if len(param.before) != len(param.after) or not 0 <= first < x.ndim:
            raise DefinitionError(f"before and after must each be given equally often, from 1 to {x.ndim} times")
        margins = list(zip(param.before, param.after, strict=True))
        sizes = [size + sum(ends) for size, ends in zip(x.shape[first:], margins, strict=True)]
        checked_shape((*x.shape[:first], *sizes))
        if param.mode == PadParameter.CONSTANT:
            return pad(x, first, list(param.before), sizes, param.value)
        for axis, (before, after) in enumerate(margins, first):
            if before or after:
                x = self._extended(x, axis, before, after)
        return x

    def _extended(self, x: Tensor, axis: int, before: int, after: int) -> Tensor:
        size, mode = x.shape[axis], self.param.mode
        needed = 1 if mode == PadParameter.EDGE else max(before, after) + (mode == PadParameter.REFLECT)
        if size < needed:
            raise ShapeError(f"axis {axis} of shape {x.shape} is too short for this padding: it needs {needed} cells")
        if mode == PadParameter.WRAP:
            head, tail = x.along(axis, size - before, size), x.along(axis, 0, after)
        elif mode == PadParameter.REFLECT:
            backwards = (*[slice(None)] * axis, slice(None, None, -1))
            head, tail = x.along(axis, 1, before + 1)[backwards], x.along(axis, size - 1 - after, size - 1)[backwards]
        else:
            head, tail = (
                x.along(axis, place, place + 1).broadcast((*x.shape[:axis], count, *x.shape[axis + 1 :]))
                for place, count in ((0, before), (size - 1, after))
            )
        return concatenate([part for part, wanted in ((head, before), (x, 1), (tail, after)) if wanted], axis=axis)
