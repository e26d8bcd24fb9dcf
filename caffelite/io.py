"""pycaffe's `io`: messages to and from arrays, and images as float (height, width, channels) arrays."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from io import TextIOBase
from math import prod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite import data as records
from caffelite.data.images import decode_as_pycaffe
from caffelite.errors import DefinitionError, FileError, ShapeError, blaming, warn
from caffelite.files import StrPath, read_bytes
from caffelite.proto import caffe_pb2 as caffe_pb2
from caffelite.proto import decode_blob, encode_blob

Image = NDArray[np.float32]

_LUMINANCE = np.array([[0.2125], [0.7154], [0.0721]])  # scikit-image's weights, which pycaffe uses


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> NDArray[np.float64]:
    stored = decode_blob(blob)
    values = stored.diff if return_diff else stored.data
    if values is None:
        raise ShapeError("The BlobProto holds no diff")
    return values.astype(np.float64)


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> caffe_pb2.BlobProto:
    return encode_blob(arr, diff)


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=map(encode_blob, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(content: bytes) -> list[NDArray[np.float64]]:
    return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(content).blobs]


def array_to_datum(arr: ArrayLike, label: int | None = None) -> caffe_pb2.Datum:
    """Store a (channels, height, width) array: uint8 as bytes, anything else as floats."""
    return records.array_to_datum(arr, label)


def datum_to_array(datum: caffe_pb2.Datum) -> NDArray[Any]:
    """A writable (channels, height, width) array. An encoded image is decoded."""
    return records.decode_datum(datum).copy()


def load_image(filename: StrPath | bytes | BinaryIO, color: bool = True) -> Image:
    """The image in a named or an open file, with values from 0 to 1: RGB, or with `color=False` its luminance."""
    if isinstance(filename, bytes) and b"\0" in filename:
        raise FileError("load_image takes bytes for a path. Pass an image's content as io.BytesIO(content).")
    if isinstance(filename, str | bytes | os.PathLike):
        name = os.fsdecode(filename)
        content = read_bytes(name)
    else:
        name, content = str(getattr(filename, "name", "<file object>")), _whole_content(filename)
    with blaming(name):
        rgb = decode_as_pycaffe(content)[::-1].transpose(1, 2, 0) / 255
    return np.ascontiguousarray(rgb if color else rgb @ _LUMINANCE, np.float32)


def _whole_content(file: BinaryIO) -> bytes:
    """From the start, as Pillow reads it: scripts pass a stream that they have just written."""
    if isinstance(file, TextIOBase):
        raise FileError("load_image needs a file that is open in binary mode, 'rb'")
    with suppress(AttributeError, OSError):  # a pipe or a download cannot go back
        file.seek(0)
    return file.read()


def resize_image(im: ArrayLike, new_dims: Iterable[int], interp_order: int = 1) -> Image:
    """Resize to (height, width). Order 0 takes the nearest pixel, 1 is bilinear, and higher ones are bicubic."""
    corners = np.shape(im)[-1:] not in ((1,), (3,))  # pycaffe aligns pixel edges for gray and RGB, and else corners
    return _resized(im, new_dims, interp_order, corners)


def resize(image: ArrayLike, output_shape: Iterable[int], order: int = 1, *, preserve_range: bool = False) -> Image:
    """scikit-image's function, which scripts reach through pycaffe's import of it.

    Bytes become values up to 1, unless `preserve_range` is set.
    """
    pixels = np.asarray(image)
    if pixels.dtype == np.uint8 and not preserve_range:
        pixels = pixels / 255
    return _resized(pixels, output_shape, order, corners=False)


def _resized(im: ArrayLike, new_dims: Iterable[int], order: int, corners: bool) -> Image:
    image, dims = np.asarray(im, np.float32), tuple(round(float(size)) for size in new_dims)[:2]
    if image.ndim not in (2, 3) or len(dims) != 2 or min(*dims, *image.shape) < 1:
        raise ShapeError(f"Cannot resize shape {image.shape} to {dims}: an image is (height, width, channels)")
    resized = image
    for axis, size in enumerate(dims):
        resized = _resample(resized.swapaxes(0, axis), size, order, corners).swapaxes(0, axis)
    return np.clip(resized, image.min(), image.max(), order="C")


def _resample(rows: Image, size: int, order: int, corners: bool) -> Image:
    count = len(rows)
    at = np.linspace(0, count - 1, size) if corners else (np.arange(size) + 0.5) * count / size - 0.5
    if order == 0 or size == count:
        return rows.take(np.floor(at + 0.5).astype(int), axis=0)
    result = np.zeros((size, *rows.shape[1:]), np.float32)
    for tap in (0, 1) if order == 1 else (-1, 0, 1, 2):
        source = np.floor(at).astype(int) + tap
        d = np.abs(at - source)
        catmull_rom = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (d - 1) * (d - 2) ** 2)
        weights = (1 - d if order == 1 else catmull_rom).astype(np.float32)
        result += (rows[source.clip(0, count - 1)].T * weights).T
    return result


def center_crop(image: Image, crop_dims: Iterable[int]) -> Image:
    height, width = map(int, crop_dims)
    if height > image.shape[0] or width > image.shape[1]:
        raise ShapeError(f"Cannot crop {height}x{width} out of an image of {image.shape[0]}x{image.shape[1]}")
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def oversample(images: Iterable[Image], crop_dims: Iterable[int]) -> Image:
    """Ten crops of each image: the four corners row by row, the center, and those five mirrored."""
    height, width = map(int, crop_dims)
    crops = []
    for image in images:
        five = [image[y, x] for y in np.s_[:height, -height:] for x in np.s_[:width, -width:]]
        five.append(center_crop(image, (height, width)))
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


def _setting(settings: Mapping[str, Any], name: str, neutral: int) -> Any:
    """To pycaffe, a setting of None is no setting."""
    return neutral if settings.get(name) is None else settings[name]


class Transformer:
    """Turns images into a net's input, given each input's shape: `Transformer({"data": (1, 3, 227, 227)})`."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: ArrayLike) -> Image:
        """Resize, transpose, swap channels, multiply by `raw_scale`, subtract the mean, multiply by `input_scale`."""
        shape, image = self._shape(in_), np.array(data, np.float32)
        if len(shape) == 4 and image.shape[:2] != shape[2:]:
            image = resize_image(image, shape[2:])
        if (axes := self.transpose.get(in_)) is not None:
            if image.ndim != len(axes):
                raise ShapeError(f"Input '{in_}' takes (height, width, channels) images, but got {np.shape(data)}")
            image = image.transpose(axes)
        image *= _setting(self.raw_scale, in_, 1)
        try:
            if (channels := self.channel_swap.get(in_)) is not None:
                image = image.take(channels, axis=0)
            image -= _setting(self.mean, in_, 0)
        except (IndexError, ValueError):
            raise ShapeError(
                f"Input '{in_}' has {shape[1]} channels, but the image has shape {np.shape(data)}"
            ) from None
        image *= _setting(self.input_scale, in_, 1)
        return image

    def deprocess(self, in_: str, data: ArrayLike) -> Image:
        """Undo `preprocess`, all but the resizing."""
        rank, image = len(self._shape(in_)) - 1, np.array(data, np.float32)
        keeps_axes = any(step.get(in_) is not None for step in (self.transpose, self.channel_swap, self.mean))
        is_one_item = prod(image.shape[:-rank]) == 1
        image = image.reshape(image.shape[-rank:]) if keeps_axes and is_one_item else image.squeeze()
        image /= _setting(self.input_scale, in_, 1)
        image += _setting(self.mean, in_, 0)
        image /= _setting(self.raw_scale, in_, 1)
        axes, channels = self.transpose.get(in_), self.channel_swap.get(in_)
        if not is_one_item and (axes is not None or channels is not None):
            raise ShapeError(f"deprocess takes one image of input '{in_}', but got a batch of shape {np.shape(data)}")
        if channels is not None:
            image = image.take(np.argsort(channels), axis=0)
        if axes is not None:
            image = image.transpose(np.argsort(axes))
        return image

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """The order of an image's axes in the net, usually (2, 0, 1)."""
        rank = len(self._shape(in_)) - 1
        axes = tuple(axis + rank if axis < 0 else axis for axis in order)
        if sorted(axes) != list(range(rank)):
            raise ShapeError(f"Transpose order {order} does not fit the items of input '{in_}' {self._shape(in_)}")
        self.transpose[in_] = axes

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """The order of an image's channels in the net: (2, 1, 0) turns RGB into BGR."""
        channels = self._shape(in_)[1]
        if len(order) != channels or not all(-channels <= channel < channels for channel in order):
            raise ShapeError(f"Channel swap {order} does not fit the {channels} channel(s) of input '{in_}'")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """The factor before the mean is subtracted: 255 for a net that was trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_input_scale(self, in_: str, scale: float) -> None:
        """The factor after the mean is subtracted."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """A value per channel, or a (channels, height, width) image, which is resized if need be."""
        shape, given = self._shape(in_)[1:], np.asarray(mean)
        values = given.reshape(-1, 1, 1) if given.ndim == 1 else given[None] if given.ndim == 2 else given
        values = values[0] if values.shape[:-3] == (1,) else values  # as compute_image_mean writes it
        if values.ndim != 3 or len(values) != shape[0]:
            raise ShapeError(f"Mean shape {given.shape} is incompatible with the shape {shape} of input '{in_}'")
        if given.ndim > 1 and values.shape != shape:
            warn(f"The mean has shape {given.shape}, and is resized to the shape {shape} of input '{in_}'.")
            values = resize_image(values.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = values

    def _shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            raise DefinitionError(f"{in_} is not one of the net inputs: {list(self.inputs)}")
        return tuple(self.inputs[in_])
