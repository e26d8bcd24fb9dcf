"""Databases from image files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

from caffelite.data import array_to_datum, resize
from caffelite.data.images import decode_file
from caffelite.db import Record
from caffelite.errors import CaffeError, DataError, DefinitionError, ShapeError, blaming, warn
from caffelite.files import StrPath, read_bytes
from caffelite.log import logger
from caffelite.proto.caffe_pb2 import Datum
from caffelite.text import printable
from caffelite.tools import sources
from caffelite.tools.encoding import encode_image, image_format
from caffelite.tools.output import Split, deal, store
from caffelite.tools.sources import Sample
from caffelite.tools.work import in_parallel, tracked

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ImageFormat:
    """How an image file becomes a Datum. The fields are the flags of Caffe's tool."""

    gray: bool = False
    resize_height: int = 0
    resize_width: int = 0
    encoded: bool = False
    encode_type: str = ""

    def __post_init__(self) -> None:
        size = self.resize_height, self.resize_width
        if any(size) and min(size) <= 0:
            raise DefinitionError(f"resize_height and resize_width must both be positive, or both 0, not {size}")
        if self.encode_type:
            image_format(self.encode_type)

    def read(self, path: str, label: int) -> tuple[Datum, Shape]:
        """The file's record, and the shape of its pixels."""
        content = read_bytes(path)
        pixels = decode_file(content, path, color=not self.gray)
        with blaming(path):
            if self.resize_height:
                pixels = resize(pixels, self.resize_height, self.resize_width)
            if not (self.encoded or self.encode_type):
                datum = array_to_datum(pixels, label)
                datum.encoded = False  # Caffe's records spell this out
                return datum, pixels.shape
            if not self._keeps(content):
                content = encode_image(pixels, self.encode_type or Path(path).suffix)
        return Datum(data=content, label=label, encoded=True), pixels.shape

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
    """
    if listing is None:
        samples, classes = sources.from_folders(root, classes)
    elif columns or Path(listing).suffix.lower() in (".csv", ".tsv"):
        samples, classes = sources.from_csv(listing, classes, columns)
    else:
        samples = sources.from_list(listing, skip_bad)
    if not samples:
        raise DataError(f"{listing} lists no images")
    logger.info(f"A total of {len(samples)} images.")

    # Caffe puts the root before each name as it stands, so a name may start with a slash and a root may be a prefix.
    prefix = os.fspath(root) + os.sep * (os.fspath(root)[-1:] not in ("", os.sep) and Path(root).is_dir())
    reader = _Reader(prefix, form, check_size, skip_bad)
    shuffle = listing is None if shuffle is None else shuffle
    parts = deal([sample.label for sample in samples], database, split, shuffle, seed)
    counts = store([(path, reader.records([samples[i] for i in order])) for path, order in parts], backend, classes)
    if skipped := len(samples) - sum(counts.values()):
        warn(f"Skipped {skipped} of {len(samples)} images")
    if len(reader.shapes) > 1:
        warn(f"The images have {len(reader.shapes)} sizes, so a Data layer needs a crop_size or batch_size: 1")
    return counts


class _Reader:
    """Turns samples into records, and keeps track of their shapes."""

    def __init__(self, prefix: str, form: ImageFormat, check_size: bool, skip_bad: bool) -> None:
        self.prefix, self.form, self.check_size, self.skip_bad = prefix, form, check_size, skip_bad
        self.shapes: dict[Shape, str] = {}  # and the first file of each

    def records(self, samples: list[Sample]) -> Iterator[Record]:
        results = tracked(in_parallel(self._read, samples), len(samples))
        for number, (sample, result) in enumerate(zip(samples, results, strict=True)):
            if result is not None:  # as in Caffe, a skipped image uses up its number
                value, shape = result
                self._note(sample, shape)
                yield b"%08d_%s" % (number, os.fsencode(sample.name)), value

    def _read(self, sample: Sample) -> tuple[bytes, Shape] | None:
        try:
            with blaming(sample.place):
                datum, shape = self.form.read(_on_disk(self.prefix + sample.name), sample.label)
        except CaffeError as error:
            if not self.skip_bad:
                raise
            logger.warning(f"Skipping {printable(str(error))}")
            return None
        return datum.SerializeToString(), shape

    def _note(self, sample: Sample, shape: Shape) -> None:
        self.shapes.setdefault(shape, sample.name)
        if self.check_size and len(self.shapes) > 1:
            first, name = next(iter(self.shapes.items()))
            with blaming(sample.place):
                raise ShapeError(f"{sample.name!r} has shape {shape}, but {name!r} has {first}")


def _on_disk(path: str) -> str:
    """macOS writes an accent as a character of its own, so a list from there may spell a name unlike the file."""
    spellings = () if path.isascii() else (path, normalize("NFC", path), normalize("NFD", path))
    return next(filter(os.path.exists, spellings), path)
