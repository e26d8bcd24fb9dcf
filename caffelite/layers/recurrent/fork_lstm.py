"""The LSTM layer that forks had before Caffe gained its own."""

from collections.abc import Iterator, Sequence
from math import prod

from caffelite.engine import Blob, Shape, Tensor, full, maximum, minimum, positions, where
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import Learned
from caffelite.layers.recurrent.cells import LSTM
from caffelite.layers.recurrent.sequence import Step
from caffelite.proto.caffe_pb2 import LstmParameter


class Lstm(LSTM, type="Lstm", bottoms=(1, 2), tops=1):
    """The LSTM of CTPN, caffe_ocr and junhyukoh/caffe-lstm. Its blobs are W_x, W_h and b, in this order.

    The bottom is (T, N, ...) and the top (T, N, H). If the bottom has two axes, or `batch_size` is given, they are
    (T N, ...) and (T N, H). Each pass starts from zeros, unless a second bottom holds LSTM's continuation flags.
    """

    param: LstmParameter  # type: ignore[assignment]

    def _carried_streams(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> int | None:
        self.check_counts(bottom, top)
        if not self.param.clipping_threshold >= 0:
            raise DefinitionError("clipping_threshold must not be negative")
        return self._sequence_shape(bottom[0].shape)[1] if len(bottom) == 2 else None

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        width = self.gates * self.param.num_output
        yield Learned((width, self._sequence_shape(shapes[0])[2]), self.param.weight_filler)
        yield Learned((width, self.param.num_output), self.param.weight_filler)
        yield Learned((width,), self.param.bias_filler)

    def value(self, *inputs: Tensor) -> list[Tensor]:
        x, *flags, input_weights, hidden_weights, bias = inputs
        steps, streams, features = self._sequence_shape(x.shape)
        if flags:
            if flags[0].count != steps * streams:
                raise ShapeError(
                    f"the second bottom must have a flag for each of {steps} steps of {streams} stream(s). "
                    "If time and the streams share the first axis, give batch_size."
                )
            cont, first = where(flags[0].reshape(steps, streams), 1, 0), []
        else:
            cont = (positions((steps, streams), 0) > 0).broadcast((steps, streams))
            first = [full((1, streams, self.param.num_output), 0)] * self.state_count
        h, *_ = self._run(x.reshape(steps, streams, features), cont, [], first, [input_weights, bias, hidden_weights])
        return [h.reshape(steps * streams, self.param.num_output) if self._is_flat(x.shape) else h]

    def cell(self, z: Tensor, cont: Tensor, old: Tensor) -> Step:  # type: ignore[override]
        step, limit = LSTM.cell(z, cont, old), self.param.clipping_threshold

        def clipped(dh: Tensor, dc: Tensor) -> list[Tensor]:
            dz, dc = step.backward(dh, dc)
            return [minimum(maximum(dz, -limit), limit), dc]

        return Step(step.states, clipped) if limit else step

    def _is_flat(self, shape: Shape) -> bool:
        """Whether time and the streams share the first axis."""
        return len(shape) < 3 or self.param.HasField("batch_size")

    def _sequence_shape(self, shape: Shape) -> Shape:
        """(T, N, features)"""
        if not self._is_flat(shape):
            return *shape[:2], prod(shape[2:])
        streams = self.param.batch_size
        if not shape or not streams or shape[0] % streams:
            raise ShapeError(f"the first axis of {shape} must be a multiple of batch_size, which is {streams}")
        return shape[0] // streams, streams, prod(shape[1:])
