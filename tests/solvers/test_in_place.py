"""Training in place, as large nets do: the same values and promises, with fewer copies of the weights."""

import gc
import signal
import threading
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite.device import current_gpu
from caffelite.engine.memory import Memory
from caffelite.engine.storage import Storage
from caffelite.errors import DivergenceError
from caffelite.solvers.passes import Passes
from tests.engine.interruptions import interrupted, time_out

SOLVER = """
    base_lr: 0.001 lr_policy: "fixed" weight_decay: 0.1 random_seed: 1 snapshot_prefix: "s" %s
    net_param {
      layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [5, 3, 6, 6] } } }
      layer { name: "a" type: "Convolution" bottom: "x" top: "a"
              convolution_param { num_output: 10 kernel_size: 3 weight_filler { type: "xavier" } } }
      layer { name: "norm" type: "BatchNorm" bottom: "a" top: "norm" }
      layer { name: "b" type: "InnerProduct" bottom: "norm" top: "b"
              inner_product_param { num_output: %d weight_filler { type: "xavier" } } }
      layer { name: "loss" type: "Reduction" bottom: "b" top: "loss" loss_weight: 0.01
              reduction_param { operation: SUMSQ } }
    }
"""
X = np.random.default_rng(0).standard_normal((5, 3, 6, 6))
SGD, ADAM = "momentum: 0.9", 'type: "Adam" momentum: 0.9'


@pytest.fixture
def new_solver(monkeypatch):
    monkeypatch.setattr("caffelite.engine.footprint._LARGE", 1)

    def make(fields=SGD, *, in_place=True, outputs=37, hooked=False):
        monkeypatch.setattr("caffelite.solvers.passes.MANY_WEIGHTS", 1 if in_place else 1 << 40)
        solver = caffelite.get_solver(SOLVER % (fields, outputs))
        if hooked:  # which cuts the iteration into several passes, as a layer in Python does
            solver.net.after_forward(lambda layer: None)
            solver.net.after_backward(lambda layer: None)
        solver.net.blobs["x"].assign(X)
        return solver

    return make


def learned(solver):
    return [parameter.blob for parameter in solver.net.wiring.parameters] + solver.history


def assert_alike(solver, twin):
    for ours, theirs in zip(learned(solver), learned(twin), strict=True):
        assert_array_equal(ours.peek(), theirs.peek())


@pytest.mark.parametrize("iter_size", [1, 3])
@pytest.mark.parametrize("rule", [SGD, ADAM, 'type: "Nesterov" momentum: 0.9 clip_gradients: 0.1', 'type: "AdaGrad"'])
def test_it_changes_no_weight_history_blob_or_diff(new_solver, rule, iter_size):
    solver, twin = (new_solver(f"{rule} iter_size: {iter_size}", in_place=in_place) for in_place in (True, False))
    solver.step(3)
    twin.step(3)
    blobs = ([*each.net.blobs.values(), *learned(each)] for each in (solver, twin))
    for ours, theirs in zip(*blobs, strict=True):
        assert_array_equal(ours.data, theirs.data)
        assert_array_equal(ours.diff, theirs.diff)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("rule", "iter_size", "copies"), [(SGD, 1, 3), (SGD, 4, 3), (ADAM, 3, 5)])
def test_it_holds_as_many_copies_of_the_weights_as_caffe(new_solver, monkeypatch, rule, iter_size, copies, hooked):
    if current_gpu():
        pytest.skip("only the CPU back end trains in place")
    outputs = 211
    size, alive, create = 160 * outputs * 4, [], Memory.__init__

    def counting(memory, *arguments):
        create(memory, *arguments)
        if memory.size == size:
            alive.append(sum(type(other) is Memory and other.size == size for other in gc.get_objects()))

    solver = new_solver(f"{rule} iter_size: {iter_size}", outputs=outputs, hooked=hooked)
    gc.collect()
    monkeypatch.setattr(Memory, "__init__", counting)
    solver.step(3)
    assert max(alive) == copies


def test_it_spares_what_others_hold(new_solver):
    solver, twin = (new_solver(f"{SGD} iter_size: 2", in_place=in_place) for in_place in (True, False))
    solver.step(1)
    copy, before = caffelite.Blob(), solver.history[-2].peek()
    copy.copy_from(solver.history[-2])
    history, diff = solver.history[0].data, solver.net.params["b"][0].diff
    solver.step(2)
    twin.step(3)
    assert_array_equal(copy.data, before)
    assert_array_equal(history, twin.history[0].data)
    assert_array_equal(diff, twin.net.params["b"][0].diff)
    assert_alike(solver, twin)


