import signal
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.errors import FileError, FormatError, WeightsError
from caffelite.log import logger
from caffelite.proto import read_binary, write_binary
from caffelite.proto.caffe_pb2 import SolverState
from caffelite.solvers.signals import obeying_signals

STATE = "solver_iter_3.solverstate"
NOISY = """
    base_lr: 0.1 lr_policy: "multistep" stepvalue: [2, 4] gamma: 0.5 momentum: 0.9 test_iter: 1 test_interval: 2
    net_param {
      layer { name: "d" type: "Data" top: "x" top: "l" data_param { source: "db" batch_size: 3 shuffle: true }
              transform_param { crop_size: 3 mirror: true scale: 0.004 } }
      layer { name: "drop" type: "Dropout" bottom: "x" top: "x" }
      layer { name: "f" type: "InnerProduct" bottom: "x" top: "y"
              inner_product_param { num_output: 10 weight_filler { type: "xavier" } } }
      layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "l" top: "loss" }
    }
"""


@pytest.fixture
def stopped(line):
    """The definition of a solver that took a snapshot after three steps."""
    caffelite.get_solver(line("snapshot: 3")).step(3)
    return line()


@pytest.mark.parametrize("as_bvlc_writes_it", [False, True])
def test_resuming_goes_on_in_the_data(stopped, as_bvlc_writes_it):
    if as_bvlc_writes_it:
        state = read_binary(STATE, SolverState)
        state.ClearField("layer_state")
        write_binary(STATE, state)
    solver = caffelite.get_solver(stopped)
    solver.restore(STATE)
    assert (solver.iter, solver.net.params["f"][0].data.item()) == (3, pytest.approx(0.260392, abs=1e-6))
    solver.step(1)
    assert solver.net.blobs["l"].data.tolist() == [6, 7]
    assert solver.net.params["f"][0].data.item() == pytest.approx(0.574725, abs=1e-6)


@pytest.mark.parametrize("fields", ["", "random_seed: 5", "iter_size: 2", 'type: "Adam" snapshot_format: HDF5'])
def test_resuming_is_exact_whatever_is_random(write_db, fields):
    write_db(np.random.default_rng(0).integers(256, size=(10, 2, 5, 5), dtype=np.uint8), range(10))
    straight, resumed = (caffelite.get_solver(f"{NOISY} snapshot: 3 {fields}") for _ in range(2))
    straight.step(6)
    resumed.restore(STATE + ".h5" * ("HDF5" in fields))
    resumed.step(3)
    for ours, theirs in zip(resumed.net.params["f"], straight.net.params["f"], strict=True):
        np.testing.assert_array_equal(ours.data, theirs.data)
    assert resumed.test() == straight.test()


def test_a_random_seed_repeats_a_run(write_db):
    write_db(np.random.default_rng(0).integers(256, size=(10, 2, 5, 5), dtype=np.uint8), range(10))
    solvers = [caffelite.get_solver(f"{NOISY} random_seed: {seed}") for seed in (1, 1, 2)]
    for solver in solvers:
        solver.step(3)
    assert solvers[0].loss == solvers[1].loss != solvers[2].loss


@pytest.mark.parametrize(("prefix", "stem"), [("", "runs/fit"), ("out", "out/fit"), ("out/a", "out/a")])
def test_the_prefix_defaults_to_the_solvers_name(line, prefix, stem):
    for folder in "runs", "out":
        Path(folder).mkdir()
    Path("runs/fit.prototxt").write_text(line(f'snapshot_prefix: "{prefix}"'))
    assert Path(caffelite.get_solver("runs/fit.prototxt").snapshot()) == Path(f"{stem}_iter_0.caffemodel")
    assert Path(f"{stem}_iter_0.solverstate").exists()


def test_a_missing_snapshot_folder_is_found_before_training(line):
    solver = caffelite.get_solver(line('max_iter: 5 snapshot_prefix: "gone/s"'))
    with pytest.raises(FileError, match="does not exist"):
        solver.solve()
    assert solver.iter == 0


