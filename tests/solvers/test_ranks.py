"""Training in several processes, under real MPI."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffelite
from caffelite.cli import main
from caffelite.db import open_db
from caffelite.engine import Blob, Pass, Traced, Workspace
from caffelite.jit.routine import SizedRoutine

pytest.importorskip("mpi4py")

MPIEXEC = Path(sysconfig.get_path("scripts"), "mpiexec"), "-n", "2"
TRAIN = sys.executable, "-m", "caffelite", "train", "-solver", "solver.prototxt"
NET = """
    layer {{ name: "d" type: "Data" top: "x" top: "l" transform_param {{ scale: 0.01 mirror: {random} }}
            data_param {{ source: "db" batch_size: {batch} shuffle: true }} }}
    layer {{ name: "c" type: "Convolution" bottom: "x" top: "c"
            convolution_param {{ num_output: 16 kernel_size: 3 weight_filler {{ type: "xavier" }} }} }}
    layer {{ name: "r" type: "TanH" bottom: "c" top: "c" }}
    {more}
    layer {{ name: "f" type: "InnerProduct" bottom: "c" top: "y"
            inner_product_param {{ num_output: 4 weight_filler {{ type: "xavier" }} }} }}
    layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "l" top: "loss" }}
"""
STATEFUL = """
    layer { name: "b" type: "BatchNorm" bottom: "c" top: "c" }
    layer { name: "o" type: "Dropout" bottom: "c" top: "c" }
"""


@pytest.fixture(autouse=True)
def records(in_scratch_folder, write_db):
    random = np.random.default_rng(0)
    write_db(random.integers(256, size=(150, 3, 8, 8), dtype=np.uint8), random.integers(4, size=150))


def define(fields="", batch=32, random=False):
    Path("net.prototxt").write_text(NET.format(batch=batch, random=random, more=STATEFUL * random))
    rule = 'base_lr: 0.02 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.01'
    Path("solver.prototxt").write_text(f'net: "net.prototxt" {rule} {fields}')


def start(*command, **variables):
    variables = os.environ | {"UCX_TLS": "self,sm", "GLOG_minloglevel": "0"} | variables
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(job, *, fails=False):
    try:
        log = job.communicate(timeout=120)[0]
    finally:
        job.terminate()
    assert bool(job.returncode) == fails, log
    return log


def script(text, **options):
    Path("script.py").write_text(f"import os, sys, caffelite as caffe\nrank = caffe.solver_rank()\n{text}")
    return finish(start(*MPIEXEC, sys.executable, "script.py"), **options)


def weights(net):
    return np.concatenate([blob.data.ravel() for blobs in net.params.values() for blob in blobs])


def saved(iteration):
    return weights(caffelite.Net("net.prototxt", caffelite.TRAIN, weights=f"solver_iter_{iteration}.caffemodel"))


def one_rank_at_batch_64(fields):
    define(fields, batch=64)
    solver = caffelite.get_solver("solver.prototxt")
    solver.step(solver.param.max_iter)
    return weights(solver.net)


@pytest.mark.parametrize(
    ("command", "fields"),
    [((*MPIEXEC, *TRAIN), ""), ((*TRAIN, "-workers", "2"), "iter_size: 2 clip_gradients: 0.5")],
    ids=["mpiexec", "workers"],
)
def test_two_ranks_at_batch_32_follow_one_at_batch_64(command, fields):
    fields += " max_iter: 10 random_seed: 1 display: 5 test_iter: 1 test_interval: 5"
    expected = one_rank_at_batch_64(fields)
    define(fields)
    log = finish(start(*command))
    np.testing.assert_allclose(saved(10), expected, rtol=0, atol=1e-6)
    for line in "Iteration 5, Testing net", "Iteration 5, lr", "Snapshotting to":
        assert log.count(line) == 1


def test_ranks_end_a_plateau_together_by_their_mean_loss():
    def define_plateau(batch):
        define("max_iter: 12 random_seed: 1 gamma: 0.5 plateau_winsize: [1, 1, 2]", batch)
        Path("solver.prototxt").write_text(Path("solver.prototxt").read_text().replace("fixed", "plateau"))

    define_plateau(64)
    alone = caffelite.get_solver("solver.prototxt")
    alone.step(12)
    define_plateau(32)
    log = finish(start(*MPIEXEC, *TRAIN))
    assert log.count("Plateau Status") == alone.current_step > 0
    np.testing.assert_allclose(saved(12), weights(alone.net), rtol=0, atol=1e-6)


def test_a_pycaffe_script_sees_mean_gradients_from_several_buckets():
    expected = one_rank_at_batch_64("max_iter: 10 random_seed: 1")
    define("random_seed: 1")
    log = script("""
from caffelite.solvers import averaging
averaging.BUCKET = 10
solver = caffe.SGDSolver("solver.prototxt")
solver.net.params["f"][0].data[...] += rank
nccl = caffe.NCCL(solver, caffe.NCCL.new_uid())
nccl.bcast()
solver.add_callback(nccl)
seen = []
solver.add_callback(lambda: None, lambda: seen.append(solver.net.params["c"][0].diff.tobytes()))
solver.step(10)
everyones = solver.ranks.gather(seen)
if rank == 0:
    solver.snapshot()
    print(caffe.solver_count(), "solvers agree:", everyones[0] == everyones[1])
