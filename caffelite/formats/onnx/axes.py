"""Which axes of a net's inputs can be dynamic: those for which a trace with a variable holds at every valid size."""

from collections.abc import Iterator, Mapping
from itertools import count, product
from math import gcd
from typing import Any

import numpy as np

from caffelite.engine import Shape
from caffelite.errors import ShapeError, blaming
from caffelite.formats.onnx.tracing import DEPENDS_ON_SIZE, Symbols, Trace, resized
from caffelite.ir.expressions import ON_INTS, Operation
from caffelite.ir.sizes import Size, hint, is_symbolic
from caffelite.net import Net

_BATCH = 7
"""The batch to trace at, which few numbers of channels equal by chance."""
_GROWTHS = 512, 128
"""What is added to a height to trace it: enough that no map shrinks to one cell, or else less, for huge images."""
_FAULTS = ValueError, TypeError, AttributeError, AssertionError
"""A ShapeError, or what a layer raises that was written for one size or for plain ints."""


def generalize(net: Net, *, dynamic: bool) -> tuple[Trace, dict[str, str]]:
    """A lowered trace with a variable for each dynamic axis, and why each other of batch, height and width is fixed."""
    trace, static = Trace(net, {}).lower(), {}
    for word, choices in _choices(trace.shapes).items() if dynamic else ():
        for choice, growth in product(choices, _GROWTHS):
            try:
                trace = _widened(trace, {**trace.symbols, **choice}, growth)
            except _FAULTS as error:
                static[word] = str(error)
            else:
                static.pop(word, None)
                break
    return trace, static


def other_shapes(trace: Trace) -> dict[str, Shape]:
    """Valid input shapes that differ from the net's on every dynamic axis. Odd sizes come first, to show roundings."""
    candidates = (_grown(trace.shapes, trace.symbols, 3, growth, 64) for growth in (37, 64))
    return next((shapes for shapes in candidates if _takes(trace.net, shapes)), trace.hints)


def _choices(shapes: Mapping[str, Shape]) -> dict[str, list[Symbols]]:
    """The ways for batch, height and width to vary: in each input by itself, or else in all together."""
    images = [name for name, shape in shapes.items() if len(shape) == 4 and shape[2:] != (1, 1)]
    batched = [name for name, shape in shapes.items() if shape]
    choices: dict[str, list[Symbols]] = {}
    for word, axis, names in ("batch", 0, batched), ("height", 2, images), ("width", 3, images):
        if names:
            together = {(name, axis): word for name in names if shapes[name][axis] == shapes[names[0]][axis]}
            apart = {(name, axis): f"{name}_{word}" for name in names} | {(names[0], axis): word}
            choices[word] = [together] if apart == together else [apart, together]
    return choices


def _grown(shapes: Mapping[str, Shape], symbols: Symbols, batch: int, growth: int, step: int) -> dict[str, Shape]:
    """The shapes with a new size for each symbol: a batch of `batch` or more, or a side `growth` or more longer."""
    batches, growths = count(batch, 4), count(growth, step)
    sizes: dict[str, int] = {}
    for (name, axis), symbol in symbols.items():
        if symbol not in sizes:
            own = shapes[name][axis]
            sizes[symbol] = own + next(growths) if axis else next(size for size in batches if size != own)
    return resized(shapes, symbols, sizes)


def _widened(trace: Trace, symbols: Symbols, growth: int) -> Trace:
    """The net traced with these variables. Raises a ShapeError if no one model can serve all their values."""
    hints = _grown(trace.shapes, symbols, _BATCH, growth, growth // 2)
    Trace(trace.net, {}, hints)  # so that a refusal speaks of plain sizes
    wider = Trace(trace.net, symbols, hints).lower()
    if wider.convolutions() != trace.convolutions():
        raise ShapeError("a convolution's kernel is larger than its input")

    # A model cannot be traced again, so the net itself must refuse the sizes at which a guard fails.
    for symbol in wider.variables:
        for place, size in _counterexamples(wider, symbol):
            if _takes(trace.net, resized(hints, symbols, {symbol: size})):
                with blaming(place):
                    raise ShapeError(DEPENDS_ON_SIZE)
    return wider


def _counterexamples(trace: Trace, symbol: str) -> Iterator[tuple[str, int]]:
    """For each guard that is the first to fail as this axis varies: its layer, and sizes at which it does.

    They are the nearest to the traced size, and the one that the strides of later layers are likeliest to allow.
    Guards against special cases do not count, since the general graph serves those too. Such a case is an axis of
    length 1, or a size that happens to equal another.
    """
    variable = trace.variables[symbol]
    sizes = np.arange(2, 4 * max(hint(variable), 256))
    known = {id(variable): sizes.astype(object)}  # the other variables keep their hints

    def values(size: int) -> Any:
        if id(size) not in known and isinstance(size, Size) and size.operands:
            known[id(size)] = np.frompyfunc(ON_INTS[size.operation], 2, 1)(*map(values, size.operands))
        return known.get(id(size), hint(size))

    untried = np.ones(len(sizes), bool)
    for site, guards in trace.guards.items():
        for length in (n for x in (*trace.bottoms[site], *trace.tops[site]) for n in x.shape if is_symbolic(n)):
            untried &= values(length) > 1
        for guard in guards:
            fails = untried & (values(guard) == 0)
            failures = sizes[fails] - hint(variable)
            untried &= ~fails
            if len(failures) and (guard.operation is Operation.BELOW or np.ptp(failures) >= len(failures)):
                steps = sorted(failures.tolist(), key=abs)
                for step in {steps[0], max(steps, key=lambda step: gcd(step, 128))}:
                    yield site.place, hint(variable) + step


def _takes(net: Net, shapes: Mapping[str, Shape]) -> bool:
    """Whether the net works on inputs of these shapes."""
    try:
        Trace(net, {}, shapes)
    except _FAULTS:
        return False
    return True
