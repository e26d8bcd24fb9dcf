"""How often passes are traced, and that the answer changes no bit."""

from itertools import count

import numpy as np
import pytest

import caffelite
from caffelite import TEST, Net, to_proto
from caffelite import layers as L
from caffelite.engine.prepared import Prepared
from caffelite.errors import ShapeError
from caffelite.layers import OpLayer
from caffelite.net import runner
from tests.engine.interruptions import interrupted, time_out

pytestmark = pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning")

SHAPE = 2, 16, 12, 12


def convolution(x, size, **more):
    fillers = {"weight_filler": {"type": "xavier"}, "bias_filler": {"type": "gaussian", "std": 0.1}}
    return L.Convolution(x, num_output=16, kernel_size=size, pad=size // 2, **fillers, **more)


def scaled(x):
    return L.Scale(x, bias_term=True, filler={"type": "uniform", "min": 0.5}, bias_filler={"type": "gaussian"})


def block(x, number):
    """Each kind has something that a fused pass would round in its own way, were it not for the cut in its middle."""
    match number % 3:
        case 0:  # an affine chain
            early = scaled(x)
            return L.Eltwise(x, L.ReLU(convolution(x, 3), in_place=True)), early
        case 1:  # a sum over a tensor that lies in planes
            early = L.Permute(L.Permute(L.TanH(x), order=[0, 1, 3, 2]), order=[0, 2, 1, 3])
            return L.Eltwise(convolution(x, 3), x), early
        case _:  # a convolution of which a strided reader takes only some pixels
            return L.TanH(convolution(x, 3)), convolution(x, 3)


def deep(blocks):
    x, tops = L.Input(shape={"dim": list(SHAPE)}), []
    late = [scaled, lambda x: L.Reduction(x, axis=1), lambda x: convolution(x, 1, stride=2)]
    for number in range(blocks):
        x, early = block(x, number)
        tops += early, x, late[number % 3](early)
    definition = to_proto(*tops)
    definition.force_backward = True
    caffelite.set_random_seed(0)
    net = Net(definition, TEST)
    fill(net, SHAPE)
    return net


def fill(net, shape):
    blob = net.blobs[net.inputs[0]]
    blob.reshape(*shape)
    blob.data[...] = np.random.default_rng(0).standard_normal(shape)


@pytest.fixture
def traced(monkeypatch):
    """The names of the layers, each time that one is traced."""
    names, tops = [], OpLayer._tops
    monkeypatch.setattr(OpLayer, "_tops", lambda layer, inputs: names.append(layer.name) or tops(layer, inputs))
    return names


def forward_to(net, name):
    net.forward(end=name)


def forward_from(net, name):
    net.forward(start=name)


def backward_from(net, name):
    net.backward(start=name)


def backward_to(net, name):
    net.backward(end=name)


PARTIAL_PASSES = [forward_to, forward_from, backward_from, backward_to]


def bits(net):
    return {name: (blob.peek().tobytes(), blob.peek(diff=True).tobytes()) for name, blob in net.blobs.items()}


@pytest.mark.parametrize("run", PARTIAL_PASSES)
def test_a_pass_for_each_layer_traces_each_layer_a_few_times(run, traced):
    x = L.Input(shape={"dim": [1, 2, 4, 4]})
    for _ in range(50):
        x = L.ReLU(L.Convolution(x, num_output=2, kernel_size=3, pad=1), in_place=True)
    definition = to_proto(x)
    definition.force_backward = True
    net = Net(definition, TEST)
    net.forward()
    traced.clear()
    for name in net.layer_dict:
        run(net, name)
    assert len(traced) < 12 * len(net.layers)


@pytest.mark.parametrize("run", PARTIAL_PASSES)
def test_segments_give_the_bits_of_the_fused_pass(run, monkeypatch):
    def observe(fused_at_once):
        monkeypatch.setattr(runner, "_FUSED_AT_ONCE", fused_at_once)
        net = deep(6)
        outputs, names = net.forward(), list(net.layer_dict)
        net.backward(**{name: np.random.default_rng(0).standard_normal(y.shape) for name, y in outputs.items()})
        run(net, names[-2 if run in (forward_to, backward_from) else 2])
        return bits(net)

    fused, segmented = observe(1), observe(0)
    assert [name for name in fused if fused[name] != segmented[name]] == []


def test_a_partial_pass_that_recurs_is_fused_once(monkeypatch, traced):
    monkeypatch.setattr(runner, "_FUSED_AT_ONCE", 0)
    net = deep(6)
    names = list(net.layer_dict)
    first = net.forward(end=names[-2])
    traced.clear()
    for _ in range(3 * runner._RUNS_BEFORE_FUSING):
        last = net.forward(end=names[-2])
    assert traced.count("Convolution1") == 1
    np.testing.assert_equal(last, first)


def test_one_layer_does_not_trace_the_views_that_it_does_not_read(traced):
    net = deep(3)
    traced.clear()
    net.forward(start=(name := list(net.layer_dict)[-1]), end=name)
    assert traced == [name]


def test_reshape_stops_tracing_and_gives_the_shapes_of_a_pass(traced):
    net, other = deep(3), deep(3)
    for number, shape in enumerate([SHAPE, (3, 16, 9, 14), (5, 16, 20, 7), (4, 16, 8, 31)]):
        fill(net, shape)
        traced.clear()
        net.reshape()
        assert bool(traced) == (number < 2)
        fill(other, shape)
        other.forward()
        assert [blob.shape for blob in net.blobs.values()] == [blob.shape for blob in other.blobs.values()]


def test_reshape_names_the_layer_and_the_real_sizes_that_do_not_fit():
    net = Net(to_proto(L.InnerProduct(L.Input(shape={"dim": [2, 6]}), num_output=3, name="fc")), TEST)
    for batch in 2, 3, 4:
        fill(net, (batch, 6))
        net.reshape()
    fill(net, (5, 7))
    with pytest.raises(ShapeError, match=r"layer 'fc'.*\(5, 7\)"):
        net.reshape()


def test_prepared_weights_are_looked_at_only_when_a_weight_changes(monkeypatch):
    net, looks, look = deep(1), [], Prepared.bring_up_to_date
    monkeypatch.setattr(Prepared, "bring_up_to_date", lambda *arguments: looks.append(None) or look(*arguments))
    for _ in range(5):
        looks.clear()
        net.forward(end="Convolution1")
        net.forward(start="ReLU1")
    assert not looks
    net.params["Convolution1"][0].data[...] = 0
    assert np.ptp(net.forward(end="Convolution1")["Convolution1"], axis=(0, 2, 3)).max() == 0


def test_a_timeout_at_any_moment_of_a_new_size_leaves_the_net_usable():
    definition = to_proto(L.Pooling(L.Input(shape={"dim": [1, 1, 4, 4]}), kernel_size=2, stride=2, name="y"))

    def check(net, *sizes):
        for height, width in sizes:
            x = np.arange(4 * height * width).reshape(1, 1, 2 * height, 2 * width)
            net.blobs[net.inputs[0]].reshape(*x.shape)
            net.reshape()
            (y,) = net.forward(**{net.inputs[0]: x}).values()
            assert np.array_equal(y, x[..., 1::2, 1::2])

    for moment in count(0, 307):
        check(net := Net(definition, TEST), (2, 2))
        with interrupted(moment, time_out) as outcome:
            check(net, (3, 4), (5, 2))
        check(net, (5, 2), (3, 4), (2, 2), (4, 6))
        if not outcome.happened:
            break
