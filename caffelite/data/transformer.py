"""What `transform_param` asks for: crop, subtract the mean, scale, mirror. `resizer` does what comes before."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from caffelite.data.datum import Pixels
from caffelite.data.raw import Located, locate
from caffelite.data.workers import on_all_cores
from caffelite.engine import Array, Shape
from caffelite.engine.memory import new_batch
from caffelite.errors import DefinitionError, ShapeError, blaming
from caffelite.kernels import crop as kernel
from caffelite.proto import decode_blob, read_binary
from caffelite.proto.caffe_pb2 import TRAIN, BlobProto, TransformationParameter

_PART = 1 << 20  # floats that are worth handing to another thread
_OTHER_CHANNELS = "force_color or force_gray gives all encoded records the same channels."

FIELDS = "crop_size", "crop_h", "crop_w", "mean_file", "mean_value", "scale", "mirror"
"""Those of `transform_param` that the transformer applies."""


class DataTransformer:
    """Turns images into a batch. It keeps no state: whatever is random comes from the generator that it is given."""

    def __init__(self, param: TransformationParameter, phase: int) -> None:
        if param.force_color and param.force_gray:
            raise DefinitionError("transform_param has both force_color and force_gray")
        if param.HasField("mean_file") and param.mean_value:
            raise DefinitionError("transform_param has both mean_file and mean_value")
        self.param = param
        self.crop = crop_of(param)
        self.phase = phase
        self.color = True if param.force_color else False if param.force_gray else None  # for decoding images
        if param.HasField("mean_file"):
            self.mean = read_mean(param.mean_file)
        else:
            self.mean = np.array(param.mean_value or [0], np.float32).reshape(-1, 1, 1)

    def output_shape(self, shape: Shape) -> Shape:
        """What an image of this shape becomes, if it suits the crop and the mean."""
        channels, height, width = shape
        rows, columns = self.crop or (height, width)
        if rows > height or columns > width:
            crop = f"crop_size is {rows}" if self.param.crop_size else f"crop_h is {rows} and crop_w {columns}"
            raise ShapeError(f"{crop}, but the image has shape {shape}")
        if self.param.mean_file and self.mean.shape != shape:
            raise ShapeError(f"The mean in {self.param.mean_file} has shape {self.mean.shape}, but the image {shape}")
        if len(self.mean) not in (1, channels):
            raise ShapeError(f"mean_value is given {len(self.mean)} times, but the image has shape {shape}")
        return channels, rows, columns

    def check_batch(
        self,
        images: Sequence[Pixels],
        place: Callable[[int], str],
        name: Callable[[int], str],
        resizing: str = "a resize_param that gives one size",
    ) -> None:
        """Raise unless these images can share a batch.

        For the message, `place` and `name` describe an image by number, and `resizing` is how the layer can resize it.
        """
        first = images[0].shape
        for number, image in enumerate(images):
            if not number or image.shape != first:
                with blaming(place(number)):
                    if self.output_shape(image.shape) != self.output_shape(first):
                        other_size = f"Sizes may differ only with a crop_size, {resizing}, or a batch_size of 1."
                        advice = other_size if len(image) == first[0] else _OTHER_CHANNELS
                        raise ShapeError(
                            f"The image has shape {image.shape}, but {name(0)} in the same batch has {first}. {advice}"
                        )

    @property
    def is_random(self) -> bool:
        return bool(self.param.mirror or (self.crop and self.phase == TRAIN))

    def __call__(self, images: Sequence[Pixels] | Located, random: np.random.Generator | None) -> Array:
        """A new (images, channels, height, width) array. `random` may be None unless the transformer `is_random`."""
        batch: Array = self.several(images, [random])[0]
        return batch

    def several(self, images: Sequence[Pixels] | Located, randoms: Sequence[np.random.Generator | None]) -> Array:
        """The images as so many batches of one size as there are generators: (batches, images, channels, ...)."""
        if not isinstance(images, Located):
            images = locate(images)
        batch = self.apply(images, self.choose(images, randoms))
        return batch.reshape(len(randoms), -1, *batch.shape[1:])

    def choose(self, images: Located, randoms: Sequence[np.random.Generator | None]) -> NDArray[np.int64]:
        """The table of `kernels.crop`, with each image's crop and mirror. Each generator serves one batch."""
        shapes = {self.output_shape(shape) for shape in set(map(tuple, images.shapes.tolist()))}
        if len(shapes) != 1:
            raise ShapeError(f"The images of a batch must come to one shape, not {sorted(shapes)}")
        table = np.zeros((len(images.addresses), len(kernel.FIELDS)), np.int64)
        table[:, kernel.ADDRESS] = images.addresses
        table[:, kernel.HEIGHT : kernel.WIDTH + 1] = images.shapes[:, 1:]
        if self.crop:
            table[:, kernel.TOP : kernel.LEFT + 1] = (images.shapes[:, 1:] - self.crop) // 2
        for part, random in zip(table.reshape(len(randoms), -1, len(kernel.FIELDS)), randoms, strict=True):
            if random:
                self._draw(part, random)
        return table

    def apply(self, images: Located, table: NDArray[np.int64]) -> Array:
        """The images as (images, channels, height, width), by the table that `choose` gave for them."""
        count, scale = len(table), self.param.scale
        batch = new_batch((count, *self.output_shape(tuple(images.shapes[0].tolist()))))
        mean, rows = self.mean, batch
        if not self.crop and not self.param.mirror:  # short rows are slow, and these can be joined
            planes = len(mean) if mean.size == len(mean) else 1
            mean, rows = mean.reshape(planes, 1, -1), batch.reshape(count, planes, 1, -1)
            table = table.copy()
            table[:, kernel.HEIGHT : kernel.WIDTH + 1] = rows.shape[2:]
        step = max(_PART // batch[0].size, 1)
        parts = [slice(start, start + step) for start in range(0, count, step)]
        on_all_cores(lambda part: kernel.crop(table[part], images.dtype, mean, scale, rows[part]), parts)
        return batch

    def _draw(self, table: NDArray[np.int64], random: np.random.Generator) -> None:
        """Choose the crops and mirrors of a batch."""
        if self.crop and self.phase == TRAIN:
            slack = table[:, kernel.HEIGHT : kernel.WIDTH + 1] - self.crop
            table[:, kernel.TOP : kernel.LEFT + 1] = random.integers(slack + 1)
        if self.param.mirror:  # in both phases, as in Caffe
            table[:, kernel.MIRRORED] = random.integers(2, size=len(table))


def crop_of(param: TransformationParameter) -> tuple[int, int] | None:
    """The height and width of the crop, if there is one."""
    if bool(param.crop_h) != bool(param.crop_w):
        raise DefinitionError("transform_param needs both crop_h and crop_w, or neither")
    if param.crop_size and param.crop_h:
        raise DefinitionError("transform_param has both crop_size and crop_h")
    crop = param.crop_h or param.crop_size, param.crop_w or param.crop_size
    return crop if any(crop) else None


def read_mean(path: str) -> Array:
    blob = read_binary(path, BlobProto)
    with blaming(path):
        mean = decode_blob(blob).data
        if not 2 <= mean.ndim <= 4 or mean.size == 0:
            raise ShapeError(f"A mean has shape (1, channels, height, width), not {mean.shape}")
    first: Array = np.array(mean, np.float32, order="C", ndmin=4)[0]
    return first
