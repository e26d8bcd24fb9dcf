import os

import pytest

from caffelite.jit import target


@pytest.mark.parametrize(
    ("limit", "threads"), [(None, 8), ("max 100000", 8), ("250000 100000", 3), ("5000 100000", 1), ("3200 100", 8)]
)
def test_threads_keep_to_a_container_s_quota(limit, threads, tmp_path, monkeypatch):
    monkeypatch.delenv("CAFFELITE_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(target, "_CPU_LIMIT", tmp_path / "cpu.max")
    if limit:
        (tmp_path / "cpu.max").write_text(limit + "\n")
    assert target.thread_count() == threads
