import numpy as np
import pytest

import caffelite
from caffelite.testing import DOT_PRODUCT, assert_close, check_gradients
from tests.layers.harness import Case, Differentiable

CONT = np.array([[1, 0], [1, 1], [0, 1], [1, 1]])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_unit(c, z, cont):
    i, f, o, g = np.split(z, 4, axis=-1)
    c = cont[..., None] * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [c, sigmoid(o) * np.tanh(c)]


class OverTime(Differentiable):
    tolerance = DOT_PRODUCT
    test_the_batch_may_change_and_be_empty = test_an_empty_batch_adds_nothing_to_the_parameters = None  # axis 0 is time


class Sequences(OverTime):
    field = "recurrent_param"
    mistakes = {
        "num_output is missing": Case([(4, 2, 3), CONT]),
        r"cont \(T, N\)": Case([(4, 3, 3), CONT], "num_output: 2"),
        "each of the 2 streams": Case([(4, 2, 3), CONT, (3, 3)], "num_output: 2"),
        "bottom blob": Case([(4, 2, 3), CONT], "num_output: 2 expose_hidden: true"),
    }

    @property
    def cases(self):
        first, exposing = [(1, 2, 5)] * self.states, "num_output: 5 expose_hidden: true"
        return {
            "plain": Case([(4, 2, 3, 2), CONT], "num_output: 5"),
            "static input": Case([(4, 2, 3), CONT, (2, 2, 3)], "num_output: 17"),
            "one step": Case([(1, 1, 3), np.zeros((1, 1))], "num_output: 5"),
            "exposed": Case([(4, 2, 3), CONT, (2, 6), *first], exposing, tops=1 + self.states, smooth=False),
        }

    def parameter(self, random, shape):
        return random.normal(0, 0.4, shape)

    def reference(self, layer, x, cont, *rest):
        given, (w_x, bias, *weights) = list(rest[: -len(layer.blobs)]), rest[-len(layer.blobs) :]
        zeros = np.zeros((1, x.shape[1], layer.param.num_output))
        states = [given.pop() if layer.param.expose_hidden else zeros for _ in range(self.states)][::-1]
        if given:
            bias = bias + given[0].reshape(x.shape[1], -1) @ weights.pop(0).T
        tops = []
        for item, goes_on in zip(x, cont, strict=True):
            z = item.reshape(len(item), -1) @ w_x.T + bias + (goes_on[:, None] * states[0]) @ weights[0].T
            top, states = self.step(z, goes_on, states, *weights[1:])
            tops.append(top)
        return [np.concatenate(tops), *states]

    def test_the_state_carries_over_and_backward_sees_where_forward_began(self):
        run = self.build(self.typical)
        x, cont, *weights = run.inputs()
        twice = self.reference(run.layer, np.concatenate([x, x]), np.concatenate([cont, cont]), *weights)[0]
        assert_close(np.concatenate(run.forward() + run.forward()), twice, self.tolerance)
        check_gradients(run.layer, run.bottom, run.top)

    def test_steps_and_streams_may_change(self):
        run = self.build(self.typical)
        for streams in 3, 0, 1:
            run.bottom[0].reshape(2, streams, 3, 2)
            run.bottom[1].reshape(2, streams)
            run.bottom[0].data[...], run.bottom[1].data[...] = 1, [[0], [1]]
            if streams:
                self.check_forward(run)
            assert run.backward(run.forward()[0])[0].shape == (2, streams, 3, 2)

    def test_no_gradient_crosses_an_exposed_state(self):
        run = self.build(self.cases["exposed"])
        run.forward()
        assert not any(diff.any() for diff in run.backward(1, *[0] * self.states)[3:])
        assert not any(diff.any() for diff in run.backward(0, *[1] * self.states))


class TestRNN(Sequences):
    type, states = "RNN", 1

    def step(self, z, cont, states, weights, bias):
        return np.tanh(np.tanh(z) @ weights.T + bias), [np.tanh(z)]


class TestLSTM(Sequences):
    type, states = "LSTM", 2

    def step(self, z, cont, states):
        c, h = lstm_unit(states[1], z, cont)
        return h, [h, c]


class TestLSTMUnit(OverTime):
    type = "LSTMUnit"
    cases = {"one step": Case([(1, 3, 5), (1, 3, 20), np.array([[1, 0, 1]])], tops=2)}
    mistakes = {"4 H": Case([(1, 3, 5), (1, 3, 15), (1, 3)], tops=2)}

    def reference(self, layer, c, z, cont):
        return lstm_unit(c, z, cont)


@pytest.mark.parametrize("kind", ["RNN", "LSTM"])
def test_a_solver_resumes_with_the_carried_state(kind, tmp_path):
    (tmp_path / "solver").write_text(f"""base_lr: 0.1 lr_policy: "fixed" snapshot_prefix: "{tmp_path.as_posix()}/s"
        net_param {{
          layer {{ name: "in" type: "DummyData" top: "x" top: "cont" top: "t" dummy_data_param {{
            shape {{ dim: [2, 2, 3] }} shape {{ dim: [2, 2] }} shape {{ dim: [2, 2, 5] }}
            data_filler {{ type: "gaussian" }} data_filler {{ value: 1 }} data_filler {{ type: "uniform" }} }} }}
          layer {{ name: "it" type: "{kind}" bottom: "x" bottom: "cont" top: "h"
            recurrent_param {{ num_output: 5 weight_filler {{ type: "xavier" }} }} }}
          layer {{ name: "loss" type: "EuclideanLoss" bottom: "h" bottom: "t" top: "loss" }} }}""")
    straight, resumed = (caffelite.get_solver(tmp_path / "solver") for _ in range(2))
    straight.step(2)
    straight.snapshot()
    resumed.restore(tmp_path / "s_iter_2.solverstate")
    for solver in straight, resumed:
        solver.step(2)
    for a, b in zip(straight.net.params["it"], resumed.net.params["it"], strict=True):
        assert (a.data == b.data).all()
