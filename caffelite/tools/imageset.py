"""Databases from image files."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np
from google.protobuf.message import Message

from caffelite.data import array_to_datum, decode_image, read_mask, resize, resize_mask
from caffelite.data.decoders import png
from caffelite.data.decoders.masks import Mask, first_coloured
from caffelite.data.decoders.planes import Planes
from caffelite.data.images import decode_file
from caffelite.data.label_map import MaskClasses
from caffelite.data.lists import ListedPair, lists_pairs
from caffelite.data.pairs import read_pair
from caffelite.db import Record
from caffelite.errors import CaffeError, DataError, DefinitionError, ShapeError, blaming, warn
from caffelite.files import StrPath, read_bytes
from caffelite.log import logger
from caffelite.proto.caffe_pb2 import Datum, LabelMap
from caffelite.tools import sources
from caffelite.tools.encoding import encode_image, image_format, same_format, to_pillow
from caffelite.tools.output import Split, deal, store
from caffelite.tools.sources import Sample, on_disk, prefix_of, skipping
from caffelite.tools.work import in_parallel, tracked

Shape = tuple[int, ...]

_MOST_CLASSES = 32  # in what is taken for a mask


@dataclass(frozen=True)
class ImageFormat:
    """How an image file becomes a Datum. The fields are the flags of Caffe's tool."""

    gray: bool = False
    resize_height: int = 0
    resize_width: int = 0
    encoded: bool = False
    encode_type: str = ""
    min_dim: int = 0
    max_dim: int = 0
    masks: bool = False
    """Whether pixels are class numbers, which must stay as they are. Caffe's tool has no such flag."""

    def __post_init__(self) -> None:
        size = self.resize_height, self.resize_width
        if any(size) and min(size) <= 0:
            raise DefinitionError(f"resize_height and resize_width must both be positive, or both 0, not {size}")
        if min(self.min_dim, self.max_dim) < 0:
            raise DefinitionError(f"min_dim and max_dim cannot be negative, but are {self.min_dim} and {self.max_dim}")
        if self.encode_type:
            image_format(self.encode_type)
        if self.masks and self.encode_type and not same_format(self.encode_type, "png"):
            raise DefinitionError(f"Masks are encoded as png, not as {self.encode_type}")

    def read(self, path: str, label: int) -> tuple[Datum, Shape]:
        """The file's record, and the shape of its pixels."""
        if self.masks:
            return self.mask_record(read_mask(path), label)
        content = read_bytes(path)
        pixels = decode_file(content, path, color=not self.gray)
        with blaming(path):
            resized = self.resized(pixels)
            if (self.encoded or self.encode_type) and resized is pixels and self._keeps(content):
                return Datum(data=content, label=label, encoded=True), pixels.shape
            return self.datum(resized, label, Path(path).suffix), resized.shape

    def mask_record(self, mask: Mask, label: int) -> tuple[Datum, Shape]:
        """An encoded mask becomes a gray PNG, since a Data layer would decode a palette to its colours."""
        mask = self.resized(mask)
        if mask.dtype != np.uint8 and mask.min() >= 0 and mask.max() <= 255:
            mask = mask.astype(np.uint8)
        if mask.dtype != np.uint8 and (self.encoded or self.encode_type):
            raise DataError("The mask has numbers outside 0..255, which are stored as floats and cannot be encoded")
        return self.datum(mask, label, "png"), mask.shape

    def resized(self, pixels: Planes) -> Planes:
        """The same array if its size is right. `min_dim` and `max_dim` keep its proportions, and come first."""
        _, height, width = pixels.shape
        to_size = resize_mask if self.masks else resize
        if not (self.min_dim or self.max_dim):
            return to_size(pixels, self.resize_height or height, self.resize_width or width)
        zoom = max(self.min_dim / min(height, width), 1)
        if self.max_dim:
            zoom = min(zoom, self.max_dim / max(height, width))
        return to_size(pixels, max(round(zoom * height), 1), max(round(zoom * width), 1))

    def datum(self, pixels: Planes, label: int, ending: str) -> Datum:
        """The pixels as they are, or encoded afresh, by default as the file with this `ending` that they came from."""
        if self.encoded or self.encode_type:
            return Datum(data=encode_image(pixels, self.encode_type or ending), label=label, encoded=True)
        datum = array_to_datum(pixels, label)
        datum.encoded = False  # Caffe's records spell this out
        return datum

    def encodes_as(self, ending: str) -> bool:
        """Whether records hold files of the type that has this ending."""
        return same_format(self.encode_type, ending) if self.encode_type else self.encoded

    def _keeps(self, content: bytes) -> bool:
        """Caffe 1.0 encodes afresh for any `encode_type`. From JPEG to JPEG that would only lose detail."""
        if self.resize_height or not self.encode_type:
            return not self.resize_height
        return not self.gray and image_format(self.encode_type) == "JPEG" and content.startswith(b"\xff\xd8")


