import _thread
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from caffelite.jit import Address, Lanes, Launch, Routine, Target, View, cache, current_target, loop, runtime, vectors
from caffelite.jit.compiler import loaded_functions, object_code
from caffelite.jit.threads import Team


def add_to_row(task, x, y, amount):
    for lanes in vectors(0, x.shape[1]):
        y[task.number].store(lanes, x[task.number].load(lanes) + amount)


def add_first_of_next_row(task, x, y):
    y[task.number].store(Lanes(0, 1), x[(task.number + 1) % x.shape[0]].splat() + 1.0)


def view(buffer, array):
    return View(Address(buffer, 0), tuple(map(runtime, array.shape)), (runtime(array.strides[0] // 4), 1))


def run(launches, *arrays):
    Routine(launches, lambda buffer: (buffer, 0), current_target()).at().run([array.ctypes.data for array in arrays])


def relay(rows=37, steps=200):
    """Each step reads what other threads wrote in the step before."""
    a, b = np.zeros((2, rows, 16), np.float32)
    run([Launch(add_first_of_next_row, rows, (view(n % 2, a), view(1 - n % 2, a))) for n in range(steps)], a, b)
    return a[:, 0].tolist() == [steps] * rows


@pytest.mark.parametrize("width", [1, 4, 15, 16, 17, 50])
def test_a_kernel_stays_within_its_rows(width, cpu_target):
    x, y = np.arange(5 * width, dtype=np.float32).reshape(5, width), np.zeros((5, 64), np.float32)
    run([Launch(add_to_row, 5, (view(0, x), view(1, y), 0.5))], x, y)
    np.testing.assert_array_equal(y[:, :width], x + 0.5)
    assert not y[:, width:].any()


def test_only_fixed_arguments_make_new_code():
    def functions_after(width, amount):
        x = np.zeros((1, width), np.float32)
        run([Launch(add_to_row, 1, (view(0, x), view(0, x), amount))], x)
        return loaded_functions()

    assert functions_after(3, 11.0) == functions_after(99, 11.0) == functions_after(3, 12.0) - 1


def test_a_traced_condition_cannot_steer_python():
    with pytest.raises(TypeError, match="use `when`"):
        Launch(lambda task: task.number > 0 and None, 1, ()).assembly("f", current_target())


@pytest.mark.parametrize("size", [1, 2, 5])
def test_each_step_sees_all_of_the_one_before(size, monkeypatch):
    team = Team(size)
    monkeypatch.setattr("caffelite.jit.routine.team", lambda: team)
    assert all(relay(rows) for rows in (1, 2, 3, 37))


def test_python_threads_run_jobs_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(relay, range(1, 40)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_jobs():
    assert relay()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(relay).get(60)


def count_up(task, x):
    for _ in loop(x.shape[1] * 10**6):
        x[task.number].store(Lanes(0, 1), x[task.number].splat() + 1.0)


@pytest.mark.parametrize("size", [1, 3])
def test_ctrl_c_stops_a_lengthy_routine_and_leaves_it_usable(size, heeding_ctrl_c, monkeypatch):
    team, x = Team(size), np.zeros((10_000, 2), np.float32)
    monkeypatch.setattr("caffelite.jit.routine.team", lambda: team)
    launches = [Launch(count_up, len(x), (view(0, x),)), Launch(add_to_row, 3, (view(0, x), view(0, x), 1.0))]
    routine = Routine(launches, lambda _: (0, 0), current_target(), [10**12, 0]).at()

    def interrupt_once_begun():
        while not x.any():
            time.sleep(0.001)
        _thread.interrupt_main()

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt_once_begun)
        routine.run([x.ctypes.data])
    assert set(x[:, 0]) == {0, 2 * 10**6} and not x[:, 1].any()
    routine.run([x.ctypes.data], first=1)
    assert x[:, 1].sum() == 3


def test_kernels_compile_for_arm():
    arm, x = Target(4, 32, "aarch64-unknown-linux-gnu", "generic"), np.zeros((1, 1))
    code = object_code(Launch(add_to_row, 1, (view(0, x), view(1, x), 1.0)).assembly("f", arm), arm)
    assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64


class TestCodeCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CAFFELITE_CACHE", str(tmp_path / "cache"))
        return tmp_path / "cache"

    def test_round_trip(self):
        cache.store("key", b"code")
        assert (cache.load("key"), cache.load("other")) == (b"code", None)

    @pytest.mark.parametrize(
        "harm",
        [
            lambda f: f.write_bytes(f.read_bytes()[:-1]),
            lambda f: f.write_bytes(b""),
            pytest.param(lambda f: f.chmod(0o666), marks=pytest.mark.skipif(os.name == "nt", reason="needs modes")),
        ],
        ids=["truncated", "empty", "writable by others"],
    )
    def test_a_doubtful_file_is_not_used(self, folder, harm):
        cache.store("key", b"code")
        harm(folder / "key")
        assert cache.load("key") is None

    def test_an_unusable_folder_is_no_error(self, folder):
        folder.write_text("a file")
        cache.store("key", b"code")
        assert cache.load("key") is None

    def test_a_second_process_compiles_nothing(self):
        script = "from caffelite.jit import compiler, team; {} team()"
        subprocess.run([sys.executable, "-c", script.format("")], check=True)
        second = subprocess.run([sys.executable, "-c", script.format("compiler.object_code = None;")], check=False)
        assert second.returncode == 0
