"""Every algorithm rounds in proportion to the values in each output's own window, on inputs that are far from even."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import caffelite
from caffelite import Net, dnn
from caffelite.engine import Convolution, TransposedConvolution, Window, maximum
from caffelite.engine.cpu.folding import winograd_problems
from caffelite.ir.ops.convolution import WeightGradient
from tests.engine.running import evaluate, steps
from tests.engine.test_windows import naive_convolution

KERNELS = [(3, 3, 1), (5, 5, 1), (1, 7, 1), (3, 1, 1), (2, 2, 1), (7, 7, 2), (3, 3, 2), (11, 11, 4)]


def uneven(random, shape):
    """Noise with a flat region, a black one, a dim one, outliers, and channels of very different size."""
    x = random.standard_normal(shape) * np.exp(random.normal(0, random.choice([0, 1]), shape[2:]))

    def region():
        return ..., *(slice(*sorted(random.integers(0, size + 1, 2))) for size in shape[2:])

    x[region()] = 255
    x[region()] *= 10 ** -random.uniform(0.5, 3)
    x[region()] = 0
    for _ in range(4):
        x[tuple(random.integers(0, shape))] = random.choice([-1, 1]) * 10 ** random.uniform(1, 7)
    return np.float32(x * 10 ** random.uniform(-4, 4, (shape[1], 1, 1)) ** random.choice([0, 1]))


def window_peaks(op, x):
    """The largest |x| in each output's window, by group."""
    peaks = abs(x).reshape(len(x), op.groups, -1, *x.shape[2:]).max(2)
    padded = np.pad(peaks, [(0, 0), (0, 0), *((w.pad, w.pad) for w in op.windows)])
    windows = sliding_window_view(padded, [w.size for w in op.windows], (2, 3))
    return windows[:, :, :: op.windows[0].stride, :: op.windows[1].stride].max((4, 5))


