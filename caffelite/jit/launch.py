"""A kernel together with its arguments.

A kernel is a Python function `kernel(task, *arguments)` that does one of a launch's independent tasks. Its arguments
are any nesting of tuples and Bundles. An Address, a Size or a `runtime` int in them is passed when the kernel runs.
All else is fixed in its code, and with the kernel's name makes the signature by which that code is cached.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, cast

from caffelite.ir.sizes import Size, is_symbolic, settled
from caffelite.jit.ir import trace
from caffelite.jit.scalars import Int, Pointer
from caffelite.jit.target import Target
from caffelite.jit.views import Address, Bundle
from caffelite.jit.words import Words, pointer_to

Locator = Callable[[Hashable], tuple[int, int]]
"""Gives a buffer's place: which of a run's base addresses it is relative to, and how many bytes beyond that."""


class _Runtime(int):
    pass


def runtime(number: int) -> int:
    """An argument that the kernel is not specialised on. It receives an Int."""
    if type(number) is Size and type(number := settled(number)) is Size:
        return number
    return _Runtime(number)


_PASSED = {_Runtime: "?", Size: "?", Address: "@"}
"""The types of the arguments that are passed at run time, each with its mark in a signature."""


class Task(NamedTuple):
    number: Int
    scratch: Pointer
    """Memory that belongs to the running thread, aligned to a cache line."""


@dataclass
class Launch:
    kernel: Callable[..., None]
    tasks: int
    arguments: tuple[Any, ...]
    scratch: int = 0
    """How many of the target's floats each thread needs."""
    otherwise: Launch | None = None
    """What has the tasks at the sizes at which this has none. It uses the same buffers."""

    def __post_init__(self) -> None:
        self._passed: list[int | Address] = []
        self.signature = f"{self.kernel.__module__}.{self.kernel.__name__}({_describe(self.arguments, self._passed)})"
        self.buffers = [leaf.buffer for leaf in self._passed if type(leaf) is Address]
        """That of each Address."""

    @property
    def variants(self) -> list[Launch]:
        return [self, *self.otherwise.variants] if self.otherwise else [self]

    def on(self, buffers: Sequence[Hashable]) -> Launch:
        """The same launch on these buffers, if its own are numbers among them."""
        moved = object.__new__(Launch)
        vars(moved).update(vars(self), buffers=[buffers[cast(int, number)] for number in self.buffers])
        moved.otherwise = self.otherwise and self.otherwise.on(buffers)
        return moved

    def words(self, locate: Locator, target: Target) -> list[int]:
        """The run-time arguments, as the kernel reads them."""
        words: list[int] = []
        places = map(locate, self.buffers)
        for leaf in self._passed:
            if isinstance(leaf, Address):
                base, offset = next(places)
                words += base, offset + leaf.offset * target.stored(leaf.dtype).itemsize
            else:
                words.append(leaf)
        return words

    def assembly(self, name: str, target: Target) -> str:
        words, bases, position = Words(Pointer("%words")), Words(Pointer("%bases")), count()

        def receive(leaf: int | Address) -> object:
            word = words.constant(next(position))
            if not isinstance(leaf, Address):
                return word
            return pointer_to(bases.constant(word)).advanced(words.constant(next(position)), "i8")

        def body() -> None:
            self.kernel(Task(Int("%task"), Pointer("%scratch")), *_replace(self.arguments, receive))

        return trace(name, ["ptr %words", "ptr %bases", "i64 %task", "ptr %scratch"], body, target)


def either(condition: int, yes: Callable[[], Launch], no: Callable[[], Launch]) -> Launch:
    """One of two launches, by a condition that is 1 or 0. If that is a Size, both are compiled and each run picks."""
    if not is_symbolic(condition):
        return yes() if condition else no()
    first, second = yes(), no()
    for launch, chosen in (first, condition), (second, 1 - condition):
        for variant in launch.variants:
            variant.tasks *= chosen
    first.variants[-1].otherwise = second
    return first


def _describe(arguments: Iterable[Any], passed: list[int | Address]) -> str:
    """What is fixed in the arguments, as text. The rest is added to `passed`, in the order of `_replace`."""
    texts = []
    for argument in arguments:
        kind = type(argument)
        if kind in _PASSED:
            passed.append(argument)
            texts.append(_PASSED[kind])
        elif kind is tuple:
            texts.append(f"({_describe(argument, passed)})")
        elif isinstance(argument, Bundle):
            texts.append(f"{kind.__name__}({_describe(vars(argument).values(), passed)})")
        else:
            texts.append(repr(argument))
    return ",".join(texts)


def _replace(argument: Any, leaf: Callable[[int | Address], object]) -> Any:
    """The argument with `leaf` applied to each of its run-time parts, in a fixed order."""
    kind = type(argument)
    if kind in _PASSED:
        return leaf(argument)
    if kind is tuple:
        return tuple([_replace(item, leaf) for item in argument])
    if isinstance(argument, Bundle):
        return kind(*[_replace(field, leaf) for field in vars(argument).values()])
    return argument
