import gc
import io
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from caffelite import rng
from caffelite.data import array_to_datum
from caffelite.db import open_db
from caffelite.engine import Blob
from caffelite.errors import CaffeWarning, DataError, DefinitionError, FileError, FormatError, ShapeError
from caffelite.layers.data.data import DataLayer
from caffelite.proto.caffe_pb2 import Datum

TEN = [array_to_datum(np.arange(i, i + 16, dtype=np.uint8).reshape(1, 4, 4), i) for i in range(10)]


@pytest.fixture
def fill(backend, tmp_path, monkeypatch):
    """Writes Datums, or any bytes, to the database "db"."""
    monkeypatch.chdir(tmp_path)
    rng.set_random_seed(0)

    def fill(records):
        with open_db("db", "new", backend) as db, db.new_transaction() as transaction:
            for i, record in enumerate(records):
                transaction.put(str(i), record if isinstance(record, bytes) else record.SerializeToString())

    return fill


class Bare:
    """A Data layer on "db", set up without a net."""

    def __init__(self, data="batch_size: 2", transform="", tops=2, order_key=None):
        self.layer = DataLayer(f'phase: TRAIN data_param {{ source: "db" {data} }} transform_param {{ {transform} }}')
        self.layer.stream_keys = order_key and rng.StreamKeys(order_key)
        self.top = [Blob() for _ in range(tops)]
        self.layer.setup([], self.top)

    def forward(self):
        self.layer.forward([], self.top)
        return [blob.data.tolist() for blob in self.top]

    def labels(self, batches):
        return [label for _ in range(batches) for label in self.forward()[1]]


class TestRead:
    def test_each_batch_takes_the_shape_of_its_record(self, fill, backend):
        shapes = [(2, i % 2 + 1, i % 4 + 1) for i in range(5)]
        fill(
            Datum(label=i, channels=c, height=h, width=w, data=bytes(range(c * h * w)))
            for i, (c, h, w) in enumerate(shapes)
        )
        layer = DataLayer(f'phase: TEST data_param {{ source: "db" backend: {backend.upper()} batch_size: 1 }}')
        data, label = top = [Blob(), Blob()]
        layer.setup([], top)
        assert (data.num, data.channels) == (1, 2)
        assert (label.num, label.channels, label.height, label.width) == (1, 1, 1, 1)

        for i, shape in enumerate(shapes):
            layer.forward([], top)
            assert (data.num, data.channels, data.height, data.width) == (1, *shape)
            assert label.data.tolist() == [i]
            assert_array_equal(data.data.ravel(), np.arange(data.count))

    @pytest.mark.parametrize("size", [1, 3, 10, 25])
    def test_batches_wrap_around(self, fill, size):
        fill(TEN)
        assert Bare(f"batch_size: {size}").labels(12) == [i % 10 for i in range(12 * size)]

    def test_bytes_floats_and_images_mix_and_labels_are_optional(self, fill):
        png = io.BytesIO()
        Image.new("RGB", (1, 1), (9, 8, 7)).save(png, "PNG")
        raw, floats = np.uint8([1, 2, 255]).reshape(3, 1, 1), np.float32([-4, 5.5, 6]).reshape(3, 1, 1)
        fill([Datum(encoded=True, data=png.getvalue()), array_to_datum(raw), array_to_datum(floats)])
        (data,) = Bare("batch_size: 3", "scale: 2", tops=1).forward()
        assert np.squeeze(data).tolist() == [[14, 16, 18], [2, 4, 510], [-8, 11, 12]]
        assert Bare("batch_size: 1", "force_gray: true").forward()[0] == [[[[8]]]]

    def test_layers_on_one_database_have_their_own_places(self, fill):
        fill(TEN)
        train, test = Bare(), Bare()
        assert [train.labels(2), test.labels(1), train.labels(1)] == [[0, 1, 2, 3], [0, 1], [4, 5]]

    def test_every_batch_is_cropped_anew(self, fill):
        fill(TEN[:1])
        bare = Bare("batch_size: 1", "crop_size: 3")
        assert tuple(bare.top[0].shape) == (1, 1, 3, 3)
        assert {bare.forward()[0][0][0][0][0] for _ in range(40)} == {0, 1, 4, 5}


class TestOrder:
    def test_rand_skip_starts_at_a_record_below_it(self, fill):
        fill(TEN)
        runs = {tuple(Bare("batch_size: 2 rand_skip: 4").labels(2)) for _ in range(30)}
        assert runs == {tuple(range(start, start + 4)) for start in range(4)}

    def test_shuffle_gives_each_epoch_a_new_order(self, fill):
        fill(TEN)
        epochs = np.reshape(Bare("batch_size: 3 shuffle: true").labels(10), (3, 10))
        assert_array_equal(np.sort(epochs), [range(10)] * 3)
        assert len(np.unique(epochs, axis=0)) == 3

    @pytest.mark.parametrize("order", ["shuffle: true", "rand_skip: 1000"])
    def test_the_seed_or_a_shared_key_decides(self, fill, order):
        def labels(seed, order_key=None):
            rng.set_random_seed(seed)
            return Bare(f"batch_size: 2 {order}", order_key=order_key).labels(8)

        fill(TEN)
        assert labels(1) == labels(1) != labels(2)
        assert labels(1, order_key=5) == labels(2, order_key=5)


