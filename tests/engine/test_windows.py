"""Convolution and pooling, forward and backward, against loops over the taps."""

import itertools

import numpy as np
import pytest

from caffelite.engine import (
    Blob,
    Convolution,
    Pass,
    Pool,
    Traced,
    Window,
    Workspace,
    affine,
    concatenate,
    linear,
    maximum,
)
from caffelite.engine.cpu import Planning
from caffelite.kernels.machine import Machine
from caffelite.kernels.toom_cook import Filtering
from tests.engine.running import CACHES, as_pass, assert_near, evaluate, steps, with_gradients


def cells(windows, space, outputs):
    """For each tap: its index, and the outputs and the input cells that it joins."""
    for tap in itertools.product(*(range(window.size) for window in windows)):
        at = [np.arange(n) * w.stride + t * w.dilation - w.pad for w, t, n in zip(windows, tap, outputs, strict=True)]
        inside = [(a >= 0) & (a < size) for a, size in zip(at, space, strict=True)]
        ys = np.ix_(*map(np.flatnonzero, inside))
        yield (..., *tap), (..., *ys), (..., *np.ix_(*(a[keep] for a, keep in zip(at, inside, strict=True))))


def naive_convolution(op, dy, x, w):
    xg, wg, dyg = (a.reshape(*a.shape[:n], op.groups, -1, *a.shape[n + 1 :]) for a, n in ((x, 1), (w, 0), (dy, 1)))
    y, dx, dw = np.zeros(dyg.shape), np.zeros(xg.shape), np.zeros(wg.shape)
    for tap, ys, xs in cells(op.windows, x.shape[2:], op.space):
        y[ys] += np.einsum("ngc...,goc->ngo...", xg[xs], wg[tap])
        dx[xs] += np.einsum("ngo...,goc->ngc...", dyg[ys], wg[tap])
        flat = [a.reshape(*a.shape[:3], -1) for a in (dyg[ys], xg[xs])]
        dw[tap] = np.einsum("ngop,ngcp->goc", *flat)
    return y.reshape(dy.shape), dx.reshape(x.shape), dw.reshape(w.shape)


