import gc
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import lmdb
import numpy as np
import pytest

from caffelite.db import get_db, open_db
from caffelite.errors import DataError, DefinitionError, FileError, FormatError

RECORDS = [(b"1", b"one"), (b"10", b""), (b"2", b"two"), (b"2\0", b"\0\xff")]

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links, or removes open files")
forks = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


def write(path, backend, records, mode="new"):
    with open_db(path, mode, backend) as db, db.new_transaction() as transaction:
        for key, value in records:
            transaction.put(key, value)
    return path


def read(path):
    with open_db(path) as db:
        return list(db)


def noise(count, size):
    random = np.random.default_rng(0)
    return [(b"%08d" % i, random.bytes(size)) for i in range(count)]


def files(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


def python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, timeout=60)


def exit_code_of_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(60)
    return child.exitcode


@pytest.fixture
def source(tmp_path, backend):
    return write(tmp_path / "db", backend, reversed(RECORDS))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


class TestReading:
    def test_a_cursor_walks_in_key_order_and_rewinds(self, source, backend):
        db = get_db(backend)
        db.open(source, "read")
        cursor = db.new_cursor()
        for _ in range(2):
            for record in RECORDS:
                assert cursor.valid()
                assert (cursor.key(), cursor.value()) == record
                cursor.next()
            assert not cursor.valid()
            with pytest.raises(DataError, match="past the last record"):
                cursor.value()
            cursor.seek_to_first()
        db.close()
        with pytest.raises(FileError, match="is closed"):
            cursor.key()

    def test_a_cursor_moves_in_strides(self, source):
        with open_db(source) as db:
            cursor = db.new_cursor()
            assert (cursor.skip(0), cursor.skip(1)) == (0, 1)
            assert cursor.take(2) == RECORDS[1:3]
            assert cursor.skip(5) == 1
            assert cursor.take(2) == []
            cursor.seek("11")
            assert cursor.take_keys(9) == [b"2", b"2\0"]

    def test_length_keys_and_lookup(self, source):
        with open_db(source) as db:
            assert len(db) == 4
            assert list(db.keys()) == [key for key, _ in RECORDS]
            assert db.lookup([b"2", b"10"]) == [RECORDS[2], RECORDS[1]]
            with pytest.raises(DataError, match="has no key '3'"):
                db.lookup([b"3"])

    @pytest.mark.parametrize("has_lock", [True, False])
    def test_the_format_is_detected_and_no_file_changes(self, source, backend, scratch, has_lock):
        if not has_lock:
            (source / {"lmdb": "lock.mdb", "leveldb": "LOCK"}[backend]).unlink()
        before = files(source)
        with open_db(source) as db:
            assert (db.backend, list(db)) == (backend, RECORDS)
        assert files(source) == before
        assert not list(scratch.iterdir())

    def test_a_database_that_is_never_closed_leaves_no_scratch_files(self, source, scratch):
        open_db(source)
        gc.collect()
        python("import sys; from caffelite.db import open_db; db = open_db(sys.argv[1])", source)
        assert not list(scratch.iterdir())

    def test_other_peoples_databases_are_read_and_left_alone(self, corpus):
        folders = [file.parent for marker in ("data.mdb", "CURRENT") for file in corpus.rglob(marker)]
        assert folders
        for folder in folders:
            before = files(folder)
            with open_db(folder) as db:
                assert sum(1 for _ in db) == len(db) > 0
            assert files(folder) == before


