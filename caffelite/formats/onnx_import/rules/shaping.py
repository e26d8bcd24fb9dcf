"""Operators that only move elements."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Shape
from caffelite.formats.onnx_import.builder import FROZEN, Bottom, Builder, rule, unless
from caffelite.formats.onnx_import.graph import Node, UnsupportedError, Value


def cut(net: Builder, x: Bottom, axis: int, size: int, start: int, stop: int) -> Bottom:
    """The part from `start` to `stop` of an axis of this size."""
    if not (points := [point for point in (start, stop) if 0 < point < size]):
        return x
    return _split(net, x, axis, points)[1 if start else 0]


def _split(net: Builder, x: Bottom, axis: int, points: Sequence[int]) -> list[str]:
    return net.add_many("Slice", len(points) + 1, x, slice_param={"axis": unless(axis, 1), "slice_point": points})


def pad(
    net: Builder, x: Bottom, before: Sequence[int], after: Sequence[int], mode: str = "constant", value: float = 0
) -> Bottom:
    """There is a margin for each axis of x."""
    padded = [axis for axis, ends in enumerate(zip(before, after, strict=True)) if any(ends)]
    if not padded:
        return x
    is_frame = all(list(ends) == [0, 0, ends[-1], ends[-1]] for ends in (before, after))
    if is_frame and mode == "constant" and not value:
        return net.add("Padding", x, padding_param={"pad_beg": before[-1], "pad_end": after[-1]})
    settings = {"before": before[padded[0] :], "after": after[padded[0] :], "value": unless(value, 0)}
    return net.add("Pad", x, pad_param=settings | {"mode": unless(mode.upper(), "CONSTANT")})


def margins(node: Node) -> tuple[list[int], list[int]]:
    """What a Pad adds before and after each axis."""
    ends = np.zeros((2, node.x.rank), int)
    ends[:, node.integers(3) or slice(None)] = np.reshape(node.integers(1), (2, -1))
    return ends[0].tolist(), ends[1].tolist()


def fill_of(node: Node) -> float:
    """The value that a Pad adds."""
    return float(np.sum(node.optional(2, 0)))


def ranges(node: Node) -> dict[int, range]:
    """What a Slice takes of each axis of which it does not take all."""
    starts, stops = node.integers(1), node.integers(2)
    axes, steps = node.integers(3) or range(len(starts)), node.integers(4) or [1] * len(starts)
    shape = node.x.shape
    taken = {
        axis % len(shape): range(shape[axis])[start:stop:step]
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True)
    }
    return {axis: part for axis, part in taken.items() if part != range(shape[axis])}


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(net: Builder, node: Node) -> Bottom:
    if prod(node.x.shape) != prod(node.y.shape):
        raise UnsupportedError(f"shape {node.x.shape} cannot become {node.y.shape}")
    return net.reshape(node.x, node.x.shape, node.y.shape)


@rule("Transpose")
def transpose(net: Builder, node: Node) -> Bottom:
    return net.permute(node.x, node.get("perm", range(node.x.rank)[::-1]))


@rule("ChannelShuffle")
def channel_shuffle(net: Builder, node: Node) -> Bottom:
    return net.add("ShuffleChannel", node.x, shuffle_channel_param={"group": node.get("group")})


@rule("Expand")
def expand(net: Builder, node: Node) -> Bottom:
    return net.expand(node.x, node.x.shape, node.y.shape)


@rule("Tile")
def tile(net: Builder, node: Node) -> Bottom:
    return net.tile(node.x, node.integers(1))


@rule("Concat")
def concat(net: Builder, node: Node) -> Bottom:
    parts = [_for_each_item(net, node, x) for x in node.inputs if prod(x.shape)]
    return parts[0] if len(parts) == 1 else net.add("Concat", *parts, concat_param={"axis": unless(node.axis(), 1)})


def _for_each_item(net: Builder, node: Node, x: Value) -> Bottom:
    """A constant that every item shares, such as a grid of coordinates, is added to zeros that follow the batch."""
    axis = node.axis()
    if not x.is_constant or axis == 0 or (x.constant() != x.constant()[0]).any():
        return x
    variable = next(value for value in node.inputs if not value.is_constant)
    zeros = net.power(cut(net, variable, axis, variable.shape[axis], 0, 1), scale=0)
    zeros = net.tile(zeros, [1] * axis + [x.shape[axis]])
    return net.add("Bias", zeros, blobs=[x.constant()[0]], param=[FROZEN], bias_param={"num_axes": -1})


@rule("Split")
def split(net: Builder, node: Node) -> Sequence[Bottom]:
    points = list(accumulate(y.shape[node.axis()] for y in node.outputs[:-1]))
    return _split(net, node.x, node.axis(), points) if points else [node.x]


def _take(net: Builder, x: Bottom, shape: Shape, axis: int, places: Sequence[int]) -> Bottom:
    """Only these places of the axis, by the simplest layers that do it."""
    size, first, count = shape[axis], places[0], len(places)
    step = places[1] - first if count > 1 else 1
    if not step or list(places) != list(range(first, first + count * step, step)):
        return net.gather(x, len(shape), axis, places)
    if step < 0:
        return net.add("Flip", _take(net, x, shape, axis, places[::-1]), flip_param={"axis": [axis]})
    if step == 1:
        return cut(net, x, axis, size, first, first + count)
    if (start := min(first, size - count * step)) < 0:
        return net.gather(x, len(shape), axis, places)
    # Each step becomes a row, of which one column is wanted.
    head, tail = shape[:axis], shape[axis + 1 :]
    x = cut(net, x, axis, size, start, start + count * step)
    x = net.reshape(x, (*head, count * step, *tail), (*head, count, step, *tail))
    x = cut(net, x, axis + 1, step, first - start, first - start + 1)
    return net.reshape(x, (*head, count, 1, *tail), (*head, count, *tail))


@rule("Slice")
def sliced(net: Builder, node: Node) -> Bottom:
    x: Bottom = node.x
    shape = list(node.x.shape)
    for axis, part in ranges(node).items():
        x = _take(net, x, tuple(shape), axis, part)
        shape[axis] = len(part)
    return x


def _from_the_start(indices: NDArray[Any], sizes: int | Shape) -> NDArray[Any]:
    """A negative index counts from the end."""
    places = np.where(indices < 0, indices + sizes, indices)
    if ((places < 0) | (places >= sizes)).any():
        raise UnsupportedError("an index is out of range")
    return places


@rule("Gather")
def gather(net: Builder, node: Node) -> Bottom:
    (x, indices), axis = node.inputs, node.axis()
    if x.is_constant and x.rank == 2 and axis == 0:
        settings = {"input_dim": x.shape[0], "num_output": x.shape[1], "bias_term": False}
        return net.add("Embed", indices, blobs=[x.constant()], embed_param=settings)
    places = _from_the_start(indices.constant().ravel(), x.shape[axis]).tolist()
    taken = (*x.shape[:axis], len(places), *x.shape[axis + 1 :])
    return net.reshape(_take(net, x, x.shape, axis, places), taken, node.y.shape)


@rule("GatherND")
def gather_by_coordinates(net: Builder, node: Node) -> Bottom:
    """PyTorch's newer exporter writes an adaptive pooling with uneven windows so."""
    if node.get("batch_dims"):
        raise UnsupportedError("its batch_dims must be 0")
    *_, depth = (coordinates := node.inputs[1].constant()).shape
    indexed, rest = node.x.shape[:depth], node.x.shape[depth:]
    places = np.ravel_multi_index(tuple(_from_the_start(coordinates.reshape(-1, depth), indexed).T), indexed)
    rows = net.gather(net.reshape(node.x, node.x.shape, (prod(indexed), *rest)), 1 + len(rest), 0, places)
    return net.reshape(rows, (len(places), *rest), node.y.shape)