def assert_local(op, y, x, w):
    exact = naive_convolution(op, np.zeros(y.shape), x.astype(float), w.astype(float))[0]
    error, peaks = abs(y - exact), window_peaks(op, x).repeat(len(w) // op.groups, 1)
    assert (error <= 1e-5 * abs(w).sum((1, 2, 3), dtype=float)[:, None, None] * peaks).all()
    assert (error.max((0, 2, 3)) <= 1e-4 * abs(exact).max((0, 2, 3))).all()


def geometry(height, width, stride, groups=2):
    """A convolution, and the shapes of its input and weights."""
    windows = Window(height, stride, pad=height // 2), Window(width, stride, pad=width // 2)
    size, channels = (20 * stride + 1, 17 * stride), 3 if stride > 1 else 19
    space = tuple((n + 2 * w.pad - w.size) // stride + 1 for n, w in zip(size, windows, strict=True))
    return Convolution(windows, space, groups), (2, groups * channels, *size), (groups * 21, channels, height, width)


def problems(kernel):
    op, x, w = geometry(*kernel)
    return winograd_problems(op.windows, (x[0], *op.space), op.groups, w[1], w[0] // op.groups)


EVERY_WINOGRAD = [pytest.param(k, p, id=f"{k}{p.down[:]}{p.across[:]}") for k in KERNELS for p in problems(k)]


def by(problem):
    """The options that choose this algorithm, forward and for the weights' gradient."""
    return {"preferred": (f"winograd {problem.name}", f"gradient {problem.name}")}


@pytest.mark.parametrize(("kernel", "problem"), EVERY_WINOGRAD)
def test_winograd(kernel, problem):
    op, x_shape, w_shape = geometry(*kernel)
    for seed in range(4):
        random = np.random.default_rng(seed)
        x, w = uneven(random, x_shape), random.standard_normal(w_shape, np.float32)
        w *= np.float32(10) ** random.integers(-3, 3, (len(w), 1, 1, 1))
        assert_local(op, evaluate(op, x, w, **by(problem)), x, w)


@pytest.mark.parametrize("algorithm", ["product", "skipping product", "depthwise"])
@pytest.mark.parametrize("seed", range(3))
def test_the_direct_algorithms(algorithm, seed):
    random, groups = np.random.default_rng(seed), 32 if algorithm == "depthwise" else 1
    op = Convolution((Window(3, pad=1),) * 2, (14, 15), groups, direct=True)
    x, w = abs(uneven(random, (2, 32, 14, 15))), random.standard_normal((32, 32 // groups, 3, 3), np.float32)
    assert algorithm in steps(lambda x, w: op(maximum(x, 0), w), x, w, preferred=(algorithm,))
    assert_local(op, evaluate(lambda x, w: op(maximum(x, 0), w), x, w, preferred=(algorithm,)), x, w)


@pytest.mark.parametrize("special", [np.nan, np.inf, -3.4e38])
@pytest.mark.parametrize("kernel", [(3, 3, 1), (7, 7, 2)], ids=str)
def test_what_is_huge_or_not_finite_stays_in_its_windows(kernel, special, cpu_target):
    (op, x_shape, w_shape), random = geometry(*kernel), np.random.default_rng(0)
    x, w = random.standard_normal(x_shape, np.float32), random.uniform(-0.1, 0.1, w_shape).astype("f4")
    x[0, 1, 8, 8] = x[1, -1, -1, 3] = special
    y = evaluate(op, x, w, **by(problems(kernel)[-1]))
    with np.errstate(invalid="ignore"):
        exact = naive_convolution(op, np.zeros(y.shape), x.astype(float), w)[0]
    np.testing.assert_allclose(y, exact, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("size", [8, 9])
def test_a_nan_stays_in_its_window_of_a_deconvolution(size):
    x = np.ones((1, 8, 5, 5))
    x[0, 0, 2, 2] = np.nan
    y = evaluate(TransposedConvolution((Window(size, 4),) * 2, (16 + size,) * 2), x, np.ones((8, 2, size, size)))
    assert np.isnan(y).sum() == 2 * size * size


@pytest.mark.parametrize("case", ["uneven", "gradient on black", "outlier without gradient", "nan at an edge"])
@pytest.mark.parametrize("kernel", [(3, 3, 1), (5, 5, 1), (7, 7, 2)], ids=str)
def test_the_weight_gradient(kernel, case):
    (op, x_shape, w_shape), random = geometry(*kernel), np.random.default_rng(0)
    x, dy = random.standard_normal(x_shape, np.float32), random.standard_normal((2, w_shape[0], *op.space), np.float32)
    row = 10 * kernel[2]
    if case == "uneven":
        x, dy = uneven(random, x.shape), uneven(random, dy.shape)
    elif case == "gradient on black":
        x[:, :, row:], dy[:, 3, 13:] = 0, 1e7
    elif case == "outlier without gradient":
        x[:, :, row], dy[:, :, 8:13] = -1e7, 0
    else:
        x[0, 0, 0, 0] = np.nan
    actual = evaluate(WeightGradient(op.windows, op.groups), x, dy, **by(problems(kernel)[-1]))
    exact = naive_convolution(op, dy.astype(float), x.astype(float), np.zeros(w_shape))[2]
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(exact))
    assert (np.nanmax(abs(actual - exact), (1, 2, 3)) <= 1e-4 * np.nanmax(abs(exact), (1, 2, 3))).all()


def convolutions(*names):
    settings = (
        'convolution_param { num_output: 64 kernel_size: 3 pad: 1 bias_term: false weight_filler { type: "msra" } }'
    )
    return "".join(f'layer {{ name: "{b}" type: "Convolution" bottom: "{a}" top: "{b}" {settings} }}' for a, b in names)


def test_equal_windows_tie_before_a_pooling_mask():
    net = Net(
        'input: "x" input_shape { dim: [1, 64, 48, 48] }'
        + convolutions("xa", "ab")
        + 'layer { name: "p" type: "Pooling" bottom: "b" top: "p" top: "m" pooling_param { kernel_size: 2 stride: 2 } }'
        + convolutions("py"),
        caffelite.TEST,
    )
    mask = net.forward(x=np.full((1, 64, 48, 48), 255))["m"]
    first_taps = np.arange(48 * 48).reshape(48, 48)[::2, ::2]
    assert (mask == first_taps)[:, :, 1:-1, 1:-1].all()
    assert [net.layer_dict[name].direct for name in "aby"] == [True, True, False]


def test_dnn_can_do_without_winograd(tmp_path):
    text = 'input: "x" input_shape { dim: [1, 64, 48, 48] }' + convolutions("xa")
    Net(text, caffelite.TEST).save(tmp_path / "weights")
    (tmp_path / "net").write_text(text)
    net = dnn.readNetFromCaffe(tmp_path / "net", tmp_path / "weights")
    net.setInput(np.full((1, 64, 48, 48), 255))
    spreads = []
    for enabled in True, False:
        net.enableWinograd(enabled)
        spreads.append(np.ptp(net.forward()[0, :, 1:-1, 1:-1], axis=(1, 2)).max())
    assert spreads[0] > spreads[1] == 0
