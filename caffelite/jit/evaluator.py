"""Computing Sizes for a new shape, in one native call.

The expressions are data for one small native loop. So a new plan compiles nothing, and a new shape costs a few
nanoseconds for each of the plan's expressions.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count

from caffelite.ir.expressions import Operation, needed_for
from caffelite.ir.sizes import Size, settled
from caffelite.jit.compiler import function_address
from caffelite.jit.control import Var, loop, when
from caffelite.jit.ir import trace
from caffelite.jit.scalars import Int, Pointer
from caffelite.jit.target import Target, available_targets
from caffelite.jit.words import Words

Variables = tuple[int, ...]
"""The values of a Scope's variables."""

_GUARD = len(Operation)
_INSTRUCTION = 4  # words: the operation, and the places of its result and of its two operands
_STALE = "a size has outlived its trace: a layer that keeps one anywhere but on itself must keep int(size)"


class Evaluator:
    """The values of some ints and Sizes. It never changes, so any number of threads may call it."""

    def __init__(self, sizes: Sequence[int], guards: Sequence[Size] = ()) -> None:
        """The memory that it works in holds the results, constants, computed Sizes, a flag, and the variables."""
        if not guards and Size not in map(type, sizes):
            self._template, self._code = array("q", sizes), array("q")
            return
        varying = {place: settled(size) for place, size in enumerate(sizes) if type(size) is Size}
        nodes = needed_for([*varying.values(), *guards])
        if any(node.scope is not nodes[0].scope for node in nodes):
            raise RuntimeError(_STALE)
        variables = nodes[0].scope.variables if nodes else []
        self._variables = len(variables)
        computed = [node for node in nodes if node.operation is not Operation.VARIABLE]
        operands = [0, *varying.values(), *(x for node in computed for x in node.operands)]
        free = count(len(sizes))
        constants = {constant: next(free) for constant in {x for x in operands if type(x) is int}}
        homes = {node.number: next(free) for node in computed}
        self._flag = next(free)
        homes |= {variable.number: next(free) for variable in variables}

        def place(size: int) -> int:
            return homes[size.number] if type(size) is Size else constants[size]

        code = [(node.operation, place(node), *map(place, node.operands)) for node in computed]
        code += [(_GUARD, self._flag, place(guard), self._flag) for guard in guards]
        code += [(Operation.ADD, result, place(size), place(0)) for result, size in varying.items()]
        results = [0 if type(size) is Size else size for size in sizes]
        self._template = array("q", [*results, *constants, *[0] * len(computed), 1])
        self._code = array("q", [word for instruction in code for word in instruction])

    def __call__(self, variables: Variables) -> "array[int] | None":
        """An array that begins with the values, or None if a guard fails or a number overflows. Do not write to it."""
        if not self._code:
            return self._template
        if len(variables) < self._variables:
            raise RuntimeError(_STALE)
        memory = self._template + array("q", variables)
        _interpreter()(*self._code.buffer_info(), memory.buffer_info()[0], self._flag)
        return memory if memory[self._flag] else None


def _interpret(code: Words, length: Int, memory: Words, flag: Int) -> None:
    for at in loop(0, length, _INSTRUCTION):
        operation, result, a, b = code[at], code[at + 1], memory[code[at + 2]], memory[code[at + 3]]
        value = Var(a + b)
        cases = {
            Operation.SUBTRACT: a - b,
            Operation.MULTIPLY: a * b,
            Operation.SMALLER: (a < b).select(a, b),
            Operation.LARGER: (a < b).select(b, a),
            Operation.BELOW: (a < b).select(Int.of(1), Int.of(0)),
            _GUARD: a.equals(0).select(a, b),
        }
        for kind, outcome in cases.items():
            value.value = operation.equals(kind).select(outcome, value.value)
        with when(operation.equals(Operation.DIVIDE)):
            value.value = _floor_divide(a, b)
        memory[result] = value.value
        with when(operation.equals(Operation.MULTIPLY) & a.overflows_times(b)):
            memory[flag] = 0


def _floor_divide(a: Int, b: Int) -> Int:
    a, b = (b < 0).select(0 - a, a), (b < 0).select(0 - b, b)
    divisor = b.equals(0).select(Int.of(1), b)
    quotient = (a < 0).select(-1 - a, a) // divisor
    return b.equals(0).select(b, (a < 0).select(-1 - quotient, quotient))


@cache
def _interpreter() -> Callable[[int, int, int, int], None]:
    def assembly(name: str, target: Target) -> str:
        arguments = Words(Pointer("%code")), Int("%length"), Words(Pointer("%memory")), Int("%flag")
        return trace(
            name, ["ptr %code", "i64 %length", "ptr %memory", "i64 %flag"], lambda: _interpret(*arguments), target
        )

    address = function_address(__name__, __name__, assembly, available_targets()[0])
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)(address)
