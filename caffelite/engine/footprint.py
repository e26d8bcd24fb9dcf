"""What a traced program reads from blobs and writes to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from caffelite.engine.backend import Program, Receivers
from caffelite.engine.extents import ShapeTable
from caffelite.engine.graph import Graph, Role
from caffelite.engine.storage import Storage
from caffelite.ir.ops.leaves import Source
from caffelite.ir.sizes import hint
from caffelite.ir.tensor import Tensor, plain

_LARGE = 1 << 16
"""From this many elements on, it pays to write a result into memory that was in use until just now."""


class Input(NamedTuple):
    number: int
    """Its place among the program's sources."""
    storage: Storage
    shape: int
    channels_last: bool


class Output(NamedTuple):
    number: int
    """Its place among the program's results."""
    shape: int
    channels_last: bool
    role: Role
    large: bool


class Inspection(NamedTuple):
    shape: int
    inspect: Callable[..., None]
    sizes: int
    """The number of a shape that holds the sizes for `inspect`."""
    place: str


def results_of(graph: Graph) -> list[Tensor]:
    """What a program must be able to compute: first what goes to Python, and then what goes to blobs."""
    shown = [check.tensor for check in graph.checks] + [tensor for tensor, _ in graph.deliveries]
    return shown + [write.tensor for write in graph.writes.values()]


def _is_large(tensor: Tensor) -> bool:
    return hint(tensor.count) >= _LARGE


def expendable_in(graph: Graph) -> set[int]:
    """The serials of the storages whose memory a run may use for its results."""
    written = graph.expendable & graph.writes.keys()
    return {storage.serial for storage in written if _is_large(graph.writes[storage].tensor)}


class Footprint:
    """It holds no tensor. Each of its shapes is a number in the `table`."""

    def __init__(self, graph: Graph, program: Program, table: ShapeTable) -> None:
        self.inputs = []
        for number, source in enumerate(program.sources):
            assert isinstance(source.op, Source)
            storage, channels_last = graph.sources[source.op.storage], source.order != plain(source.ndim)
            self.inputs.append(Input(number, storage, table.number(source.shape), channels_last))
        self.steady = [read for read in self.inputs if program.sources[read.number] in program.steady]
        """The parameters that the program leaves as they are."""
        self.varying = [read for read in self.inputs if program.sources[read.number] not in program.steady]
        self.saves_memory = bool(graph.learning)
        expendable = expendable_in(graph)
        self.expendable = [read for read in self.inputs if read.storage.serial in expendable]
        self.inspections = [
            Inspection(table.number(tensor.shape), inspect, table.number(sizes), place)
            for tensor, inspect, sizes, place in graph.checks
        ]
        self.receivers: Receivers = list(enumerate((receive for _, receive in graph.deliveries), len(graph.checks)))
        self.shown = len(self.inspections) + len(self.receivers)
        """How many results go to Python."""
        self.outputs = {
            storage: Output(number, table.number(tensor.shape), channels_last, role, _is_large(tensor))
            for number, (storage, (tensor, role, channels_last)) in enumerate(graph.writes.items(), self.shown)
        }
        self.shapes = [(blob, table.number(shape)) for blob, shape in graph.shapes.items()]
        """The shapes that a run gives to blobs."""