""")
    assert "2 solvers agree: True" in log
    np.testing.assert_allclose(saved(10), expected, rtol=0, atol=1e-6)


def test_each_rank_crops_images_and_masks_alike():
    source = 'transform_param { crop_size: 4 mirror: true } data_param { source: "db" batch_size: 16 shuffle: true }'
    layers = "".join(f'layer {{ name: "{name}" type: "Data" top: "{name}" {source} }}' for name in ("x", "mask"))
    layers += """
        layer { name: "s" type: "Scale" bottom: "x" top: "y" }
        layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "mask" top: "loss" }"""
    Path("solver.prototxt").write_text(f'net_param {{ {layers} }} base_lr: 0 lr_policy: "fixed"')
    script("""
solver = caffe.get_solver("solver.prototxt")
solver.step(3)
assert (solver.net.blobs["x"].data == solver.net.blobs["mask"].data).all()
""")


def test_an_unseeded_job_resumes_bit_for_bit():
    define("max_iter: 6 snapshot: 3", random=True)
    finish(start(*MPIEXEC, *TRAIN))
    expected = saved(6)
    Path("solver_iter_6.caffemodel").unlink()
    finish(start(*TRAIN, "-workers=2", "-snapshot=solver_iter_3.solverstate"))
    np.testing.assert_array_equal(saved(6), expected)


def a_detector():
    recorded = Path(__file__).parents[1] / "ssd"
    shutil.copytree(recorded / "test_db", "train_db")
    return (recorded / "net.prototxt").read_text().replace("batch_size: 8", "batch_size: 3 shuffle: true")


def a_segmenter():
    random = np.random.default_rng(0)
    for number in range(7):
        Image.fromarray(random.integers(256, size=(10, 12, 3), dtype=np.uint8)).save(f"{number}.png")
        Image.fromarray(random.integers(3, size=(10, 12), dtype=np.uint8)).save(f"mask{number}.png")
    Path("pairs").write_text("".join(f"{number}.png mask{number}.png\n" for number in range(7)))
    return """
        layer { name: "d" type: "DenseImageData" top: "data" top: "mask"
                transform_param { scale: 0.01 crop_size: 8 mirror: true }
                dense_image_data_param { source: "pairs" batch_size: 3 shuffle: true } }
        layer { name: "c" type: "Convolution" bottom: "data" top: "c"
                convolution_param { num_output: 3 kernel_size: 1 weight_filler { type: "xavier" } } }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "c" bottom: "mask" top: "loss" }"""


@pytest.mark.parametrize("make_net", [a_detector, a_segmenter])
def test_ranks_augment_their_own_images_and_resume_bit_for_bit(make_net):
    define("max_iter: 7 snapshot: 3")  # examples 36 to 41 lie within one epoch of either set, so none comes twice
    Path("net.prototxt").write_text(make_net())
    log = script("""
solver = caffe.get_solver("solver.prototxt")
solver.solve()
if batches := solver.ranks.gather([image.tobytes() for image in solver.net.blobs["data"].data]):
    print(len({*batches[0], *batches[1]}), "different images")
""")
    assert "6 different images" in log
    expected = saved(7)
    assert np.isfinite(expected).all() and (expected != saved(3)).any()
    Path("solver_iter_7.caffemodel").unlink()
    finish(start(*MPIEXEC, *TRAIN, "-snapshot=solver_iter_3.solverstate"))
    np.testing.assert_array_equal(saved(7), expected)


def test_all_ranks_train_the_blobs_that_only_the_weights_tell_of():
    define("max_iter: 4 snapshot: 2", random=True)
    spelled = (
        Path("net.prototxt").read_text().replace('"BatchNorm"', '"BatchNorm" batch_norm_param { scale_bias: true }')
    )
    caffelite.Net(spelled, caffelite.TRAIN).save("start.caffemodel")
    finish(start(*MPIEXEC, *TRAIN, "-weights=start.caffemodel"))
    expected = saved(4)
    assert caffelite.Net("net.prototxt", weights="solver_iter_4.caffemodel").params["b"][4].data.all()
    Path("solver_iter_4.caffemodel").unlink()
    finish(start(*MPIEXEC, *TRAIN, "-snapshot=solver_iter_2.solverstate"))
    np.testing.assert_array_equal(saved(4), expected)


@pytest.mark.parametrize("format", ["BINARYPROTO", "HDF5"])
def test_each_rank_resumes_with_its_own_recurrent_state(format):
    define(f"snapshot_format: {format}")
    Path("net.prototxt").write_text("""
        layer { name: "d" type: "DummyData" top: "x" top: "cont" dummy_data_param {
                shape { dim: [1, 2, 3] } shape { dim: [1, 2] }
                data_filler { type: "gaussian" } data_filler { value: 1 } } }
        layer { name: "r" type: "RNN" bottom: "x" bottom: "cont" top: "h" loss_weight: 1
                recurrent_param { num_output: 2 weight_filler { type: "xavier" } } }""")
    log = script(f"""
