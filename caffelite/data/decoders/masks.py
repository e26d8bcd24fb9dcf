"""Masks: image files whose pixels are class numbers. Here the stored numbers matter, and not how they look."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.data.decoders import jpeg, netpbm, png
from caffelite.data.decoders.planes import bands, deep_bands, open_image
from caffelite.errors import DataError

Mask = NDArray[Any]  # (1, height, width) whole numbers: uint8, or float32 if the file's are wider

_TIFF_BITS = 258  # the tag of the bits in each value


def decode(content: bytes, color: bool | None = None) -> Mask:
    if content.startswith(jpeg.SIGNATURE):
        raise DataError("The mask is a JPEG file, whose compression changes class numbers: save the original as a PNG")
    planes = _stored_planes(content)
    if place := first_coloured(planes):
        row, column = place
        raise DataError(
            f"The mask has colours, such as RGB {planes[::-1, row, column].tolist()} in row {row}, column {column}, "
            "where class numbers belong: save it as a palette or gray PNG"
        )
    if planes.dtype.kind == "f" and not (np.isfinite(planes) & (planes == np.trunc(planes))).all():
        raise DataError("The mask has values that are not whole numbers")
    return planes[:1] if planes.dtype == np.uint8 else planes[:1].astype(np.float32)


def first_coloured(planes: NDArray[Any]) -> tuple[int, int] | None:
    """The row and column of the first pixel that is not gray."""
    if len(planes) == 1 or not (coloured := (planes[1:] != planes[0]).any(axis=0)).any():
        return None
    return divmod(int(coloured.argmax()), int(coloured.shape[1]))


def _stored_planes(content: bytes) -> NDArray[Any]:
    """One plane, or three in BGR order."""
    if content.startswith(png.SIGNATURE):
        return png.stored_planes(content)
    if content.startswith(netpbm.SIGNATURES):
        return netpbm.stored_planes(content)[0]
    image = open_image(content)
    if image.mode == "1":
        return np.asarray(image).astype(np.uint8)[np.newaxis]
    if image.mode in ("LA", "PA"):
        return np.asarray(image.getchannel(0))[np.newaxis]
    if len(image.getbands()) == 1:
        return np.asarray(image)[np.newaxis]
    if 16 in getattr(image, "tag_v2", {}).get(_TIFF_BITS, ()):
        return deep_bands(content, "BGR")
    return bands(image, "RGB", "BGR")
