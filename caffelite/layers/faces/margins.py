"""Layers that make the true class's logit harder to win with."""

from collections.abc import Iterator
from math import cos, pi

from caffelite.engine import (
    Operand,
    Shape,
    Tensor,
    canonical_axis,
    full,
    gather,
    linear,
    maximum,
    minimum,
    sqrt,
    where,
    with_gradient,
)
from caffelite.errors import DefinitionError
from caffelite.layers.base import TEST
from caffelite.layers.faces.annealing import Annealed
from caffelite.layers.faces.features import feature_rows, matrix_shape
from caffelite.layers.losses.labels import Labels, as_rows
from caffelite.layers.normalization.unit_length import face_norm, unit_weights
from caffelite.layers.op_layer import Learned
from caffelite.proto.caffe_pb2 import (
    LabelSpecificAddParameter,
    LargeMarginInnerProductParameter,
    MarginInnerProductParameter,
)

_EPS = 1e-30  # only so that a vector of zeros gives no NaN


class MarginInnerProduct(Annealed, type="MarginInnerProduct", bottoms=2, tops=(1, 2)):
    """SphereFace's A-Softmax: w · x for weights of unit length, but |x| (ψ + λ cos θ) / (1 + λ) for the label's class.

    θ is the angle between w and x, and ψ = (-1)^k cos(mθ) - 2k for θ from kπ / m to (k + 1)π / m. In pass t, from 1 on,
    λ = max(`lambda_min`, `base` (1 + `gamma` t)^-`power`). A second top receives λ. In TRAIN the scaled weights replace
    the stored ones.

    The gradients are SphereFace's, and not the true ones. The weights get that of an InnerProduct. For x, the
    derivative of |x| ψ is a w + b x, and the pair (a, b) is scaled to unit length.
    """

    param: MarginInnerProductParameter
    labels = (1,)

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        if not self.param.gamma >= 0:
            raise DefinitionError(f"gamma must not be negative, but is {self.param.gamma:g}")
        yield Learned(matrix_shape(self.param, shapes[0]), self.param.weight_filler)

    def value(self, features: Tensor, label: Tensor, weights: Tensor) -> list[Tensor]:
        param = self.param
        x = feature_rows(param, features, weights)
        weights = self._prepared(weights)
        logits = linear(x, weights)
        one_hot = Labels(label, logits, 1).one_hot
        t = self.count_pass() + 1
        lambda_ = maximum(param.base * (1 + param.gamma * t) ** -param.power, param.lambda_min)
        if param.type != MarginInnerProductParameter.SINGLE:
            margins = self._margins(x, gather(weights, label.reshape(label.count)), m=param.type + 1)
            logits = logits + where(one_hot, margins / (1 + lambda_), 0)
        outer = features.shape[: canonical_axis(param.axis, features.shape)]
        return [logits.reshape(*outer, param.num_output), lambda_]

    def _prepared(self, weights: Tensor) -> Tensor:
        return unit_weights(self, weights, axis=1, eps=_EPS)

    def _margins(self, x: Tensor, w: Tensor, m: int) -> Tensor:
        """|x| (ψ - cos θ) for each row of x and the same row of w, with SphereFace's gradient for x and none for w."""
        length = face_norm(x, 1, eps=_EPS)
        cosine = (x * w).sum([1]) / length
        psi, slope = _psi(cosine, m)
        a, b = slope * length, psi - cosine * slope  # both times |x|, which their scaling undoes
        direction = (a * w + b * x) / sqrt(a * a + b * b)
        return with_gradient(length * (psi - cosine), [x], lambda _, dy: [(direction - w) * dy])


class LargeMarginInnerProduct(MarginInnerProduct, type="LargeMarginInnerProduct"):
    """L-Softmax: MarginInnerProduct with weights of any length, and with the true gradients."""

    param: LargeMarginInnerProductParameter  # type: ignore[assignment]

    def _prepared(self, weights: Tensor) -> Tensor:
        return weights

    def _margins(self, x: Tensor, w: Tensor, m: int) -> Tensor:
        lengths = face_norm(x, 1, eps=_EPS) * face_norm(w, 1, eps=_EPS)
        cosine = (x * w).sum([1]) / lengths
        psi, _ = _psi(cosine, m)
        return lengths * (psi - cosine)


def _psi(cosine: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """ψ and its derivative by cos θ. cos(mθ) is a Chebyshev polynomial of cos θ."""
    multiples: list[Operand] = [1, cosine]
    slopes: list[Operand] = [0, 1]
    k, sign = full((), 0), full((), 1)
    for n in range(1, m):
        multiples.append(2 * cosine * multiples[n] - multiples[n - 1])
        slopes.append(2 * (multiples[n] + cosine * slopes[n]) - slopes[n - 1])
        beyond = cosine < cos(n * pi / m)
        k, sign = k + beyond, where(beyond, -sign, sign)
    return sign * multiples[m] - 2 * k, sign * slopes[m]


class LabelSpecificAdd(Annealed, type="LabelSpecificAdd", bottoms=2, tops=(1, 2)):
    """AM-Softmax's margin: in TRAIN, adds `bias` to the label's score if that exceeds -`bias`. TEST changes nothing.

    If `bias_base` is given, the bias after t passes is `bias_base` + (1 + `bias_gamma` t)^`bias_power` - 1, held
    between `bias_min` and `bias_max`. A second top receives the bias.
    """

    param: LabelSpecificAddParameter
    labels = (1,)

    def value(self, x: Tensor, label: Tensor) -> list[Tensor]:
        if self.phase == TEST:
            return [x, full((1,), self.param.bias)]
        scores, bias = as_rows(x), self._bias()
        chosen = Labels(label, scores, 1).one_hot * (scores > -bias)
        return [(scores + where(chosen, bias, 0)).reshape(*x.shape), bias]

    def _bias(self) -> Tensor:
        param = self.param
        if not param.HasField("bias_base"):
            return full((1,), param.bias)
        bias = param.bias_base + ((1 + param.bias_gamma * self.count_pass()) ** param.bias_power - 1)
        return minimum(maximum(bias, param.bias_min), param.bias_max)
