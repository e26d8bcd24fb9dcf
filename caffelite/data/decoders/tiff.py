"""TIFF: a directory of tagged entries. OpenCV takes its bytes from libtiff's conversion of any image to RGBA."""

import struct
from typing import TYPE_CHECKING

import numpy as np

from caffelite.data.decoders.planes import Planes, bands, deep_bands, open_image, planes_of, with_channels

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"  # the last two are BigTIFF's

_BITS, _PHOTOMETRIC, _SAMPLES, _COLOR_MAP, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 258, 262, 277, 320, 338, 339
_PIXEL_TAGS = {  # all that say how the pixels are stored
    *(256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 292, 293, 317, 320),
    *(322, 323, 324, 325, 332, 338, 339, 347, *range(512, 522), *range(529, 533)),
}
_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_UNASSOCIATED_ALPHA = 2  # the colors have not been multiplied by it
_SIGNED = 2
_SHORT = 3  # the type of an entry


class _Directory:
    """The entries of a file's first image, without the metadata."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._order = "<" if content.startswith(b"II") else ">"
        is_big = b"+" in content[:4]
        self._offset = struct.Struct(self._order + ("Q" if is_big else "I"))
        self._count = struct.Struct(self._order + ("Q" if is_big else "H"))
        self._entry = struct.Struct(self._order + ("HHQ8s" if is_big else "HHI4s"))  # tag, type, count, value or offset
        (start,) = self._offset.unpack_from(content, self._offset.size)
        (count,) = self._count.unpack_from(content, start)
        entries = self._entry.iter_unpack(content[start + self._count.size :][: count * self._entry.size])
        self.entries = {tag: entry for tag, *entry in reversed(list(entries)) if tag in _PIXEL_TAGS}

    def first_short(self, tag: int) -> int | None:
        if tag not in self.entries:
            return None
        _, count, value = self.entries[tag]
        if 2 * count > len(value):  # so this is where the values are
            (start,) = self._offset.unpack(value)
            value = self._content[start : start + 2]
        return int(struct.unpack_from(f"{self._order}H", value)[0])

    def set_short(self, tag: int, value: int) -> None:
        self.entries[tag] = [_SHORT, 1, struct.pack(f"{self._order}H", value)]

    def file(self) -> bytes:
        """The content, with this directory at its end in place of the original."""
        size = self._offset.size
        head = self._content[:size] + self._offset.pack(len(self._content))
        entries = (self._entry.pack(tag, *entry) for tag, entry in sorted(self.entries.items()))
        return b"".join([head, self._content[2 * size :], self._count.pack(len(self.entries)), *entries, bytes(size)])


def decode(content: bytes, color: bool | None) -> Planes:
    directory = _Directory(content)
    is_deep = directory.first_short(_BITS) == 16
    is_negative = is_deep and directory.first_short(_PHOTOMETRIC) == _WHITE_IS_ZERO
    multiplies_by_alpha = directory.first_short(_EXTRA_SAMPLES) == _UNASSOCIATED_ALPHA
    # Have Pillow hand over the values as they are stored.
    if is_negative:
        directory.set_short(_PHOTOMETRIC, _BLACK_IS_ZERO)
    if _EXTRA_SAMPLES in directory.entries and directory.first_short(_SAMPLES) in (2, 4):
        directory.set_short(_EXTRA_SAMPLES, _UNASSOCIATED_ALPHA)
    if directory.first_short(_SAMPLE_FORMAT) == _SIGNED:
        del directory.entries[_SAMPLE_FORMAT]

    image = open_image(bare := directory.file())
    if is_deep and image.mode in ("RGB", "RGBA"):
        planes = ((deep_bands(bare, "BGRA"[: len(image.mode)]).astype(np.uint32) + 128) // 257).astype(np.uint8)
    else:
        planes = _planes(image, color)
    if is_negative:
        planes = 255 - planes
    if multiplies_by_alpha and len(planes) == 4:
        colors = (planes[:3].astype(np.uint16) * planes[3] + 127) // 255
        planes = np.array([*colors, planes[3]], np.uint8)
    return with_channels(planes, color)


def _planes(image: "ImageFile", color: bool | None) -> Planes:
    match image.mode:
        case "CMYK":
            light = 255 - bands(image, "CMYK", "YMCK").astype(np.uint16)
            return np.array(light[:3] * light[3] // 255, np.uint8)
        case "RGBA":
            return bands(image, "RGBA", "BGRA")
        case "LA":
            return bands(image, "L", "L")
        case "P" | "PA":
            palette = np.reshape(image.tag_v2[_COLOR_MAP], (3, -1))[::-1]  # type: ignore[attr-defined]
            palette = palette >> 8 if palette.max() > 255 else palette  # some writers put bytes there
            return np.asarray(palette.astype(np.uint8)[:, np.asarray(image.getchannel(0))], order="C")
    return planes_of(image, color)
