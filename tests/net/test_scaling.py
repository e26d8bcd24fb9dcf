"""Time and memory with very many layers, very many shapes, or too large a net."""

import cProfile
import gc
import sys

import numpy as np
import pytest

import caffelite
from caffelite import TEST, CaffeError, Net
from caffelite.engine import Tensor, memory
from caffelite.jit import Routine
from tests.net.definitions import FORCED, given, layer

CONVOLUTION = "convolution_param { num_output: 2 kernel_size: 1 weight_filler { value: 0.1 } }"
START = FORCED + given("x0", 2, 2, 3, 3)


def chain(block):
    return lambda count: "".join(block(f"x{n}", f"x{n + 1}") for n in range(count))


def wide(count):
    branches = "".join(layer(f"b{n}", "Convolution", "x0", more=CONVOLUTION) for n in range(count))
    return branches + layer(f"x{count}", "Concat", " ".join(f"b{n}" for n in range(count)))


NETS = {
    "in place": lambda count: layer(f"x{count}", "ReLU", "x0") + layer("t", "TanH", f"x{count}", f"x{count}") * count,
    "normalized": chain(lambda x, y: layer(y, "Convolution", x, more=CONVOLUTION) + layer(f"{y}n", "BatchNorm", y, y)),
    "residual": chain(lambda x, y: layer(f"{y}r", "ReLU", x) + layer(y, "Eltwise", f"{x} {y}r")),
    "wide": wide,
}


def calls_in_first_step(layers, count):
    net = START + layers(count) + layer("loss", "Reduction", f"x{count}", more="loss_weight: 1")
    with cProfile.Profile() as profile:
        caffelite.get_solver(f'base_lr: 0.01 lr_policy: "fixed" net_param {{ {net} }}').step(1)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("layers", NETS.values(), ids=NETS)
def test_work_grows_in_proportion_to_the_layers(layers):
    calls_in_first_step(layers, 15), calls_in_first_step(layers, 60)  # which compile the kernels
    assert calls_in_first_step(layers, 60) < 4.4 * calls_in_first_step(layers, 15)


def test_a_net_may_be_deeper_than_pythons_stack():
    depth = sys.getrecursionlimit() + 100
    net = Net(START + chain(lambda x, y: layer(y, "ReLU", x))(depth), TEST)
    x = np.arange(-18, 18).reshape(2, 2, 3, 3)
    assert np.array_equal(net.forward(x0=x)[f"x{depth}"], np.maximum(x, 0))
    assert np.array_equal(net.backward(**{f"x{depth}": np.ones(x.shape)})["x0"], x > 0)


def test_ever_new_shapes_leave_nothing_behind():
    net = Net(START + layer("y", "Convolution", "x0", more=CONVOLUTION), TEST)

    def alive_after(widths):
        for width in widths:
            net.blobs["x0"].reshape(2, 2, 3, width)
            net.forward()
        gc.collect()
        return sum(type(thing) in (Tensor, Routine, memory.Value) for thing in gc.get_objects())

    assert alive_after(range(100, 200)) + 20 > alive_after(range(200, 300))


def test_a_pass_that_runs_out_of_memory_names_its_largest_layer(monkeypatch):
    tiled = layer("big", "Tile", "x0", more="tile_param { tiles: 100000 }")
    net, allocate = Net(START + tiled + layer("sum", "Softmax", "big"), TEST), memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda size: allocate(size << 40 if size > 4 * 10**6 else size))
    with pytest.raises(CaffeError, match=r"layer 'big': out of memory: .* GiB"):
        net.forward()
    monkeypatch.undo()
    assert net.forward()["sum"].shape == (2, 200000, 3, 3)
