"""The filters of `noise_param`, on gray or BGR planes, with the arithmetic that OpenCV has for bytes."""

import io
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from caffelite.data.decoders.planes import USUAL_LUMINANCE, Luminance, Planes
from caffelite.data.images import decode_image
from caffelite.data.settings import check_range, colour_of
from caffelite.errors import DataError, DefinitionError
from caffelite.proto.caffe_pb2 import NoiseParameter, SaltPepperParameter

_GRAY = Luminance(3735, 19235, 9798)
_GAUSSIAN = 9, 29, 55, 70, 55, 29, 9  # of sigma 1.5, in 256ths
_TILES, _CLIP_LIMIT = 8, 4  # CLAHE's tiles along a side, and its highest count of a value over the mean count
_LONGEST_JPEG_SIDE = 65_500
_XYZ = np.array([[0.180423, 0.357580, 0.412453], [0.072169, 0.715160, 0.212671], [0.950227, 0.119193, 0.019334]])
"""From linear BGR."""


def check_noise(param: NoiseParameter) -> None:
    check_range(param.saltpepper_param, "fraction", 0, 1)
    if not param.jpeg <= 100:
        raise DefinitionError(f"jpeg is a quality of at most 100, not {param.jpeg:g}")
    if param.saltpepper and not param.saltpepper_param.value:
        raise DefinitionError("saltpepper needs a value in saltpepper_param")


def filtered(image: Planes, param: NoiseParameter, random: np.random.Generator | None) -> Planes:
    """The image after each filter that is asked for. Only `saltpepper` needs `random`."""
    if (param.convert_to_hsv or param.convert_to_lab) and len(image) != 3:
        raise DataError("convert_to_hsv and convert_to_lab need an image in colour")
    if param.decolorize and len(image) == 3:
        image = _GRAY.of(image).astype(np.uint8).repeat(3, axis=0)
    if param.gauss_blur:
        image = _blurred(image)
    if param.hist_eq:
        image = _with_luma(_equalised, image)
    if param.clahe:
        image = _with_luma(_equalised_in_tiles, image)
    if param.jpeg > 0:
        image = _through_jpeg(image, int(param.jpeg))
    if param.erode:
        image = _eroded(image)
    if param.posterize:
        image = image & np.uint8(0xC0) | np.uint8(0x20)  # the middle of each quarter of the range
    if param.inverse:
        image = ~image
    if param.saltpepper:
        assert random is not None
        image = _speckled(image, param.saltpepper_param, random)
    if param.convert_to_hsv:
        image = _hsv(image)
    if param.convert_to_lab:
        image = _lab(image)
    return image


def _blurred(image: Planes) -> Planes:
    _, height, width = image.shape
    padded = np.pad(image, [(0, 0), (3, 3), (3, 3)], "reflect").astype(np.uint16)
    along = np.asarray(sum(weight * padded[..., j : j + width] for j, weight in enumerate(_GAUSSIAN)), np.uint32)
    down = np.asarray(sum(weight * along[:, i : i + height] for i, weight in enumerate(_GAUSSIAN)))
    return np.asarray((down + 2**15) >> 16, np.uint8)


def _with_luma(change: Callable[[NDArray[np.uint8]], NDArray[np.uint8]], image: Planes) -> Planes:
    """Change a gray image, or the Y of YCrCb. The factors are those of BT.601, in 16384ths."""
    if len(image) == 1:
        return change(image[0])[np.newaxis]
    (luma,) = USUAL_LUMINANCE.of(image)
    cr = (((image[2] - luma) * 11682 + 8192) >> 14).clip(-128, 127)
    cb = (((image[0] - luma) * 9241 + 8192) >> 14).clip(-128, 127)
    chroma = (np.array([29049 * cb, -5636 * cb - 11698 * cr, 22987 * cr]) + 8192) >> 14
    return _bytes(change(luma.astype(np.uint8)) + chroma)


def _equalised(plane: NDArray[np.uint8]) -> NDArray[np.uint8]:
    counts = np.bincount(plane.ravel(), minlength=256)
    above_darkest = counts.cumsum() - counts[plane.min()]
    if not above_darkest[-1]:
        return plane
    return _bytes(above_darkest.astype(np.float32) * np.float32(255 / above_darkest[-1]))[plane]