def convert_imageset(
    root: StrPath,
    listing: StrPath | None,
    database: StrPath,
    form: ImageFormat = ImageFormat(),
    *,
    backend: str = "lmdb",
    check_size: bool = False,
    skip_bad: bool = False,
    classes: Sequence[str] = (),
    columns: Sequence[str] = (),
    split: Split | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
) -> dict[Path, int]:
    """Store the images that a list file or a CSV file names, and count the records of each database.

    Without a `listing`, the folders in `root` are the classes, and the images are shuffled unless `shuffle` is False.
    Of a list of images with their masks, `form.masks` says which are stored. Either way both are checked, so that two
    such databases have the same keys.
    """
    prefix = prefix_of(root)
    pairs: dict[Sample, ListedPair] = {}
    if listing is None:
        samples, classes = sources.from_folders(root, classes)
    elif columns or Path(listing).suffix.lower() in (".csv", ".tsv"):
        samples, classes = sources.from_csv(listing, classes, columns)
    elif lists_pairs(listing, prefix):
        pairs = sources.from_pairs(listing, skip_bad)
        samples = list(pairs)
    else:
        samples = sources.from_list(listing, skip_bad)
    if not samples:
        raise DataError(f"{listing} lists no images")
    if form.masks:
        classes = MaskClasses(classes)
    elif not pairs:
        _warn_if_masks(prefix, samples, form)

    def convert(sample: Sample) -> tuple[Datum, Shape]:
        if pairs:
            _, mask = read_pair(prefix, pairs[sample])
            if form.masks:
                return form.mask_record(mask, sample.label)
        return form.read(on_disk(prefix + sample.name), sample.label)

    reader = Reader(convert, check_size, skip_bad)
    shuffle = listing is None if shuffle is None else shuffle
    counts = reader.store(samples, database, backend, classes, split, shuffle, seed)
    if len(reader.shapes) > 1:
        warn(f"The images have {len(reader.shapes)} sizes, so a Data layer needs a crop_size or batch_size: 1")
    return counts


def _warn_if_masks(prefix: str, samples: Sequence[Sample], form: ImageFormat) -> None:
    """Images without classes that have a palette, or few colours, are more likely masks than pictures."""
    if any(sample.label for sample in samples):
        return
    with suppress(CaffeError):  # the conversion will say what is wrong
        content = read_bytes(on_disk(prefix + samples[0].name))
        pixels = decode_image(content, color=True)
        is_changed = form.resized(pixels) is not pixels or (form.gray and first_coloured(pixels))
        colours = to_pillow(pixels).getcolors(_MOST_CLASSES) or ()  # none if there are more
        if png.has_palette(content) or (is_changed and len(colours) > 1):
            warn(
                f"'{samples[0].name}' looks like a mask, but is converted as a picture, which changes class numbers. "
                "If these are masks, give -masks"
            )


class _Listed(Protocol):
    """What a `Sample` has."""

    @property
    def name(self) -> str: ...
    @property
    def label(self) -> int: ...
    @property
    def place(self) -> str: ...


Listed = TypeVar("Listed", bound=_Listed)


class Reader(Generic[Listed]):
    """Turns samples into records on all cores, and keeps track of their shapes."""

    def __init__(self, convert: Callable[[Listed], tuple[Message, Shape]], check_size: bool, skip_bad: bool) -> None:
        self.convert, self.check_size, self.skip_bad = convert, check_size, skip_bad
        self.shapes: dict[Shape, str] = {}  # and the first file of each

    def store(
        self, samples: Sequence[Listed], database: StrPath, backend: str, classes: Sequence[str] | LabelMap,
        split: Split | None, shuffle: bool, seed: int,
    ) -> dict[Path, int]:  # fmt: skip
        """Write one database, or two with a `split`, and count their records."""
        logger.info(f"A total of {len(samples)} images.")
        parts = deal([sample.label for sample in samples], database, split, shuffle, seed)
        counts = store([(path, self._records([samples[i] for i in order])) for path, order in parts], backend, classes)
        if skipped := len(samples) - sum(counts.values()):
            warn(f"Skipped {skipped} of {len(samples)} images")
        return counts

    def _records(self, samples: list[Listed]) -> Iterator[Record]:
        results = tracked(in_parallel(self._read, samples), len(samples))
        for number, (sample, result) in enumerate(zip(samples, results, strict=True)):
            if result is not None:  # as in Caffe, a skipped image uses up its number
                value, shape = result
                self._note(sample, shape)
                yield b"%08d_%s" % (number, os.fsencode(sample.name)), value

    def _read(self, sample: Listed) -> tuple[bytes, Shape] | None:
        with skipping(self.skip_bad), blaming(sample.place):
            record, shape = self.convert(sample)
            return record.SerializeToString(), shape
        return None

    def _note(self, sample: Listed, shape: Shape) -> None:
        self.shapes.setdefault(shape, sample.name)
        if self.check_size and len(self.shapes) > 1:
            first, name = next(iter(self.shapes.items()))
            with blaming(sample.place):
                raise ShapeError(f"{sample.name!r} has shape {shape}, but {name!r} has {first}")
