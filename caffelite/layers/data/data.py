"""The Data layer."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from caffelite import rng
from caffelite.data import DataTransformer, in_order, parse_datum, shuffled
from caffelite.data.dataset import decode_record, place_of
from caffelite.data.datum import Pixels
from caffelite.data.raw import locate_in_records
from caffelite.data.workers import on_all_cores
from caffelite.db import Record, open_db, show_key
from caffelite.device import Share
from caffelite.engine import Array, Shape
from caffelite.errors import DefinitionError, blaming
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import DataParameter

MOST_PREFETCHED = 65_536


class DataLayer(PrefetchingLayer, type="Data", bottoms=0, tops=(1, 2)):
    """Batches of the Datums in an LMDB or a LevelDB, and their labels. Each batch takes its shape from its records."""

    param: DataParameter
    also_reads = ("transform_param",)

    def open_feed(self) -> Feed:
        self.check_source(self.param, "scale", "mean_file", "crop_size", "mirror", "force_encoded_color")
        if self.param.prefetch > MOST_PREFETCHED:
            raise DefinitionError(f"prefetch is at most {MOST_PREFETCHED:,} batches, not {self.param.prefetch:,}")
        return _DatumFeed(self.param, DataTransformer(self.layer_param.transform_param, self.phase))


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

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        size = self._param.batch_size * share.solvers
        position = keys.skipped(self._param.rand_skip) + first * size
        if self._param.shuffle:
            stream = shuffled(self._db, size, position, share, key=keys.order)
        else:
            stream = in_order(self._db, size, position, share)
        for number, records in enumerate(stream, first):
            images, labels = locate_in_records([value for _, value in records]) or self._decode(records)
            random = rng.generator(keys.transform, share.draw(number)) if self._transformer.is_random else None
            with blaming(place_of(self._db, records[0][0])):
                batch = self._transformer(images, random)
            yield batch, np.array(labels, np.float32)

    def _decode(self, records: Sequence[Record]) -> tuple[Sequence[Pixels], Sequence[int]]:
        decode = partial(decode_record, self._db, color=self._transformer.color)
        with blaming(place_of(self._db, records[0][0])):
            encoded = parse_datum(records[0][1]).encoded
        images, labels = zip(*on_all_cores(decode, records) if encoded else map(decode, records), strict=True)
        self._transformer.check_batch(
            images, lambda n: place_of(self._db, records[n][0]), lambda n: show_key(records[n][0])
        )
        return images, labels
