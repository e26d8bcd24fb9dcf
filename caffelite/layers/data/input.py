"""Blobs that the caller fills."""

from collections.abc import Sequence

from caffelite.engine import Blob
from caffelite.errors import DefinitionError
from caffelite.layers.base import Layer
from caffelite.proto.caffe_pb2 import InputParameter


class Input(Layer, type="Input", bottoms=0, tops=(1, None)):
    """The net's inputs, with no shape, one for all, or one each.

    It may record how training prepared the images of its first top. `caffelite deploy` writes that, and `predict`
    follows it. The layer itself applies none of it, here or in BVLC Caffe.

    An image is read in colour or gray as the shape says, and resized to the `new_height` and `new_width` of
    `image_data_param`, if they are given. Then `transform_param` applies as in a Data layer in TEST. A relative
    `mean_file` is looked for beside the prototxt first.
    """

    param: InputParameter
    also_reads = "transform_param", "image_data_param"

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        shapes = list(self.param.shape)
        if len(shapes) not in (0, 1, len(top)):
            raise DefinitionError(f"give no shape, one, or one for each of the {len(top)} tops, not {len(shapes)}")
        for blob, shape in zip(top, shapes * len(top), strict=False):
            blob.reshape(tuple(shape.dim))
