"""Blobs that the caller fills."""

from collections.abc import Sequence

from caffelite.engine import Blob
from caffelite.errors import DefinitionError
from caffelite.layers.base import Layer
from caffelite.proto.caffe_pb2 import InputParameter


class Input(Layer, type="Input", bottoms=0, tops=(1, None)):
    """The net's inputs, with no shape, one for all, or one each."""

    param: InputParameter

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        shapes = list(self.param.shape)
        if len(shapes) not in (0, 1, len(top)):
            raise DefinitionError(f"give no shape, one, or one for each of the {len(top)} tops, not {len(shapes)}")
        for blob, shape in zip(top, shapes * len(top), strict=False):
            blob.reshape(tuple(shape.dim))
