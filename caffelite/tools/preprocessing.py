"""From an image to a net's input, by the steps that the net records of its training or that its user gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite import io, rng
from caffelite.data import DataTransformer, resize
from caffelite.data.datum import Pixels
from caffelite.data.resizer import Resizer
from caffelite.engine import Array, Shape
from caffelite.errors import DefinitionError, ShapeError, blaming, warn
from caffelite.files import as_path
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import LayerParameter, ResizeParameter, TransformationParameter
from caffelite.tools.segment import is_segmenter

_RESIZE_MODES = {
    ResizeParameter.WARP: "resize to",
    ResizeParameter.FIT_SMALL_SIZE: "resize to cover",
    ResizeParameter.FIT_LARGE_SIZE_AND_PAD: "resize and pad to",
}


class Prepared(NamedTuple):
    inputs: Array
    """Of shape (crops, channels, height, width), with one crop or ten."""
    image_size: Shape
    """The height and width of the image as it was read."""
    region: tuple[float, ...]
    """The left, top, right and bottom of the central crop, in pixels of that image. Padding lies outside it."""


@dataclass(frozen=True)
class Preprocessing:
    """The steps, in their order. An image is (channels, height, width) in BGR: bytes, or floats from 0 to 1."""

    shape: Shape
    """The channels, height and width of the net's input."""
    size: Sequence[int] | None = None
    """The height and width to resize to. Without it, an image keeps its own."""
    fitting: TransformationParameter = field(default_factory=TransformationParameter)
    """SSD's `resize_param` and `noise_param`, and DeepLab's `scale_factors`."""
    crops: int = 0
    """How many crops of the input's size are taken: none, the central one, or ten."""
    pads: bool = False
    """Whether an image that is smaller than the crop is padded with the mean, as by DeepLab, and not enlarged."""
    channel_swap: Sequence[int] | None = None
    """The net's channels as indices into RGB. By default they are BGR."""
    raw_scale: float = 255
    """The value of white."""
    mean: NDArray[Any] = field(default_factory=lambda: np.zeros(1))
    """One value, one for each channel, or an image."""
    scale: Sequence[float] = (1,)
    """One value, or one for each channel."""

    def __post_init__(self) -> None:
        channels, swap = self.shape[0], self.channel_swap
        if self.size is not None and (len(self.size) != 2 or min(self.size) < 1):
            raise ShapeError(f"Cannot resize to {tuple(self.size)}: give a height and a width of at least 1")
        if swap is not None and (len(swap) != channels or not all(-channels <= n < channels for n in swap)):
            raise ShapeError(f"The channel swap {list(swap)} does not fit the input's {channels} channel(s)")
        for name, values in ("mean", self.mean), ("scale", self.scale), ("raw scale", [self.raw_scale]):
            if np.ndim(values) not in (1, 3) or len(values) not in (1, channels):
                raise ShapeError(f"The {name} has shape {np.shape(values)}, but the input has {channels} channel(s)")
            if not np.isfinite(values).all():
                raise DefinitionError(f"The {name} must be finite")

    def __call__(self, image: Pixels) -> Prepared:
        """Any number of threads may call it at once."""
        if len(image) != self.shape[0]:
            raise ShapeError(f"The net's input has {self.shape[0]} channel(s), but the image has {len(image)}")
        original = image.shape[1:]
        image, corner, extent = self._framed(image)
        windows = list(self._windows(image.shape[1:]))
        inputs = np.stack([self._values(image, window) for window in windows])
        if self.crops > 1:
            inputs = np.concatenate([inputs, inputs[..., ::-1]])
        start = [span.start for span in windows[-1]] - corner
        edges = np.array([start, start + inputs.shape[2:]]) * original / extent
        return Prepared(inputs, original, tuple(edges[:, ::-1].ravel().tolist()))

    def __str__(self) -> str:
        channels, height, width = self.shape
        swap, fitting = self.channel_swap or (2, 1, 0), self.fitting.resize_param
        steps = ["".join("RGB"[n] for n in swap) if channels == 3 else "gray" if channels == 1 else "all channels"]
        steps[0] += f" in 0..{self.raw_scale:g}"
        if self.size:
            steps.append(f"resize to {self.size[0]} x {self.size[1]}")
        steps += [f"zoom by {factor:g}" for factor in self.fitting.scale_factors]
        if self.fitting.HasField("resize_param"):
            steps.append(f"{_RESIZE_MODES[fitting.resize_mode]} {fitting.height} x {fitting.width}")
        if self.fitting.HasField("noise_param"):
            steps.append("filter by noise_param")
        if self.crops:
            steps.append(f"{'ten crops' if self.crops > 1 else 'central crop'} of {height} x {width}")
        if self.mean.any():
            steps.append(f"subtract {_listed(self.mean) if self.mean.ndim == 1 else 'the mean image'}")
        if any(factor != 1 for factor in self.scale):
            steps.append(f"multiply by {_listed(self.scale)}")
        return "; ".join(steps)

    def _framed(self, image: Pixels) -> tuple[Pixels, NDArray[Any], NDArray[Any]]:
        """The frame that is to be cropped, and the corner and the size of the image within it."""
        if self.size:
            image = _resized(image, self.size)
        for factor in self.fitting.scale_factors:
            image = _resized(image, [max(int(np.float32(factor) * length), 1) for length in image.shape[1:]])
        place = self._resizer.fit(*image.shape[1:])
        corner, extent = np.array([place.top, place.left]), np.array([place.height, place.width])
        if self._resizer.is_needed:
            planes = image if image.dtype == np.uint8 else np.rint(image.clip(0, 1) * 255).astype(np.uint8)
            (image,) = self._resizer.whole([planes], rng.generator(0), lambda _: "")
        if self.crops and not self.pads and (zoom := max(np.divide(self.shape[1:], place.frame))) > 1:
            image = _resized(image, [round(zoom * length) for length in place.frame])
            corner, extent = corner * zoom, extent * zoom
        return image, corner, extent

    def _windows(self, frame: Shape) -> Iterator[tuple[slice, slice]]:
        """The centre, after the four corners if ten crops are wanted. The other five are their mirror images."""
        height, width = self.shape[1:] if self.crops else frame
        bottom, right = max(frame[0] - height, 0), max(frame[1] - width, 0)
        five = [(0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)]
        for top, left in five if self.crops > 1 else five[-1:]:
            yield slice(top, top + height), slice(left, left + width)

    def _values(self, image: Pixels, window: tuple[slice, slice]) -> Array:
        """A crop, with its channels swapped, its mean subtracted and its scale applied, all in float32."""
        pixels = image[:, *window]
        if self.channel_swap is not None:
            pixels = (pixels[::-1] if len(pixels) == 3 else pixels)[list(self.channel_swap)]
        values: Array = pixels.astype(np.float32, order="C")
        if (factor := self.raw_scale / (255 if image.dtype == np.uint8 else 1)) != 1:
            values *= np.float32(factor)
        mean = self._mean[:, *window] if self._mean.shape[1:] == image.shape[1:] else self._mean
        if mean.shape[1:] not in ((1, 1), values.shape[1:]):
            raise ShapeError(f"The mean has shape {mean.shape}, but the image comes to {image.shape}")
        values -= mean
        values *= np.array(self.scale, np.float32).reshape(-1, 1, 1)
        if self.crops and values.shape != self.shape:
            return np.pad(values, [(0, missing) for missing in np.subtract(self.shape, values.shape)])
        return values

    @cached_property
    def _resizer(self) -> Resizer:
        return Resizer(self.fitting)

    @cached_property
    def _mean(self) -> Array:
        return self.mean.astype(np.float32).reshape(len(self.mean), *self.mean.shape[1:] or (1, 1))

    def with_mean(self, mean: NDArray[Any]) -> "Preprocessing":
        """A mean image is cropped along with frames of its own size, and otherwise resized to the input's size."""
        mean = mean[0] if mean.ndim == 4 and len(mean) == 1 else mean[None] if mean.ndim == 2 else mean
        if mean.ndim != 3:
            return replace(self, mean=mean)
        is_fitted = self.fitting.HasField("resize_param")
        size = self.size or (None if is_fitted else mean.shape[1:] if self.crops else self.shape[1:])
        if mean.shape[1:] not in (self._resizer.fit(*size or self.shape[1:]).frame, self.shape[1:]):
            warn(f"The mean has shape {mean.shape}, and is resized to the input's shape {self.shape}.")
            mean = _resized(mean, self.shape[1:])
        return replace(self, mean=mean, size=size)

    def with_crops(self, size: Sequence[int], crops: int) -> "Preprocessing":
        """With images resized to this height and width, in place of any other geometry, and then cropped."""
        cropping = replace(self, size=size, crops=crops, fitting=TransformationParameter())
        if min(np.subtract(size, self.shape[1:])) < 0:
            raise ShapeError(f"Cannot crop {self.shape[1]}x{self.shape[2]} out of an image of {size[0]}x{size[1]}")
        return cropping.with_mean(self.mean)


