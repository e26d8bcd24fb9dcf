"""Layers that read and write HDF5 files."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite import rng
from caffelite.data.lists import numbered_lines
from caffelite.device import Share
from caffelite.engine import Array, Blob, Shape
from caffelite.engine.memory import new_batch
from caffelite.errors import (
    CaffeError,
    DataError,
    DefinitionError,
    FileError,
    FormatError,
    ShapeError,
    blaming,
    did_you_mean,
)
from caffelite.extras import require
from caffelite.files import StrPath, as_path, check_file, describe, replacing
from caffelite.layers.base import Layer, saved_count
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import HDF5DataParameter, HDF5OutputParameter
from caffelite.proto.hdf5 import H5PY_ERRORS


class HDF5Data(PrefetchingLayer, type="HDF5Data", bottoms=0, tops=(1, None)):
    """Each top takes rows of the dataset of its name, from the files that `source` lists. One file is in memory."""

    param: HDF5DataParameter

    def open_feed(self) -> Feed:
        self.check_source(self.param)
        if self.layer_param.HasField("transform_param"):
            raise DefinitionError("HDF5Data does not transform its data: remove transform_param")
        if not self.layer_param.top:
            raise DefinitionError("the tops need names, which are those of the datasets to read")
        return _RowFeed(self.param, list(self.layer_param.top))


class _RowFeed(Feed):
    def __init__(self, param: HDF5DataParameter, names: Sequence[str]) -> None:
        _reclaim_h5py_at_exit()
        self._param, self._names = param, names
        self._files: list[tuple[str, int]] = []  # with their numbers of rows
        self._row_shapes: list[Shape] = []
        for number, line in numbered_lines(param.source):
            with blaming(f"{param.source}, line {number}"):
                for path in [line] if os.path.isfile(line) else line.split():  # noqa: PTH113 (never raises)
                    self._add(path)
        self._length = sum(rows for _, rows in self._files)
        if not self._length:
            raise DataError(f"{describe(param.source)} lists no file that has any rows")

    def shapes(self) -> Sequence[Shape]:
        return [(self._param.batch_size, *shape) for shape in self._row_shapes]

    def example_names(self) -> Iterator[str]:
        return (f"{path}, row {row}" for path, rows in self._files for row in range(rows))

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        size, filled = self._param.batch_size, 0
        batch = list(map(new_batch, self.shapes()))
        arrays: dict[str, list[NDArray[Any]]] = {}
        for path, length, rows in self._visits(keys.order, first * size * share.solvers + share.rank, share.solvers):
            if path not in arrays:
                arrays.clear()  # let go of one file before reading the next
                arrays[path] = self._load(path, length)
            for taken in np.split(rows, range(size - filled, len(rows), size)):
                for number, top in enumerate(batch):
                    top[filled : filled + len(taken)] = arrays[path][number][taken]
                if (filled := filled + len(taken)) == size:
                    yield batch
                    batch, filled = list(map(new_batch, self.shapes())), 0

    def _visits(self, key: int, position: int, stride: int) -> Iterator[tuple[str, int, NDArray[np.int64]]]:
        """File after file, each with its length and every `stride`-th of the rows, in the order in which they come."""
        first, offset = divmod(position, self._length)
        for epoch in count(first):
            order = rng.generator(key, epoch).permutation if self._param.shuffle else np.arange
            for path, length in (self._files[number] for number in order(len(self._files))):
                if len(rows := order(length)[offset::stride]):
                    yield path, length, rows
                offset += len(rows) * stride - length

    def _add(self, path: str) -> None:
        check_file(path)
        with _opened(path, "r") as file:
            self._files.append((path, len(self._datasets(file)[0])))

    def _load(self, path: str, rows: int) -> list[NDArray[Any]]:
        with _opened(path, "r") as file:
            datasets = self._datasets(file)
            if len(datasets[0]) != rows:
                raise DataError(f"it had {rows} rows when the layer was set up, and now has {len(datasets[0])}")
            return [dataset[()] for dataset in datasets]

    def _datasets(self, file: Any) -> list[Any]:
        datasets = [file.get(name) for name in self._names]
        for name, dataset in zip(self._names, datasets, strict=True):
            if not hasattr(dataset, "shape"):
                raise DataError(f"there is no dataset '{name}' among {list(file)}.{did_you_mean(name, file)}")
            if dataset.dtype.kind not in "biuf" or not dataset.shape:
                raise DataError(f"dataset '{name}' must be rows of numbers, not {dataset.dtype} {dataset.shape}")
        shapes = {name: dataset.shape for name, dataset in zip(self._names, datasets, strict=True)}
        if len(set(map(len, datasets))) > 1:
            raise ShapeError(f"the datasets must have equally many rows, but their shapes are {shapes}")
        row_shapes = [dataset.shape[1:] for dataset in datasets]
        self._row_shapes = self._row_shapes or row_shapes
        if row_shapes != self._row_shapes:
            raise ShapeError(f"the shapes are {shapes}, but rows in the first file have {self._row_shapes}")
        return datasets


class HDF5Output(Layer, type="HDF5Output", bottoms=2, tops=0):
    """Saves its bottoms, padded to four axes, as `data` and `label`. The first pass makes the file; later ones add."""

    param: HDF5OutputParameter

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        if not self.param.file_name:
            raise DefinitionError("hdf5_output_param needs a file_name")
        self._rows = 0

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        data, label = (blob.peek().reshape(blob.shape + (1,) * (4 - len(blob.shape))) for blob in bottom)
        if len(data) != len(label) or not data.size or not label.size:
            raise ShapeError(f"the bottoms need equally many rows and some values, not {data.shape} and {label.shape}")
        path, arrays = as_path(self.param.file_name), {"data": data, "label": label}
        destination = nullcontext(path) if self._rows else replacing(path)
        with destination as draft, _opened(draft, "r+" if self._rows else "w", shown=path) as file:
            for name, array in arrays.items():
                if not self._rows:
                    file.create_dataset(name, array.shape, np.float32, maxshape=(None, *array.shape[1:]))
                elif name not in file or len(file[name]) < self._rows or file[name].shape[1:] != array.shape[1:]:
                    raise ShapeError(f"'{name}' does not have {self._rows} rows of {array.shape[1:]} to add to")
            for name, array in arrays.items():
                file[name].resize(self._rows + len(array), axis=0)
                file[name][self._rows :] = array
        self._rows += len(data)

    def save_state(self) -> list[int]:
        return [self._rows]

    def load_state(self, state: Sequence[int]) -> None:
        self._rows = saved_count(state, "an HDF5Output")


@cache
def _reclaim_h5py_at_exit() -> None:
    """Python ends a prefetch thread wherever it is. If that thread held h5py's lock, closing its file would hang."""
    atexit.register(require("h5py._objects", "hdf5").phil.acquire)


@contextmanager
def _opened(path: StrPath, mode: str, shown: StrPath | None = None) -> Iterator[Any]:
    h5py = require("h5py", "hdf5")
    with blaming(describe(shown or path)):
        try:
            with h5py.File(path, mode) as file:
                yield file
        except CaffeError:
            raise
        except H5PY_ERRORS as error:
            if isinstance(error, OSError) and error.errno:
                raise FileError(f"could not use the file: {os.strerror(error.errno)}") from error
            raise FormatError(f"not a usable HDF5 file: {error}") from error
