"""The images that a net is to run on: files, folders, class folders and stacks in .npy files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.data import read_image
from caffelite.data.datum import Pixels
from caffelite.errors import DataError, FileError
from caffelite.files import StrPath, describe
from caffelite.tools.predict import IMAGE_TYPES, is_array, load_array
from caffelite.tools.sources import from_folders, natural_order


class InputImage(NamedTuple):
    name: str
    folder: str = ""
    """The name of the class folder that it lies in, if any."""
    array: NDArray[Any] | None = None
    """If it is no file of its own: (height, width, channels), with RGB from 0 to 1."""

    def read(self, color: bool) -> Pixels:
        """(channels, height, width) in BGR: a file's bytes as OpenCV decodes them, or an array's floats."""
        if self.array is None:
            return read_image(self.name, color)
        planes = np.asarray(self.array, np.float32).transpose(2, 0, 1)
        return planes[::-1] if len(planes) == 3 else planes

    def to_draw_on(self) -> NDArray[Any]:
        """(height, width, channels) in RGB or gray: bytes, or floats from 0 to 1."""
        if self.array is None:
            return np.stack(tuple(read_image(self.name)[::-1]), axis=-1)
        return np.asarray(self.array if self.array.shape[2] == 3 else self.array[..., :1], np.float32)


def list_inputs(paths: Iterable[StrPath], ext: str | None = None) -> list[InputImage]:
    """A folder gives its images in order of name or, if it has none, those of the class folders in it."""
    endings = tuple(f".{kind.lower().lstrip('.')}" for kind in ([ext] if ext else IMAGE_TYPES))
    images: list[InputImage] = []
    for path in map(Path, paths):
        if path.is_dir():
            images += _in_folder(path, endings)
        elif is_array(path):
            images += _in_stack(path)
        else:
            images.append(InputImage(os.fspath(path)))
    return images


def folder_classes(folders: Iterable[str], labels: Sequence[str] | None, count: int) -> dict[str, int]:
    """The number of each class folder, for a net of `count` classes. It is empty if any folder's is unknown.

    A folder is named as a label, as its first word (ImageNet's `n01440764 tench`) or by its number. Without labels,
    a folder for every class is numbered as `convert_imageset` does it.
    """
    names = sorted(set(folders), key=natural_order)
    if labels is None and len(names) == count:
        return {name: number for number, name in enumerate(names)}
    known = {name: int(name) for name in names if name.isdecimal() and int(name) < count}
    known |= {label.partition(" ")[0]: number for number, label in enumerate(labels or ())}
    known |= {label: number for number, label in enumerate(labels or ())}
    return {name: known[name] for name in names} if known.keys() >= set(names) else {}


def _in_folder(folder: Path, endings: tuple[str, ...]) -> list[InputImage]:
    images = [InputImage(os.fspath(file)) for file in sorted(folder.glob("[!.]*")) if not file.is_dir()]
    images = [image for image in images if image.name.lower().endswith(endings)]
    if not images and any(folder.glob("[!.]*/")):
        samples, classes = from_folders(folder)
        chosen = (sample for sample in samples if sample.name.lower().endswith(endings))
        images = [InputImage(os.fspath(folder / sample.name), classes[sample.label]) for sample in chosen]
    if not images:
        raise FileError(f"The folder {describe(folder)} has no file that ends in {', '.join(endings)}")
    return images


def _in_stack(path: Path) -> Iterator[InputImage]:
    stack = load_array(path)
    if stack.ndim != 4 or not stack.size or stack.dtype.kind not in "buif":
        raise DataError(f"{path} has {stack.dtype} of shape {stack.shape}, not (images, height, width, channels)")
    return (InputImage(f"{path}[{number}]", array=image) for number, image in enumerate(stack))
