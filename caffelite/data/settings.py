"""Checks of the numbers in the messages that describe augmentation."""

from collections.abc import Sequence
from math import inf, isfinite

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from caffelite.errors import DefinitionError, ShapeError


def check_range(param: Message, field: str, low: float, high: float) -> None:
    value = getattr(param, field)
    if not (low <= value <= high and isfinite(value)):
        allowed = f"a finite number of at least {low}" if high == inf else f"from {low} to {high}"
        raise DefinitionError(f"{field} must be {allowed}, not {value:g}")


def check_order(param: Message, lower: str, upper: str) -> None:
    low, high = getattr(param, lower), getattr(param, upper)
    if low > high:
        raise DefinitionError(f"{lower} is {low:g}, which is above {upper}, {high:g}")


def colour_of(values: Sequence[float], field: str, channels: int) -> NDArray[np.uint8]:
    """The nearest byte for each channel, from a field that has a number for each, one for all, or none for black."""
    if len(values) not in (0, 1, channels):
        raise ShapeError(f"{field} is given {len(values)} times, but the image has {channels} channel(s)")
    return np.resize(np.nan_to_num(np.rint(list(values) or [0])).clip(0, 255), channels).astype(np.uint8)
