"""An image with its mask: reading both, and resizing, cropping and mirroring both alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from caffelite.data.datum import Pixels
from caffelite.data.decoders.masks import Mask, first_coloured
from caffelite.data.images import check_new_size, read_image, read_mask, resize, resize_mask
from caffelite.data.lists import ListedPair
from caffelite.engine import Array
from caffelite.errors import DataError, ShapeError
from caffelite.files import describe

MaskReader = Callable[[str], Mask]


def read_pair(root: str, pair: ListedPair, color: bool = True, reader: MaskReader = read_mask) -> tuple[Pixels, Mask]:
    """The image, and its mask of the same size. `root` is put before their names."""
    image = read_image(root + pair.image, color)
    if isinstance(pair.mask, int):
        return image, np.full((1, *image.shape[1:]), pair.mask, np.float32)
    mask = reader(root + pair.mask)
    if mask.shape[1:] != image.shape[1:]:
        raise ShapeError(
            f"The mask '{pair.mask}' has {mask.shape[1]} x {mask.shape[2]} pixels, "
            f"but its image '{pair.image}' has {image.shape[1]} x {image.shape[2]}"
        )
    return image, mask


def read_label_image(path: str, rounded: bool) -> Mask:
    """A gray image as targets, from 0 for black to 1 for white."""
    planes = read_image(path)
    if place := first_coloured(planes):
        raise DataError(
            f"{describe(path)} has colours, as in row {place[0]}, column {place[1]}, but a label map goes from black "
            "to white. For class numbers, write normalize: false"
        )
    if planes.max() == 1:
        raise DataError(f"{describe(path)} holds only 0 and 1, but white is 255. To keep them, write normalize: false")
    return planes[:1] >> 7 if rounded else planes[:1] / np.float32(255)


class Example(NamedTuple):
    image: Pixels
    mask: Mask
    original_size: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """The steps, in their order. Sizes are a height and a width."""

    size: tuple[int, int] | None = None
    factors: tuple[float, ...] = ()
    """The size is multiplied by one of these."""
    padding: tuple[Array, int] | None = None
    """What fills the image's channels and the mask, below and to the right, up to the size of the crop."""
    crop: tuple[int, ...] | None = None
    crops_at_random: bool = False
    mirrors: bool = False

    DRAWS: ClassVar = 4

    def apply(self, image: Pixels, mask: Mask, draws: Sequence[float]) -> Example:
        """Whatever is random is decided by the `draws`, which are uniform in [0, 1)."""
        original_size = image.shape[1:]
        for_factor, for_top, for_left, for_mirror = draws
        if self.size:
            image, mask = resize(image, *self.size), resize_mask(mask, *self.size)
        if self.factors:
            factor = np.float32(self.factors[int(for_factor * len(self.factors))])
            size = [max(int(factor * length), 1) for length in image.shape[1:]]
            image, mask = resize(image, *size), resize_mask(mask, *size)
        if self.crop:
            window = slice(None), *map(self._span, image.shape[1:], self.crop, (for_top, for_left))
            image, mask = self._padded(image[window], mask[window], self.crop, image.shape[1:])
        if self.mirrors and for_mirror < 0.5:
            image, mask = image[..., ::-1], mask[..., ::-1]
        return Example(np.ascontiguousarray(image), mask, original_size)

    def _span(self, length: int, crop: int, draw: float) -> slice:
        slack = max(length - crop, 0)
        start = int(draw * (slack + 1)) if self.crops_at_random else slack // 2
        return slice(start, start + crop)

    def _padded(self, image: Pixels, mask: Mask, crop: Sequence[int], whole: Sequence[int]) -> tuple[Pixels, Mask]:
        if image.shape[1:] == crop:
            return image, mask
        if not self.padding:
            raise ShapeError(f"The crop is {crop[0]} x {crop[1]}, but the image has {whole[0]} x {whole[1]} pixels")
        check_new_size(*crop)
        mean, void = self.padding
        return _on_canvas(image, np.resize(mean, (len(image), 1, 1)), crop), _on_canvas(mask, void, crop)


def _on_canvas(planes: Pixels, filling: Array | int, size: Sequence[int]) -> Array:
    canvas = np.full((len(planes), *size), filling, np.float32)
    canvas[:, : planes.shape[1], : planes.shape[2]] = planes
    return canvas