def test_a_batch_that_diverges_leaves_no_trace(new_solver):
    solver, twin = new_solver(f"{SGD} iter_size: 2"), new_solver(f"{SGD} iter_size: 2")
    solver.step(2)
    solver.net.blobs["x"].data[0] = np.nan
    with pytest.raises(DivergenceError):
        solver.step(1)
    solver.net.blobs["x"].assign(X)
    solver.step(1)
    twin.step(3)
    assert_alike(solver, twin)


def test_a_snapshot_resumes_bit_for_bit(new_solver):
    solver, twin = new_solver(ADAM), new_solver(ADAM)
    solver.step(2)
    solver.snapshot()
    twin.restore("s_iter_2.solverstate")
    solver.step(2)
    twin.step(2)
    assert_alike(solver, twin)


def test_a_timeout_leaves_it_before_or_after_an_iteration(new_solver):
    solver, twin = new_solver(f"{SGD} iter_size: 2"), new_solver(f"{SGD} iter_size: 2", in_place=False)
    solver.step(4)
    for moment in count():
        with interrupted(moment, time_out) as outcome:
            solver.step(1)
        twin.step(solver.iter - twin.iter)
        assert_alike(solver, twin)
        solver.step(1)
        if not outcome.happened:
            break


@pytest.mark.parametrize("method", ["save", "save_hdf5"])
def test_weights_saved_by_a_signal_handler_are_of_one_iteration(new_solver, monkeypatch, method):
    if current_gpu():
        pytest.skip("only the CPU back end trains in place")
    solver, twin, saved = new_solver(), new_solver(), threading.Event()
    replace, first = Storage.replace, solver.net.params["a"][0].data_storage
    solver.step(1)

    def save(*_):
        getattr(solver.net, method)("weights")
        saved.set()

    def replace_and_linger(storage, *content):
        stale = replace(storage, *content)
        if storage is first:
            signal.raise_signal(signal.SIGINT)
            saved.wait(0.5)
        return stale

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "replace", replace_and_linger)
        usual = signal.signal(signal.SIGINT, save)
        try:
            solver.step(1)
        finally:
            signal.signal(signal.SIGINT, usual)
    twin.net.copy_from("weights")
    assert twin.net.to_proto() == solver.net.to_proto()


def test_a_snapshot_from_a_signal_handler_waits_for_the_update(new_solver, monkeypatch):
    if current_gpu():
        pytest.skip("only the CPU back end trains in place")
    solver, twin = new_solver(), new_solver()
    update, saved, paths = Passes.update, threading.Event(), []

    def take_snapshot(*_):
        paths.append(solver.snapshot())
        saved.set()

    def update_and_linger(passes):
        update(passes)
        signal.raise_signal(signal.SIGINT)
        saved.wait(0.5)

    with monkeypatch.context() as patch:
        patch.setattr(Passes, "update", update_and_linger)
        usual = signal.signal(signal.SIGINT, take_snapshot)
        try:
            solver.step(1)
        finally:
            signal.signal(signal.SIGINT, usual)
    assert paths == ["s_iter_1.caffemodel"]
    twin.restore("s_iter_1.solverstate")
    assert_alike(solver, twin)


@pytest.mark.parametrize("forgetful", [False, True])
def test_reading_at_any_moment_changes_nothing(new_solver, monkeypatch, forgetful):
    if forgetful:  # it writes a history that it does not read
        monkeypatch.setattr(caffelite.SGDSolver, "rule", lambda self, gradient, rate, _: [rate * gradient] * 2)
    monkeypatch.setattr("caffelite.solvers.solver.uninterrupted", lambda work: work())  # so reads come within it too
    solver, twin = new_solver(f"{SGD} iter_size: 2"), new_solver(f"{SGD} iter_size: 2", in_place=False)
    weights, seen = solver.net.params["b"][0], []

    def read():
        seen[:] = weights.data.copy(), weights.diff.copy(), solver.history[-2].data.copy(), solver.net.blobs["b"].peek()

    for moment in count(step=3):
        solver.step(4)  # until it is back at its usual plan
        before = weights.peek()
        with interrupted(moment, read) as outcome:
            solver.step(1)
        if not outcome.happened:
            break
        twin.step(5)
        assert_alike(solver, twin)
        assert np.array_equal(seen[0], before) or np.array_equal(seen[0], weights.peek())
