"""Writing that survives a kill or a full disk."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from caffelite.errors import FileError
from caffelite.files import new_folder, replacing, together, write_bytes

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX processes and files")

DIES_WHILE_WRITING = """
import os, sys
from caffelite.files import replacing
with replacing(sys.argv[1]) as draft:
    draft.write_text("half")
    os._exit(0)
"""


@posix
def test_a_killed_writer_leaves_the_old_file_and_the_next_clears_up(tmp_path):
    write_bytes(path := tmp_path / "a-[b]", b"old")
    subprocess.run([sys.executable, "-c", DIES_WHILE_WRITING, path], check=True)
    assert (path.read_bytes(), len(list(tmp_path.iterdir()))) == (b"old", 2)
    write_bytes(path, b"new")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"new", [path])


def test_a_living_writers_draft_is_left_alone(tmp_path):
    with replacing(tmp_path / "file") as draft:
        draft.write_text("slow")
        write_bytes(tmp_path / "file", b"quick")
    assert (tmp_path / "file").read_text() == "slow"


def test_files_written_together_appear_together_or_not_at_all(tmp_path):
    with together():
        write_bytes(tmp_path / "a", b"old")
        with new_folder(tmp_path / "b"):
            pass
        assert not list(tmp_path.glob("[ab]"))
    with pytest.raises(FileError, match="missing"), together():
        write_bytes(tmp_path / "a", b"new")
        write_bytes(tmp_path / "missing" / "c", b"new")
    assert (tmp_path / "a").read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@posix
def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    write_bytes(path, b"new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@posix
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(path.read_bytes)
        write_bytes(path, b"text")
        assert (received.result(), path.is_fifo()) == (b"text", True)
