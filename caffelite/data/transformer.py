"""What `transform_param` asks for: crop, subtract the mean, scale, mirror."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from caffelite.data.datum import Pixels
from caffelite.data.raw import Located, locate
from caffelite.data.workers import on_all_cores
from caffelite.engine import Array, Shape
from caffelite.engine.memory import Memory
from caffelite.errors import DefinitionError, ShapeError, blaming
from caffelite.ir.dtypes import F32
from caffelite.kernels import crop as kernel
from caffelite.proto import decode_blob, read_binary
from caffelite.proto.caffe_pb2 import TRAIN, BlobProto, TransformationParameter

_PART = 1 << 20  # floats that are worth handing to another thread


class DataTransformer:
    """Turns images into a batch. It keeps no state: whatever is random comes from the generator that it is given."""

    def __init__(self, param: TransformationParameter, phase: int) -> None:
        if param.force_color and param.force_gray:
            raise DefinitionError("transform_param has both force_color and force_gray")
        if param.HasField("mean_file") and param.mean_value:
            raise DefinitionError("transform_param has both mean_file and mean_value")
        self.param = param
        self.phase = phase
        self.color = True if param.force_color else False if param.force_gray else None  # for decoding images
        if param.HasField("mean_file"):
            self.mean = _read_mean(param.mean_file)
        else:
            self.mean = np.array(param.mean_value or [0], np.float32).reshape(-1, 1, 1)

    def output_shape(self, shape: Shape) -> Shape:
        """What an image of this shape becomes, if it suits the crop and the mean."""
        channels, height, width = shape
        crop = self.param.crop_size
        if crop > min(height, width):
            raise ShapeError(f"crop_size is {crop}, but the image has shape {shape}")
        if self.param.mean_file and self.mean.shape != shape:
            raise ShapeError(f"The mean in {self.param.mean_file} has shape {self.mean.shape}, but the image {shape}")
        if len(self.mean) not in (1, channels):
            raise ShapeError(f"mean_value is given {len(self.mean)} times, but the image has shape {shape}")
        return (channels, crop, crop) if crop else shape

    def check_batch(self, images: Sequence[Pixels], place: Callable[[int], str], name: Callable[[int], str]) -> None:
        """Raise unless these images can share a batch. For the message, `place` and `name` describe one by number."""
        first = images[0].shape
        for number, image in enumerate(images):
            if not number or image.shape != first:
                with blaming(place(number)):
                    if self.output_shape(image.shape) != self.output_shape(first):
                        raise ShapeError(
                            f"The image has shape {image.shape}, but {name(0)} in the same batch has {first}. "
                            "Sizes may differ only with a crop_size or a batch_size of 1."
                        )

    @property
    def is_random(self) -> bool:
        return bool(self.param.mirror or (self.param.crop_size and self.phase == TRAIN))

    def __call__(self, images: Sequence[Pixels] | Located, random: np.random.Generator | None) -> Array:
        """A new (images, channels, height, width) array. `random` may be None unless the transformer `is_random`."""
        batch: Array = self.several(images, [random])[0]
        return batch

    def several(self, images: Sequence[Pixels] | Located, randoms: Sequence[np.random.Generator | None]) -> Array:
        """The images as so many batches of one size as there are generators: (batches, images, channels, ...)."""
        if not isinstance(images, Located):
            images = locate(images)
        shapes = {self.output_shape(shape) for shape in set(map(tuple, images.shapes.tolist()))}
        if len(shapes) != 1:
            raise ShapeError(f"The images of a batch must come to one shape, not {sorted(shapes)}")
        count, scale = len(images.addresses), self.param.scale
        table = np.zeros((count, len(kernel.FIELDS)), np.int64)
        table[:, kernel.ADDRESS] = images.addresses
        table[:, kernel.HEIGHT : kernel.WIDTH + 1] = images.shapes[:, 1:]
        if self.param.crop_size:
            table[:, kernel.TOP : kernel.LEFT + 1] = (images.shapes[:, 1:] - self.param.crop_size) // 2
        for part, random in zip(table.reshape(len(randoms), -1, len(kernel.FIELDS)), randoms, strict=True):
            if random:
                self._draw(part, random)
        batch = new_batch((count, *shapes.pop()))
        mean, rows = self.mean, batch
        if not self.param.crop_size and not self.param.mirror:  # short rows are slow, and these can be joined
            planes = len(mean) if mean.size == len(mean) else 1
            mean, rows = mean.reshape(planes, 1, -1), batch.reshape(count, planes, 1, -1)
            table[:, kernel.HEIGHT : kernel.WIDTH + 1] = rows.shape[2:]
        step = max(_PART // batch[0].size, 1)
        parts = [slice(start, start + step) for start in range(0, count, step)]
        on_all_cores(lambda part: kernel.crop(table[part], images.dtype, mean, scale, rows[part]), parts)
        return batch.reshape(len(randoms), -1, *batch.shape[1:])

    def _draw(self, table: NDArray[np.int64], random: np.random.Generator) -> None:
        """Choose the crops and mirrors of a batch."""
        if self.param.crop_size and self.phase == TRAIN:
            slack = table[:, kernel.HEIGHT : kernel.WIDTH + 1] - self.param.crop_size
            table[:, kernel.TOP : kernel.LEFT + 1] = random.integers(slack + 1)
        if self.param.mirror:  # in both phases, as in Caffe
            table[:, kernel.MIRRORED] = random.integers(2, size=len(table))


def new_batch(shape: Shape) -> Array:
    """An array whose memory goes back to the engine's pool with its last view, so that batches touch no new pages."""
    return np.asarray(Memory.empty(prod(shape) * F32.itemsize)).view(np.float32).reshape(shape)


def _read_mean(path: str) -> Array:
    blob = read_binary(path, BlobProto)
    with blaming(path):
        mean = decode_blob(blob).data
        if not 2 <= mean.ndim <= 4 or mean.size == 0:
            raise ShapeError(f"A mean has shape (1, channels, height, width), not {mean.shape}")
    first: Array = np.array(mean, np.float32, order="C", ndmin=4)[0]
    return first
