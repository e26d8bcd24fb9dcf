"""Which axes of a pass's blobs vary, as far as the shapes that it has met can tell."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from caffelite.engine.blob import Blob
from caffelite.ir.expressions import Scope, needed_for
from caffelite.ir.tensor import Shape


class _Axis(NamedTuple):
    size: int
    """The latest."""
    kind: Hashable
    """Axes of one kind have been equal in all shapes so far, and so share a variable."""
    varies: bool = False
    pinned: bool = False
    """Whether a layer needs it as a plain int, so that a variable would only slow it down."""


class Variation:
    """It never changes, so a trace that fails leaves no mark."""

    def __init__(self, axes: Mapping[Blob, tuple[_Axis, ...]] = {}) -> None:
        self._axes = axes

    def after(self, blobs: Iterable[Blob] | None = None) -> Variation:
        """With the present shapes of these blobs, or of those that it knows. It forgets all others."""
        kinds: dict[Hashable, int] = {}

        def observed(blob: Blob) -> tuple[_Axis, ...]:
            shape, known = blob.shape, self._axes.get(blob, ())
            if len(known) != len(shape):  # counted from the end, the axes of images and of their masks line up
                new = [(("new", n and n - len(shape)), size) for n, size in enumerate(shape)]
                return tuple([_Axis(size, kinds.setdefault((kind, size), len(kinds))) for kind, size in new])
            changed = [axis.size != size for axis, size in zip(known, shape, strict=True)]
            changed[2:] = [any(changed[2:])] * len(changed[2:])  # where the height varies, the width soon will
            return tuple(
                _Axis(size, kinds.setdefault((axis.kind, size), len(kinds)), axis.varies or change, axis.pinned)
                for axis, size, change in zip(known, shape, changed, strict=True)
            )

        return Variation({blob: observed(blob) for blob in (self._axes if blobs is None else blobs)})

    def pinning(self, symbols: Symbols, *, everything: bool = False) -> Variation:
        """Without variables for the axes that a trace has pinned, or for any that it had."""
        needed = {id(size) for size in needed_for(symbols.scope.pinned)}
        kinds = {kind for kind, variable in symbols.variables.items() if everything or id(variable) in needed}
        return Variation(
            {
                blob: tuple(axis._replace(pinned=True) if axis.kind in kinds else axis for axis in axes)
                for blob, axes in self._axes.items()
            }
        )

    def symbols(self) -> Symbols:
        return Symbols(self._axes)


class Symbols:
    """The blobs' present shapes for one trace, with a variable in place of each size that varies."""

    def __init__(self, axes: Mapping[Blob, tuple[_Axis, ...]] = {}) -> None:
        self.scope = Scope()
        self.variables: dict[Hashable, int] = {}
        self.places: list[tuple[Blob, int]] = []
        """For each variable, a blob and an axis that have its value."""
        self._shapes: dict[Blob, Shape] = {}
        for blob, its in axes.items():
            if any(axis.varies for axis in its):
                self._shapes[blob] = tuple([self._size(blob, number, axis) for number, axis in enumerate(its)])

    def shape(self, blob: Blob) -> Shape:
        return self._shapes.get(blob, blob.shape)

    def _size(self, blob: Blob, number: int, axis: _Axis) -> int:
        if not axis.varies or axis.pinned or axis.size < 2:
            return axis.size
        if axis.kind not in self.variables:
            self.variables[axis.kind] = self.scope.variable(axis.size)
            self.places.append((blob, number))
        return self.variables[axis.kind]
