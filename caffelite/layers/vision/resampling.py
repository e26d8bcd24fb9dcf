"""Layers that change the size of an image without weights."""

from caffelite.engine import Shape, Tensor
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import UpsampleParameter


class Upsample(OpLayer, type="Upsample", bottoms=(1, 2), tops=1):
    """Repeats each pixel `scale` times both ways. Given a max pooling's mask too, puts each value where it was."""

    param: UpsampleParameter
    labels = (1,)

    def value(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, channels, height, width = image_shape(x.shape)
        if mask is not None:
            return _unpooled(x, mask, self._unpooled_size(height, width))
        if any(field.name != "scale" for field, _ in self.param.ListFields()) or not self.param.scale:
            raise DefinitionError("with one bottom, the only setting is a scale of at least 1")
        scale = self.param.scale if self.param.HasField("scale") else 1
        copies = x.reshape(batch, channels, height, 1, width, 1).transpose(0, 2, 3, 4, 5, 1)
        copies = copies.broadcast((batch, height, scale, width, scale, channels))
        return copies.reshape(batch, height * scale, width * scale, channels).transpose(0, 3, 1, 2)

    def _unpooled_size(self, height: int, width: int) -> Shape:
        param = self.param
        if param.upsample_h and param.upsample_w:
            return param.upsample_h, param.upsample_w
        if param.upsample_h or param.upsample_w or bool(param.scale_h) != bool(param.scale_w) or not param.scale:
            raise DefinitionError("give scale, or scale_h and scale_w, or upsample_h and upsample_w")
        down, across = param.scale_h or param.scale, param.scale_w or param.scale
        return height * down - param.pad_out_h, width * across - param.pad_out_w


def _unpooled(x: Tensor, mask: Tensor, size: Shape) -> Tensor:
    raise NotImplementedError
