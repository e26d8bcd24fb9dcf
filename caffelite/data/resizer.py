"""What `resize_param` and `noise_param` ask for. They act on an image before the transformer crops it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from caffelite.data.datum import Pixels
from caffelite.data.decoders.planes import Planes
from caffelite.data.filters import check_noise, filtered
from caffelite.data.fitting import Fit, fit
from caffelite.data.settings import colour_of
from caffelite.data.workers import over_images
from caffelite.engine.blob import MOST_PIXELS
from caffelite.errors import CaffeError, DataError, ShapeError, blaming
from caffelite.kernels import taps
from caffelite.kernels.resample import Window, resample
from caffelite.proto.caffe_pb2 import ResizeParameter, TransformationParameter

_INTERPOLATIONS = {
    ResizeParameter.LINEAR: taps.linear,
    ResizeParameter.AREA: taps.area,
    ResizeParameter.NEAREST: taps.nearest,
    ResizeParameter.CUBIC: taps.cubic,
    ResizeParameter.LANCZOS4: taps.lanczos,
}


class Cutout(NamedTuple):
    """The part of an image that is to be resized. `colours` and `window` are as `resample` takes them."""

    image: Pixels
    window: Window
    colours: bytes = b""

    @staticmethod
    def whole(image: Pixels) -> "Cutout":
        return Cutout(image, Window(0, 0, *image.shape[1:]))


class Resizer:
    """Resizes, pads and filters images, on all cores. Whatever is random comes from the generator that it is given."""

    def __init__(self, param: TransformationParameter) -> None:
        self._resize = param.resize_param if param.HasField("resize_param") else None
        self._noise = param.noise_param if param.HasField("noise_param") else None
        self._interpolations = [_INTERPOLATIONS[mode] for mode in param.resize_param.interp_mode] or [taps.linear]
        self._fill = lru_cache(lambda channels: colour_of(param.mean_value, "mean_value", channels).tobytes())
        self._frame_pixels = prod(self.fit(1, 1).frame)
        with blaming("noise_param"):
            check_noise(param.noise_param)

    @property
    def is_needed(self) -> bool:
        return self._resize is not None or self._noise is not None

    def fit(self, height: int, width: int) -> Fit:
        """Where an image of this size comes to lie."""
        place = Fit(0, 0, height, width, height, width) if self._resize is None else fit(self._resize, height, width)
        if prod(place.frame) > MOST_PIXELS:
            raise ShapeError(
                f"An image would grow to {place.frame_height} x {place.frame_width} pixels, "
                f"and the limit is {MOST_PIXELS:,}"
            )
        return place

    def whole(self, images: Sequence[Pixels], random: np.random.Generator, place: Callable[[int], str]) -> list[Pixels]:
        """For whole images. It draws from a child of `random`, and so leaves the crops as in a layer without it."""
        if not self.is_needed:
            return list(images)
        return self(list(map(Cutout.whole, images)), random.spawn(1)[0], place)

    def __call__(
        self, cutouts: Sequence[Cutout], random: np.random.Generator, place: Callable[[int], str]
    ) -> list[Pixels]:
        """For a message, `place` describes an image by its number."""
        choices = random.integers(len(self._interpolations), size=len(cutouts)).tolist()
        speckles = random.spawn(len(cutouts)) if self._noise is not None and self._noise.saltpepper else None

        def make(number: int) -> Pixels:
            try:  # costs nothing, unlike a `with` block
                image = self._resized(cutouts[number], self._interpolations[choices[number]])
                if self._noise is None:
                    return image
                _check_picture(image, "noise_param")
                return filtered(image, self._noise, speckles[number] if speckles else None)
            except CaffeError:
                with blaming(place(number)):
                    raise

        pixels = max(cutouts[0].image[0].size, self._frame_pixels)
        return over_images(make, range(len(cutouts)), pixels)

    def _resized(self, cutout: Cutout, interpolation: taps.Interpolation) -> Pixels:
        image, window, colours = cutout
        place = self.fit(window.height, window.width)
        size = place.height, place.width
        if not colours and size == place.frame == image.shape[1:] and window == (0, 0, *size):
            return image
        if colours:
            _check_picture(image, "distort_param")
        if image.dtype != np.uint8:
            raise DataError("The record holds floats, and only bytes can be resized, expanded or sampled")
        resized = resample(image, window, size, interpolation, self._fill(len(image)), colours)
        return resized if self._resize is None or size == place.frame else _padded(resized, place, self._resize)


def _padded(image: Planes, place: Fit, param: ResizeParameter) -> Planes:
    bottom, right = place.top + place.height, place.left + place.width
    if param.pad_mode != ResizeParameter.CONSTANT:
        widths = (0, 0), (place.top, place.frame_height - bottom), (place.left, place.frame_width - right)
        return np.pad(image, widths, "reflect" if param.pad_mode == ResizeParameter.MIRRORED else "edge")
    frame = np.empty((len(image), *place.frame), np.uint8)
    frame[...] = colour_of(param.pad_value, "pad_value", len(image)).reshape(-1, 1, 1)
    frame[:, place.top : bottom, place.left : right] = image
    return frame


def _check_picture(image: Pixels, field: str) -> None:
    if image.dtype != np.uint8 or len(image) not in (1, 3):
        raise DataError(f"{field} needs bytes in 1 or 3 channels, but the image has {len(image)} of {image.dtype}")
