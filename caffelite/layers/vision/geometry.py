"""Reading a window's size, stride and padding from a layer's definition."""

from collections.abc import Sequence
from math import prod

from google.protobuf.message import Message

from caffelite.engine import Shape, Window
from caffelite.engine.blob import MOST_ELEMENTS
from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.sizes import larger


def per_axis(param: Message, field: str, rank: int, default: int | None = None) -> Sequence[int]:
    """A setting for each spatial axis: `field` once or once for each, its `_shape`, or its `_h` and `_w` forms."""
    stem, fields = field.removesuffix("_size"), param.DESCRIPTOR.fields_by_name
    pair = [name for name in (f"{stem}_h", f"{stem}_w") if name in fields]
    value = getattr(param, field)
    given = list(value) if fields[field].is_repeated else [value] * param.HasField(field)

    if (shape := f"{stem}_shape") in fields and param.HasField(shape):
        if given or any(map(param.HasField, pair)):
            raise DefinitionError(f"{shape} is in place of {field} and its other forms")
        field, given = shape, list(getattr(param, shape).dim)
        if not all(0 <= size < 2**32 for size in given):
            raise DefinitionError(f"{shape} {given} is out of range")
    if any(map(param.HasField, pair)):
        if given or rank != 2:
            raise DefinitionError(f"{' and '.join(pair)} are for two spatial axes, and in place of {field}")
        if default != 0 and not all(map(param.HasField, pair)):
            raise DefinitionError(f"{' and '.join(pair)} must be given together")
        given = [getattr(param, name) for name in pair]
    elif not given and default is None and rank:
        raise DefinitionError(f"{field} is missing")
    elif len(given) <= 1:
        given = (given or [default]) * rank
    elif len(given) != rank:
        raise DefinitionError(
            f"{field} must be given once, or once for each of {rank} spatial axes, not {len(given)} times"
        )
    if default != 0 and 0 in given:
        raise DefinitionError(f"{field} must not be 0")
    return given


def check_sweep(windows: Sequence[Window], steps: Shape, depth: int) -> None:
    """Kernels may pad an image of this depth to all that the windows pass over, so that too must fit into a blob."""
    swept = tuple(larger(w.reach(count), count * w.stride) for w, count in zip(windows, steps, strict=True))
    if depth * prod(swept) > MOST_ELEMENTS:
        raise ShapeError(
            f"the window's size, stride or pad is too large: it passes over {swept} cells of {depth} values, "
            f"and a blob holds at most {MOST_ELEMENTS:,}"
        )


def image_shape(shape: Shape) -> Shape:
    if len(shape) != 4:
        raise ShapeError(f"shape {shape} is not (batch, channels, height, width)")
    return shape