class TestResume:
    @pytest.mark.parametrize("done", [0, 3, 10, 11])
    @pytest.mark.parametrize("order", ["", "rand_skip: 8", "shuffle: true rand_skip: 8"])
    def test_a_saved_state_continues_the_stream_exactly(self, fill, order, done):
        fill(TEN)
        straight, resumed = (Bare(f"batch_size: 3 {order}", "crop_size: 2 mirror: true") for _ in range(2))
        straight.labels(done)
        resumed.forward()
        resumed.layer.load_state(straight.layer.save_state())
        assert [resumed.forward() for _ in range(8)] == [straight.forward() for _ in range(8)]

    @pytest.mark.parametrize(("passes", "labels"), [(3, [6, 7]), (5, [0, 1]), (10**12 + 1, [2, 3])])
    def test_skip_counts_from_the_start(self, fill, passes, labels):
        fill(TEN)
        bare = Bare()
        bare.forward()
        bare.layer.skip(passes)
        assert bare.labels(1) == labels


class TestLifetime:
    @pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
    def test_both_halves_of_a_fork_read_on(self, fill):
        def read_on():
            assert bare.labels(8) == [i % 10 for i in range(2, 18)]

        fill(TEN)
        bare = Bare()
        bare.forward()
        child = multiprocessing.get_context("fork").Process(target=read_on, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        read_on()

    def test_the_thread_ends_with_the_layer(self, fill):
        fill(TEN)
        before = set(threading.enumerate())
        bare = Bare()
        bare.forward()
        (thread,) = set(threading.enumerate()) - before
        del bare
        gc.collect()
        thread.join(60)
        assert not thread.is_alive()

    def test_a_process_exits_quietly_while_prefetching(self, fill):
        fill(TEN)
        code = """
from caffelite.engine import Blob
from caffelite.layers.data.data import DataLayer
layer, top = DataLayer('data_param { source: "db" batch_size: 100 prefetch: 10000 }'), [Blob()]
layer.setup([], top)
layer.forward([], top)
"""
        run = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
        assert (run.returncode, run.stderr) == (0, b"")


class TestBadInput:
    def test_records_of_another_message_type(self, fill):
        datum = TEN[0].SerializeToString()
        fill([bytes([1 << 3 | 2, len(datum)]) + datum + b"\x10\0"])
        with pytest.raises(DataError, match=r"key '0': The record is not a Datum.*SSD's AnnotatedDatum"):
            Bare()

    def test_a_missing_or_empty_database(self, fill):
        with pytest.raises(FileError, match=r"db \(relative to .*\) does not exist"):
            Bare()
        fill([])
        with pytest.raises(DataError, match=r"db \(relative to .*\) has no records"):
            Bare()

    def test_a_stated_backend_must_be_right(self, fill, backend):
        fill(TEN)
        with pytest.raises(FormatError, match=f"(?i)is in {backend} format"):
            Bare(f"batch_size: 1 backend: {'LEVELDB' if backend == 'lmdb' else 'LMDB'}")

    def test_a_definition_that_is_incomplete_or_outdated(self, fill):
        fill(TEN)
        with pytest.raises(DefinitionError, match="batch_size of at least 1"):
            Bare("")
        with pytest.warns(CaffeWarning, match="ignores scale in data_param"):
            assert Bare("batch_size: 1 scale: 2").forward() == Bare("batch_size: 1").forward()
        with pytest.warns(CaffeWarning, match="ignores force_encoded_color in data_param"):
            Bare("batch_size: 1 force_encoded_color: true")

    @pytest.mark.parametrize(
        ("record", "transform", "error", "message"),
        [
            (b"\xff\xff", "", DataError, "2 bytes are not a Datum"),
            (Datum(channels=1, height=4, width=4, data=b"1"), "", DataError, "1 bytes, not 16"),
            (array_to_datum(np.zeros((1, 2, 2))), "", ShapeError, r"\(1, 2, 2\), but '2' .* has \(1, 4, 4\)"),
            (array_to_datum(np.zeros((1, 2, 2))), "crop_size: 3", ShapeError, "crop_size is 3"),
        ],
        ids=["no Datum", "short", "another shape", "below the crop"],
    )
    def test_a_bad_record_is_named_when_its_batch_comes(self, fill, record, transform, error, message):
        fill([*TEN[:3], record])
        bare = Bare(transform=transform)
        assert bare.labels(1) == [0, 1]
        with pytest.raises(error, match=f"^Database db .*, key '3': .*{message}"):
            bare.forward()
