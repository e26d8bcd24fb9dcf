"""The Deep Visualization Toolbox's passes, against loops in NumPy."""

import numpy as np
import pytest

from caffelite import TEST, Net, set_random_seed
from caffelite.errors import CaffeWarning, DefinitionError, ShapeError
from tests.net.definitions import FORCED, TWO_LAYERS, fc, given, layer

RELU_RULES = {
    "gradient": lambda x, dy: dy * (x > 0),
    "Zeiler & Fergus": lambda x, dy: np.maximum(dy, 0),
    "Guided Backprop": lambda x, dy: np.maximum(dy, 0) * (x > 0),
}
RANDOM = 'type: "gaussian"'


def small_net(in_place=True):
    set_random_seed(0)
    conv = f"convolution_param {{ num_output: 4 kernel_size: 3 bias_term: false weight_filler {{ {RANDOM} }} }}"
    first, second = ("conv", "fc") if in_place else ("relu1", "relu2")
    return Net(
        FORCED
        + given("x", 2, 3, 6, 6)
        + layer("conv", "Convolution", "x", more=conv)
        + layer("relu1", "ReLU", "conv", first)
        + layer("pool", "Pooling", first, more="pooling_param { kernel_size: 2 stride: 2 }")
        + layer("flat", "Flatten", "pool")
        + fc("fc", "flat", "fc", 5, filler=RANDOM)
        + layer("relu2", "ReLU", "fc", second)
        + fc("last", second, "score", 3, filler=RANDOM),
        TEST,
    )


def reference(net, x, dscore, relu):
    filters, hidden, last = (blobs[0].data.astype(float) for blobs in net.params.values())
    conv = np.zeros((len(x), 4, 4, 4))
    for n, k, i, j in np.ndindex(conv.shape):
        conv[n, k, i, j] = (x[n, :, i : i + 3, j : j + 3] * filters[k]).sum()
    active = np.maximum(conv, 0)
    pool = active.reshape(-1, 4, 2, 2, 2, 2).max(axis=(3, 5))
    dpool = (relu(pool.reshape(len(x), -1) @ hidden.T, dscore @ last) @ hidden).reshape(pool.shape)
    dactive, dx = np.zeros(conv.shape), np.zeros(x.shape)
    for n, k, i, j in np.ndindex(pool.shape):
        row, column = divmod(active[n, k, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2].argmax(), 2)
        dactive[n, k, 2 * i + row, 2 * j + column] = dpool[n, k, i, j]
    for (n, k, i, j), dy in np.ndenumerate(relu(conv, dactive)):
        dx[n, :, i : i + 3, j : j + 3] += dy * filters[k]
    return dx


def run(net, kind, *arguments, **options):
    if kind == "gradient":
        return net.backward_from_layer(*arguments, **options)
    return net.deconv_from_layer(*arguments, **options, deconv_type=kind)


@pytest.mark.parametrize("in_place", [True, False])
def test_the_passes_take_turns_on_one_net_at_any_batch(in_place):
    net, rng = small_net(in_place), np.random.default_rng(0)
    for batch in 2, 3, 5:
        x, dscore = rng.normal(size=(batch, 3, 6, 6)), rng.normal(size=(batch, 3))
        net.blobs["x"].reshape(*x.shape)
        net.forward(x=x)
        for kind, relu in RELU_RULES.items():
            expected = reference(net, x, dscore, relu)
            assert expected.any()
            np.testing.assert_allclose(run(net, kind, "last", dscore)["x"], expected, atol=1e-4)


def test_passes_from_every_layer_do_not_share_each_others_segments():
    net, rng = small_net(), np.random.default_rng(0)
    x = rng.normal(size=(2, 3, 6, 6))
    net.forward(x=x)
    for name in "conv", "pool", "flat", "fc", "relu2", "last":
        diff = rng.normal(size=net.blobs[net.top_names[name][0]].shape)
        for kind in RELU_RULES:
            (fresh := small_net()).forward(x=x)
            np.testing.assert_array_equal(run(net, kind, name, diff)["x"], run(fresh, kind, name, diff)["x"])


def test_a_blobs_name_starts_below_the_relu_that_overwrites_it():
    net = Net(FORCED + given("x", 2) + layer("a", "Power", "x", "y") + layer("relu", "ReLU", "y", "y"), TEST)
    net.forward(x=np.float32([-1, 1]))
    assert net.deconv_from_layer("y", [2, -3])["x"].tolist() == [2, -3]
    assert net.deconv_from_layer("relu", [2, -3])["x"].tolist() == [2, 0]


@pytest.mark.parametrize("ignored", [True, False])
def test_lrn_is_skipped_if_it_says_so(ignored):
    net = Net(
        FORCED + given("x", 1, 3, 1, 1) + layer("y", "LRN", "x", more=f"lrn_param {{ deconv_ignore: {ignored} }}")
    )
    diff = np.float32([1, -2, 3]).reshape(1, 3, 1, 1)
    net.forward(x=diff)
    gradient = net.backward(y=diff)["x"]
    assert not np.allclose(gradient, diff)
    np.testing.assert_array_equal(net.deconv(y=diff)["x"], diff if ignored else gradient)


def test_zero_higher_spares_the_start_although_a_later_blob_shares_its_diff():
    net = small_net()
    net.forward(x=np.ones((2, 3, 6, 6)))
    net.backward(score=np.ones((2, 3)))
    diff = net.blobs["pool"].diff
    before = diff.copy()
    assert before.any()
    np.testing.assert_array_equal(net.backward_from_layer("pool", diff, ["pool"], zero_higher=True)["pool"], before)
    assert not net.blobs["fc"].diff.any()
    assert not net.blobs["score"].diff.any()


@pytest.mark.parametrize("parameters_too", [True, False])
def test_zero_clears_the_blobs_and_keeps_the_weights(parameters_too):
    net = small_net()
    net.forward(x=np.ones((2, 3, 6, 6)))
    net.backward(score=np.ones((2, 3)))
    net.zero(parameters_too)
    assert not any(blob.data.any() or blob.diff.any() for blob in net.blobs.values())
    assert net.params["conv"][0].data.all()
    assert net.params["conv"][0].diff.any() != parameters_too


def test_mistakes_are_named():
    net = Net(TWO_LAYERS + layer("cut", "Slice", "x", "p q"))
    with pytest.raises(ShapeError, match=r"'h' has shape \(1, 2\), but start_diff has shape \(2,\)"):
        net.deconv_from_layer("a", [1, 1])
    with pytest.raises(DefinitionError, match=r"no layer 'cur'\. Did you mean 'cut'"):
        net.backward_from_layer("cur", [[1]])
    with pytest.raises(DefinitionError, match=r"has the tops \['p', 'q'\]"):
        net.backward_from_layer("cut", [[1]])
    with pytest.raises(DefinitionError, match="deconv_type must be 'Zeiler & Fergus' or"):
        net.deconv(deconv_type="guided")
    with pytest.warns(CaffeWarning, match="force_backward: true"):
        net.deconv_from_layer("a", [[1, 1]])
