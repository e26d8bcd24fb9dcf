"""What is left of a solver after an error, a signal to end, or its last use."""

import gc
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.errors import DivergenceError
from caffelite.solvers import Solver

SOLVER = """
    base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" random_seed: 1 %s
    net_param {
      layer { name: "x" type: "Input" top: "x" top: "cont"
              input_param { shape { dim: [4, 2, 3] } shape { dim: [4, 2] } } }
      layer { name: "r" type: "RNN" bottom: "x" bottom: "cont" top: "r"
              recurrent_param { num_output: 2 weight_filler { type: "gaussian" } } }
      layer { name: "norm" type: "BatchNorm" bottom: "r" top: "norm" %s }
      layer { name: "loss" type: "Reduction" bottom: "norm" top: "loss" loss_weight: 1
              reduction_param { operation: ASUM } }
    }
"""
X = np.random.default_rng(0).standard_normal((4, 2, 3))


def trained(fields="", norm="", hooked=False):
    solver = caffelite.get_solver(SOLVER % (fields, norm))
    if hooked:  # which cuts the iteration into several passes, as a layer in Python does
        solver.net.after_forward(lambda layer: None)
    solver.net.blobs["x"].assign(X)
    solver.net.blobs["cont"].assign(1)
    solver.step(2)
    return solver


@pytest.mark.parametrize("norm", ["", "batch_norm_param { scale_bias: true }"], ids=["sums", "averages"])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_batch_that_diverges_leaves_no_trace(norm, hooked):
    solver, twin = trained("iter_size: 2", norm, hooked), trained("iter_size: 2", norm, hooked)
    solver.net.blobs["x"].data[0] = np.nan
    with pytest.raises(DivergenceError):
        solver.step(1)
    solver.net.blobs["x"].assign(X)
    solver.step(1)
    twin.step(1)
    assert solver.net.to_proto() == twin.net.to_proto()


@pytest.mark.parametrize("hooked", [False, True])
def test_a_dropped_solver_is_freed_without_the_cycle_collector(hooked):
    solver = trained("clip_gradients: 1 test_iter: 1 test_interval: 1 display: 1", hooked=hooked)
    blobs = solver.net.params["r"][0], solver.history[0], solver.test_nets[0].blobs["loss"]
    parts = [weakref.ref(solver), *(weakref.ref(blob.data_storage.value(0, None)) for blob in blobs)]
    gc.disable()
    try:
        del solver, blobs
        assert [part() for part in parts] == [None] * 4
    finally:
        gc.enable()


def test_sigterm_ends_training_with_a_snapshot(line, monkeypatch):
    def rate(solver):
        if solver.iter == 3:
            signal.raise_signal(signal.SIGTERM)
        return solver.lr

    monkeypatch.setattr("caffelite.solvers.stopping._SLOW", np.inf)
    monkeypatch.setattr(Solver, "rule_rate", rate)
    Path("solver.prototxt").write_text(line('max_iter: 9 snapshot_prefix: "s"'))
    assert main(["train", "-solver", "solver.prototxt"]) == 0
    assert [path.name for path in Path().glob("*.solverstate")] == ["s_iter_4.solverstate"]
