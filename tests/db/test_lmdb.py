"""LMDB's file: what its own library writes is read alike, beside a writer too, and damage is an error."""

import random
import struct
import subprocess
import sys
from contextlib import suppress

import lmdb
import numpy as np
import pytest

from caffelite.db import lmdb_nodes, lmdb_tree, open_db
from caffelite.errors import DataError, FormatError
from tests.db.test_database import noise, read, write
from tests.hostile.guards import ROUNDS

WRITER = """
import sys, lmdb
with lmdb.open(sys.argv[1], 2**20, sync=False, lock=sys.argv[2] == "True") as env:
    for generation, _ in enumerate(sys.stdin, 1):
        env.set_mapsize(2**20 * (1 + generation))
        with env.begin(write=True) as transaction:
            for number in range(200):
                transaction.put(b"%08d" % number, b"%08d" % number * 50 + bytes([generation]))
        print(len(env.readers().splitlines()) - 1, flush=True)
"""
LIMITS = {
    "usual": {},
    "no index": {"_INDEX_AFTER": 99},
    "no cache": {"_INDEX_AFTER": 99, "_CACHED_BRANCHES": 1, "_MOST_LEAVES": 2},
    "equal hashes": {"_hashes": lambda keys: np.array([len(key) for key in keys])},
}


def page_size(folder):
    with lmdb.open(str(folder)) as env:
        return env.stat()["psize"]


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)
def test_a_tree_of_any_history_is_read_as_lmdb_reads_it(tmp_path, monkeypatch, version, limits):
    for name, limit in limits.items():
        monkeypatch.setattr(lmdb_tree, name, limit)
    draw = random.Random(0)
    keys = [draw.randbytes(draw.choice([1, 2, 9, 300, 511])) for _ in range(1000)]
    with lmdb.open(str(tmp_path), 2**28, sync=False, lib_version=version) as env:
        for _ in range(10):
            with env.begin(write=True) as transaction:
                for key in draw.sample(keys, 300):
                    transaction.put(key, draw.randbytes(draw.choice([0, 1, 700, 2000, 2040, 4080, 9000])))
                for key in draw.sample(keys, 100):
                    transaction.delete(key)
        with env.begin() as transaction:
            expected = list(transaction.cursor())
        for compact in False, True:
            (copy := tmp_path / f"copy {compact}").mkdir()
            env.copy(str(copy), compact=compact)
            assert read(copy) == expected
    with open_db(tmp_path) as db:
        for _ in range(3):
            assert list(db) == expected
            assert db.lookup([key for key, _ in expected[::-3]]) == expected[::-3]
            cursor = db.new_cursor()
            for key in keys[:20]:
                cursor.seek(key)
                assert cursor.take(3) == [record for record in expected if record[0] >= key][:3]
            for absent in b"absent", b"", b"\xff" * 2**17:
                with pytest.raises(DataError, match="has no key"):
                    db.lookup([absent])


def test_a_sound_file_may_end_before_its_last_page(tmp_path):
    records = noise(310, 40_000)
    with lmdb.open(str(tmp_path), 2**28, sync=False) as env:
        for start in range(0, 310, 100):
            with env.begin(write=True) as transaction:
                transaction.cursor().putmulti(records[start : start + 100])
                transaction.delete(records[-1][0])
        assert (tmp_path / "data.mdb").stat().st_size <= env.info()["last_pgno"] * env.stat()["psize"]
    assert read(tmp_path) == records[:-1]
    assert read(write(tmp_path, "lmdb", records[-1:], "write")) == records


class TestBesideAWriter:
    @pytest.fixture(params=["locking", "no lock.mdb", "ignoring lock.mdb"])
    def commit(self, request, tmp_path):
        """A function that has another process rewrite all records, and says how many readers that one saw."""
        if request.param == "ignoring lock.mdb":
            lmdb.open(str(tmp_path)).close()
        command = [sys.executable, "-c", WRITER, tmp_path, str(request.param == "locking")]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:

            def commit():
                print(file=writer.stdin, flush=True)
                return int(writer.stdout.readline())

            commit.locks = request.param == "locking"
            commit()
            yield commit

    def test_a_read_that_is_overtaken_gives_no_reused_page(self, tmp_path, monkeypatch, commit):
        decode, readers = lmdb_nodes.Leaves.__init__, []

        def slowly(leaves, file, meta, pages):
            """Long reads are always overtaken between finding the leaves and fetching them."""
            if len(pages) > 3:
                readers.append(max(commit() for _ in range(4)))
            decode(leaves, file, meta, pages)

        monkeypatch.setattr(lmdb_nodes.Leaves, "__init__", slowly)
        expected = [(b"%08d" % number, b"%08d" % number * 50) for number in range(60)]
        with open_db(tmp_path) as db:
            for found in db.new_cursor().take(60), db.lookup([key for key, _ in expected]):
                assert [(key, value[:-1]) for key, value in found] == expected
            assert max(readers) == commit.locks
            assert commit() == 0  # an idle reader holds no slot, so the file does not grow for its sake
        assert (tmp_path / "data.mdb").stat().st_size < 2**22

    def test_a_cursor_goes_on_among_the_latest_records(self, tmp_path, commit):
        with open_db(tmp_path) as db:
            cursor = db.new_cursor()
            for generation in range(1, 5):
                assert {value[-1] for _, value in cursor.take(50)} == {generation}
                commit()
            assert not cursor.valid()


