"""What a traced program reads from blobs and writes to them, at the sizes that it was traced for."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from caffelite.engine.backend import Program, Receivers
from caffelite.engine.blob import Blob
from caffelite.engine.graph import Graph, Role
from caffelite.engine.memory import Array, Layout
from caffelite.engine.storage import Storage
from caffelite.engine.tensor import Shape, Tensor


class Input(NamedTuple):
    number: int
    """Its place among the program's sources."""
    storage: Storage
    elements: int
    layout: Layout


class Output(NamedTuple):
    number: int
    """Its place among the program's results."""
    elements: int
    layout: Layout
    role: Role


class Inspection(NamedTuple):
    shape: Shape
    inspect: Callable[[Array], None]
    place: str


def results_of(graph: Graph) -> list[Tensor]:
    """What a program must be able to compute: first what goes to Python, and then what goes to blobs."""
    shown = [check.tensor for check in graph.checks] + [tensor for tensor, _ in graph.deliveries]
    return shown + [write.tensor for write in graph.writes.values()]


class Footprint:
    """It holds every count, layout and shape that a run needs, and no tensor."""

    def __init__(self, graph: Graph, program: Program) -> None:
        self.inputs = []
        for number, source in enumerate(program.sources):
            storage, layout = graph.sources[source]
            self.inputs.append(Input(number, storage, source.count, layout))
        self.varying = [read for read in self.inputs if program.sources[read.number] not in program.steady]
        """The inputs other than the parameters that the program leaves as they are."""
        self.inspections = [Inspection(tensor.shape, inspect, place) for tensor, inspect, place in graph.checks]
        self.receivers: Receivers = list(enumerate((receive for _, receive in graph.deliveries), len(graph.checks)))
        self.shown = len(self.inspections) + len(self.receivers)
        """How many results go to Python."""
        self.outputs = {
            storage: Output(number, tensor.count, layout, role)
            for number, (storage, (tensor, role, layout)) in enumerate(graph.writes.items(), self.shown)
        }
        self.shapes: list[tuple[Blob, Shape]] = list(graph.shapes.items())
        """The shapes that a run gives to blobs."""
