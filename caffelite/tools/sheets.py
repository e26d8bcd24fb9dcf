"""A sheet is a grid of pictures, each above its caption."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from caffelite.data.datum import Pixels
from caffelite.files import StrPath, replacing
from caffelite.text import printable
from caffelite.tools.encoding import image_format, to_pillow

SMALL, LARGE = 112, 224  # a tile's side in pixels: enough to tell a class, and to see boxes or masks
_GAP, _LINE = 8, 15  # pixels


class Tile(NamedTuple):
    picture: Image.Image
    caption: str
    """One line or several. Those that are too long are cut short."""


def thumbnail(pixels: Pixels, side: int = SMALL) -> Image.Image:
    """An RGB picture of a (channels, height, width) array, with a longer side of `side` pixels."""
    picture = to_pillow(viewable(pixels)).convert("RGB")
    zoom = side / max(picture.size)
    size = max(round(zoom * picture.width), 1), max(round(zoom * picture.height), 1)
    return picture.resize(size, Image.Resampling.NEAREST if zoom >= 2 else Image.Resampling.LANCZOS)


def viewable(pixels: Pixels) -> NDArray[np.uint8]:
    """Floats are stretched from black to white, and channels that are not colours are laid side by side."""
    if pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    return pixels if len(pixels) in (1, 3, 4) else np.hstack(list(pixels))[None]


def save_sheet(tiles: Sequence[Tile], output: StrPath) -> None:
    """Lay out at least one tile in rows, and write them as an image of the type that `output` ends in."""
    file_format, font = image_format(Path(output).suffix), ImageFont.load_default(12)
    side = max(max(tile.picture.size) for tile in tiles)
    tallest = max(tile.picture.height for tile in tiles)
    lines = max(tile.caption.count("\n") + 1 for tile in tiles)
    width, height = side + _GAP, tallest + 3 + lines * _LINE + _GAP
    columns = min(len(tiles), math.ceil(math.sqrt(1.6 * len(tiles) * tallest / side)))
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(tiles) / columns) * height + _GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (picture, caption) in enumerate(tiles):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        sheet.paste(picture, (left + (side - picture.width) // 2, top + (tallest - picture.height) // 2))
        for row, line in enumerate(caption.split("\n")):
            text = printable(line)[: side // 2]
            while len(text) > 3 and font.getlength(text) > side:
                text = text[:-4] + "..."
            pen.text((left + side // 2, top + tallest + 3 + row * _LINE), text, "black", font, anchor="ma")
    with replacing(output) as draft:
        sheet.save(draft, file_format)