def test_records_put_behind_a_cursor_are_no_damage(tmp_path):
    with open_db(write(tmp_path, "lmdb", [("b", "2"), ("c", "3")])) as db:
        cursor = db.new_cursor()
        cursor.next()
        write(tmp_path, "lmdb", [("a", "1")], "write")
        assert cursor.take(9) == [(b"c", b"3")]


class TestDamage:
    RECORDS = [(key, value * (1 if number % 20 else 40)) for number, (key, value) in enumerate(noise(200, 500))]

    @pytest.fixture
    def file(self, tmp_path):
        return write(tmp_path, "lmdb", self.RECORDS) / "data.mdb"

    def leaf_of(self, file, number):
        size = page_size(file.parent)
        return file.read_bytes().index(b"".join(self.RECORDS[number])) // size * size

    def overwrite(self, file, start, content):
        with file.open("r+b") as stream:
            stream.seek(start)
            stream.write(content)

    @pytest.mark.parametrize("damage", ["zeroed", "misplaced"])
    def test_a_lost_page_stops_readers_and_writers(self, file, damage):
        size, other = page_size(file.parent), self.leaf_of(file, 150)
        page = bytes(size) if damage == "zeroed" else file.read_bytes()[other : other + size]
        self.overwrite(file, self.leaf_of(file, 50), page)
        with pytest.raises(FormatError, match=r"corrupt: page \d+"):
            read(file.parent)
        with pytest.raises(FormatError, match=r"corrupt: page \d+"):
            write(file.parent, "lmdb", self.RECORDS[50:51], "write")

    @pytest.mark.parametrize("size", [0.8, 2.5])
    def test_a_lost_overflow_page(self, tmp_path, size):
        page = page_size(write(tmp_path, "lmdb", []))
        records = noise(20, int(size * page))
        file = write(tmp_path, "lmdb", records, "write") / "data.mdb"
        assert read(tmp_path) == records
        self.overwrite(file, file.read_bytes().index(records[9][1]) // page * page, bytes(page))
        with pytest.raises(FormatError, match="does not hold the value that belongs there"):
            read(tmp_path)

    def step_through(db):
        cursor = db.new_cursor()
        while cursor.valid():
            cursor.next()

    @pytest.mark.parametrize(
        "reader", [list, step_through, lambda db: db.new_cursor().skip(999), lambda db: [*db.keys()]]
    )
    def test_fewer_records_than_the_count(self, file, reader):
        start = self.leaf_of(file, 50) + 12  # where the leaf's offsets end
        (end,) = struct.unpack_from("=H", file.read_bytes(), start)
        self.overwrite(file, start, struct.pack("=H", end - 2))
        with open_db(file.parent) as db, pytest.raises(FormatError, match="counts 200 records, but holds 199"):
            reader(db)

    @pytest.mark.skipif(sys.platform == "win32", reason="cuts an open file")
    def test_a_file_that_is_cut_while_it_is_read(self, file):
        with open_db(file.parent) as db:
            assert db.new_cursor().take(1) == self.RECORDS[:1]
            with file.open("r+b") as stream:
                stream.truncate(50_000)
            with pytest.raises(FormatError, match="has 50000 bytes"):
                list(db)

    def test_random_damage_is_refused_or_loses_no_record(self, file):
        sound, size, draw = file.read_bytes(), page_size(file.parent), random.Random(0)
        for _ in range(300 * ROUNDS):
            content = bytearray(sound)
            page = draw.choice([0, 1, *[draw.randrange(len(sound) // size)] * 4])
            start = page * size + draw.randrange(draw.choice([32, 160, size]))
            length = draw.choice([1, 1, 2, 8, size])
            content[start : start + length] = draw.choice([bytes(length), b"\xff" * length, draw.randbytes(length)])
            file.write_bytes(content)
            with suppress(FormatError), open_db(file.parent) as db:
                with suppress(DataError):
                    db.lookup([key for key, _ in self.RECORDS[::10]])
                assert len(list(db)) == len(db) == 200


def test_a_writer_frees_the_slot_of_a_reader_that_died(tmp_path):
    code = "import os, sys, lmdb; reader = lmdb.open(sys.argv[1], readonly=True).begin(); os._exit(0)"
    records = noise(20, 3000)
    with open_db(write(tmp_path, "lmdb", records), "write") as db:
        subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
        for _ in range(30):
            with db.new_transaction() as transaction:
                for record in records:
                    transaction.put(*record)
    assert (tmp_path / "data.mdb").stat().st_size < 10 * 20 * page_size(tmp_path)


@pytest.mark.parametrize("keys", [[b"\0\0", b"\0\1", b"a\0", b"a\x80", b"\xff\0"], [b"\0", b"\0\0", b"a", b"a\0"]])
def test_keys_keep_their_zero_bytes_and_their_order(tmp_path, keys):
    records = [(key, key * 500) for key in keys]
    with open_db(tmp_path / "db", "new") as db:
        with db.new_transaction() as transaction:
            for key, value in records:
                transaction.put(key, value)
        assert list(db.keys()) == keys and list(db) == records and db.lookup(keys) == records
