"""RoboDNN's dialect: the kinds of case in RoboDNN's own tests, against formulas, and those tests themselves."""

from itertools import product

import numpy as np
import pytest

from caffelite.errors import CaffeError
from caffelite.formats import read_darknet, translate_darknet
from caffelite.testing import Tolerance, assert_close

CLOSE = Tolerance(absolute=1e-5)
SAME = "[avgpool] size=1 stride=1 "
rng = np.random.default_rng(0)
X = rng.normal(size=(4, 9, 10)).astype(np.float32)


def cfg(sections, shape=X.shape):
    return "\n".join("[net] channels={} height={} width={} ".format(*shape).split() + sections.split()).encode()


def run(net, x):
    (y,) = net.forward(data=x[None]).values()
    return y[0]


def convolution(size, stride, pad, dilation=1, biased=True):
    keys = f"size={size} stride={stride} pad={pad} dilation={dilation}".replace(", ", ",")
    size, stride, pad, dilation = (np.broadcast_to(value, 2) for value in (size, stride, pad, dilation))
    weights, bias = rng.normal(0, 0.2, (8, 4, *size)), rng.normal(size=8 * biased)
    padded = np.pad(X, [(0, 0), *zip(pad, pad, strict=True)])
    taps = np.lib.stride_tricks.sliding_window_view(padded, (size - 1) * dilation + 1, (1, 2))
    y = np.einsum("chwij,ocij->ohw", taps[:, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]], weights)
    return (
        f"[convolutional] filters=8 hasBias={biased:d} {keys}",
        [weights, bias],
        y + (bias[:, None, None] if biased else 0),
    )


def transposed(stride, pad, outpad):
    weights, bias = rng.normal(0, 0.2, (4, 8, 3, 3)), rng.normal(size=(8, 1, 1))
    y = np.zeros((8, 8 * stride + 3 + outpad, 9 * stride + 3 + outpad))
    for i, j in product(range(3), repeat=2):
        y[:, i::stride, j::stride][:, :9, :10] += np.einsum("chw,co->ohw", X, weights[..., i, j])
    y = y[:, pad : y.shape[1] - pad, pad : y.shape[2] - pad] + bias
    return f"[transposedconv] filters=8 stride={stride} pad={pad} outpad={outpad}", [weights, bias], y


