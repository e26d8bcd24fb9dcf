"""The Data layer."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice, repeat

import numpy as np

from caffelite import rng
from caffelite.data import DataTransformer, in_order, parse_datum, shuffled
from caffelite.data.dataset import decode_record, place_of
from caffelite.data.datum import Pixels
from caffelite.data.raw import locate_in_records
from caffelite.data.workers import on_all_cores
from caffelite.db import Record, open_db, show_key
from caffelite.db.store import Records
from caffelite.device import Share
from caffelite.engine import Array, Shape
from caffelite.errors import DefinitionError, blaming
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import DataParameter

MOST_PREFETCHED = 65_536
_BUNCH_FLOATS = 1 << 20  # small batches are made this much at a time, since each call of NumPy has a fixed cost
_LARGEST_BUNCH = 32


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
        (image,), _ = self._decode(list(next(in_order(self._db, 1))))
        self._shape = param.batch_size, *transformer.output_shape(image.shape)
        self.bunch = min(max(_BUNCH_FLOATS // (param.batch_size * image.size), 1), _LARGEST_BUNCH)

    def shapes(self) -> Sequence[Shape]:
        return self._shape, self._shape[:1]

    def example_names(self) -> Iterator[str]:
        return (key.decode(errors="backslashreplace") for key in self._db.keys())  # noqa: SIM118 (not a dict)

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        size = self._param.batch_size * share.solvers
        position = keys.skipped(self._param.rand_skip) + first * size
        if self._param.shuffle:
            stream = shuffled(self._db, self.bunch * size, position, share, key=keys.order)
        else:
            stream = in_order(self._db, self.bunch * size, position, share)
        randoms: Iterator[np.random.Generator | None] = repeat(None)
        if self._transformer.is_random:
            randoms = (rng.generator(keys.transform, share.draw(number)) for number in count(first))
        for records in stream:
            yield from self._transformed(records, list(islice(randoms, self.bunch)))

    def _transformed(self, records: Records, randoms: list[np.random.Generator | None]) -> Iterator[Sequence[Array]]:
        """A batch for each generator. Batches of like records are made together, and others one by one."""
        located, size = locate_in_records(records.values), self._param.batch_size
        if located is None and len(randoms) > 1:
            for number, random in enumerate(randoms):
                yield from self._transformed(records[number * size : (number + 1) * size], [random])
            return
        images, labels = located or self._decode(list(records))
        with blaming(place_of(self._db, records.keys.item(0))):
            batches = self._transformer.several(images, randoms)
        yield from zip(batches, np.array(labels, np.float32).reshape(-1, size), strict=True)

    def _decode(self, records: Sequence[Record]) -> tuple[Sequence[Pixels], Sequence[int]]:
        decode = partial(decode_record, self._db, color=self._transformer.color)
        with blaming(place_of(self._db, records[0][0])):
            encoded = parse_datum(records[0][1]).encoded
        images, labels = zip(*on_all_cores(decode, records) if encoded else map(decode, records), strict=True)
        self._transformer.check_batch(
            images, lambda n: place_of(self._db, records[n][0]), lambda n: show_key(records[n][0])
        )
        return images, labels
