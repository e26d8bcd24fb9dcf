"""A net that meets many image sizes settles on kernels that serve them all."""

import numpy as np

import caffelite
from caffelite import Net
from caffelite.jit.compiler import loaded_functions
from tests.engine.running import assert_near
from tests.engine.test_promise import layer


def conv(name, bottom, outputs, fields):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "xavier" }'
    return layer(name, "Convolution", bottom, name, f"convolution_param {{ num_output: {outputs} {fields} {fillers} }}")


NET = "\n".join(
    [
        'input: "x" input_shape { dim: [1, 3, 12, 12] }',
        conv("a", "x", 10, "kernel_size: 3"),
        layer("slope", "PReLU", "a", "a"),
        layer("pool", "Pooling", "a", "pool", "pooling_param { kernel_size: 2 stride: 2 }"),
        conv("b", "pool", 16, "kernel_size: 3"),
        conv("c", "b", 32, "kernel_size: 3"),
        conv("d", "c", 32, "kernel_size: 3 pad: 1 group: 32"),
        conv("score", "d", 2, "kernel_size: 1"),
        conv("box", "d", 4, "kernel_size: 1"),
        layer("p", "Softmax", "score", "p"),
    ]
)


def new_net():
    caffelite.set_random_seed(0)
    return Net(NET, caffelite.TEST)


def run(net, size):
    net.blobs["x"].reshape(1, 3, *size)
    return net.forward(x=np.random.default_rng(0).standard_normal((1, 3, *size)))


def test_after_a_few_sizes_no_other_compiles_anything():
    net, random = new_net(), np.random.default_rng(0)
    for size in (100, 130), (70, 91), (49, 64):
        run(net, size)
    before = loaded_functions()
    for size in (12, 12), (12, 40), (40, 12), (13, 14), (900, 1200), *random.integers(12, 200, (25, 2)):
        run(net, size)
        assert loaded_functions() == before, size


def test_those_kernels_give_the_same_results():
    net = new_net()
    for size in (30, 40), (50, 20), (49, 64), (12, 12), (31, 12):
        results = run(net, size)
        for name, expected in run(new_net(), size).items():
            assert_near(results[name], expected)
