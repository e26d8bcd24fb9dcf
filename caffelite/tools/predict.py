"""The files around a prediction: means, and the best classes, arrays and tables that come of it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite import io
from caffelite.errors import DataError, FileError, FormatError
from caffelite.files import StrPath, describe, replacing, together
from caffelite.proto import read_binary
from caffelite.proto.caffe_pb2 import BlobProto
from caffelite.text import inert

IMAGE_TYPES = ("jpg", "jpeg", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm")


def is_array(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".npy"


def read_mean(path: StrPath) -> NDArray[Any]:
    """The mean in a .npy file or a binaryproto."""
    return load_array(path) if is_array(path) else io.blobproto_to_array(read_binary(path, BlobProto))


def top_classes(
    scores: NDArray[Any], count: int = 5, labels: Sequence[str] | None = None
) -> list[tuple[int, str, float]]:
    """The number, name and score of the best classes in one image's output."""
    if sum(size > 1 for size in scores.shape) > 1:
        raise DataError(f"The output has shape {scores.shape}, which is not a score per class: save it as .npy")
    flat = scores.ravel()
    if labels is not None and len(labels) != len(flat):
        raise DataError(f"There are {len(labels)} labels, but the net scores {len(flat)} classes: give a line for each")
    best = np.argsort(-flat, kind="stable")[:count].tolist()
    return [(number, labels[number] if labels else "", float(flat[number])) for number in best]


def save_outputs(path: StrPath, outputs: Mapping[str, NDArray[Any]]) -> dict[str, Path]:
    """Write the first output to `path`, which is `OUT.npy`, and each other one to `OUT.NAME.npy`. Returns the files."""
    path, (first, *others) = Path(path), outputs
    files, spellings = {first: path}, Counter[str]()
    for name in others:
        spelling = re.sub(r"[^\w-]", "_", name)
        spellings[spelling.casefold()] += 1
        copy = spellings[spelling.casefold()]
        files[name] = path.with_name(f"{path.stem}.{spelling}{f'.{copy}' if copy > 1 else ''}{path.suffix}")
    with together():
        for name, file in files.items():
            save_array(file, outputs[name])
    return files


def save_table(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file, in which no spreadsheet takes text for a formula."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(inert, header))
        writer.writerows([inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def save_array(path: StrPath, array: NDArray[Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.save(file, array)


def load_array(path: StrPath) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise FileError(f"Could not open file {describe(path)}: {error.strerror}") from error
    except ValueError as error:
        raise FormatError(f"{path} is not a .npy file of numbers: {error}") from error
