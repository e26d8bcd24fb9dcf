"""Tracing a pass: what it reads from blobs, and what it writes to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from caffelite.engine.blob import Blob, checked_shape
from caffelite.engine.memory import Array
from caffelite.engine.storage import Storage
from caffelite.errors import ShapeError, blaming
from caffelite.ir.autodiff import StatedGradient
from caffelite.ir.dtypes import F32
from caffelite.ir.ops.leaves import Source
from caffelite.ir.ops.pointwise import Reloaded
from caffelite.ir.tensor import Shape, Tensor, channels_last, plain


class Role(Enum):
    """What a written value is for, which decides when it is computed."""

    RESULT = auto()
    """Stored by every pass."""
    DATA = auto()
    """Like a DIFF, computed when it is read. Who reads several probably wants all of that role."""
    DIFF = auto()
    HIDDEN = auto()
    """Computed when another pass needs it."""


class Write(NamedTuple):
    tensor: Tensor
    role: Role
    channels_last: bool


class Check(NamedTuple):
    tensor: Tensor
    inspect: Callable[..., None]
    sizes: Shape
    place: str


def _lies_channels_last(blob: Blob, shape: Shape) -> bool:
    """It does where the blob allows it, and that is not the plain order anyway."""
    differs = len(shape) > 3 and shape[1] > 1 and prod(shape[2:]) > 1
    return differs and blob.channels_last and blob.data_storage.dtype == F32


class Graph:
    """Blobs are variables here, and tensors their values: a read gives what was last written, as in Caffe."""

    def __init__(self, present_shape: Callable[[Blob], Shape] = lambda blob: blob.shape) -> None:
        """`present_shape` may put Sizes into a blob's shape."""
        self._present_shape = present_shape
        self.sources: dict[int, Storage] = {}
        """The storages that it reads, by their serials."""
        self.writes: dict[Storage, Write] = {}
        self.shapes: dict[Blob, Shape] = {}
        """The shapes that the pass gives to blobs."""
        self.assumed: dict[Blob, Shape] = {}
        """The present shapes that the trace depends on."""
        self.touched: dict[Blob, int] = {}
        """The `wiring` of each blob that it reads or writes."""
        self.checks: list[Check] = []
        self.deliveries: list[tuple[Tensor, Callable[[Array], None]]] = []
        self.learning: set[Storage] = set()
        self.expendable: set[Storage] = set()
        """See `save_memory` for both."""
        self.parts: list[tuple[str, list[Tensor]]] = []
        """The name of each part of the trace, with what it wrote."""
        self._place = ""
        self._before_cut: set[Storage] = set()
        """The storages that were last written before the latest `cut`."""
        self.differentiating = False

    @contextmanager
    def part(self, name: str, place: str) -> Iterator[None]:
        """Trace one layer or the like. Layers reach the graph through `current_graph`, and errors name the place."""
        token, self._place = _current.set(self), place
        self.parts.append((name, []))
        try:
            with blaming(place):
                yield
        finally:
            _current.reset(token)

    @contextmanager
    def for_gradients(self) -> Iterator[None]:
        """While a layer is traced only for its gradient, ignore its writes and checks."""
        self.differentiating = True
        try:
            yield
        finally:
            self.differentiating = False

    def cut(self) -> None:
        """Round all that follows as if a new pass began here."""
        self._before_cut = set(self.writes)

    def shape(self, blob: Blob) -> Shape:
        if blob in self.shapes:
            return self.shapes[blob]
        return self.assumed.setdefault(blob, self._present_shape(blob))

    def reshape(self, blob: Blob, shape: Shape) -> None:
        self.shapes[blob] = checked_shape(shape)

    def read(self, blob: Blob, *, learned: bool = False) -> Tensor:
        """A blob's data. What depends only on `learned` blobs is computed when they change, not in every pass."""
        return self._read(blob, blob.data_storage, tuple(self.shape(blob)), learned)

    def read_diff(self, blob: Blob, shape: Shape | None = None) -> Tensor:
        return self._read(blob, blob.diff_storage, tuple(self.shape(blob)) if shape is None else shape, learned=False)

    def write(self, blob: Blob, tensor: Tensor, role: Role = Role.RESULT) -> None:
        if not self.differentiating:
            self.reshape(blob, tensor.shape)
            self._write(blob, blob.data_storage, tensor, role)

    def write_diff(self, blob: Blob, tensor: Tensor, role: Role = Role.DIFF) -> None:
        self._write(blob, blob.diff_storage, tensor, role)

    def check(self, tensor: Tensor, inspect: Callable[..., None], *sizes: int) -> None:
        """After the pass, call `inspect` with these sizes as plain ints and then the tensor's value.

        If it raises, no blob changes.
        """
        if not self.differentiating:
            self.checks.append(Check(tensor, inspect, sizes, self._place))

    def deliver(self, tensor: Tensor, receive: Callable[[Array], None]) -> None:
        """Hand `receive` the tensor's flat value to read, as soon as it is computed and after earlier deliveries."""
        self.deliveries.append((tensor, receive))

    def save_memory(self, learning: Iterable[Storage], expendable: Iterable[Storage]) -> None:
        """Make this a pass that keeps nothing for the case that it fails. Its pending blobs move on before it runs.

        The `learning` weights change between runs, so what is derived from them is not kept.
        The pass may write over what it reads from the `expendable` storages. It must write to each that it reads,
        and store every result that depends on one.
        """
        self.learning.update(learning)
        self.expendable.update(expendable)

    def _read(self, blob: Blob, storage: Storage, shape: Shape, learned: bool) -> Tensor:
        self.touched[blob] = blob.wiring
        order = channels_last(len(shape)) if _lies_channels_last(blob, shape) else plain(len(shape))
        if storage in self.writes:
            written = self.writes[storage].tensor
            if written.count != prod(shape):
                raise ShapeError(f"a blob of shape {shape} shares its elements with one of shape {written.shape}")
            written = written.reshape(*shape)
            return Reloaded(order=order, learned=learned)(written) if storage in self._before_cut else written
        self.sources[storage.serial] = storage
        return Source(shape, storage.serial, order, learned)()

    def _write(self, blob: Blob, storage: Storage, tensor: Tensor, role: Role) -> None:
        self.touched[blob] = blob.wiring
        self.writes[storage] = Write(tensor, role, _lies_channels_last(blob, tensor.shape))
        self._before_cut.discard(storage)
        self.parts[-1][1].append(tensor)


_current: ContextVar[Graph] = ContextVar("graph")


def current_graph() -> Graph:
    return _current.get()


def with_gradient(y: Tensor, xs: Sequence[Tensor], rule: Callable[[Tensor, Tensor], Sequence[Tensor | None]]) -> Tensor:
    """y, with `rule(y, dy)` giving the gradients of the xs: for where the chain rule is slower, or loses digits."""
    return StatedGradient(rule)(y, *xs) if current_graph().differentiating else y


def without_gradient(y: Tensor) -> Tensor:
    """y, as a value through which no gradient flows."""
    return with_gradient(y, [], lambda y, dy: [])
