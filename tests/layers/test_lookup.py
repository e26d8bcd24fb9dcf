import numpy as np

from caffelite.engine import gather
from caffelite.layers import OpLayer
from caffelite.testing import DOT_PRODUCT, assert_close
from tests.layers.harness import Alone, Case, Differentiable

WRONG = 5, -1, np.nan, np.inf, 1e30


class TestEmbed(Differentiable):
    type, field = "Embed", "embed_param"
    cases = {
        "sequences": Case(np.array([[0, 4, 4], [2, 0, 4]]), "input_dim: 5 num_output: 19"),
        "one output, no bias": Case(np.array([1, 1.9]), "input_dim: 2 num_output: 1 bias_term: false"),
        "a scalar": Case(np.array(1), "input_dim: 2 num_output: 3"),
    }
    mistakes = {"must both be given": Case(np.zeros(1), "num_output: 2")} | {
        f"index {pattern} is outside the range 0..4": Case(np.array([0, bad]), "input_dim: 5 num_output: 2")
        for bad, pattern in zip(WRONG, ["5", "-1", "nan", "inf", r"1e\+30"], strict=True)
    }

    def reference(self, layer, indices, weights, bias=0):
        return weights[indices.astype(int)] + bias

    def test_the_gradient_of_a_table_of_many_blocks(self, target):
        indices = np.random.default_rng(0).integers(700, size=900)
        run = self.build(Case(indices, "input_dim: 700 num_output: 531"))
        dy, expected = run.random.normal(size=run.forward()[0].shape), np.zeros((700, 531))
        run.backward(dy)
        np.add.at(expected, indices, dy)
        assert_close(run.layer.blobs[0].diff, expected, DOT_PRODUCT)


class TestBatchReindex(Differentiable):
    type = "BatchReindex"
    cases = {
        "repeats": Case([(5, 4, 3, 2), np.array([0, 0, 0, 0, 0, 4, 1, 4])]),
        "one axis": Case([(3,), np.array([2, 1])]),
    }
    mistakes = {
        "exactly one": Case([(3, 2), np.zeros((2, 1))]),
        "index 3 is outside": Case([(3, 2), np.array([3])]),
        "of its 0 rows": Case([(0, 2), np.array([0])]),
    }

    def reference(self, layer, x, indices):
        return x[indices.astype(int)]


class Unchecked(OpLayer):
    value = staticmethod(gather)


def test_the_kernels_clamp_any_index(target):
    run = Alone('type: "BatchReindex"', [np.arange(5), np.array(WRONG)])
    run.layer = Unchecked()
    run.layer.setup(run.bottom, run.top)
    assert run.forward()[0].tolist() == [4, 0, 0, 4, 4]
    assert run.backward(1)[0].tolist() == [2, 0, 0, 0, 3]
