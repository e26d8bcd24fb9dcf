"""FlowNet's two layers that subtract a mean from its images."""

from collections.abc import Iterator, Sequence

import numpy as np

from caffelite.data.transformer import read_mean
from caffelite.engine import Blob, Shape, Tensor, constant, without_gradient
from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.sizes import fixed
from caffelite.layers.base import TRAIN
from caffelite.layers.extensible import Extensible
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto import StoredBlob
from caffelite.proto.caffe_pb2 import AugmentationParameter, MeanParameter


class Mean(OpLayer, type="Mean", bottoms=(1, None), tops=(1, None)):
    """For each bottom, `output_scale` (`input_scale` x ± `mean_scale` mean). The mean repeats to fill the channels."""

    param: MeanParameter

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        param = self.param
        if len(top) != len(bottom):
            raise DefinitionError(f"Mean takes one top for each of its {len(bottom)} bottom(s), not {len(top)}")
        if not param.HasField("operation") or bool(param.file) == bool(param.value):
            raise DefinitionError("mean_param needs an operation, and either a file or values")
        mean = read_mean(param.file) if param.file else np.reshape(param.value, (-1, 1, 1))
        self._shift = mean * (param.mean_scale if param.operation == MeanParameter.ADD else -param.mean_scale)
        super().setup(bottom, top)

    def value(self, *xs: Tensor) -> list[Tensor]:
        return [self.param.output_scale * (self.param.input_scale * x + self._shift_for(x.shape)) for x in xs]

    def _shift_for(self, shape: Shape) -> Tensor:
        _, channels, *size = image_shape(shape)
        if self.param.file and self._shift.shape[1:] != tuple(size):
            raise ShapeError(f"the mean in {self.param.file} has shape {self._shift.shape}, but the images {shape[1:]}")
        return constant(np.resize(self._shift, (1, fixed(channels), *self._shift.shape[1:])))


class DataAugmentation(Extensible, type="DataAugmentation", bottoms=1, tops=1):
    """What FlowNet's layer does at test time: it crops the centre and subtracts a mean. It has no gradient.

    With `recompute_mean` its blobs are a count of passes, a mean image and the channels' means, as training left them.
    A mean image of another size than the top counts as its channels' means.
    """

    param: AugmentationParameter
    labels = (0,)

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        _, channels, *size = image_shape(shapes[0])
        if self.phase == TRAIN and self.param.recompute_mean:
            raise DefinitionError(
                "DataAugmentation is supported for testing only: it neither augments nor learns means"
            )
        if self.param.recompute_mean:
            yield from map(Learned, [(1, 1, 1, 1), (1, channels, *self._size(size)), (1, channels, 1, 1)])

    def value(self, x: Tensor, *stored: Tensor) -> Tensor:
        param, (_, channels, *size) = self.param, image_shape(x.shape)
        for axis, (old, new) in enumerate(zip(size, self._size(size), strict=True), 2):
            start, odd = divmod(old - new, 2)
            part = x.along(axis, start, start + new)
            x = (part + x.along(axis, start + 1, start + 1 + new)) / 2 if odd else part
        if stored:
            _, image, means = stored
            if param.mean_per_pixel:
                means = image if image.shape[2:] == x.shape[2:] else image.mean([2, 3])
        else:
            means = constant([0] if param.mean_per_pixel else list(param.mean) or [0]).aligned(1, 4)
        if means.shape[1] not in (1, channels):
            raise ShapeError(f"there are means for {means.shape[1]} channels, but the images have {channels}")
        return without_gradient(x - means)

    def _size(self, size: Sequence[int]) -> Shape:
        crop = self.param.crop_height, self.param.crop_width
        if any(new > old for new, old in zip(crop, size, strict=True)):
            raise ShapeError(f"the crop of {crop[0]} x {crop[1]} is larger than the images")
        return crop if all(crop) else tuple(size)

    def arranged(self, stored: Sequence[StoredBlob]) -> list[StoredBlob]:
        if not self.blobs:
            return []  # the fork stores a count even where it has no means
        if len(stored) != 3 or stored[1].data.ndim != 4 or stored[1].data.shape[2:] == self.blobs[1].shape[2:]:
            return list(stored)
        means = stored[1].data.mean((2, 3), keepdims=True)
        image = np.tile(means, (1, 1, *self.blobs[1].shape[2:]))
        return [stored[0], StoredBlob(image, None), stored[2]]

    def shapes_for(self, offered: Sequence[Shape]) -> list[Shape]:
        return [blob.shape for blob in self.blobs]
