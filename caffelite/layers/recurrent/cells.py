"""Caffe's two recurrent layers, and the LSTM's cell as a layer of its own."""

from collections.abc import Iterator

from caffelite.engine import Shape, Tensor, affine, concatenate, linear, sigmoid, tanh, where
from caffelite.errors import ShapeError
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.layers.recurrent.sequence import Recurrent, Step


class RNN(Recurrent, type="RNN"):
    """h = tanh(z), and the top is tanh(W_o h + b_o)."""

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        yield from super().parameters(*shapes)
        yield Learned((self.param.num_output, self.param.num_output), self.param.weight_filler)
        yield Learned((self.param.num_output,), self.param.bias_filler)

    def cell(self, z: Tensor, cont: Tensor) -> Step:
        h = tanh(z)
        return Step([h], lambda dh: [dh * (1 - h * h)])

    def output(self, h: Tensor, *parameters: Tensor) -> Tensor:
        weights, bias = parameters
        return tanh(affine(linear(h, weights), shift=bias))


class LSTM(Recurrent, type="LSTM"):
    """Long short-term memory. The states are h and c, and z holds the gates i, f, o and g."""

    gates, state_count = 4, 2

    @staticmethod
    def cell(z: Tensor, cont: Tensor, old: Tensor) -> Step:
        size = old.shape[1]
        zi, zf, zo, zg = (z.along(1, n * size, (n + 1) * size) for n in range(4))
        i, f, o, g = sigmoid(zi), where(cont, cont * sigmoid(zf), 0), sigmoid(zo), tanh(zg)
        c = f * old + i * g
        squashed = tanh(c)

        def backward(dh: Tensor, dc: Tensor) -> list[Tensor]:
            dc += dh * o * (1 - squashed * squashed)
            dz = dc * g * i * (1 - i), dc * old * f * (1 - f), dh * squashed * o * (1 - o), dc * i * (1 - g * g)
            return [concatenate(dz, 1), dc * f]

        return Step([o * squashed, c], backward)


class LSTMUnit(OpLayer, type="LSTMUnit", bottoms=3, tops=2):
    """One step: from c (1, N, H), z (1, N, 4 H) and cont (1, N) to the new c and h."""

    labels = (2,)

    def value(self, c: Tensor, z: Tensor, cont: Tensor) -> list[Tensor]:
        streams, size = c.shape[1:] if c.ndim == 3 else (0, 0)
        if (c.shape, z.shape, cont.shape) != ((1, streams, size), (1, streams, 4 * size), (1, streams)):
            raise ShapeError("the bottoms must be c (1, N, H), the gates (1, N, 4 H) and cont (1, N)")
        step = LSTM.cell(z.reshape(streams, 4 * size), cont.reshape(streams, 1), c.reshape(streams, size))
        return [state.reshape(*c.shape) for state in reversed(step.states)]