def random_geometry(random, dilated):
    windows, space, outputs = [], [], []
    for _ in range(random.choice([1, 2, 2, 2, 2, 3])):
        size, stride = int(random.integers(1, 6)), int(random.choice([1, 1, 1, 2, 3]))
        window = Window(size, stride, int(random.choice([1, 1, 1, 2])) if dilated else 1, int(random.integers(size)))
        windows.append(window)
        space.append(int(random.integers(window.extent, window.extent + 12)))
        outputs.append((space[-1] + 2 * window.pad - window.extent) // stride + 1)
    return tuple(windows), tuple(space), tuple(outputs)


@pytest.mark.parametrize("seed", range(12))
def test_convolution_and_its_gradients(seed, target):
    random = np.random.default_rng([seed, target.lanes])
    windows, space, outputs = random_geometry(random, dilated=True)
    groups, channels, columns = [(1, 3, 20), (1, 17, 33), (2, 9, 5), (19, 1, 1), (1, 32, 64), (3, 1, 2)][seed % 6]
    images = int(random.integers(1, 4))
    x = random.standard_normal((images, groups * channels, *space))
    w = random.standard_normal((groups * columns, channels, *(window.size for window in windows)))
    dy = random.standard_normal((images, groups * columns, *outputs))
    op = Convolution(windows, outputs, groups)
    results = evaluate(with_gradients(op), dy, x, w, channels_last=seed % 4 == 0)
    for actual, expected in zip(results, naive_convolution(op, dy, x, w), strict=True):
        assert_near(actual, expected, 3e-5)


@pytest.mark.parametrize(
    ("group", "window"), [(2, Window(5, pad=2)), (4, Window(3, dilation=2)), (8, Window(3, 2, pad=1))], ids=str
)
def test_narrow_groups_share_vectors_but_not_values(group, window, cpu_target):
    random, side = np.random.default_rng(0), (11 + 2 * window.pad - window.extent) // window.stride + 1
    op = Convolution((window,) * 2, (side, side), groups=5)
    x, w = (
        random.standard_normal((2, 5 * group, 11, 11)),
        random.standard_normal((5 * group, group, *[window.size] * 2)),
    )
    x[:, group] = np.nan
    assert ("narrow groups" in steps(op, x, w)) == (group < cpu_target.lanes)
    y, expected = evaluate(op, x, w), naive_convolution(op, np.zeros((2, 5 * group, side, side)), x, w)[0]
    np.testing.assert_array_equal(np.isnan(y), np.isnan(expected))
    assert_near(np.nan_to_num(y), np.nan_to_num(expected), 3e-5)


@pytest.mark.parametrize(("dilation", "stride", "parts"), [(4, 1, 9), (7, 1, 9), (6, 2, 6), (13, 1, 1)])
def test_leaving_out_dilated_taps_on_padding_changes_no_bit(dilation, stride, parts, cpu_target):
    random, window = np.random.default_rng(0), Window(3, stride, dilation, pad=dilation)
    x, w = random.standard_normal((2, 18, 9, 11)), random.standard_normal((20, 9, 3, 3))
    space = 8 // stride + 1, 10 // stride + 1
    op, unpadded = (Convolution((window._replace(pad=pad),) * 2, space, groups=2) for pad in (dilation, 0))
    padded = np.pad(x, [(0, 0), (0, 0), (dilation, dilation), (dilation, dilation)])
    assert steps(op, x, w).count("product") == parts
    np.testing.assert_array_equal(evaluate(op, x, w), evaluate(unpadded, padded, w))


@pytest.mark.parametrize(
    "window", [Window(3, pad=1), Window(3, dilation=2, pad=2), Window(1), Window(5, pad=2)], ids=str
)
def test_a_deep_weight_gradient_is_summed_in_parts(window, cpu_target):
    random = np.random.default_rng(0)
    op = Convolution((window,) * 2, (30, 30), groups=2)
    arrays = [
        random.standard_normal(shape)
        for shape in [(6, 140, 30, 30), (6, 38, 30, 30), (140, 19, window.size, window.size)]
    ]
    assert "sum" in steps(lambda *xs: with_gradients(op)(*xs)[2], *arrays)
    assert_near(evaluate(with_gradients(op), *arrays)[2], naive_convolution(op, *arrays)[2], 3e-5)


FILTERINGS = [
    pair
    for taps in [(3, 3), (5, 5), (1, 7), (3, 1), (2, 4)]
    for pair in Filtering.choices(*taps)[:: 1 + (taps[0] != 3)]
]


@pytest.mark.parametrize(("down", "across"), FILTERINGS, ids=str)
def test_winograd_with_partial_patches_ragged_channels_groups_and_an_epilogue(down, across, cpu_target):
    random = np.random.default_rng(0)
    op = Convolution((Window(down[1], pad=down[1] // 2), Window(across[1])), (13, 11), groups=2)
    name = f"winograd F({down.outputs}x{across.outputs}, {down.taps}x{across.taps})"
    x = random.standard_normal((3, 42, 13, 10 + across[1]))
    w, residual = random.standard_normal((140, 21, down[1], across[1])), random.standard_normal((3, 140, 13, 11))
    arguments = lambda x, w, r: maximum(affine(op(x, w), 2, 1) + r, 0), x, w, residual
    assert name in steps(*arguments, preferred=(name,))
    y = evaluate(*arguments, channels_last=True, preferred=(name,))
    assert_near(y, np.maximum(2 * naive_convolution(op, residual, x, w)[0] + 1 + residual, 0), 3e-5)


@pytest.mark.parametrize(("size", "channels"), [(3, 48), (5, 16)])
def test_where_winograd_transforms_its_filters_changes_no_bit(size, channels, cpu_target):
    random, op = np.random.default_rng(0), Convolution((Window(size, pad=size // 2),) * 2, (9, 14))
    arrays = random.standard_normal((2, channels, 9, 14)), random.standard_normal((37, channels, size, size))
    once, in_task = (("winograd", f"filters transformed {where}") for where in ("once", "in the task"))
    assert "packing" in set(steps(op, *arrays, preferred=once)) - set(steps(op, *arrays, preferred=in_task))
    np.testing.assert_array_equal(evaluate(op, *arrays, preferred=once), evaluate(op, *arrays, preferred=in_task))


@pytest.mark.parametrize("average", [False, True], ids=["max", "average"])
@pytest.mark.parametrize("seed", range(6))
def test_pooling_and_its_gradient(seed, average, target):
    random = np.random.default_rng([seed, target.lanes, 1])
    windows, space, outputs = random_geometry(random, dilated=False)
    x = random.integers(-3, 3, (2, [1, 20, 16][seed % 3], *space)).astype(float)  # with many ties
    dy = random.standard_normal((*x.shape[:2], *outputs))
    y, dx = np.full(dy.shape, 0.0 if average else -np.inf), np.zeros(x.shape)
    share = 1 / np.prod([window.size for window in windows])
    for _, ys, xs in cells(windows, space, outputs):
        y[ys] = y[ys] + share * x[xs] if average else np.maximum(y[ys], x[xs])
    unclaimed = np.ones(y.shape, bool)
    for _, ys, xs in cells(windows, space, outputs):
        wins = unclaimed[ys] & (x[xs] == y[ys])
        dx[xs] += dy[ys] * (share if average else wins)
        unclaimed[ys] &= ~wins

    op = Pool(average, windows, outputs, tuple(window.pad for window in windows))
    for actual, expected in zip(evaluate(with_gradients(op), dy, x, channels_last=seed % 2), (y, dx), strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize(("size", "stride", "pad", "groups"), [(7, 2, 3, 1), (11, 4, 0, 1), (5, 2, 1, 2)])
def test_a_stride_is_folded_into_the_channels(size, stride, pad, groups):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((2, 3 * groups, 101, 98)), random.standard_normal((128, 3, size, size))
    space = tuple((n + 2 * pad - size) // stride + 1 for n in x.shape[2:])
    op = Convolution((Window(size, stride, pad=pad),) * 2, space, groups)
    dy, preferred = random.standard_normal((2, 128, *space)), ("winograd", "gradient F")
    algorithms = {step.split()[0] for step in steps(with_gradients(op), dy, x, w, preferred=preferred)}
    assert {"winograd", "gradient"} <= algorithms
    actual, expected = evaluate(with_gradients(op), dy, x, w, preferred=preferred), naive_convolution(op, dy, x, w)
    assert_near(actual[0], expected[0], 3e-5)
    assert_near(actual[2], expected[2], 3e-5)


def test_many_small_strided_filters_get_their_gradient_directly():
    x, w, dy = np.ones((24, 128, 5, 5)), np.ones((256, 128, 3, 3)), np.ones((24, 256, 3, 3))
    op = Convolution((Window(3, 2, pad=1),) * 2, (3, 3), 1)
    assert "gradient" not in {step.split()[0] for step in steps(with_gradients(op), dy, x, w)}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kept", [0, 0.3, 1])
def test_a_product_that_streams_its_weights_skips_zeros(rows, kept, cpu_target):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, 2001)) * (random.random((rows, 2001)) < kept)
    w = random.standard_normal((900, 2001), np.float32)
    assert_near(evaluate(linear, x, w), x @ w.T)


@pytest.mark.parametrize("size", [6, 7])
def test_only_the_pixels_of_strided_readers_are_computed(size):
    random = np.random.default_rng(0)
    half = ((size + 1) // 2,) * 2
    wide, narrow = Convolution((Window(3, pad=1),) * 2, (size, size)), Convolution((Window(1),) * 2, (size, size))
    reader = Convolution((Window(1, 2),) * 2, half)
    arrays = [random.standard_normal(shape) for shape in [(2, 4, size, size), (4, 4, 3, 3), (4, 4, 1, 1), (1, 4, 1, 1)]]

    def block(x, w3, w1, bias):
        return maximum(affine(narrow(maximum(wide(x, w3), 0), w1), shift=bias) + x, 0)

    def read(*xs):
        return [reader(block(*xs), xs[2]), reader(block(*xs), xs[2] * 2)]

    expected = np.einsum("nchw,oc->nohw", evaluate(block, *arrays)[..., ::2, ::2], arrays[2][..., 0, 0])
    for actual, factor in zip(evaluate(read, *arrays), (1, 2), strict=True):
        assert_near(actual, factor * expected)
    products = as_pass(read, arrays, learned=(1, 2, 3))[0].profile(1)
    assert sum(step.multiply_adds for step in products) == expected.size * 4 * (9 + 3)


def test_a_large_batch_goes_in_pieces():
    random = np.random.default_rng(0)
    conv, pool = Convolution((Window(1),) * 2, (12, 12)), Pool(False, (Window(2, 2),) * 2, (6, 6), (0, 0))
    arrays = [random.standard_normal(shape) for shape in [(5, 5, 12, 12), (5, 5, 1, 1), (1, 5, 1, 1), (5, 1, 1, 1)]]

    def stage(x, w, bias, gain):
        y = maximum(affine(conv(x, w), shift=bias), 0)
        return pool(concatenate([conv(y, w) * gain + y, x], 1))

    whole = evaluate(stage, *arrays)
    small = CACHES._replace(l3=8000)
    assert steps(stage, *arrays, caches=small).count("max pool") == 5
    assert_near(evaluate(stage, *arrays, caches=small), whole)


def test_large_weights_that_learn_are_multiplied_where_they_lie(cpu_target):
    random = np.random.default_rng(0)
    arrays = random.standard_normal((16, 1700), np.float32), random.standard_normal((1003, 1700), np.float32)
    x, w, y = Blob(), Blob(), Blob()
    x.adopt(arrays[0].copy()), w.adopt(arrays[1].copy())

    def step(graph):
        graph.write(y, linear(graph.read(x), weights := graph.read(w, learned=True)))
        graph.write(w, weights * 2)

    run = Pass([Traced("step", "", step)], Workspace(planning=Planning(Machine.here()._replace(caches=CACHES))))
    algorithms = [step.algorithm for step in run.profile(1)]
    assert algorithms[algorithms.index("product") + 1] == "copy"  # of the result, back from its transpose
    assert_near(y.data, arrays[0].astype(float) @ arrays[1].T)
