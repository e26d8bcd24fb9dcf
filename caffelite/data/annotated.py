"""An AnnotatedDatum is SSD's record: a Datum, with the boxes of the objects in its image."""

from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffelite.data.datum import parse_datum
from caffelite.errors import DataError
from caffelite.proto.caffe_pb2 import AnnotatedDatum, Datum

_NESTED_DATUM = b"\x0a"  # field 1 with a length. In a plain Datum, field 1 is a number


class Objects(NamedTuple):
    """The objects in one image. Each array has a row for each."""

    labels: NDArray[np.int32]
    instances: NDArray[np.int32]
    """An object's number among those of its class."""
    corners: NDArray[np.float32]
    """Left, top, right and bottom, as fractions of the image."""
    difficult: NDArray[np.bool_]


def is_annotated(record: bytes) -> bool:
    """Whether a database's record starts as an AnnotatedDatum does, and not as a Datum."""
    return record[:1] == _NESTED_DATUM


def parse_annotated(record: bytes) -> AnnotatedDatum:
    if not is_annotated(record):
        raise DataError("The record is not an AnnotatedDatum. A database of plain Datums is read by a Data layer")
    try:
        return AnnotatedDatum.FromString(record)
    except DecodeError as error:
        raise DataError(f"The {len(record)} bytes are not an AnnotatedDatum") from error


def parse_either(record: bytes) -> tuple[Datum, Objects | None]:
    """The Datum in a record of either kind, and its objects if the record is for detection."""
    if not is_annotated(record):
        return parse_datum(record), None
    annotated = parse_annotated(record)
    return annotated.datum, objects_in(annotated) if annotated.HasField("type") else None


def objects_in(record: AnnotatedDatum) -> Objects:
    found = [(group.group_label, one) for group in record.annotation_group for one in group.annotation]
    boxes = [one.bbox for _, one in found]
    return Objects(
        np.array([label for label, _ in found], np.int32),
        np.array([one.instance_id for _, one in found], np.int32),
        np.array([(box.xmin, box.ymin, box.xmax, box.ymax) for box in boxes], np.float32).reshape(-1, 4),
        np.array([box.difficult for box in boxes], np.bool_),
    )
