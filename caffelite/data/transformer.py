"""What `transform_param` asks for: crop, subtract the mean, scale, mirror."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from caffelite.data.datum import Pixels
from caffelite.errors import DefinitionError, ShapeError, blaming
from caffelite.proto import decode_blob, read_binary
from caffelite.proto.caffe_pb2 import TRAIN, BlobProto, TransformationParameter

Floats = NDArray[np.float32]
Shape = tuple[int, ...]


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
            self._mean = _read_mean(param.mean_file)
        else:
            self._mean = np.array(param.mean_value or [0], np.float32).reshape(-1, 1, 1)

    def output_shape(self, shape: Shape) -> Shape:
        """What an image of this shape becomes, if it suits the crop and the mean."""
        channels, height, width = shape
        crop = self.param.crop_size
        if crop > min(height, width):
            raise ShapeError(f"crop_size is {crop}, but the image has shape {shape}")
        if self.param.mean_file and self._mean.shape != shape:
            raise ShapeError(f"The mean in {self.param.mean_file} has shape {self._mean.shape}, but the image {shape}")
        if len(self._mean) not in (1, channels):
            raise ShapeError(f"mean_value is given {len(self._mean)} times, but the image has shape {shape}")
        return (channels, crop, crop) if crop else shape

    def __call__(self, images: Sequence[Pixels], random: np.random.Generator) -> Floats:
        """A new (images, channels, height, width) array. The images must all have one `output_shape`."""
        size = self.output_shape(images[0].shape)[1:]
        windows = self._windows(images, random) if self.param.crop_size or self.param.mirror else None
        return transform(images, windows, size, self._mean, self.param.scale)

    def _windows(self, images: Sequence[Pixels], random: np.random.Generator) -> NDArray[np.int64]:
        windows = np.zeros((len(images), 3), np.int64)
        if self.param.crop_size:
            slack = np.array([image.shape[1:] for image in images]) - self.param.crop_size
            windows[:, :2] = random.integers(slack + 1) if self.phase == TRAIN else slack // 2
        if self.param.mirror:  # in both phases, as in Caffe
            windows[:, 2] = random.integers(2, size=len(images))
        return windows


def transform(
    images: Sequence[Pixels], windows: NDArray[np.int64] | None, size: Shape, mean: Floats, scale: float
) -> Floats:
    """batch[n] = ((images[n] - mean) * scale)[windows[n]], for windows (top, left, mirrored) of `size`, or whole."""

    def cut(arrays: Sequence[Pixels]) -> Sequence[Pixels]:
        if windows is None:
            return arrays
        return [
            array[:, top : top + size[0], left : left + size[1]][..., :: -1 if mirrored else 1]
            for array, (top, left, mirrored) in zip(arrays, windows.tolist(), strict=True)
        ]

    batch = np.array(cut(images), np.float32)
    if windows is not None and mean.shape[1:] != (1, 1):
        for image, its_mean in zip(batch, cut([mean] * len(images)), strict=True):
            image -= its_mean
    elif mean.any():
        batch -= mean
    if scale != 1:
        batch *= scale
    return batch


def _read_mean(path: str) -> Floats:
    blob = read_binary(path, BlobProto)
    with blaming(path):
        mean = decode_blob(blob).data
        if not 2 <= mean.ndim <= 4 or mean.size == 0:
            raise ShapeError(f"A mean has shape (1, channels, height, width), not {mean.shape}")
    first: Floats = np.array(mean, np.float32, ndmin=4)[0]
    return first
