"""Taking parts of a blob."""

from collections.abc import Sequence
from itertools import pairwise

from caffelite.engine import Blob, Tensor, canonical_axis
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.shaping.concat import chosen_axis
from caffelite.proto.caffe_pb2 import CropParameter, SliceParameter


class Slice(OpLayer, type="Slice", bottoms=1, tops=(1, None)):
    """The bottom cut along `axis`, at each `slice_point` or else into equal parts."""

    param: SliceParameter
    only_picks = True

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.shares_data = self.shares_diff = len(top) == 1
        super().setup(bottom, top)

    def value(self, x: Tensor) -> list[Tensor]:
        axis = canonical_axis(chosen_axis(self.param, "slice_dim"), x.shape)
        points, size, parts = list(self.param.slice_point), x.shape[axis], self.top_count
        if not points:
            if size % parts:
                raise ShapeError(f"axis {axis} has length {size}, which does not divide into {parts} equal parts")
            points = [size // parts * n for n in range(1, parts)]
        elif len(points) != parts - 1:
            raise DefinitionError(f"{parts} tops need {parts - 1} slice_point(s), not {len(points)}")
        elif points[-1] > size or any(a >= b for a, b in pairwise([0, *points])):
            raise ShapeError(f"slice_point {points} must rise from 1 to at most {size}, the length of axis {axis}")
        return [x.along(axis, start, stop) for start, stop in pairwise([0, *points, size])]


class Crop(OpLayer, type="Crop", bottoms=2, tops=1):
    """The part of the first bottom that starts at `offset` and, from `axis` on, has the second bottom's sizes."""

    param: CropParameter

    def value(self, x: Tensor, like: Tensor) -> Tensor:
        first = canonical_axis(self.param.axis, x.shape)
        offsets, count = list(self.param.offset) or [0], x.ndim - first
        if like.ndim != x.ndim:
            raise ShapeError("both bottoms must have the same number of axes")
        if len(offsets) not in (1, count):
            raise DefinitionError(f"offset must be given once, or once for each of the {count} cropped axes")
        for axis, offset in enumerate(offsets * (count // len(offsets)), first):
            size = like.shape[axis]
            if offset + size > x.shape[axis]:
                raise ShapeError(f"axis {axis} has length {x.shape[axis]}, too short for {size} from offset {offset}")
            x = x.along(axis, offset, offset + size)
        return x
