"""A net's layers as a graph, in which a blob that is changed in place is a new value each time."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from caffelite.engine import Array
from caffelite.errors import DefinitionError, did_you_mean
from caffelite.net.splits import unknown_bottoms
from caffelite.proto import NetDefinition, encode_blob
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter


@dataclass(eq=False)
class Value:
    name: str
    producer: "Node" = field(repr=False)


class Node:
    """A layer with the values that it reads and makes. The names in the layer's own `bottom` and `top` are stale."""

    def __init__(self, layer: LayerParameter, bottoms: Iterable[Value] = (), line: int | None = None) -> None:
        self.layer = layer
        self.bottoms = list(bottoms)
        self.tops = [Value(name, self) for name in layer.top]
        self.line = line
        self.weights: list[Array] = []

    @property
    def name(self) -> str:
        return self.layer.name


class Graph:
    def __init__(self, definition: NetDefinition, numbers: Sequence[int]) -> None:
        """Of copies of the layers with these numbers."""
        self.name, self.origin = definition.param.name, definition.origin
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        """The values that must stay, with their names."""
        layers = [copy.deepcopy(definition.param.layer[number]) for number in numbers]
        for index, complaint in unknown_bottoms(layers):
            raise DefinitionError(f"{definition.where(numbers[index])}: {complaint}")
        latest: dict[str, Value] = {}
        for number, layer in zip(numbers, layers, strict=True):
            line = definition.lines[number] if number < len(definition.lines) else None
            self.nodes.append(node := Node(layer, [latest[name] for name in layer.bottom], line))
            latest |= {top.name: top for top in node.tops}

    def place(self, node: Node) -> str:
        """For a message: the file, the line and the layer."""
        return f"{self.origin}{f':{node.line}' if node.line else ''}: layer '{node.name}'"

    def blob(self, name: str) -> Value:
        """What the blob of this name holds at the end of a pass."""
        latest = {top.name: top for node in self.nodes for top in node.tops}
        if name not in latest:
            tops = [top.name for node in self.nodes if node.name == name for top in node.tops]
            hint = f" The layer of that name writes '{tops[0]}'." if tops else did_you_mean(name, latest)
            raise DefinitionError(f"{self.origin} has no blob '{name}'.{hint}")
        return latest[name]

    def readers(self) -> defaultdict[Value, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for bottom in node.bottoms:
                readers[bottom].append(node)
        return readers

    def needed_for(self, values: Iterable[Value], given: Collection[Value] = ()) -> set[Value]:
        """These values, and all that they are computed from, short of what makes those that are `given`."""
        needed = set(values)
        for node in reversed(self.nodes):
            if any(top in needed and top not in given for top in node.tops):
                needed.update(node.bottoms)
        return needed

    def append(self, name: str, layer: LayerParameter, *bottoms: Value) -> Value:
        """Add a last layer with one top. Both get this name, with a number if it is taken."""
        taken = {name for node in self.nodes for name in (node.name, *(top.name for top in node.tops))}
        candidates = (name, *(f"{name}{number}" for number in range(2, len(taken) + 3)))
        layer.name = next(candidate for candidate in candidates if candidate not in taken)
        layer.top.append(layer.name)
        self.nodes.append(node := Node(layer, bottoms))
        return node.tops[0]

    def bypass(self, nodes: Iterable[Node]) -> None:
        """Remove these layers. Whatever read the first top of one reads its first bottom instead."""
        gone, standing_in = set(nodes), dict[Value, Value]()
        for node in self.nodes:
            node.bottoms = [standing_in.get(bottom, bottom) for bottom in node.bottoms]
            if node in gone:
                standing_in[node.tops[0]] = node.bottoms[0]
        self.outputs = [standing_in.get(output, output) for output in self.outputs]
        self.nodes = [node for node in self.nodes if node not in gone]

    def definition(self) -> NetDefinition:
        """Its errors name the lines of the file that the layers came from."""
        net = NetParameter(name=self.name or None, layer=[node.layer for node in self.nodes])
        for node, layer in zip(self.nodes, net.layer, strict=True):
            layer.bottom[:] = [bottom.name for bottom in node.bottoms]
            layer.top[:] = [top.name for top in node.tops]
            for array in node.weights:
                encode_blob(array, into=layer.blobs.add())
        return NetDefinition(net, self.origin, [node.line for node in self.nodes])
