import math
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.engine import Pass
from caffelite.errors import CaffeError, CaffeWarning, DivergenceError
from caffelite.proto import read_solver

RATES = {
    'lr_policy: "fixed"': [1, 1, 1, 1],
    'lr_policy: "step" gamma: 0.5 stepsize: 2': [1, 1, 0.5, 0.5, 0.25],
    'lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 3]': [1, 0.5, 0.5, 0.25, 0.25],
    'lr_policy: "exp" gamma: 0.5': [1, 0.5, 0.25],
    'lr_policy: "inv" gamma: 1 power: 2': [1, 1 / 4, 1 / 9],
    'lr_policy: "poly" power: 2 max_iter: 2': [1, 0.25, 0, 0],
    'lr_policy: "sigmoid" gamma: -1 stepsize: 1': [1 / (1 + 1 / math.e), 0.5, 1 / (1 + math.e)],
}


@pytest.mark.parametrize(("policy", "shares"), RATES.items())
def test_rate_policies(line, policy, shares):
    solver = caffelite.get_solver(line(rate=f"base_lr: 0.01 {policy}"))
    for share in shares:
        assert solver.lr == pytest.approx(0.01 * share)
        solver.step(1)


def test_an_iteration_runs_one_engine_pass(line, monkeypatch):
    solver, runs, run = caffelite.get_solver(line("momentum: 0.9 clip_gradients: 1")), [], Pass.__call__
    monkeypatch.setattr(Pass, "__call__", lambda self: runs.append(run(self)))
    solver.step(3)
    assert len(runs) == 3


def test_solve_logs_caffes_lines(line, capsys):
    fields = "max_iter: 2 display: 1 average_loss: 2 test_iter: 1 test_interval: 2 test_compute_loss: true"
    caffelite.get_solver(line(f'{fields} snapshot_prefix: "s"')).solve()
    log = re.sub(r"\(\S+ iter/s, \S+s/1 iters\)", "(speed)", capsys.readouterr().err)
    lines = [line for line in re.findall(r"(?m)^I\d{4} [\d:.]+ +\d+ \w+\.py:\d+] (.*)", log) if "prefetch" not in line]
    assert lines[lines.index("Solving line") :] == [
        "Solving line",
        "Learning Rate Policy: fixed",
        "Iteration 0, Testing net (#0)",
        "Test loss: 0.25",
        "    Test net output #0: loss = 0.25 (* 1 = 0.25 loss)",
        "Iteration 0 (speed), loss = 0.25",
        "    Train net output #0: loss = 0.25 (* 1 = 0.25 loss)",
        "Iteration 0, lr = 0.01",
        "Iteration 1 (speed), loss = 1.73379",
        "    Train net output #0: loss = 3.21758 (* 1 = 3.21758 loss)",
        "Iteration 1, lr = 0.01",
        "Snapshotting to binary proto file s_iter_2.caffemodel",
        "Snapshotting solver state to binary proto file s_iter_2.solverstate",
        "Iteration 2, loss = 6.0445",
        "Iteration 2, Testing net (#0)",
        "Test loss: 2.81289",
        "    Test net output #0: loss = 2.81289 (* 1 = 2.81289 loss)",
        "Optimization Done.",
    ]


def test_both_phases_read_one_database_from_their_own_positions(line, backend):
    solver = caffelite.get_solver(line("test_iter: 2 test_interval: 1", backend=backend))
    solver.step(2)
    assert solver.net.blobs["l"].data.tolist() == [2, 3]
    assert solver.test_nets[0].blobs["l"].data.tolist() == [6, 7]
    assert solver.test_nets[0].params["f"][0].data == solver.net.params["f"][0].data != 0


def test_test_nets_come_in_caffes_order_with_their_states():
    def net(name):
        rules = {"always": "", "a": 'include { stage: "a" }', "high": "include { min_level: 1 phase: TEST }"}
        layers = [f'layer {{ name: "{n}" type: "Input" top: "{n}" {rule} }}' for n, rule in rules.items()]
        return f'name: "{name}" {" ".join(layers)}'

    Path("file.prototxt").write_text(net("file"))
    solver = caffelite.get_solver(f"""
        net_param {{ {net("generic")} state {{ level: 1 }} }} train_state {{ stage: "a" }}
        test_net: "file.prototxt" test_net_param {{ {net("inline")} }} test_iter: [1, 1, 1] test_interval: 1
        test_state {{ stage: "a" }} test_state {{}} test_state {{}}""")
    assert [(net.name, list(net.blobs)) for net in (solver.net, *solver.test_nets)] == [
        ("generic", ["always", "a"]),
        ("inline", ["always", "a"]),
        ("file", ["always"]),
        ("generic", ["always", "high"]),
    ]


def test_weights_are_loaded_from_a_message_definition(line):
    first = caffelite.get_solver(line())
    first.step(3)
    first.net.save("w.caffemodel")
    second = caffelite.get_solver(read_solver(line('weights: "w.caffemodel"')))
    assert second.net.params["f"][0].data == first.net.params["f"][0].data


def test_divergence_stops_training_and_keeps_the_weights(line):
    solver = caffelite.get_solver(line("max_iter: 50", rate='base_lr: 1000 lr_policy: "fixed"'))
    solver.step(5)
    before = solver.net.params["f"][0].data.copy()
    with pytest.raises(DivergenceError, match=r"layer 'fit'.*loss is inf at iteration 5"):
        solver.solve()
    assert solver.net.params["f"][0].data == before
    assert not list(Path().glob("*_iter_*"))


def test_weights_that_are_not_finite_are_saved_only_if_the_check_is_off(line):
    solver = caffelite.get_solver(line("stop_on_divergence: false", rate='base_lr: 1000 lr_policy: "fixed"'))
    solver.step(20)
    assert np.isnan(solver.loss)
    assert Path(solver.snapshot()).exists()
    solver.param.stop_on_divergence = True
    with pytest.raises(DivergenceError, match="weights of layer 'f' are not finite"):
        solver.snapshot()


def test_asking_for_a_gpu_warns_once_and_runs_on_the_cpu(line):
    with warnings.catch_warnings(record=True, action="default") as shown:
        caffelite.set_device(0)
        caffelite.set_mode_gpu()
    assert len(shown) == 1
    with pytest.warns(CaffeWarning, match="running on the CPU"):
        solver = caffelite.get_solver(line("solver_mode: GPU"))
    solver.step(1)
    assert solver.loss == 0.25


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('lr_policy: "cyclic"', 'one of fixed, .*not "cyclic"'),
        ("", 'lr_policy must be one of .*not ""'),
        ('lr_policy: "step"', "needs a stepsize"),
        ('lr_policy: "poly"', "no rate at iteration 0 .* max_iter 0"),
        ('type: "sgd"', "Unknown solver type: sgd. Did you mean 'SGD'"),
        ('train_net: "other"', "solver.prototxt: a solver needs exactly one of net"),
        ("iter_size: 0", "iter_size must be at least 1, not 0"),
        ('regularization_type: "L3"', 'not "L3"'),
        ("test_iter: 1", "needs a test_interval"),
        ('test_net: "net.prototxt"', "test_iter must be given once for each of the 1 test nets"),
        ("test_state {}", "test_state must be given once for each"),
        ('snapshot: 5 snapshot_prefix: "gone/s"', "folder gone .* does not exist"),
    ],
)
def test_a_bad_definition_is_explained(line, fields, message):
    Path("solver.prototxt").write_text(line(fields, rate=""))
    with pytest.raises(CaffeError, match=message):
        caffelite.get_solver("solver.prototxt").step(1)