def test_train_finds_a_missing_snapshot_folder_before_it_reads_the_net(capsys):
    Path("solver.prototxt").write_text('net: "absent" base_lr: 1 lr_policy: "fixed" snapshot_prefix: "gone/s"')
    assert main(["train", "-solver", "solver.prototxt"]) == 1
    assert "folder gone" in capsys.readouterr().err


def test_a_snapshot_can_be_moved(stopped):
    Path("moved").mkdir()
    for path in Path().glob("solver_iter_3.*"):
        path.rename("moved" / path)
    solver = caffelite.get_solver(stopped)
    solver.restore(f"moved/{STATE}")
    assert solver.net.params["f"][0].data.item() == pytest.approx(0.260392, abs=1e-6)


@pytest.mark.parametrize(("form", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_swapped_files_are_explained(line, form, suffix):
    stopped = line(f"snapshot: 3 snapshot_format: {form}")
    caffelite.get_solver(stopped).step(3)
    with pytest.raises(FormatError, match=r"is a caffemodel.*-weights"):
        caffelite.get_solver(stopped).restore(f"solver_iter_3.caffemodel{suffix}")
    with pytest.raises(FormatError, match=r"is a solverstate.*-snapshot"):
        caffelite.get_solver(f'{stopped} weights: "{STATE}{suffix}"')


def test_the_state_of_another_net_changes_nothing(stopped):
    state = read_binary(STATE, SolverState)
    state.history.append(state.history[0])
    write_binary(STATE, state)
    solver = caffelite.get_solver(stopped)
    with pytest.raises(WeightsError, match=r"holds 2 history blobs, but .* need 1"):
        solver.restore(STATE)
    assert (solver.iter, solver.net.params["f"][0].data.item()) == (0, 0)


def test_someone_elses_hdf5_snapshot_resumes(corpus):
    folder = corpus / "siegfriedgreg+caffe/examples/cifar10"
    solver = caffelite.get_solver(f'net: "{folder / "cifar10_quick.prototxt"}" lr_policy: "fixed" momentum: 0.5')
    solver.restore(folder / "cifar10_quick_iter_5000.solverstate.h5")
    weights, velocity = solver.net.params["conv1"][0].peek(), solver.history[0].peek()
    solver.apply_update()
    assert (solver.iter, velocity.any()) == (5001, True)
    np.testing.assert_allclose(solver.net.params["conv1"][0].data, weights - 0.5 * velocity, atol=1e-7)


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_a_snapshot_that_finds_no_room_leaves_the_earlier_pair(line, kind):
    resource = pytest.importorskip("resource")
    solver = caffelite.get_solver(line(f"snapshot_format: {kind}"))
    room = Path(solver.snapshot()).stat().st_size
    before = {path: path.read_bytes() for path in Path().glob("*solver_iter*")}
    solver.net.params["f"][0].data[...] = 1
    solver.history[0].reshape(100_000)  # so that the weights fit and the state does not
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(FileError, match=r"Could not write solver_iter_0\.solverstate"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            logger.setLevel("ERROR")  # the log may be a file too
            solver.snapshot()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in Path().glob("*solver_iter*")} == before


@pytest.mark.parametrize("fields", ["", "iter_size: 2"])
def test_an_interrupt_undoes_a_slow_iteration(write_db, monkeypatch, fields):
    monkeypatch.setattr("caffelite.solvers.stopping._SLOW", 0)
    write_db(np.random.default_rng(0).integers(256, size=(10, 2, 5, 5), dtype=np.uint8), range(10))
    norm = 'layer { name: "norm" type: "BatchNorm" bottom: "x" top: "x" } layer { name: "f"'
    text = NOISY.replace('layer { name: "f"', norm) + f"max_iter: 6 random_seed: 1 {fields}"
    straight, stopped, resumed = (caffelite.get_solver(text) for _ in range(3))
    for solver in straight, stopped, resumed:
        solver.net.after_backward(
            lambda _, s=solver: s is stopped and s.iter == 3 and signal.raise_signal(signal.SIGINT)
        )
    straight.step(6)
    with obeying_signals(stopped, SIGINT="stop"):
        stopped.solve()
    resumed.solve(STATE)
    assert (stopped.iter, resumed.net.to_proto()) == (3, straight.net.to_proto())