def own_preprocessing(net: Net) -> tuple[Preprocessing, str]:
    """What the net's first input asks for, and a few words on how that is known."""
    if not net.inputs or len(net.blobs[net.inputs[0]].shape) != 4:
        raise DefinitionError("The net needs an input of shape (batch, channels, height, width): use a deploy net")
    site = next(site for site in net.wiring.sites if site.top and site.tops[0].name == net.inputs[0])
    layer, shape = site.layer.layer_param, tuple(site.top[0].shape[1:])
    if layer.HasField("transform_param") or layer.HasField("image_data_param"):
        with blaming(site.place):
            return _recorded(layer, shape, Path(net.wiring.definition.origin).parent, is_segmenter(net)), "as trained"
    if any(layer.type == "Region" for layer in net.layers):
        rgb = (0, 1, 2) if shape[0] == 3 else None
        return Preprocessing(shape, shape[1:], channel_swap=rgb, scale=(1 / 255,)), "as in Darknet"
    return Preprocessing(shape, shape[1:]), "the net records none"


def _recorded(layer: LayerParameter, shape: Shape, folder: Path, takes_any_size: bool) -> Preprocessing:
    """What an Input layer records, without what is random. Where its shape has been changed since, the shape wins."""
    param, reading = TransformationParameter(), layer.image_data_param
    param.CopyFrom(layer.transform_param)
    if param.mean_file and (beside := folder / as_path(param.mean_file)).is_file():
        param.mean_file = str(beside)
    if len(param.scale_factors) > 1:
        param.ClearField("scale_factors")
    if not all(0 < factor < np.inf for factor in param.scale_factors):
        raise DefinitionError(f"scale_factors must be finite and above 0, not {list(param.scale_factors)}")
    if bool(reading.new_height) != bool(reading.new_width):
        raise DefinitionError("give both new_height and new_width, or neither")
    if len(param.resize_param.interp_mode) > 1:
        del param.resize_param.interp_mode[1:]
    transformer = DataTransformer(param, TEST)
    size: Shape | None = (reading.new_height, reading.new_width) if reading.new_height else None
    if not param.HasField("resize_param"):
        if not transformer.crop and (size or not takes_any_size):
            size = shape[1:]
            param.ClearField("scale_factors")
    elif not transformer.crop and param.resize_param.resize_mode != ResizeParameter.FIT_SMALL_SIZE:
        param.resize_param.height, param.resize_param.width = shape[1:]
    steps = Preprocessing(shape, size, param, int(bool(transformer.crop)), takes_any_size, scale=(param.scale,))
    return steps.with_mean(transformer.mean if param.mean_file else transformer.mean.ravel())


def _resized(image: Pixels, size: Sequence[int]) -> Pixels:
    if image.dtype == np.uint8:
        return resize(image, *size)
    return io.resize_image(image.transpose(1, 2, 0), size).transpose(2, 0, 1)


def _listed(values: Sequence[float] | NDArray[Any]) -> str:
    return ", ".join(f"{value:g}" for value in values)
