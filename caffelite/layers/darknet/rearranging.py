"""Moving elements between space and channels, and taking a block of them."""

from itertools import zip_longest

from caffelite.engine import Tensor, canonical_axis
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import ReorgParameter, SubarrayParameter


class Reorg(OpLayer, type="Reorg", bottoms=1, tops=1):
    """Trades each `stride` x `stride` pixels for as many channels. PIXEL_SHUFFLE and DEPTH_TO_SPACE trade back.

    A pixel's place in its block is the fast part of the channel's number in PIXEL_SHUFFLE and PIXEL_UNSHUFFLE, and the
    slow part in DEPTH_TO_SPACE and SPACE_TO_DEPTH.
    """

    param: ReorgParameter
    only_picks = True

    def value(self, x: Tensor) -> Tensor:
        s, order = self.param.stride, self.param.order
        if not s:
            raise DefinitionError("stride must not be 0")
        if x.ndim != 4:
            raise ShapeError("the bottom must have 4 axes")
        n, c, h, w = x.shape
        if order in (ReorgParameter.PIXEL_SHUFFLE, ReorgParameter.DEPTH_TO_SPACE):
            if c % (s * s):
                raise ShapeError(f"the square of stride {s} must divide the {c} channels")
            c //= s * s
            if order == ReorgParameter.DEPTH_TO_SPACE:
                return x.reshape(n, s, s, c, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, c, h * s, w * s)
            return x.reshape(n, c, s, s, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, c, h * s, w * s)
        if h % s or w % s:
            raise ShapeError(f"stride {s} must divide the size {(h, w)}")
        if order == ReorgParameter.PIXEL_UNSHUFFLE:
            moved = x.reshape(n, c, h // s, s, w // s, s).transpose(0, 1, 3, 5, 2, 4)
        elif order == ReorgParameter.SPACE_TO_DEPTH:
            moved = x.reshape(n, c, h // s, s, w // s, s).transpose(0, 3, 5, 1, 2, 4)
        else:  # Darknet reads the bottom's memory as if its rows were `stride` times as long
            moved = x.reshape(n, c * h // (s * s), s, w, s).transpose(0, 2, 4, 1, 3)
        return moved.reshape(n, c * s * s, h // s, w // s)


class Subarray(OpLayer, type="Subarray", bottoms=1, tops=1):
    """x[start:stop] on each axis from `axis` on. A stop of 0 or less counts from the end."""

    param: SubarrayParameter
    only_picks = True

    def value(self, x: Tensor) -> Tensor:
        bounds = zip_longest(self.param.start, self.param.stop, fillvalue=0)
        for axis, (start, stop) in enumerate(bounds, canonical_axis(self.param.axis, x.shape)):
            size = x.shape[canonical_axis(axis, x.shape)]
            end = stop if stop > 0 else size + stop
            if not start < end <= size:
                raise ShapeError(f"axis {axis} has length {size}, and no part from {start} to {end}")
            x = x.along(axis, start, end)
        return x