@rule("Pad")
def padded(net: Builder, node: Node) -> Bottom:
    before, after = margins(node)
    x: Bottom = node.x
    for axis, size in enumerate(node.x.shape):  # a negative margin cuts
        x = cut(net, x, axis, size, max(-before[axis], 0), size + min(after[axis], 0))
    before, after = ([max(margin, 0) for margin in ends] for ends in (before, after))
    return pad(net, x, before, after, node.get("mode", "constant"), fill_of(node))


@rule("DepthToSpace", "SpaceToDepth")
def rearranged_blocks(net: Builder, node: Node) -> Bottom:
    block, is_depth_first = node.get("blocksize"), node.get("mode", "DCR") == "DCR"
    split: Shape
    if node.op == "SpaceToDepth":
        batch, channels, height, width = node.x.shape[:2] + node.y.shape[2:]
        split = batch, channels, height, block, width, block
        order = (0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4)
    else:
        batch, channels, height, width = node.y.shape[:2] + node.x.shape[2:]
        depth = (block, block, channels) if is_depth_first else (channels, block, block)
        split = batch, *depth, height, width
        order = (0, 3, 4, 1, 5, 2) if is_depth_first else (0, 1, 4, 2, 5, 3)
    moved = net.permute(net.reshape(node.x, node.x.shape, split), order)
    return net.reshape(moved, tuple(split[axis] for axis in order), node.y.shape)
