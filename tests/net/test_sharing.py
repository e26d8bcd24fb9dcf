"""One net, used by several threads, read by signal handlers, and cut short by exceptions."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite import TEST, Net, dnn
from tests.engine.interruptions import interrupted, time_out

FILLED = 'weight_filler { type: "xavier" }'
NET = f"""
    force_backward: true
    layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: [1, 2, 4, 4] }} }} }}
    layer {{ name: "a" type: "Convolution" bottom: "x" top: "a"
             convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 {FILLED} }} }}
    layer {{ name: "b" type: "TanH" bottom: "a" top: "b" }}
    layer {{ name: "y" type: "Convolution" bottom: "b" top: "y"
             convolution_param {{ num_output: 2 kernel_size: 1 {FILLED} }} }}
"""
LOSS = 'layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "x" top: "loss" }'
BLOBS = {
    "input": lambda net: net.blobs["x"],
    "pending": lambda net: net.blobs["b"],
    "output": lambda net: net.blobs["y"],
    "weights": lambda net: net.params["a"][0],
}


def image(number, size=4):
    return np.random.default_rng(number).standard_normal((1, 2, size, size), np.float32)


def new_net():
    caffelite.set_random_seed(0)
    return Net(NET, TEST)


def new_solver():
    solver = caffelite.get_solver(
        f'base_lr: 0.001 momentum: 0.9 lr_policy: "fixed" random_seed: 0 net_param {{ {NET} {LOSS} }}'
    )
    solver.net.blobs["x"].assign(image(0))
    return solver


def assert_alike(net, twin):
    for blob in BLOBS.values():
        assert_array_equal(blob(net).peek(), blob(twin).peek())


def in_threads(work, threads=3):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, range(threads)))


@pytest.fixture(params=["small", "large"])
def outputs(request, monkeypatch):
    """A large output gives its memory up before the pass."""
    if request.param == "large":
        monkeypatch.setattr("caffelite.engine.footprint._LARGE", 1)


@pytest.mark.parametrize("blob", BLOBS.values(), ids=BLOBS)
class TestAtEveryMoment:
    def test_a_read_during_a_pass_gets_the_old_or_the_new_values_and_follows(self, blob, outputs):
        net, twin, held = new_net(), new_net(), []
        net.forward(x=image(0))
        twin.forward(x=image(0))

        def read():
            held.extend([blob(net).data, blob(net).peek()])

        for moment in count():
            for _ in range(6):  # until the net is back at its usual plan
                net.forward(x=image(moment))
            old, expected = blob(twin).peek(), twin.forward(x=image(moment + 1))["y"]
            x = image(moment + 1)
            with interrupted(moment, read) as outcome:
                y = net.forward(x=x)["y"]
            if not outcome.happened:
                break
            assert_array_equal(y, expected)
            assert_array_equal(held[0], blob(twin).peek())
            assert np.array_equal(held[1], old) or np.array_equal(held[1], held[0])
            held.clear()
            del y
        assert moment > 30

    def test_training_that_overtakes_a_read_is_not_undone_and_the_array_follows(self, blob):
        solver, twin = new_solver(), new_solver()
        for moment in count():
            solver.step(6)
            with interrupted(moment, lambda: solver.step(1)) as outcome:
                array = blob(solver.net).data
            twin.step(6 + outcome.happened)
            assert_array_equal(array, blob(twin.net).peek())
            solver.step(1)
            twin.step(1)
            assert_array_equal(array, blob(twin.net).peek())
            assert_alike(solver.net, twin.net)
            del array
            if moment > 30 and not outcome.happened:
                break

    def test_a_timeout_leaves_the_net_and_its_arrays_usable(self, blob, outputs):
        net, twin = new_net(), new_net()
        for moment in count():
            held, x = blob(net).data if moment % 2 else None, image(0)
            with interrupted(moment // 2, time_out) as outcome:
                net.forward(x=x)
                blob(net).data.sum()
            assert_array_equal(net.forward(x=image(moment))["y"], twin.forward(x=image(moment))["y"])
            assert held is None or np.array_equal(held, blob(twin).peek())
            assert_alike(net, twin)
            if not outcome.happened:
                break


def test_a_timeout_while_a_new_shape_is_planned_leaves_the_net_usable():
    expected = new_net().forward(x=image(0))["y"]
    for moment in count(step=97):
        net = new_net()
        with interrupted(moment, time_out) as outcome:
            net.forward()
        assert_array_equal(net.forward(x=image(0))["y"], expected)
        if not outcome.happened:
            break


def test_a_timeout_leaves_a_solver_before_or_after_an_iteration():
    solver, twin = new_solver(), new_solver()
    solver.step(4)
    for moment in count():
        with interrupted(moment, time_out) as outcome:
            solver.step(1)
        solver.step(1)
        twin.step(solver.iter - twin.iter)
        assert_alike(solver.net, twin.net)
        if not outcome.happened:
            break


def test_each_thread_gets_its_own_answer_at_its_own_size():
    net = new_net()

    def serve(net, thread):
        answers = []
        for request in range(20):
            x = image(20 * thread + request, size=4 + thread % 2)
            net.blobs["x"].reshape(*x.shape)
            answers += net.forward(x=x)["y"], net.forward_all(x=np.concatenate([x, -x]))["y"]
            with net.lock:
                answers.append(net.backward(y=net.forward(x=x)["y"])["x"])
        return answers

    for thread, answers in enumerate(in_threads(lambda thread: serve(net, thread))):
        np.testing.assert_equal(answers, serve(new_net(), thread))


def test_a_threads_reshape_holds_for_its_next_pass():
    net = new_net()
    net.blobs["x"].reshape(1, 2, 5, 5)
    in_threads(lambda _: net.blobs["x"].reshape(1, 2, 4, 4), threads=1)
    assert net.forward(x=image(0, 5))["y"].shape == (1, 2, 5, 5)


def test_threads_that_step_one_solver_take_turns():
    solver, twin = new_solver(), new_solver()
    in_threads(lambda _: solver.step(20))
    twin.step(60)
    assert solver.iter == 60
    assert_alike(solver.net, twin.net)


def test_threads_that_watch_change_no_bit_of_training():
    solver, twin, done = new_solver(), new_solver(), threading.Event()

    def watch(blob):
        while not done.wait(1e-4):
            assert np.isfinite(blob(solver.net).data).all() and np.isfinite(blob(solver.net).diff).all()

    with ThreadPoolExecutor(len(BLOBS)) as pool:
        watchers = pool.map(watch, BLOBS.values())
        try:
            solver.step(200)
        finally:
            done.set()
        list(watchers)
    twin.step(200)
    assert_alike(solver.net, twin.net)


def test_threads_that_share_a_dnn_net_get_the_answer_to_one_of_their_inputs():
    net = dnn.readNetFromCaffe(NET.encode(), new_net().to_proto().SerializeToString())

    def serve(thread):
        net.setInput(image(thread, size=4 + thread))
        return net.forward().tobytes()

    answers = {serve(thread) for thread in range(3)}
    assert set().union(*in_threads(lambda thread: {serve(thread) for _ in range(30)})) <= answers


@pytest.fixture
def busy_net():
    """Another thread is in the middle of its forward pass."""
    net, inside, go_on = new_net(), threading.Event(), threading.Event()
    net.forward(x=image(1))
    net.after_forward(lambda layer: inside.is_set() or (inside.set(), go_on.wait(60)))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(net.forward)
        assert inside.wait(60)
        yield net
        go_on.set()


def test_neither_a_read_nor_a_net_with_the_same_weights_waits_for_a_pass(busy_net):
    other = Net(NET, TEST)
    other.share_with(busy_net)
    other.forward(x=image(1))
    assert_array_equal(busy_net.blobs["b"].data, other.blobs["b"].data)
    assert not busy_net.lock.acquire(blocking=False)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_child_can_use_a_net_that_was_busy_at_the_fork(busy_net):
    expected = new_net().forward(x=image(2))["y"]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(busy_net.forward(x=image(2))["y"], expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