class TestWriting:
    def test_only_committed_records_are_stored(self, tmp_path, backend):
        with open_db(tmp_path / "db", "new", backend) as db:
            transaction = db.new_transaction()
            transaction.put("é", "1")
            assert len(db) == 0
            transaction.commit()
            assert len(db) == 1
            transaction.put("b", "2")
        assert read(tmp_path / "db") == [("é".encode(), b"1")]

    def test_a_block_that_raises_stores_nothing(self, source):
        with pytest.raises(TypeError), open_db(source, "write") as db, db.new_transaction() as transaction:
            transaction.put("a", "1")
            transaction.put(3, "a number is no key")
        assert read(source) == RECORDS

    def test_write_mode_adds_and_replaces(self, source):
        write(source, None, [("1", "uno"), ("3", "tres")], "write")
        assert read(source) == [(b"1", b"uno"), *RECORDS[1:], (b"3", b"tres")]

    def test_one_transaction_may_outgrow_the_map_twice(self, tmp_path, backend):
        records = noise(25, 2**20)
        assert read(write(tmp_path / "db", backend, records)) == records

    def test_a_closed_leveldb_needs_no_log(self, tmp_path):
        records = noise(100, 3000)
        for part in records[:60], records[60:]:
            write(tmp_path, "leveldb", part, "write")
            (log,) = tmp_path.glob("*.log")
            log.unlink()
        assert read(tmp_path) == records

    def test_an_lmdb_has_the_format_that_caffe_reads(self, tmp_path, monkeypatch):
        monkeypatch.setenv("LMDB_DEFAULT_LIB_VERSION", "1")
        python("import sys; from caffelite.db import open_db; open_db(sys.argv[1], 'new').close()", tmp_path)
        with lmdb.open(str(tmp_path)) as env:
            assert env.lib_version()[0] == 0

    def test_the_longest_lmdb_key(self, tmp_path):
        records = [(b"a" * 511, b"1"), (b"b" * 511, b"2")]
        assert read(write(tmp_path, "lmdb", records)) == records

    @pytest.mark.parametrize("length", [0, 512])
    def test_a_key_that_lmdb_cannot_hold_fails_the_whole_commit(self, tmp_path, length):
        with pytest.raises(DataError, match=f"1 to 511 bytes, but 'k*' has {length}"):
            write(tmp_path, "lmdb", [("a", "1"), ("k" * length, "2")])
        assert read(tmp_path) == []


class TestSharing:
    @posix
    def test_readers_have_their_own_places_and_lifetimes(self, source, tmp_path):
        (tmp_path / "link").symlink_to(source)
        with open_db(source) as first:
            cursor = first.new_cursor()
            assert cursor.take(1) == RECORDS[:1]
            assert read(tmp_path / "link") == RECORDS
            assert cursor.take(9) == RECORDS[1:]

    def test_a_reader_sees_what_is_written_beside_it(self, source):
        with open_db(source) as db:
            cursor = db.new_cursor()
            cursor.skip(4)
            write(source, None, [("3", "three")], "write")
            assert cursor.take(9) == [(b"3", b"three")]

    @posix
    def test_a_replaced_database_is_read_anew(self, source, backend):
        with open_db(source):
            shutil.rmtree(source)
            assert read(write(source, backend, [("a", "1")])) == [(b"a", b"1")]

    def test_threads_open_read_and_close_at_once(self, source):
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(read, [source] * 20)) == [RECORDS] * 20

    def test_another_process_may_grow_an_open_lmdb(self, tmp_path):
        with open_db(write(tmp_path, "lmdb", RECORDS)) as db:
            python(
                "import sys, lmdb\n"
                "with lmdb.open(sys.argv[1], 2**26).begin(write=True) as t: t.put(b'3', bytes(2**24))",
                tmp_path,
            )
            assert [len(value) for _, value in db][-1] == 2**24

    @forks
    def test_a_cursor_goes_on_in_both_halves_of_a_fork(self, source, scratch):
        def child():
            assert cursor.take(9) == RECORDS[1:]
            assert read(source) == RECORDS

        with open_db(source) as db:
            cursor = db.new_cursor()
            cursor.next()
            assert exit_code_of_fork(child) == 0
            assert cursor.take(9) == RECORDS[1:]
        assert not list(scratch.iterdir())

    @forks
    def test_a_fork_refuses_to_write_a_leveldb_where_it_could_hang(self, tmp_path):
        def child():
            with pytest.raises(FileError, match="'spawn'"):
                write(tmp_path / "child", "leveldb", RECORDS)

        write(tmp_path / "parent", "leveldb", RECORDS)
        assert exit_code_of_fork(child) == 0


