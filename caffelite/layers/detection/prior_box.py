"""The boxes that SSD's predictions are relative to."""

from itertools import product
from math import inf, sqrt

from caffelite.engine import Tensor, concatenate, constant, maximum, minimum, positions, where
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import PriorBoxParameter

Pair = tuple[float, float]
"""Across, then down."""


class PriorBox(OpLayer, type="PriorBox", bottoms=2, tops=1):
    """Boxes around each cell of the first bottom, as fractions of the second one's size, and their variances.

    The top is 1 x 2 x (4 * boxes), and depends on shapes alone.
    """

    param: PriorBoxParameter
    labels = (0, 1)

    def value(self, features: Tensor, image: Tensor) -> Tensor:
        param, cells = self.param, image_shape(features.shape)[2:]
        # The last axis has the left, top, right and bottom edge of each of a cell's boxes.
        edges = list(product(box_sizes(param), centre_offsets(param), (-1, 1), (0, 1)))
        is_down = constant([axis for *_, axis in edges])
        offset = constant([offset[axis] for _, offset, _, axis in edges])
        reach = constant([side * size[axis] / 2 for size, _, side, axis in edges])

        def by_edge(across: float, down: float) -> Tensor:
            return where(is_down, constant(down), constant(across))

        *_, height, width = image_shape(image.shape)
        extent = by_edge(*across_and_down(param, "img_size", "img_w", "img_h") or (width, height))
        given_step = across_and_down(param, "step", "step_w", "step_h")
        step = by_edge(*given_step) if given_step else extent / by_edge(*cells[::-1])
        cell = where(is_down, positions((*cells, 1), 0), positions((*cells, 1), 1))
        corners = ((cell + offset) * step + reach) / extent
        if param.clip:
            corners = minimum(maximum(corners, 0), 1)
        spreads = constant(variances(param) * (len(edges) // 4)).broadcast(corners.shape)
        return concatenate([row.reshape(1, 1, row.count) for row in (corners, spreads)], axis=1)


def variances(param: PriorBoxParameter) -> list[float]:
    """One for each edge of a box."""
    given = list(param.variance) or [0.1]
    if len(given) not in (1, 4) or min(given) <= 0:
        raise DefinitionError("give one variance or four, all positive")
    return given * (4 // len(given))


def across_and_down(param: PriorBoxParameter, both: str, across: str, down: str) -> Pair | None:
    given = {field.name: value for field, value in param.ListFields() if field.name in (both, across, down)}
    if set(given) not in (set(), {both}, {across, down}) or not all(value > 0 for value in given.values()):
        raise DefinitionError(f"give either {both}, or {down} and {across}, and only positive values")
    return (given.get(both) or given[across], given.get(both) or given[down]) if given else None


def centre_offsets(param: PriorBoxParameter) -> list[Pair]:
    if len(param.offset_w) != len(param.offset_h) or (param.offset_w and param.HasField("offset")):
        raise DefinitionError("give either offset, or as many offset_h as offset_w")
    return list(zip(param.offset_w, param.offset_h, strict=True)) or [(param.offset, param.offset)]


def box_sizes(param: PriorBoxParameter) -> list[Pair]:
    if not all(
        0 < n < inf for n in (*param.min_size, *param.max_size, *param.aspect_ratio, *param.width, *param.height)
    ):
        raise DefinitionError("sizes and aspect ratios must be positive and finite")
    if param.width or param.height:
        if len(param.width) != len(param.height) or param.min_size or param.max_size or param.aspect_ratio:
            raise DefinitionError("give as many widths as heights, and no min_size, max_size or aspect_ratio with them")
        return list(zip(param.width, param.height, strict=True))
    if not param.min_size or len(param.max_size) not in (0, len(param.min_size)):
        raise DefinitionError("give a min_size, and either no max_size or one for each min_size")
    ratios = [1.0]
    for ratio in param.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if param.flip else [ratio]
    rounded = float if param.fractional_sizes else int
    sizes: list[Pair] = []
    for number, side in enumerate(map(rounded, param.min_size)):
        squares = [side, *(sqrt(side * rounded(large)) for large in param.max_size[number : number + 1])]
        sizes += [(square, square) for square in squares] + [(side * sqrt(r), side / sqrt(r)) for r in ratios[1:]]
    return sizes
