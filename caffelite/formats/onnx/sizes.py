"""Which axes of a net's inputs can be dynamic. The engine's shapes are plain numbers, so it is found by trial."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from caffelite.engine import Shape
from caffelite.errors import CaffeWarning, ShapeError
from caffelite.formats.onnx.merging import Merged
from caffelite.formats.onnx.operator import Operator
from caffelite.formats.onnx.rules import Setting
from caffelite.formats.onnx.tracing import Trace
from caffelite.ir.tensor import topological
from caffelite.net import Net

Symbols = dict[tuple[str, int], str]
"""The name of each dynamic axis, by its input and its number."""

# An axis of length 1 lets ops drop out of a graph, so no trial has one.
_BATCHES = 2, 3, 7, 5
_ROWS = 11, 17, 13, 19
_GROWTHS = (
    {2: (37, 50, 83, 108), 3: (22, 75, 44, 97)},  # every remainder by 4, so that roundings show
    {2: (64, 128, 192, 256), 3: (128, 64, 256, 192)},  # for nets that join maps of different strides
)


class Generalized(NamedTuple):
    merged: Merged
    symbols: Symbols
    static: dict[str, str]
    """Why each of batch, height and width that stays fixed does."""


def generalize(net: Net, *, dynamic: bool) -> Generalized:
    shapes = {name: tuple(blob.shape) for name, blob in net.wiring.fed.items()}
    merged, static = _merge(net, shapes, {}, {}), {}
    symbols: Symbols = {}
    for axis, choices in _choices(shapes).items() if dynamic else ():
        for choice, growth in ((choice, growth) for choice in choices for growth in _GROWTHS[: 1 + (axis != "batch")]):
            try:
                with warnings.catch_warnings(action="ignore", category=CaffeWarning):
                    wider = _merge(net, shapes, symbols | choice, growth)
                if _convolutions(wider) != _convolutions(merged):
                    raise ShapeError("a convolution's kernel is larger than its input")
            except ValueError as error:  # a ShapeError, or what a layer that was written for one size raises
                static[axis] = str(error)
            else:
                merged, symbols = wider, symbols | choice
                static.pop(axis, None)
                break
    return Generalized(merged, symbols, static)


def _convolutions(merged: Merged) -> set[str]:
    """Their settings. Caffe lets a kernel hang over a small input, for which ONNX needs padding of its own."""
    operators = (y.op for y in topological(merged.outputs.values()))
    return {repr(op) for op in operators if isinstance(op, Operator) and op.type == "Conv"}


def _choices(shapes: Mapping[str, Shape]) -> dict[str, list[Symbols]]:
    """The ways for batch, height and width to vary: in each input by itself, or else in all together."""
    images = [name for name, shape in shapes.items() if len(shape) == 4 and shape[2:] != (1, 1)]
    batched = [name for name, shape in shapes.items() if shape]
    choices = {}
    for word, axis, names in ("batch", 0, batched), ("height", 2, images), ("width", 3, images):
        if names:
            together = {(name, axis): word for name in names if shapes[name][axis] == shapes[names[0]][axis]}
            apart = {(name, axis): f"{name}_{word}" for name in names} | {(names[0], axis): word}
            choices[word] = [together] if apart == together else [apart, together]
    return choices


def _merge(net: Net, shapes: Mapping[str, Shape], symbols: Symbols, growth: Mapping[int, Shape]) -> Merged:
    resizable, traces = any(axis for _, axis in symbols), []
    for trial, rows in enumerate(_ROWS):
        sizes = {name: list(shape) for name, shape in shapes.items()}
        for (name, axis), symbol in symbols.items():
            turn = list(dict.fromkeys(s for (_, a), s in symbols.items() if a == axis)).index(symbol)
            place = (trial + turn) % len(_ROWS)
            sizes[name][axis] = shapes[name][axis] + growth[axis][place] if axis else _BATCHES[place]
        traces.append(Trace(net, {name: tuple(size) for name, size in sizes.items()}, Setting(resizable, rows)))
    return Merged(traces)
