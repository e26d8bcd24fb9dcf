"""What RNN and LSTM have in common: the loop over time, its gradient, and the state between passes."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import ClassVar, NamedTuple

import numpy as np

from caffelite.engine import (
    Blob,
    Shape,
    Tensor,
    affine,
    concatenate,
    current_graph,
    full,
    linear,
    pad,
    with_gradient,
)
from caffelite.errors import DefinitionError, FormatError, ShapeError
from caffelite.ir.ops.convolution import WeightGradient
from caffelite.ir.sizes import ceil_div, fixed, hint, is_symbolic
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import RecurrentParameter

MOST_STEPS = 65_536  # each is traced


class Step(NamedTuple):
    states: list[Tensor]
    """h, and after it whatever else the cell remembers. Each is (N, H)."""
    backward: Callable[..., list[Tensor]]
    """From the gradients of the states, those of z and of the remembered states before the step."""


class Recurrent(OpLayer):
    """Runs a cell on z = W_x x + b + W_static s + W_h (cont h), for each time step in turn.

    The bottoms are x (T, N, ...), cont (T, N), which is 0 where a sequence starts, and optionally s (N, ...). With
    `expose_hidden` the first states (1, N, H) follow them and the last ones follow the top. Without it, each pass goes
    on from the states that the one before it left. As in Caffe, no gradient flows into or out of either.
    """

    param: RecurrentParameter
    labels = (1,)
    keeps = Keeps(bottoms=ALL, parameters=ALL, only_derived=True)
    gates: ClassVar[int] = 1
    """How many times wider than h that z is."""
    state_count: ClassVar[int] = 1
    cell: Callable[..., Step]
    """One step, from z, cont (N, 1) and the states other than h."""

    def output(self, h: Tensor, *parameters: Tensor) -> Tensor:
        """The top, from every step's h and the parameters that a subclass adds."""
        return h

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if not self.param.num_output:
            raise DefinitionError("num_output is missing")
        streams = self._carried_streams(bottom, top)
        shapes = [] if streams is None else [(streams, self.param.num_output)] * self.state_count
        self._first, self._last = list(map(Blob, shapes)), list(map(Blob, shapes))
        self.carried = self._last
        super().setup(bottom, top)

    def _carried_streams(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> int | None:
        """Check the blobs. Return how many streams go on from pass to pass, or None if the layer carries no states."""
        self._exposed = exposed = self.state_count * self.param.expose_hidden
        self._counts = {"bottom": (2 + exposed, 3 + exposed), "top": 1 + exposed}  # type: ignore[misc]
        self.check_counts(bottom, top)
        self._inputs = len(bottom) - exposed
        _, streams = _steps_and_streams(bottom[0].shape, bottom[1].shape)
        return None if exposed else streams

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        x, _, *static = shapes[: self._inputs]
        width, filler = self.gates * self.param.num_output, self.param.weight_filler
        yield Learned((width, prod(x[2:])), filler)
        yield Learned((width,), self.param.bias_filler)
        yield from (Learned((width, prod(shape[1:])), filler) for shape in static)
        yield Learned((width, self.param.num_output), filler)

    def advance(self) -> None:
        """The states that a pass starts from stay as they are until the next, for its backward pass to see."""
        for first, last in zip(self._first, self._last, strict=True):
            first.copy_from(last)

    def value(self, *inputs: Tensor) -> list[Tensor]:
        count = self._inputs + self._exposed
        (x, cont, *static), given = inputs[: self._inputs], inputs[self._inputs : count]
        return self._run(x, cont, static, given, inputs[count:])

    def _run(
        self, x: Tensor, cont: Tensor, static: Sequence[Tensor], given: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> list[Tensor]:
        """The top and the last states. `given` holds the first states, unless the layer carries them."""
        input_weights, bias, *others = parameters
        hidden_weights, *output_parameters = others[len(static) :]
        (steps, streams), size = _steps_and_streams(x.shape, cont.shape), self.param.num_output

        z = affine(_project(x, 2, input_weights), shift=bias)
        if static:
            if static[0].shape[:1] != (streams,):
                raise ShapeError(f"the static input must have one item for each of the {streams} streams")
            z = (z.reshape(steps, streams, z.shape[1]) + _project(static[0], 1, others[0])).reshape(*z.shape)
        if any(state.shape != (1, streams, size) for state in given):
            raise ShapeError(f"the first states must have shape {(1, streams, size)}")
        graph = current_graph()
        first = [state.reshape(streams, size) for state in given]
        first += [pad(graph.read(blob), 0, [0], [streams]) for blob in self._first]  # a new stream starts from zeros

        h, last = self._unroll(z, cont, hidden_weights, first)
        for blob, state in zip(self._last, last, strict=False):
            graph.write(blob, state)
        exposed = [with_gradient(state.reshape(1, streams, size), [], lambda y, dy: []) for state in last]
        return [self.output(h, *output_parameters).reshape(steps, streams, size), *exposed]

    def _unroll(self, z: Tensor, cont: Tensor, weights: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Every step's h as (T N, H), and the last states. z is (T N, gates H), and still lacks W_h's share."""
        length, streams = cont.shape
        count, rows = _unrolled_steps(length), length * streams

        def filled(sequence: Tensor) -> Tensor:
            return pad(sequence, 0, [0], [count * streams])

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return concatenate(parts, 0)[:rows]

        cont, filled_z = pad(cont, 0, [0], [count]), filled(z)
        conts, fed, steps = [cont[t : t + 1].reshape(streams, 1) for t in range(count)], [], []

        def at(t: int, sequence: Tensor) -> Tensor:
            return sequence[t * streams : (t + 1) * streams]

        for t in range(count):
            fed.append(states[0] * conts[t])
            steps.append(self.cell(linear(fed[t], weights) + at(t, filled_z), conts[t], *states[1:]))
            states = steps[t].states

        def through_time(h: Tensor, dh: Tensor) -> list[Tensor]:
            """Only what flows from step to step is in the loop: the weights' gradient is one product after it."""
            dh = filled(dh)
            dzs: list[Tensor] = []
            returned, *remembered = [full(state.shape, 0) for state in states]
            for t in reversed(range(count)):
                dz, *remembered = steps[t].backward(returned + at(t, dh), *remembered)
                returned = linear(dz, weights, transposed=True) * conts[t]
                dzs.append(dz)
            dz = joined(dzs[::-1])
            return [dz, WeightGradient((), 1)(joined(fed), dz)]

        h, *remembered = (joined(history) for history in zip(*[step.states for step in steps], strict=True))
        if is_symbolic(length):
            states = [history[rows - streams :] for history in (h, *remembered)]
        return with_gradient(h, [z, weights], through_time), states

    def save_state(self) -> list[int]:
        """The bits of the carried states, as 64-bit floats in two halves."""
        return [bits for blob in self._last for bits in blob.peek().ravel().astype(float).view(np.uint32).tolist()]

    def load_state(self, state: Sequence[int]) -> None:
        if not self._last:
            return
        if len(state) % (2 * self.state_count * self.param.num_output):
            raise FormatError(f"a saved state of {len(state)} numbers does not fit layer '{self.name}'")
        values = np.array(state, np.int64).astype(np.uint32).view(np.float64)
        for blob in self._first + self._last:  # no pass may have run yet to promote them
            blob.promote(self.blobs[0].data_storage.dtype)
        for blob, part in zip(self._last, np.split(values, self.state_count), strict=True):
            blob.reshape(part.size // self.param.num_output, self.param.num_output)
            blob.assign(part.reshape(blob.shape))


def _unrolled_steps(length: int) -> int:
    """A length that varies is rounded up by less than a quarter, so that few plans serve all. The rest is unused."""
    if not is_symbolic(length):
        return hint(length)
    grain = 1 << max(hint(length).bit_length() - 3, 0)
    return fixed(ceil_div(length, grain)) * grain


def _steps_and_streams(x: Shape, cont: Shape) -> Shape:
    if len(cont) != 2 or x[:2] != cont or not cont[0]:
        raise ShapeError("the bottoms must be x (T, N, ...) and cont (T, N), with at least one time step")
    if cont[0] > MOST_STEPS:
        raise ShapeError(f"a pass has at most {MOST_STEPS:,} time steps: feed a longer sequence in parts")
    return cont


def _project(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """The product of the weights with each of the items that start at `axis`."""
    if prod(x.shape[axis:]) != weights.shape[1]:
        raise ShapeError(f"the weights take {weights.shape[1]} inputs, not the {prod(x.shape[axis:])} of {x.shape}")
    return linear(x.reshape(prod(x.shape[:axis]), weights.shape[1]), weights)
