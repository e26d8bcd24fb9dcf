"""The Data layer."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice, repeat

import numpy as np

from caffelite import rng
from caffelite.data import DataTransformer, parse_datum
from caffelite.data.dataset import decode_record, place_of
from caffelite.data.datum import Pixels
from caffelite.data.label_map import holds_masks
from caffelite.data.raw import locate_in_records
from caffelite.data.resizer import Resizer
from caffelite.data.workers import on_all_cores
from caffelite.db import Record, show_key
from caffelite.db.store import Records
from caffelite.device import Share
from caffelite.engine import Array, Shape
from caffelite.errors import DefinitionError, blaming
from caffelite.layers.data.database import DatabaseFeed, DatabaseLayer
from caffelite.layers.data.prefetching import Feed, Keys
from caffelite.proto.caffe_pb2 import DataParameter, ResizeParameter

_BUNCH_FLOATS = 1 << 20  # small batches are made this much at a time, since each call of NumPy has a fixed cost
_LARGEST_BUNCH = 32


class DataLayer(DatabaseLayer, type="Data", bottoms=0, tops=(1, 2)):
    """Batches of the Datums in an LMDB or a LevelDB, and their labels. Each batch takes its shape from its records."""

    param: DataParameter
    also_reads = ("transform_param",)

    def open_feed(self) -> Feed:
        self.check_database(self.param)
        transform = self.layer_param.transform_param
        if transform.HasField("resize_param") and holds_masks(self.param.source):
            _keep_class_numbers(transform.resize_param)
        return _DatumFeed(self.param, DataTransformer(transform, self.phase))


def _keep_class_numbers(resize: ResizeParameter) -> None:
    if any(mode != resize.NEAREST for mode in resize.interp_mode):
        raise DefinitionError("its database holds masks, whose class numbers only interp_mode: NEAREST keeps")
    resize.interp_mode[:] = [resize.NEAREST]


class _DatumFeed(DatabaseFeed):
    def __init__(self, param: DataParameter, transformer: DataTransformer) -> None:
        self._transformer = transformer
        self._resizer = Resizer(transformer.param)
        super().__init__(param)
        (image,), _ = self._decode([self.first_record()], rng.generator(0))
        self._shape = param.batch_size, *transformer.output_shape(image.shape)
        self.bunch = min(max(_BUNCH_FLOATS // (param.batch_size * image.size), 1), _LARGEST_BUNCH)

    def shapes(self) -> Sequence[Shape]:
        return self._shape, self._shape[:1]

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        randoms: Iterator[np.random.Generator | None] = repeat(None)
        if self._transformer.is_random or self._resizer.is_needed:
            randoms = (rng.generator(keys.transform, share.draw(number)) for number in count(first))
        for records in self.bunches(keys, share, first):
            yield from self._transformed(records, list(islice(randoms, self.bunch)))

    def _transformed(self, records: Records, randoms: list[np.random.Generator | None]) -> Iterator[Sequence[Array]]:
        """A batch for each generator. Batches of like records are made together, and others one by one."""
        size = self.param.batch_size
        located = None if self._resizer.is_needed else locate_in_records(records.values)
        if located is None and len(randoms) > 1:
            for number, random in enumerate(randoms):
                yield from self._transformed(records[number * size : (number + 1) * size], [random])
            return
        images, labels = located or self._decode(list(records), randoms[0])
        with blaming(place_of(self.db, records.keys.item(0))):
            batches = self._transformer.several(images, randoms)
        yield from zip(batches, np.array(labels, np.float32).reshape(-1, size), strict=True)

    def _decode(
        self, records: Sequence[Record], random: np.random.Generator | None
    ) -> tuple[Sequence[Pixels], Sequence[int]]:
        def place(number: int) -> str:
            return place_of(self.db, records[number][0])

        decode = partial(decode_record, self.db, color=self._transformer.color)
        with blaming(place(0)):
            encoded = parse_datum(records[0][1]).encoded
        decoded, labels = zip(*on_all_cores(decode, records) if encoded else map(decode, records), strict=True)
        images = self._resizer.whole(decoded, random, place) if random else decoded
        self._transformer.check_batch(images, place, lambda n: show_key(records[n][0]))
        return images, labels