first, second = caffe.get_solver("solver.prototxt"), caffe.get_solver("solver.prototxt")
first.step(2)
first.snapshot()
second.restore("solver_iter_2.solverstate{".h5" * (format == "HDF5")}")
first.step(2), second.step(2)
if losses := first.ranks.gather((first.loss, second.loss)):
    print("exact:", all(a == b for a, b in losses), "distinct:", losses[0] != losses[1])
""")
    assert "exact: True distinct: True" in log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_stops_all_ranks_with_one_snapshot(number):
    define("max_iter: 100000000 display: 50")
    job = start(*TRAIN, "-workers", "2")
    next(line for line in job.stdout if "Iteration 50," in line)
    job.send_signal(number)
    assert "Optimization stopped early" in finish(job)
    assert len(list(Path().glob("*.solverstate"))) == 1


def test_an_interrupt_of_one_rank_undoes_a_slow_iteration_in_all():
    define("max_iter: 6 random_seed: 1")
    script("""
import signal
from caffelite.solvers import signals, stopping
stopping._SLOW = 0
straight, stopped = solvers = [caffe.get_solver("solver.prototxt") for _ in range(2)]
for s in solvers:
    s.net.after_forward(lambda _, s=s: rank and s is stopped and s.iter == 3 and signal.raise_signal(signal.SIGINT))
straight.step(3)
with signals.obeying_signals(stopped, SIGINT="stop"):
    stopped.solve()
assert (stopped.iter, stopped.net.to_proto()) == (3, straight.net.to_proto())
""")
    assert Path("solver_iter_3.solverstate").exists()


def test_one_ranks_requests_bind_all():
    define("max_iter: 100")
    script("""
solver = caffe.get_solver("solver.prototxt")
requests = {2: solver.request_snapshot, 5: solver.request_stop} if rank else {}
solver.after_iteration.append(lambda: requests.get(solver.iter, int)())
solver.solve()
""")
    assert sorted(path.stem for path in Path().glob("*.solverstate")) == ["solver_iter_3", "solver_iter_5"]


def test_a_bad_record_ends_the_job_with_its_rank_and_key():
    define("max_iter: 100000000")
    Path("net.prototxt").write_text(Path("net.prototxt").read_text().replace("shuffle: true", ""))
    with open_db("db", "write") as db, db.new_transaction() as transaction:
        transaction.put("0101", b"\xff\xff\xff")
    log = finish(start(*MPIEXEC, *TRAIN), fails=True)
    (error,) = [line for line in log.splitlines() if "caffelite: error" in line]
    assert "rank 1: net.prototxt" in error
    assert "0101" in error


@pytest.mark.parametrize(("death", "cause"), [("os.kill(os.getpid(), 9)", "signal 9"), ("1 / 0", "ZeroDivisionError")])
def test_a_dead_rank_ends_the_job(death, cause):
    define()
    text = f"solver = caffe.get_solver('solver.prototxt')\nsolver.step(1)\nif rank: {death}\nsolver.step(10**8)"
    assert cause in script(text, fails=True)


def test_ranks_divide_the_cores(monkeypatch):
    monkeypatch.delenv("CAFFELITE_THREADS", raising=False)
    log = script("""
from caffelite.jit import target
from caffelite.solvers.ranks import current_ranks
target.usable_cores = lambda: 8
ranks = current_ranks()
if threads := ranks.gather(target.thread_count()):
    print(threads)
""")
    assert "[4, 4]" in log


def test_a_count_that_mpi_does_not_share_is_an_error():
    define()
    log = script("caffe.set_solver_count(3)\ncaffe.get_solver('solver.prototxt')", fails=True)
    assert "Start it with `mpiexec -n 3`" in log


def test_workers_inside_a_job_is_an_error(monkeypatch, capsys):
    monkeypatch.setattr("caffelite.device._solver_count", 2)
    assert main([*TRAIN[3:], "-workers", "3"]) == 1
    assert "already one of 2 ranks" in capsys.readouterr().err


def test_a_delivery_comes_before_the_rest_of_its_pass(monkeypatch):
    x, y, events, run = Blob(2), Blob(), [], SizedRoutine.run
    x.assign(1)
    monkeypatch.setattr(SizedRoutine, "run", lambda *arguments: (events.append("run"), run(*arguments)))

    def trace(graph):
        graph.deliver(graph.read(x) * 2, lambda value: events.append(value.tolist()))
        graph.write(y, graph.read(x).sum() + 2)

    Pass([Traced("sum", "", trace)], Workspace())()
    assert (events, y.data.item()) == (["run", [2, 2], "run"], 4)


def test_a_seeded_run_repeats_bit_for_bit_with_any_number_of_threads():
    define("max_iter: 5 random_seed: 7", batch=64, random=True)
    models = set()
    for threads in "1", "2", "3":
        finish(start(*TRAIN, CAFFELITE_THREADS=threads))
        models.add(Path("solver_iter_5.caffemodel").read_bytes())
    assert len(models) == 1
