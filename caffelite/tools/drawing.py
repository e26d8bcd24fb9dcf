"""Drawing boxes and masks over a picture. A class has the same colour wherever it is shown."""

import colorsys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from caffelite.files import StrPath, replacing

_HUE_STEP = 0.618  # keeps the colours of neighbouring classes apart
_OPACITY = 160  # of a mask, in 255ths
VOID = 255
"""The class number of pixels that do not count, in VOC's masks and most others."""


class Box(NamedTuple):
    corners: Sequence[float]
    """Left, top, right and bottom, in pixels of the picture."""
    label: int
    caption: str = ""


def class_colour(label: int) -> tuple[int, ...]:
    """Red, green and blue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * _HUE_STEP % 1, 0.6, 1))


def to_picture(image: NDArray[Any]) -> Image.Image:
    """An RGB picture of (height, width, 1 or 3) bytes, or of values from 0 to 1 as `io.load_image` gives them."""
    rgb = np.broadcast_to(image, (*image.shape[:2], 3))
    return Image.fromarray(rgb if rgb.dtype == np.uint8 else (rgb.clip(0, 1) * 255).round().astype(np.uint8))


def save_photo(path: StrPath, picture: Image.Image) -> None:
    """Write a PNG at zlib's fastest level, as a photo gains little from the others."""
    with replacing(path) as draft:
        picture.save(draft, "PNG", compress_level=1)


def outline(picture: Image.Image, boxes: Iterable[Box]) -> None:
    """Draw on an RGB picture. Later boxes lie on top. A caption that would hide another goes below its box."""
    pen, line = ImageDraw.Draw(picture), max(round(max(picture.size) / 350), 1)
    font = ImageFont.load_default(8 + 4 * line)
    captioned = Image.new("1", picture.size)
    for corners, label, caption in boxes:
        pen.rectangle(tuple(corners), outline=class_colour(label), width=line)
        if caption:
            _, _, width, height = (edge + 2 * line for edge in font.getbbox(caption))
            left, top = max(min(corners[0], picture.width - width), 0), max(corners[1] - height, 0)
            if captioned.crop((left, top, left + width, top + height)).getbbox():
                top = min(corners[3], picture.height - height)
            ImageDraw.Draw(captioned).rectangle((left, top, left + width, top + height), fill=1)
            pen.rectangle((left, top, left + width, top + height), fill=class_colour(label))
            pen.text((left + line, top), caption, fill="black", font=font)


def tint(picture: Image.Image, mask: NDArray[Any]) -> None:
    """Lay a mask of class numbers over an RGB picture of any size. Class 0 stays clear, and void pixels turn white."""
    labels, places = np.unique(mask, return_inverse=True)
    special = {0: (0, 0, 0, 0), VOID: (255, 255, 255, _OPACITY)}
    colours = [special.get(label) or (*class_colour(label), _OPACITY) for label in map(int, labels)]
    layer = Image.fromarray(np.array(colours, np.uint8)[places]).resize(picture.size, Image.Resampling.NEAREST)
    picture.paste(layer, mask=layer)
