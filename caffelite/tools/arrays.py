"""Databases from arrays: NumPy's, and those in the files of MNIST and CIFAR-10."""

import gzip
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.data import array_to_datum
from caffelite.data.label_map import read_labels
from caffelite.db import Record
from caffelite.errors import DataError, FormatError, ShapeError, blaming
from caffelite.files import StrPath, describe, read_bytes
from caffelite.tools.output import Split, deal, store
from caffelite.tools.sources import number_classes
from caffelite.tools.work import tracked

_CIFAR_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
_CIFAR_FILES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}


def convert_arrays(
    images: ArrayLike,
    labels: ArrayLike | None,
    database: StrPath,
    *,
    backend: str = "lmdb",
    channels_last: bool = False,
    classes: Sequence[str] = (),
    split: Split | None = None,
    shuffle: bool = False,
    seed: int = 0,
) -> dict[Path, int]:
    """Store N items of shape (channels, height, width), (height, width) or (features,), and count the records.

    Labels are whole numbers or class names. With `channels_last`, items are (height, width, channels).
    """
    images = _as_images(np.asarray(images), channels_last)
    labels = np.zeros(len(images), int) if labels is None else np.asarray(labels)
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise ShapeError(f"{len(images)} images need one label each, but the labels have shape {labels.shape}")
    labels = labels.ravel()
    if labels.dtype.kind not in "buif":
        labels, classes = number_classes(labels.astype(str).tolist(), classes, "item {}".format)
    parts = deal(labels, database, split, shuffle, seed)
    return store([(path, _records(images, labels, order)) for path, order in parts], backend, classes)


def convert_mnist_data(images: StrPath, labels: StrPath, database: StrPath, backend: str = "lmdb") -> dict[Path, int]:
    """Store a pair of IDX files, as MNIST and Fashion-MNIST come."""
    return convert_arrays(read_idx(images, axes=3), read_idx(labels, axes=1), database, backend=backend)


def convert_mnist_siamese_data(
    images: StrPath, labels: StrPath, database: StrPath, backend: str = "leveldb", seed: int = 0
) -> dict[Path, int]:
    """Store as many random pairs as the IDX files have images. A pair's label says whether its classes are the same."""
    pixels, classes = read_idx(images, axes=3), read_idx(labels, axes=1)
    if len(pixels) != len(classes):
        raise DataError(f"{images} has {len(pixels)} images, but {labels} has {len(classes)} labels")
    pairs = np.random.default_rng(seed % 2**32).integers(len(pixels), size=(len(pixels), 2))
    same = (classes[pairs[:, 0]] == classes[pairs[:, 1]]).astype(np.uint8)
    return store([(Path(database), _records(pixels[pairs], same, np.arange(len(pairs))))], backend, ())


def convert_cifar_data(source: StrPath, folder: StrPath, backend: str = "lmdb") -> dict[Path, int]:
    """Store CIFAR-10's binary version in `folder`, as cifar10_train_BACKEND and cifar10_test_BACKEND."""
    targets = []
    for part, names in _CIFAR_FILES.items():
        batch = np.concatenate([_read_cifar(Path(source, name)) for name in names])
        records = _records(batch["image"], batch["label"], np.arange(len(batch)), digits=5)
        targets.append((Path(folder, f"cifar10_{part}_{backend}"), records))
    names_file = Path(source, "batches.meta.txt")
    return store(targets, backend, read_labels(names_file) if names_file.exists() else ())


def read_idx(path: StrPath, axes: int) -> NDArray[np.uint8]:
    """The bytes in an IDX file, gzipped or not, which must have this many axes."""
    content, start = read_bytes(path), 4 + 4 * axes
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise FormatError(f"{describe(path)} is truncated or corrupt: {error}") from error
    if not content.startswith(bytes([0, 0, 8, axes])) or len(content) < start:
        raise FormatError(f"{describe(path)} is not an IDX file of {'labels' if axes == 1 else 'images'}")
    shape = np.frombuffer(content, ">u4", axes, offset=4).tolist()
    if len(content) < (size := start + math.prod(shape)):
        raise FormatError(f"{describe(path)} is truncated: it has {len(content)} of {size} bytes")
    return np.frombuffer(content, np.uint8, size - start, start).reshape(shape)


def _read_cifar(path: Path) -> NDArray[Any]:
    content, size = read_bytes(path), _CIFAR_RECORD.itemsize
    if not content or len(content) % size:
        raise FormatError(f"{describe(path)} has {len(content)} bytes, not whole CIFAR-10 records of {size} each")
    return np.frombuffer(content, _CIFAR_RECORD)


def _as_images(array: NDArray[Any], channels_last: bool) -> NDArray[Any]:
    if array.dtype.kind not in "buif":
        raise DataError(f"The images must be numbers, not {array.dtype}")
    if not 2 <= array.ndim <= 4 or not array.size:
        raise ShapeError(f"The images need 2 to 4 axes, the first for the items, but have shape {array.shape}")
    if array.ndim == 4:
        return np.moveaxis(array, 3, 1) if channels_last else array
    return array[:, None] if array.ndim == 3 else array[:, :, None, None]


def _records(images: NDArray[Any], labels: NDArray[Any], order: NDArray[np.intp], digits: int = 8) -> Iterator[Record]:
    digits = max(digits, len(str(len(order) - 1)))
    for number, index in enumerate(tracked(order, len(order))):
        with blaming(f"item {index}"):
            datum = array_to_datum(images[index], labels[index].item())
        yield b"%0*d" % (digits, number), datum.SerializeToString()
