"""What depends only on weights and constants, kept for as long as those stay the same."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from caffelite.engine.memory import Value
from caffelite.ir.tensor import Tensor, topological

V = TypeVar("V")


@dataclass(slots=True, weakref_slot=True)
class _Entry:
    made: tuple[Any, list[int] | None] = None, None
    """A tensor's latest value, with the serials of the weights that it was made from. Threads replace both at once."""


_entries = weakref.WeakValueDictionary[tuple[Hashable, Tensor], _Entry]()
"""Tensors are interned, so plans for other shapes, replays and nets that share weights all find the same entries."""


class Prepared(ABC, Generic[V]):
    """The values of some steady tensors. A back end says how to compute them."""

    def __init__(self, tensors: Sequence[Tensor], numbers: Mapping[Tensor, int], place: Hashable) -> None:
        """`numbers` says where each source is among a run's values. Plans in the same `place` can share values."""
        self._entries = {x: _entries.setdefault((place, x), _Entry()) for x in tensors}
        self._needs = {x: [numbers[y] for y in topological([x]) if y in numbers] for x in tensors}

    def bring_up_to_date(self, sources: Sequence[Value]) -> dict[Tensor, V]:
        """Each tensor's value for these sources. Only what their changes have outdated is computed."""
        serials = {x: [sources[number].serial for number in needs] for x, needs in self._needs.items()}
        values = {x: self._take(x, now) for x, now in serials.items()}
        if outdated := [x for x, value in values.items() if value is None]:
            again = any(self._entries[x].made[1] is not None for x in outdated)
            values |= self._compute(outdated, sources, again)
            for x in outdated:
                self._entries[x].made = values[x], serials[x]
        return values

    def _take(self, x: Tensor, serials: list[int]) -> Any:
        """The value that was made from these weights, or None. Any other is dropped, to make room for the next."""
        entry = self._entries[x]
        value, then = entry.made
        if then == serials:
            return value
        entry.made = None, then
        return None

    @abstractmethod
    def _compute(self, tensors: Sequence[Tensor], sources: Sequence[Value], again: bool) -> Mapping[Tensor, V]:
        """`again` is whether any has had a value before. What has changed once is likely to change again."""
