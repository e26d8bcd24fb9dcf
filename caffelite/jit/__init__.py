"""Python functions traced to vector code, compiled by LLVM and run on all cores. Nothing here knows of neural nets."""

from caffelite.jit.control import Span, Var, grid, in_order, loop, set_bits, sweep, when
from caffelite.jit.evaluator import Evaluator, Variables
from caffelite.jit.launch import Launch, Task, either, runtime
from caffelite.jit.routine import Routine
from caffelite.jit.scalars import Bool, Index, Int, Pointer, least, unravel
from caffelite.jit.simd import (
    Bits,
    Mask,
    Real,
    Vec,
    across_lanes,
    fma,
    lane_count,
    maximum,
    minimum,
    transposed,
)
from caffelite.jit.target import Target, available_targets, current_target, using
from caffelite.jit.threads import team
from caffelite.jit.views import Address, Bundle, Lanes, View, vectors
from caffelite.jit.words import Words

__all__ = [
    "Address", "Bits", "Bool", "Bundle", "Evaluator", "Index", "Int", "Lanes", "Launch", "Mask", "Pointer", "Real",
    "Routine", "Span", "Target", "Task", "Var", "Variables", "Vec", "View", "Words", "across_lanes",
    "available_targets", "current_target", "either", "fma", "grid", "in_order", "lane_count", "least", "loop",
    "maximum", "minimum", "runtime", "set_bits", "sweep", "team", "transposed", "unravel",
    "using", "vectors", "when",
]  # fmt: skip
