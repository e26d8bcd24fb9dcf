"""Functions that are called around each layer of a pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from caffelite.engine import Action

Hook = Callable[[int], object]
"""Takes the layer's number."""


@dataclass(frozen=True, eq=False)
class Hooks:
    """Those of one direction. A pass that has any is cut at every layer, so that nothing is fused across them."""

    before: tuple[Hook, ...] = ()
    after: tuple[Hook, ...] = ()

    def __add__(self, other: Hooks) -> Hooks:
        return Hooks(self.before + other.before, self.after + other.after)

    def around(self, number: int, actions: Iterable[Action]) -> list[Action]:
        if self is NO_HOOKS:
            return [*actions]
        before, after = ([partial(_call, hook, number) for hook in hooks] for hooks in (self.before, self.after))
        return [*before, *actions, *after]


NO_HOOKS = Hooks()


def _call(hook: Hook, number: int) -> None:
    hook(number)
