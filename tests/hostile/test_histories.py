"""What a net has run before changes no bit. Guard pages catch any plan that serves a shape that it should not."""

import itertools
from math import ceil

import numpy as np
import pytest

import caffelite
from caffelite import TEST, TRAIN, Net
from caffelite.errors import ShapeError
from caffelite.net.precision import Scales
from tests.hostile.guards import ROUNDS
from tests.hostile.resizable_nets import BLOCKS, ENDS, ResizableNet

pytestmark = pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning", "ignore::RuntimeWarning")

SHAPES_FOR_A_NET = 6
_first_seeds = itertools.count(0, 1000)


def over_nets(count):
    """Each test gets nets of its own."""
    first = next(_first_seeds)
    return pytest.mark.parametrize("recipe", range(first, first + ceil(count * ROUNDS / 4)), indirect=True)


@pytest.fixture
def recipe(request, spread_arena):
    """Half of the nets have their buffers packed as usual, and the others have a guard page after each."""
    recipe = ResizableNet(request.param)
    if recipe.random() < 0.5:
        spread_arena()
    print(recipe.text)
    return recipe


def build(recipe, phase=TRAIN, precision="f32"):
    caffelite.set_random_seed(0)
    net = Net(recipe.text, phase, precision=precision, scales=Scales(dict.fromkeys(recipe.channels, (-6, 6))))
    for layer in net.layers:
        for blob in layer.blobs if layer.type == "BatchNorm" else ():
            blob.data[...] = np.linspace(0.5, 2, blob.count)
    return net


def feed(net, shape):
    net.blobs["x"].reshape(*shape)
    net.blobs["x"].data[...] = np.random.default_rng(shape).standard_normal(shape)


def seed_diffs(net):
    net.clear_param_diffs()
    for name in net.outputs:
        net.blobs[name].diff[...] = np.random.default_rng(0).standard_normal(net.blobs[name].shape)


def bits(arrays):
    return {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


def data(net):
    return bits({name: blob.peek() for name, blob in net.blobs.items()})


def gradients(net):
    blobs = net.blobs | {f"{name}[{n}]": b for name, its in net.params.items() for n, b in enumerate(its)}
    return bits({f"diff of {name}": blob.peek(diff=True) for name, blob in blobs.items()})


def forward(net):
    net.forward()
    return data(net)


def both_ways(net):
    net.forward()
    seed_diffs(net)
    net.backward()
    return data(net) | gradients(net)


def outcome(run, net, shape):
    feed(net, shape)
    try:
        return run(net)
    except ShapeError as error:
        return {"error": str(error)}


def check_history(shapes, new_net, run, reference=None):
    """At each shape, `run` must give some of what `reference` gives on a fresh net. By default they are the same."""
    net = new_net()
    for shape in shapes:
        fresh = new_net()
        for layer, twin in zip(net.layers, fresh.layers, strict=True):  # random draws and recurrent states do go on
            twin.load_state(layer.save_state())
        actual, expected = outcome(run, net, shape), outcome(reference or run, fresh, shape)
        assert [name for name in actual if actual[name] != expected.get(name)] == [], shape


@over_nets(max(len(BLOCKS) // 2, len(ENDS)))
def test_every_blob_and_gradient_is_that_of_a_fresh_net(recipe):
    check_history(recipe.shapes(SHAPES_FOR_A_NET), lambda: build(recipe), both_ways)


@over_nets(1)
@pytest.mark.parametrize("precision", ["f32", "bf16", "int8"])
def test_inference(recipe, precision):
    check_history(recipe.shapes(SHAPES_FOR_A_NET), lambda: build(recipe, TEST, precision), forward)


@over_nets(1)
def test_doubles(recipe):
    check_history(recipe.shapes(SHAPES_FOR_A_NET), lambda: build(recipe, precision="f64"), both_ways)


@over_nets(1)
def test_blobs_that_are_read_one_at_a_time(recipe):
    def glance(net):
        net.forward()
        seed_diffs(net)
        net.backward()
        name, other = recipe.choices(list(net.blobs), k=2)
        return bits({name: net.blobs[name].peek(), f"diff of {other}": net.blobs[other].peek(diff=True)})

    check_history(recipe.shapes(SHAPES_FOR_A_NET), lambda: build(recipe), glance, both_ways)


@over_nets(1)
def test_partial_passes(recipe):
    names = list(build(recipe).layer_dict)
    cut = recipe.randrange(1, len(names) - 1)

    def in_parts(net):
        net.forward(end=names[cut])
        net.forward(start=names[cut + 1])
        seed_diffs(net)
        net.backward(end=names[cut + 1])
        net.backward(start=names[cut])
        return data(net) | gradients(net)

    check_history(recipe.shapes(SHAPES_FOR_A_NET), lambda: build(recipe), in_parts)


@over_nets(1)
def test_a_shape_that_stays_until_it_is_tuned(recipe):
    def until_tuned(net):
        states = [layer.save_state() for layer in net.layers]
        for _ in range(40):
            for layer, state in zip(net.layers, states, strict=True):
                layer.load_state(state)
            results = both_ways(net)
        return results

    check_history(recipe.shapes(3), lambda: build(recipe), until_tuned, both_ways)


@over_nets(1)
def test_a_solver_resumes_exactly_after_any_step(recipe, tmp_path):
    recipe.add("Reduction", recipe.add("TanH", recipe.features), loss_weight=1e-3)
    kind = recipe.choice(["SGD", "Adam"])
    text = f"""type: "{kind}" base_lr: 1e-3 momentum: 0.9 lr_policy: "fixed" random_seed: 1
               snapshot_prefix: "{tmp_path.as_posix()}/s" net_param {{ {recipe.text} }}"""

    def step(solver, shape):
        feed(solver.net, shape)
        solver.step(1)
        return bits({(name, n): b.peek() for name, its in solver.net.params.items() for n, b in enumerate(its)})

    solver = caffelite.get_solver(text)
    for shape in recipe.shapes(SHAPES_FOR_A_NET):
        if "error" in outcome(forward, build(recipe), shape):
            continue
        solver.snapshot()
        resumed = caffelite.get_solver(text)
        resumed.restore(tmp_path / f"s_iter_{solver.iter}.solverstate")
        assert step(solver, shape) | data(solver.net) == step(resumed, shape) | data(resumed.net), shape
