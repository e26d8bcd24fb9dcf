"""The types that numbers are stored in.

A pass computes in one dtype, F32 or F64, which its blobs' storages have too. A tensor's dtype says only how it is
stored: as FLOAT, which is whichever of those two the pass has, or in a narrow type, which a load widens and a store
rounds to. So one graph serves both precisions.
"""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    itemsize: int
    """In bytes. FLOAT has none of its own."""
    limits: tuple[int, int] | None = None
    """The least and the greatest value, if it is an integer."""
    bias: int = 0
    """What is added to an integer in memory."""
    typestr: str = ""
    """NumPy's name for it, if blobs can have it."""

    def __repr__(self) -> str:
        return self.name


FLOAT = DType("float", 0)
F64 = DType("f64", 8, typestr="=f8")
F32 = DType("f32", 4, typestr="=f4")
BF16 = DType("bf16", 2)
F16 = DType("f16", 2)
UINT8 = DType("uint8", 1, (0, 255))
INT8 = DType("int8", 1, (-128, 127))
INT16 = DType("int16", 2, (-32768, 32767))
BIASED8 = DType("biased8", 1, (-128, 127), bias=128)
"""A signed byte that is unsigned in memory, as the instructions for 8-bit products want one of their sides."""
SKEWED8 = DType("skewed8", 1, (-32, 223), bias=32)
"""A byte with a zero point of 32, for values that are mostly positive, as those of a leaky ReLU or a swish are."""
NARROW_DTYPES = BF16, F16, UINT8, INT8, INT16, BIASED8, SKEWED8