class TestBadInput:
    @pytest.mark.parametrize(("given", "name"), [("LMDB", "lmdb"), ("LevelDB", "leveldb"), (0, "leveldb"), (1, "lmdb")])
    def test_backends_go_by_name_or_number(self, given, name):
        assert get_db(given).backend == name

    def test_unknown_backend_and_mode(self, tmp_path):
        with pytest.raises(DefinitionError, match="Did you mean 'lmdb'"):
            get_db("lmbd")
        with pytest.raises(DefinitionError, match="Unknown mode 'w'"):
            open_db(tmp_path, "w")

    def test_a_missing_database_is_not_made(self, tmp_path, backend, monkeypatch):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(FileError, match=rf"nope \(relative to .*{tmp_path.name}\) does not exist"):
            open_db("nope", "read", backend)
        with pytest.raises(FormatError, match="is not a database"):
            open_db(tmp_path, "read", backend)
        assert not list(tmp_path.iterdir())

    @pytest.mark.parametrize("mode", ["read", "write"])
    def test_the_wrong_backend_names_the_real_one(self, source, backend, mode):
        before = files(source)
        wrong, real = {"lmdb": ("leveldb", "LMDB"), "leveldb": ("lmdb", "LevelDB")}[backend]
        with pytest.raises(FormatError, match=f"is in {real} format"):
            open_db(source, mode, wrong)
        assert files(source) == before

    def test_a_file_of_the_database_is_not_the_database(self, source):
        with pytest.raises(FormatError, match="a database is a folder"):
            open_db(next(source.iterdir()))

    def test_new_never_overwrites_and_read_never_writes(self, source, backend):
        with pytest.raises(FileError, match="already exists"):
            open_db(source, "new", backend)
        with open_db(source) as db, pytest.raises(FileError, match="not open for writing"):
            db.new_transaction()
        assert read(source) == RECORDS

    @pytest.mark.parametrize("mode", ["read", "write"])
    @pytest.mark.parametrize("size", [0, 100, 4096, 8192, 100_000, -1])
    def test_a_truncated_lmdb(self, tmp_path, size, mode):
        file = write(tmp_path, "lmdb", noise(100, 3000)) / "data.mdb"
        file.write_bytes(file.read_bytes().rstrip(b"\0")[:size])
        with pytest.raises(FormatError, match="truncated"):
            open_db(tmp_path, mode)

    DAMAGE = {
        "cut": lambda table: table.write_bytes(table.read_bytes()[:100_000]),
        "overwritten": lambda table: table.write_bytes(table.read_bytes().replace(noise(51, 3000)[50][1], bytes(3000))),
        "missing": lambda table: table.unlink(),
    }

    @pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
    def test_a_damaged_leveldb_table(self, tmp_path, damage):
        write(tmp_path, "leveldb", noise(100, 3000))
        damage(next(tmp_path.glob("*.ldb")))
        with pytest.raises((FormatError, FileError), match=f"LevelDB .*{tmp_path.name}"):
            read(tmp_path)

    @pytest.mark.parametrize("mode", ["read", "write"])
    def test_a_leveldb_whose_manifest_has_lost_its_end(self, tmp_path, mode):
        records = noise(100, 3000)
        write(tmp_path, "leveldb", records[:60])
        write(tmp_path, "leveldb", records[60:], "write")
        (manifest,) = tmp_path.glob("MANIFEST-*")
        manifest.write_bytes(manifest.read_bytes()[:-1])
        before = files(tmp_path)
        with pytest.raises(FormatError, match=r"MANIFEST does not name \d+\.ldb, which has 40 records"):
            open_db(tmp_path, mode)
        assert files(tmp_path) == before

    @pytest.mark.parametrize("end", [None, 100_000, 0])
    def test_a_table_that_a_compaction_left_behind_is_no_damage(self, tmp_path, end):
        records = noise(100, 3000)
        (table,) = write(tmp_path, "leveldb", records).glob("*.ldb")
        (tmp_path / "000099.ldb").write_bytes(table.read_bytes()[:end])
        before = files(tmp_path)
        assert read(tmp_path) == records
        assert files(tmp_path) == before

    def test_the_users_own_lmdb_handle(self, tmp_path):
        with lmdb.open(str(write(tmp_path, "lmdb", RECORDS))):
            assert read(tmp_path) == RECORDS
            with pytest.raises(FileError, match="Close your own"):
                open_db(tmp_path, "write")


def test_a_new_lmdb_may_get_the_inodes_of_a_deleted_one_that_is_still_open(tmp_path):
    old, new = write(tmp_path / "old", "lmdb", RECORDS[:1]), write(tmp_path / "new", "lmdb", RECORDS)
    with open_db(old):
        (old / "lock.mdb").replace(new / "lock.mdb")
        assert read(new) == RECORDS
