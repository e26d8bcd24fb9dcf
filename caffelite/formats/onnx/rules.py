"""The hook for layers whose ops do not say enough, or that have none because they run in NumPy."""

from collections.abc import Sequence
from functools import singledispatch
from math import prod
from typing import NamedTuple

from onnx import TensorProto

from caffelite.engine import Pool, Tensor, canonical_axis, concatenate, constant, equal, full, maximum, positions, where
from caffelite.errors import DefinitionError
from caffelite.formats.onnx.operator import ABSENT, END, floats, length, ops, shaped
from caffelite.formats.onnx.windows import pooling_of_any_size
from caffelite.ir.sizes import is_symbolic
from caffelite.layers import Layer
from caffelite.layers.arithmetic.argmax import ArgMax
from caffelite.layers.shaping.filter import Filter
from caffelite.layers.text import transcripts
from caffelite.layers.text.decoding import CTCGreedyDecoder
from caffelite.layers.vision.pooling import Pooling
from caffelite.layers.vision.resampling import Interp, Upsample
from caffelite.proto.caffe_pb2 import InterpParameter

_RESIZE_MODES = {
    InterpParameter.ALIGN_CORNERS: {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    InterpParameter.HALF_PIXEL: {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
    InterpParameter.NEAREST: {
        "mode": "nearest",
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    },
}


class Setting(NamedTuple):
    rows: int
    """The length to state for an axis that the data decides. It is a variable, and so stays dynamic."""


@singledispatch
def express(layer: Layer, setting: Setting, *bottoms: Tensor) -> Sequence[Tensor] | None:
    """The layer's tops, from the engine's ops and ONNX's operators. None leaves it to the layer's own ops."""
    return None


@express.register(Pooling)
def _pooling(layer: Pooling, setting: Setting, x: Tensor) -> list[Tensor] | None:
    """A Pool op knows the size of its result, but not the rounding that gave it."""
    if not any(map(is_symbolic, x.shape[2:])) or layer.param.global_pooling:
        return None
    y, *mask = layer.value(x)
    if mask or not isinstance(y.op, Pool):
        return None
    return [pooling_of_any_size(y.op, x, rounds_up=layer.rounds_up)]


@express.register(Upsample)
def _upsample(layer: Upsample, setting: Setting, x: Tensor, *mask: Tensor) -> list[Tensor] | None:
    """Runtimes have a fast kernel for Resize."""
    if mask:
        return None
    shape = layer.value(x).shape
    scales = constant([1, 1, *[layer.repeats] * 2])
    y = ops.Resize(x, ABSENT, scales, **_RESIZE_MODES[InterpParameter.NEAREST])
    return [shaped(y, *shape)]


@express.register(Interp)
def _interp(layer: Interp, setting: Setting, x: Tensor, *like: Tensor) -> list[Tensor]:
    shape, start, stop = layer.value(x, *like).shape, -layer.param.pad_beg, layer.param.pad_end or None
    x = x[..., start:stop, start:stop]
    y = ops.Resize(x, ABSENT, ABSENT, shape, **_RESIZE_MODES[layer.param.method])
    return [shaped(y, *shape)]


@express.register(ArgMax)
def _argmax(layer: ArgMax, setting: Setting, x: Tensor) -> list[Tensor]:
    param, has_axis = layer.param, layer.param.HasField("axis")
    lines = x if has_axis else x.reshape(x.shape[0], 1, prod(x.shape[1:]))
    axis = canonical_axis(param.axis, x.shape) if has_axis else 2
    backwards = ops.Slice(lines, [-1], [-END], [axis], [-1])  # since TopK gives a tie to the lower index
    places = ops.Sub(ops.Sub(length(lines, axis), 1), ops.TopK(backwards, [param.top_k], axis=axis))
    values = ops.GatherElements(lines, places, axis=axis)
    if has_axis:
        y = values if param.out_max_val else floats(places)
        return [shaped(y, *x.shape[:axis], param.top_k, *x.shape[axis + 1 :])]
    y = ops.Concat(floats(places), values, axis=1) if param.out_max_val else floats(places)
    shape = x.shape[0], 1 + param.out_max_val, param.top_k
    return [shaped(y, *shape).aligned(0, max(x.ndim, 3))]


@express.register(CTCGreedyDecoder)
def _ctc_greedy_decoder(layer: CTCGreedyDecoder, setting: Setting, x: Tensor, *labels: Tensor) -> list[Tensor]:
    if labels:
        raise DefinitionError("with labels it scores the net, which a model cannot: remove its second bottom")
    steps, items, classes = transcripts.score_sizes(x.shape)
    best = floats(ops.ArgMax(x.reshape(steps, items, classes), axis=2, keepdims=0))
    paths = shaped(best, steps, items).transpose(1, 0)
    dropped = equal(paths, transcripts.blank_class(layer.param.blank_index, classes))
    if layer.param.ctc_merge_repeated:
        before = concatenate([full((items, 1), transcripts.PADDING), paths], axis=1)[:, :-1]
        dropped = maximum(dropped, equal(paths, before))
    kept_first = ops.TopK(-(dropped * constant(steps) + positions(paths.shape, 1)), [steps], axis=1)
    read = ops.GatherElements(where(dropped, transcripts.PADDING, paths), kept_first, axis=1)
    return [shaped(read, items, steps).reshape(items, steps, 1, 1)]


@express.register(Filter)
def _filter(layer: Filter, setting: Setting, *bottoms: Tensor) -> list[Tensor]:
    *sources, selector = bottoms
    kept = ops.Cast(selector.reshape(selector.count), to=TensorProto.BOOL)
    return [shaped(ops.Compress(x, kept, axis=0), setting.rows, *x.shape[1:]) for x in sources]