def _equalised_in_tiles(plane: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """CLAHE: each tile has a table from its clipped histogram, and a pixel blends those of the four nearest tiles."""
    padded = plane
    if any(side % _TILES for side in plane.shape):
        padded = np.pad(plane, [(0, _TILES - side % _TILES) for side in plane.shape], "reflect")
    height, width = (side // _TILES for side in padded.shape)
    tiles = padded.reshape(_TILES, height, _TILES, width).swapaxes(1, 2).reshape(_TILES**2, -1)
    counts = np.bincount((tiles + 256 * np.arange(len(tiles))[:, np.newaxis]).ravel(), minlength=256 * len(tiles))
    counts = np.minimum(counts.reshape(-1, 256), max(_CLIP_LIMIT * height * width // 256, 1))
    for_all, rest = np.divmod(height * width - counts.sum(1, keepdims=True), 256)
    turn, offset = np.divmod(np.arange(256), 256 // np.maximum(rest, 1))  # the rest is spread at even steps
    counts += for_all + ((offset == 0) & (turn < rest))
    tables = np.rint(counts.cumsum(1).astype(np.float32) * np.float32(255 / (height * width))).ravel()

    def nearest_tiles(length: int, tile: int) -> list[tuple[NDArray[np.intp], NDArray[np.float32]]]:
        before, fraction = np.divmod(np.arange(length, dtype=np.float32) * np.float32(1 / tile) - 0.5, 1)
        return [((before + n).clip(0, _TILES - 1).astype(np.intp), w) for n, w in enumerate([1 - fraction, fraction])]

    blend, columns = np.zeros(plane.shape, np.float32), nearest_tiles(plane.shape[1], width)
    for row, row_weight in nearest_tiles(len(plane), height):
        entries = plane + 256 * _TILES * row[:, np.newaxis]
        blend += sum(tables[entries + 256 * column] * weight for column, weight in columns) * row_weight[:, np.newaxis]
    return _bytes(blend)


def _through_jpeg(image: Planes, quality: int) -> Planes:
    from PIL import Image

    if max(image.shape) > _LONGEST_JPEG_SIDE:
        raise DataError(f"An image of shape {image.shape} is too large for JPEG")
    file = io.BytesIO()
    Image.fromarray(image[::-1].transpose(1, 2, 0) if len(image) == 3 else image[0]).save(file, "JPEG", quality=quality)
    return decode_image(file.getvalue())


def _eroded(image: Planes) -> Planes:
    """The least of each pixel and its four neighbours."""
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1)], "edge")
    cross = image, padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
    return np.asarray(np.minimum.reduce(cross))


def _speckled(image: Planes, param: SaltPepperParameter, random: np.random.Generator) -> Planes:
    pixels = image.reshape(len(image), -1).copy()
    count = int(np.float32(param.fraction) * image[0].size)
    colour = colour_of(param.value, "saltpepper_param's value", len(image))
    pixels[:, random.integers(image[0].size, size=count)] = colour[:, np.newaxis]
    return pixels.reshape(image.shape)


def _hsv(image: Planes) -> Planes:
    """Hue counts in steps of 2 degrees. Quotients are products with reciprocals in 4096ths."""
    blue, green, red = planes = image.astype(np.int32)
    value = planes.max(0)
    chroma = value - planes.min(0)
    sixths = np.select(
        [value == red, value == green], [green - blue, blue - red + 2 * chroma], red - green + 4 * chroma
    )
    reciprocals = 4096 / np.arange(256).clip(1)
    hue = (sixths * np.rint(30 * reciprocals).astype(np.int32)[chroma] + 2048) >> 12
    saturation = (chroma * np.rint(255 * reciprocals).astype(np.int32)[value] + 2048) >> 12
    return np.array([hue % 180, saturation, value], np.uint8)


def _lab(image: Planes) -> Planes:
    """CIELAB of sRGB, with L stretched to 255 and 128 added to a and b."""
    level = np.arange(256, dtype=np.float32) / 255
    light = np.where(level > 0.04045, ((level + 0.055) / 1.055) ** 2.4, level / 12.92)
    xyz = np.einsum("kc,chw->khw", (_XYZ / _XYZ.sum(1, keepdims=True)).astype(np.float32), light[image])
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
    return _bytes(np.array([2.55 * (116 * y - 16), 500 * (x - y) + 128, 200 * (y - z) + 128]))


def _bytes(values: NDArray[np.number]) -> NDArray[np.uint8]:
    return np.asarray(values.round().clip(0, 255), np.uint8)
