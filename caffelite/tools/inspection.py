"""Reading a whole database: what is in it, whether it is sound, and its mean."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.data import decode_datum
from caffelite.data.annotated import Objects, parse_either
from caffelite.data.datum import Pixels
from caffelite.data.decoders import jpeg
from caffelite.data.images import CUT_SHORT
from caffelite.data.label_map import class_names, holds_masks
from caffelite.db import DB, Record, open_db, show_key
from caffelite.errors import CaffeError, DataError, ShapeError, blaming
from caffelite.files import StrPath
from caffelite.log import logger
from caffelite.proto import write_binary
from caffelite.proto.caffe_pb2 import BlobProto, Datum
from caffelite.tools.annotations.boxes import has_area
from caffelite.tools.work import in_parallel, tracked


class Entry(NamedTuple):
    key: bytes
    datum: Datum
    pixels: Pixels
    objects: Objects | None  # in a detector's database


@dataclass
class Survey:
    """What a database holds. The counters cover the sound records among those that were read."""

    backend: str
    records: int
    classes: Mapping[int, str]
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)  # "uint8", "float32" or "encoded"
    labels: Counter[int] = field(default_factory=Counter)  # of the records that are not for detection
    pixels: Counter[int] = field(default_factory=Counter)  # by class, in place of the labels of masks
    boxes: Counter[int] = field(default_factory=Counter)  # by label
    difficult: Counter[int] = field(default_factory=Counter)  # those of the boxes that are marked so
    boxes_per_image: Counter[int] = field(default_factory=Counter)  # how many images have each number of boxes
    problems: list[str] = field(default_factory=list)  # one for each damaged record, with its key


def decode(record: Record) -> Entry:
    key, value = record
    with blaming(f"record {show_key(key)}"):
        datum, objects = parse_either(value)
        return Entry(key, datum, decode_datum(datum), objects)


def records_of(db: DB, limit: int | None = None) -> Iterator[Record]:
    """The first `limit` records, or all, with their progress shown. An empty database is an error."""
    if not len(db):
        raise DataError("It has no records")
    return tracked(islice(db, limit), min(len(db), limit or len(db)), "records")


def survey(source: StrPath, limit: int | None = None) -> Survey:
    """Decode every record, or the first `limit`, and count shapes, labels, boxes and damage."""
    with open_db(source) as db, blaming(f"Database {db.source}"):
        found = Survey(db.backend or "", len(db), class_names(source))
        of_masks = holds_masks(source)
        for entry in in_parallel(_examine, records_of(db, limit)):
            if isinstance(entry, str):
                found.problems.append(entry)
                continue
            found.shapes[entry.pixels.shape] += 1
            found.kinds["encoded" if entry.datum.encoded else entry.pixels.dtype.name] += 1
            if of_masks:
                classes, counts = np.unique(entry.pixels, return_counts=True)
                found.pixels.update(dict(zip(map(int, classes), counts.tolist(), strict=True)))
            elif entry.objects is None:
                found.labels[entry.datum.label] += 1
            else:
                found.boxes.update(entry.objects.labels.tolist())
                found.difficult.update(entry.objects.labels[entry.objects.difficult].tolist())
                found.boxes_per_image[len(entry.objects.labels)] += 1
    return found


def compute_image_mean(
    source: StrPath, output: StrPath | None = None, backend: str | None = None
) -> NDArray[np.float32]:
    """The mean record, of shape (channels, height, width). It is also saved as a BlobProto if there is an `output`.

    A detector's images vary in size, so without an `output` each counts as one pixel of its mean colour.
    """
    with open_db(source, backend=backend) as db, blaming(f"Database {db.source}"):
        entries = in_parallel(_decode_to_colour if output is None else decode, records_of(db))
        first = next(entries)
        total = first.pixels.astype(np.float64)  # Caffe's float32 sums start to round after 65,793 white pixels
        for key, _, pixels, _ in entries:
            if pixels.shape != total.shape:
                raise ShapeError(
                    f"record {show_key(key)} has shape {pixels.shape}, but {show_key(first.key)} has {total.shape}"
                )
            total += pixels
        mean = (total / len(db)).astype(np.float32)
    if output is not None:
        channels, height, width = mean.shape
        blob = BlobProto(num=1, channels=channels, height=height, width=width, data=mean.ravel().tolist())
        logger.info(f"Write to {output}")
        write_binary(output, blob)
    logger.info(f"Number of channels: {len(mean)}")
    for channel, plane in enumerate(mean):
        logger.info(f"mean_value channel [{channel}]: {plane.mean(dtype=np.float64):g}")
    return mean


def _decode_to_colour(record: Record) -> Entry:
    """Only a detector's image is reduced."""
    entry = decode(record)
    return entry if entry.objects is None else entry._replace(pixels=entry.pixels.mean(axis=(1, 2), keepdims=True))


def _examine(record: Record) -> Entry | str:
    try:
        entry = decode(record)
    except CaffeError as error:
        return str(error)
    if entry.pixels.dtype.kind == "f" and not np.isfinite(entry.pixels).all():
        return f"record {show_key(entry.key)}: It holds NaN or infinity"
    if entry.datum.encoded and jpeg.lacks_pixels(entry.datum.data):
        return f"record {show_key(entry.key)}: {CUT_SHORT}"
    if entry.objects is not None and (fault := _box_fault(entry.objects)):
        return f"record {show_key(entry.key)}: {fault}"
    return entry


def _box_fault(objects: Objects) -> str | None:
    """A box may pass its image's edge, as those from the fork's converter do, if some of it is inside."""
    unusable = ~(np.isfinite(objects.corners).all(axis=1) & has_area(objects.corners.clip(0, 1)))
    if unusable.any():
        label, corners = objects.labels[unusable][0], ", ".join(f"{edge:g}" for edge in objects.corners[unusable][0])
        return f"The box of label {label} with the corners {corners} has no area in the image, which goes from 0 to 1"
    return f"It has a box with the label {objects.labels.min()}" if (objects.labels < 0).any() else None
