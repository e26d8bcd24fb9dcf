"""The base of layers that read the database of a `data_param`."""

from collections.abc import Iterator

from caffelite.data import in_order, shuffled
from caffelite.db import Record, open_db
from caffelite.db.store import Records
from caffelite.device import Share
from caffelite.errors import DefinitionError
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import DataParameter

MOST_PREFETCHED = 65_536


class DatabaseLayer(PrefetchingLayer):
    transforms = *PrefetchingLayer.transforms, "force_color", "force_gray", "resize_param", "noise_param"

    def check_database(self, param: DataParameter) -> None:
        self.check_source(param, "scale", "mean_file", "crop_size", "mirror", "force_encoded_color")
        if param.prefetch > MOST_PREFETCHED:
            raise DefinitionError(f"prefetch is at most {MOST_PREFETCHED:,} batches, not {param.prefetch:,}")


class DatabaseFeed(Feed):
    def __init__(self, param: DataParameter) -> None:
        self.param = param
        self.prefetch = param.prefetch
        self.db = open_db(param.source, "read", param.backend if param.HasField("backend") else None)

    def example_names(self) -> Iterator[str]:
        return (key.decode(errors="backslashreplace") for key in self.db.keys())  # noqa: SIM118 (not a dict)

    def first_record(self) -> Record:
        (record,) = next(in_order(self.db, 1))
        return record

    def bunches(self, keys: Keys, share: Share, first: int) -> Iterator[Records]:
        """This solver's records for a `bunch` of batches at a time, from batch number `first` on."""
        size = self.param.batch_size * share.solvers
        position = keys.skipped(self.param.rand_skip) + first * size
        if self.param.shuffle:
            return shuffled(self.db, self.bunch * size, position, share, key=keys.order)
        return in_order(self.db, self.bunch * size, position, share)
