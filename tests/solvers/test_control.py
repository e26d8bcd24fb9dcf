"""Steering a solver from outside: callbacks, updates by hand, signals and debug lines."""

import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.solvers.signals import obeying_signals

CHAIN = """
    base_lr: 0.1 lr_policy: "fixed" max_iter: 1 snapshot_after_train: false
    net_param {
      layer { name: "d" type: "DummyData" top: "x" top: "l"
              dummy_data_param { shape { dim: 2 dim: 2 } data_filler { value: 1 } } }
      layer { name: "f" type: "InnerProduct" bottom: "x" top: "y" param { name: "w" }
              inner_product_param { num_output: 2 weight_filler { value: 0.3 } bias_filler { value: -0.1 } } }
      layer { name: "s" type: "Sigmoid" bottom: "y" top: "y" }
      layer { name: "fit" type: "EuclideanLoss" bottom: "y" bottom: "l" top: "loss" }
    }
"""


def weight(solver):
    return solver.net.params["f"][0]


@pytest.mark.parametrize("fields", ["momentum: 0.9", 'type: "Adam" iter_size: 2 clip_gradients: 9'])
def test_callbacks_and_hooks_that_only_look_change_nothing(line, fields):
    plain, watched, seen = caffelite.get_solver(line(fields)), caffelite.get_solver(line(fields)), []
    watched.add_callback(lambda: seen.append(weight(watched).diff.item()), lambda: seen.append(watched.iter))
    watched.net.after_backward(lambda layer: None)
    plain.step(3)
    watched.step(3)
    assert seen == [0, 0, 0, 1, 0, 2]
    assert weight(watched).data == pytest.approx(weight(plain).data)


def test_a_callback_can_change_the_gradients(line):
    solver = caffelite.get_solver(line())
    solver.add_callback(lambda: None, lambda: weight(solver).diff.fill(-100))
    solver.step(2)
    assert weight(solver).data.item() == pytest.approx(2)


def test_a_loop_by_hand_equals_step(line):
    stepped, by_hand = (caffelite.get_solver(line("momentum: 0.9")) for _ in range(2))
    stepped.step(3)
    for _ in range(3):
        by_hand.net.clear_param_diffs()
        by_hand.net.forward()
        by_hand.net.backward()
        by_hand.apply_update()
    assert (by_hand.iter, weight(by_hand).data) == (3, pytest.approx(weight(stepped).data))


def test_a_step_finishes_an_in_place_chain_that_was_left_half_done():
    solvers = [caffelite.get_solver(CHAIN) for _ in range(2)]
    solvers[0].net.forward(end="f")
    for solver in solvers:
        solver.step(1)
    np.testing.assert_array_equal(*(solver.net.backward(diffs=["y"])["y"] for solver in solvers))


def test_another_net_can_share_the_weights(line):
    solver = caffelite.get_solver(line())
    net = caffelite.Net("net.prototxt")
    solver.share_weights(net)
    solver.step(3)
    assert net.params["f"][0].data.item() == pytest.approx(0.260392, abs=1e-6)


def test_a_script_for_several_gpus_runs_as_one_process(line):
    solver = caffelite.get_solver(line())
    nccl = caffelite.NCCL(solver, caffelite.NCCL.new_uid())
    nccl.bcast()
    solver.add_callback(nccl)
    solver.net.after_backward(nccl)
    solver.step(3)
    assert weight(solver).data.item() == pytest.approx(0.260392, abs=1e-6)


@pytest.mark.parametrize(("effect", "end", "saved"), [("stop", 3, [3]), ("snapshot", 6, [3, 6]), ("none", 6, [6])])
def test_a_signal_has_its_effect_after_the_iteration(line, monkeypatch, effect, end, saved):
    monkeypatch.setattr("caffelite.solvers.stopping._SLOW", np.inf)
    solver, before = caffelite.get_solver(line("max_iter: 6")), signal.getsignal(signal.SIGINT)
    solver.add_callback(lambda: solver.iter == 2 and signal.raise_signal(signal.SIGINT), lambda: None)
    with obeying_signals(solver, SIGINT=effect):
        solver.solve()
    assert solver.iter == end
    assert sorted(path.stem for path in Path().glob("*.solverstate")) == [f"solver_iter_{n}" for n in saved]
    assert signal.getsignal(signal.SIGINT) is before


def test_a_stop_cuts_a_test_short_and_holds_once(line, capsys):
    solver = caffelite.get_solver(line("max_iter: 2 test_iter: 1000000000 test_interval: 5"))
    solver.test_nets[0].after_forward(lambda layer: solver.request_stop())
    solver.solve()
    assert re.search(r"(?s)Test interrupted.*Optimization stopped early", capsys.readouterr().err)
    solver.param.test_initialization = False
    solver.solve()
    assert solver.iter == 2


def debug_lines(log):
    """Each line's words, and its numbers."""
    lines = re.findall(r"\] +(\[(?:Forward|Backward)\].*)", log)
    number = r"\d[\d.e-]*"
    return [re.sub(number, "_", line) for line in lines], [float(n) for line in lines for n in re.findall(number, line)]


def test_debug_info_is_logged_when_displaying(capsys):
    caffelite.get_solver(f"{CHAIN} debug_info: true display: 2").step(2)
    log = capsys.readouterr().err
    assert log.count("[Forward] Layer f, top blob y data: 0.5\n") == 1
    assert "[Forward] Layer s, top blob y data: 0.622459\n" in log
    assert "[Backward] Layer fit, bottom blob y diff: 0.18877\n" in log


def test_debug_info_is_bvlcs(bvlc, capsys):
    Path("solver.prototxt").write_text(f"{CHAIN} debug_info: true display: 2")
    theirs = subprocess.run([bvlc / "caffe", "train", "-solver", "solver.prototxt"], capture_output=True, text=True)
    caffelite.get_solver("solver.prototxt").solve()
    words, numbers = debug_lines(theirs.stderr)
    assert numbers
    assert debug_lines(capsys.readouterr().err) == (words, pytest.approx(numbers, rel=1e-4))
