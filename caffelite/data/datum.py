"""A Datum is one record: a label, and an array held as bytes, as floats or as an image file."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import ArrayLike, NDArray

from caffelite.data.images import decode_image
from caffelite.errors import DataError, ShapeError
from caffelite.proto.caffe_pb2 import Datum

Pixels = NDArray[Any]  # uint8 or float32, (channels, height, width)


def parse_datum(record: bytes) -> Datum:
    try:
        return Datum.FromString(record)  # a reused Datum would keep the memory of every record parsed into it
    except DecodeError as error:
        raise DataError(f"The {len(record)} bytes are not a Datum") from error


def array_to_datum(array: ArrayLike, label: int | None = None) -> Datum:
    """Store a (channels, height, width) array: uint8 as bytes, anything else as floats."""
    array = np.asarray(array)
    if array.ndim != 3:
        raise ShapeError(f"A Datum holds (channels, height, width), but the array has shape {array.shape}")
    if label is not None and not (-(2**31) <= label < 2**31 and label == int(label)):
        raise DataError(f"A Datum's label is a 32-bit integer, not {label}")
    channels, height, width = array.shape
    datum = Datum(channels=channels, height=height, width=width, label=None if label is None else int(label))
    if array.dtype == np.uint8:
        datum.data = array.tobytes()
    else:
        datum.float_data.extend(array.astype(np.float32).ravel().tolist())
    return datum


def datum_to_array(datum: Datum) -> Pixels:
    """The array of a Datum that is not encoded. One of bytes is read-only."""
    shape = channels, height, width = datum.channels, datum.height, datum.width
    data = datum.data
    count = len(data) or len(datum.float_data)
    if count != channels * height * width or channels <= 0 or height <= 0 or width <= 0:
        unknown = UnknownFieldSet(datum)  # such as a first field that is not the number of channels
        if len(unknown) and unknown[0].field_number == Datum.CHANNELS_FIELD_NUMBER:
            raise DataError(
                "The record is not a Datum: it starts with a nested message, as SSD's AnnotatedDatum "
                "and Caffe2's TensorProtos do. The former is read by an AnnotatedData layer"
            )
        raise DataError(f"The Datum has shape {shape} and {count} {'bytes' if data else 'floats'}{_diagnosis(datum)}")
    if data:
        return np.ndarray(shape, np.uint8, data)
    return np.asarray(datum.float_data, np.float32).reshape(shape)


def decode_datum(datum: Datum, color: bool | None = None) -> Pixels:
    """The array of any Datum. `color` is for encoded ones, as in `decode_image`."""
    return decode_image(datum.data, color) if datum.encoded else datum_to_array(datum)


def _diagnosis(datum: Datum) -> str:
    count = datum.channels * datum.height * datum.width
    if datum.encoded:
        return ": it is an encoded image, which decode_datum reads"
    if min(datum.channels, datum.height, datum.width) <= 0:
        return ": channels, height and width must all be positive"
    if len(datum.data) in (2 * count, 4 * count, 8 * count):
        return f", not {count}: `data` is for uint8, and wider numbers belong in `float_data`"
    return f", not {count}"
