"""The Data layer."""

from collections.abc import Iterator, Sequence

import numpy as np

from caffelite import rng
from caffelite.data import DataTransformer, decode_datum, in_order, parse_datum, shuffled
from caffelite.data.datum import Pixels
from caffelite.data.transformer import Floats, Shape
from caffelite.db import Record, open_db, show_key
from caffelite.errors import CaffeError, DefinitionError, ShapeError, blaming, warn
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import DataParameter


class DataLayer(PrefetchingLayer, type="Data", bottoms=0, tops=(1, 2)):
    """Batches of the Datums in an LMDB or a LevelDB, and their labels. Each batch takes its shape from its records."""

    def open_feed(self) -> Feed:
        param = self.layer_param.data_param
        if not param.source or not param.batch_size:
            raise DefinitionError("data_param needs a source and a batch_size of at least 1")
        if misplaced := [name for name in ("scale", "mean_file", "crop_size", "mirror") if param.HasField(name)]:
            warn(
                f"Layer '{self.name}' ignores {', '.join(misplaced)} in data_param, as Caffe does: use transform_param"
            )
        return _DatumFeed(param, DataTransformer(self.layer_param.transform_param, self.phase))


class _DatumFeed(Feed):
    def __init__(self, param: DataParameter, transformer: DataTransformer) -> None:
        self.prefetch = param.prefetch
        self._param = param
        self._transformer = transformer
        self._db = open_db(param.source, "read", param.backend if param.HasField("backend") else None)

    def shapes(self) -> Sequence[Shape]:
        (image,), _ = self._decode(next(in_order(self._db, 1)))
        size = self._param.batch_size
        return (size, *self._transformer.output_shape(image.shape)), (size,)

    def batches(self, keys: Keys, first: int) -> Iterator[Sequence[Floats]]:
        size = self._param.batch_size
        position = int(rng.generator(keys.order).integers(self._param.rand_skip or 1)) + first * size
        if self._param.shuffle:
            stream = shuffled(self._db, size, position, key=keys.order)
        else:
            stream = in_order(self._db, size, position)
        for number, records in enumerate(stream, first):
            images, labels = self._decode(records)
            yield self._transformer(images, rng.generator(keys.transform, number)), np.array(labels, np.float32)

    def _decode(self, records: Sequence[Record]) -> tuple[list[Pixels], list[int]]:
        images: list[Pixels] = []
        labels = []
        for key, value in records:
            try:  # costs nothing per record, unlike a `with` block
                datum = parse_datum(value)
                image = decode_datum(datum, self._transformer.color)
                if not images or image.shape != images[0].shape:
                    self._check_fit(image, images[0] if images else image, records[0][0])
            except CaffeError:
                with blaming(f"Database {self._db.source}, key {show_key(key)}"):
                    raise
            images.append(image)
            labels.append(datum.label)
        return images, labels

    def _check_fit(self, image: Pixels, first: Pixels, first_key: bytes) -> None:
        if self._transformer.output_shape(image.shape) != self._transformer.output_shape(first.shape):
            raise ShapeError(
                f"The record has shape {image.shape}, but {show_key(first_key)} in the same batch has {first.shape}. "
                "Sizes may differ only with a crop_size or a batch_size of 1."
            )
