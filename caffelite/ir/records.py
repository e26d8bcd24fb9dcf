"""Frozen dataclasses for ops and for kernels' arguments, which are too many to compile six methods for each."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """`dataclass(frozen=True)`, but quicker to import and to construct. Only the type checker forbids assignment."""
    for name, method in ("__eq__", _equal), ("__hash__", _hash), ("__repr__", _text):
        setattr(cls, name, method)
    return dataclass(cls, eq=False, repr=False)


def _equal(self: Any, other: Any) -> bool:
    return type(self) is type(other) and vars(self) == vars(other)


def _hash(self: Any) -> int:
    return hash((*vars(self).values(),))


def _text(self: Any) -> str:
    shown = [f"{field.name}={getattr(self, field.name)!r}" for field in fields(self) if field.repr]
    return f"{type(self).__qualname__}({', '.join(shown)})"
