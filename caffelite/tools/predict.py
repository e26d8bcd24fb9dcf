"""Classifying image files: the inputs, means and class names around a Classifier."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite import io
from caffelite.errors import DataError, FileError, FormatError
from caffelite.files import StrPath, describe, replacing, together
from caffelite.proto import read_binary
from caffelite.proto.caffe_pb2 import BlobProto

IMAGE_TYPES = ("jpg", "jpeg", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm")


def is_array(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".npy"


def read_images(paths: Iterable[StrPath], color: bool = True, ext: str | None = None) -> Iterator[tuple[str, io.Image]]:
    """Names and images, one at a time, from image files, from folders of them in order, and from .npy stacks."""
    endings = tuple(f".{kind.lower().lstrip('.')}" for kind in ([ext] if ext else IMAGE_TYPES))
    for path in map(Path, paths):
        if path.is_dir():
            files = sorted(file for file in path.glob("[!.]*") if file.name.lower().endswith(endings))
            if not files:
                raise FileError(f"The folder {describe(path)} has no file that ends in {', '.join(endings)}")
            yield from read_images(files, color, ext)
        elif is_array(path):
            stack = load_array(path)
            if stack.ndim != 4:
                raise DataError(f"{path} has shape {stack.shape}, not (images, height, width, channels)")
            yield from ((f"{path}[{number}]", image) for number, image in enumerate(stack))
        else:
            yield os.fspath(path), io.load_image(path, color)


def read_mean(path: StrPath) -> NDArray[Any]:
    """The mean in a .npy file or a binaryproto."""
    return load_array(path) if is_array(path) else io.blobproto_to_array(read_binary(path, BlobProto))


def top_classes(scores: NDArray[Any], count: int = 5, labels: list[str] | None = None) -> list[tuple[int, str, float]]:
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
