"""The narrow types that numbers can be stored in."""

from typing import NamedTuple


class Element(NamedTuple):
    name: str
    size: int
    """In bytes."""
    limits: tuple[int, int] | None = None
    """The least and the greatest value, if it is an integer."""
    bias: int = 0
    """What is added to an integer in memory."""


BF16 = Element("bf16", 2)
F16 = Element("f16", 2)
UINT8 = Element("uint8", 1, (0, 255))
INT8 = Element("int8", 1, (-128, 127))
INT16 = Element("int16", 2, (-32768, 32767))
BIASED8 = Element("biased8", 1, (-128, 127), bias=128)
"""A signed byte that is unsigned in memory, as the instructions for 8-bit products want one of their sides."""
ELEMENTS = BF16, F16, UINT8, INT8, INT16, BIASED8