def pooling(kind, size, stride):
    y = np.empty((4, 9 // stride, 10 // stride))
    for i, j in np.ndindex(y.shape[1:]):
        window = X[:, i * stride :, j * stride :][:, :size, :size]
        y[:, i, j] = window.max((1, 2)) if kind == "max" else window.sum((1, 2)) / size**2
    return f"[{kind}pool] size={size} stride={stride}", [], y


GAMMA, BETA, MEAN, VARIANCE = rng.uniform(0.5, 2, (4, 4, 1, 1))
STANDARD, RELU = (X - MEAN) / np.sqrt(VARIANCE + 1e-5), X.clip(0)
SHUFFLED = X.reshape(2, 2, 9, 10).transpose(2, 0, 3, 1).reshape(1, 18, 20)
CASES = {
    "convolution": convolution(3, 1, 1),
    "convolution, stride": convolution(3, 2, 1),
    "convolution, dilation": convolution(3, 1, 2, 2),
    "convolution, stride and dilation": convolution(3, 2, 2, 2),
    **{
        f"convolution {size}, stride {stride}, dilation {d}": convolution(
            size, stride, tuple(n // 2 * d for n in size), tuple(d if n > 1 else 1 for n in size)
        )
        for size, stride, d in product([(3, 1), (1, 3)], [1, 2], [1, 2])
    },
    "convolution 1 x 1": convolution(1, 1, 0),
    "convolution, no bias": convolution(3, (1, 2), 0, biased=False),
    "transposed": transposed(2, 1, 1),
    "transposed, beyond the last tap": transposed(3, 0, 2),
    **{
        f"{kind} {size}/{stride}": pooling(kind, size, stride)
        for kind in ("max", "avg")
        for size, stride in [(2, 2), (3, 1), (1, 2)]
    },
    "batch norm": ("[batchnorm]", [GAMMA, BETA, MEAN, VARIANCE], GAMMA * STANDARD + BETA),
    "batch norm, not affine": ("[batchnorm] affine=false activation=tanh", [MEAN, VARIANCE], np.tanh(STANDARD)),
    "concat": (SAME + SAME + "activation=relu [concat] from=0", [], np.concatenate([X, RELU])),
    "concat, flat": (SAME + "[maxpool] size=1 stride=9 [concat] from=-2 oned=1", [], np.append(X, X[:, 0, 0])),
    "input": (SAME + "activation=relu " + SAME + "input=-2 [concat] from=0", [], np.concatenate([RELU, X])),
    "route": (SAME + SAME + "activation=relu [concat] from=0 [route] from=1 [shortcut] from=2", [], RELU + X),
    "shortcut": (SAME + SAME + "activation=relu [shortcut] from=0", [], RELU + X),
    "in place": (SAME + "[batchnorm] affine=0 [shortcut] from=0", [MEAN, VARIANCE], 2 * STANDARD),
    "softmax": ("[softmax]", [], np.exp(X) / np.exp(X).sum(0)),
    "sigmoid": (SAME + "activation=sigmoid", [], 1 / (1 + np.exp(-X))),
    "reorg": ("[reorg] stride=2 reverse=0", [], SHUFFLED),
    "reorg and back": ("[reorg] stride=2 reverse=0 [reorg] stride=2", [], X),
    "mean and std": ("mean=0,0,0,.5 std=.25,.25,.25,.25 " + SAME, [], (X - [[[0]], [[0]], [[0]], [[127.5]]]) / 63.75),
}


@pytest.mark.parametrize("case", CASES)
def test_a_section_matches_its_formula(case):
    sections, arrays, expected = CASES[case]
    y = run(read_darknet(cfg(sections), b"".join(array.tobytes() for array in arrays), "robodnn"), X)
    assert y.shape == expected.shape
    assert_close(y, expected, CLOSE)


def test_linear_matches_its_formula():
    x, values = X.reshape(-1, 1, 1)[:32], np.random.default_rng(1).normal(0, 0.2, (33, 16))
    net = read_darknet(cfg("[linear] filters=16", x.shape), values.tobytes())
    assert_close(run(net, x), values[:32].reshape(16, 32) @ x.ravel() + values[32], CLOSE)


@pytest.mark.parametrize(
    "sections", ["[convolutional] hasBias=1", "[convolutional] size=(1,3)", "[transposedconv]", SAME + "[route] from=0"]
)
def test_the_dialect_is_found_where_it_is_certain(sections):
    assert translate_darknet(cfg(sections), None) == translate_darknet(cfg(sections), None, "robodnn")


def test_an_unknown_dialect_is_explained():
    with pytest.raises(CaffeError, match="must be 'darknet', 'opencv' or 'robodnn', not 'yolo'"):
        translate_darknet(cfg(SAME), None, "yolo")


@pytest.mark.parametrize(
    "case", [*(f"C{n}" for n in range(1, 14)), "TrC", "FC", "BN", "AP", "MP", "Cat", "Short", "SM", "Reorg"]
)
def test_robodnns_own_case(case, corpus):
    folder = corpus / "szemenyeim+RoboDNN/tests"
    net = read_darknet(folder / f"{case}.cfg", folder / f"{case}.npy", "robodnn")
    x = np.fromfile(folder / ("dataF.npy" if case == "FC" else "dataC1.npy"), "<f4")
    y = run(net, x.reshape(net.blobs["data"].shape[1:]))
    assert_close(y.ravel(), np.fromfile(folder / f"out{case}.npy", "<f4"), CLOSE)
