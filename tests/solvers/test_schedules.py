"""The plateau and cosine policies, warm-up and min_lr."""

import numpy as np
import pytest

import caffelite
from caffelite.errors import DefinitionError
from caffelite.proto import read_binary
from caffelite.proto.caffe_pb2 import SolverState

PLATEAU = 'base_lr: 0.001 lr_policy: "plateau" gamma: 0.5 plateau_winsize: [2, 1, 3] average_loss: 3 momentum: 0.5'


def rates(solver, iterations):
    seen = []
    for _ in range(iterations):
        seen.append(solver.lr)
        solver.step(1)
    return seen


def weight(solver):
    return solver.net.params["f"][0].data.item()


@pytest.mark.parametrize(
    ("fields", "shares"),
    [
        ('lr_policy: "cosine"', [1, 0.853553, 0.5, 0.146447, 0, 0]),
        ('lr_policy: "cosine" min_lr: 0.005', [1, 0.926777, 0.75, 0.573223, 0.5, 0.5]),
        ('lr_policy: "cosine" warmup_iter: 2', [0, 0.5, 1, 0.5, 0, 0]),
        ('lr_policy: "cosine" warmup_iter: 4', [0, 0.25, 0.5, 0.75, 0, 0]),
        ('lr_policy: "poly" power: 1 min_lr: 0.002', [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ('lr_policy: "exp" gamma: 0.5 min_lr: 0.002', [1, 0.5, 0.25, 0.2, 0.2, 0.2]),
        ('lr_policy: "fixed" warmup_iter: 4 warmup_start_lr: 0.002', [0.2, 0.4, 0.6, 0.8, 1, 1]),
        ('lr_policy: "fixed" rampup_interval: 4 rampup_lr: 0.002', [0.2, 0.25, 0.4, 0.65, 1, 1]),
        ('lr_policy: "step" gamma: 0.5 stepsize: 1 rampup_interval: 2', [0, 0.25, 0.25, 0.125, 0.0625, 0.03125]),
    ],
)
def test_rates(line, fields, shares):
    solver = caffelite.get_solver(line(rate=f"base_lr: 0.01 max_iter: 4 {fields}"))
    assert np.divide(rates(solver, 6), 0.01) == pytest.approx(shares, abs=1e-6)


def batch(iteration):
    return np.array([0, 1]) + 2 * iteration % 10


@pytest.mark.parametrize("start", [0, 0.001])
def test_a_linear_warm_up_corrects_the_momentum(line, start):
    """So the steps are those of an SGD whose velocity does not have the rate in it."""
    solver = caffelite.get_solver(line(f"momentum: 0.9 warmup_iter: 6 warmup_start_lr: {start}"))
    w = velocity = 0
    for iteration, rate in enumerate(rates(solver, 6)):
        velocity = 0.9 * velocity + (w - 1) * np.mean(batch(iteration) ** 2) if rate else 0
        w -= rate * velocity
    assert weight(solver) == pytest.approx(w, rel=1e-5)


def test_plateau_follows_a_plain_loop(line, capsys):
    solver = caffelite.get_solver(line(rate=PLATEAU))
    w, velocity, losses, lowest, event, windows, drops = 0, 0, [], np.inf, 0, [2, 1, 3], []
    for iteration in range(20):
        squares = np.mean(batch(iteration) ** 2)
        losses.append((w - 1) ** 2 * squares / 2)
        if np.mean(losses[-3:]) < lowest:
            lowest, event = np.mean(losses[-3:]), iteration
        if len(drops) < 3 and iteration >= event + windows[len(drops)]:
            drops.append(event := iteration)
        velocity = 0.5 * velocity + 0.001 * 0.5 ** len(drops) * (w - 1) * squares
        w -= velocity
    solver.step(20)
    assert drops == [2, 3, 6]
    assert weight(solver) == pytest.approx(w, rel=1e-5)
    assert "Plateau Status: Iteration 6, step = 3" in capsys.readouterr().err


def test_a_falling_loss_puts_the_drop_off(line):
    rate = 'base_lr: 0.002 lr_policy: "plateau" gamma: 0.5 plateau_winsize: 1 iter_size: 5'  # an iteration is an epoch
    solver = caffelite.get_solver(line(rate=rate))
    solver.step(10)
    assert (solver.current_step, solver.plateau.last_event) == (0, 9)


def test_a_plateau_starts_after_the_warm_up(line):
    solver = caffelite.get_solver(line("warmup_iter: 4", rate=PLATEAU))
    solver.step(6)
    assert solver.current_step == 0
    solver.step(1)
    assert solver.current_step == 1


@pytest.mark.parametrize("stop", [1, 4])
@pytest.mark.parametrize(("fields", "suffix"), [("", ""), ("snapshot_format: HDF5 warmup_iter: 3", ".h5")])
def test_plateau_resumes_exactly(line, stop, fields, suffix):
    whole, first, second = (caffelite.get_solver(line(fields, rate=PLATEAU)) for _ in range(3))
    whole.step(12)
    first.step(stop)
    first.snapshot()
    second.restore(f"solver_iter_{stop}.solverstate{suffix}")
    assert second.plateau == first.plateau
    second.step(12 - stop)
    assert (weight(second), second.plateau, second.current_step) == (weight(whole), whole.plateau, whole.current_step)


def test_a_snapshot_of_another_policy_starts_a_plateau_anew(line):
    caffelite.get_solver(line("snapshot: 5")).step(5)
    assert not read_binary("solver_iter_5.solverstate", SolverState).HasField("minimum_loss")
    solver = caffelite.get_solver(line(rate=PLATEAU))
    solver.restore("solver_iter_5.solverstate")
    solver.step(1)
    assert (solver.current_step, solver.plateau.last_event) == (0, 5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('lr_policy: "plateau"', "needs a plateau_winsize"),
        ('lr_policy: "plateau" plateau_winsize: [5, 0]', "needs a plateau_winsize"),
        ('lr_policy: "cosine"', "max_iter 0"),
        ("warmup_iter: -1", "warmup_iter must be"),
        ("min_lr: nan", "min_lr must be"),
        ("warmup_iter: 1 rampup_interval: 1", "not both"),
        ('eval_type: "segmentation"', "eval_type must be"),
        ('ap_version: "11Point"', "Did you mean '11point'"),
        ('eval_type: "detection" test_iter: 1 test_interval: 1', "DetectionEvaluate"),
    ],
)
def test_bad_settings(line, fields, message):
    with pytest.raises(DefinitionError, match=message):
        caffelite.get_solver(line(rate=f"base_lr: 0.01 {fields}")).step(1)
