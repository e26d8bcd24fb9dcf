"""Tracing a net, and writing the lowered graph as a ModelProto."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count

import onnx
from onnx import helper, numpy_helper

from caffelite._version import __version__
from caffelite.engine import Array, Blob, Graph, Pass, Role, Tensor, Traced, Workspace
from caffelite.engine.tensor import rewrite, topological
from caffelite.errors import DefinitionError, blaming
from caffelite.formats.onnx.lowering import lower
from caffelite.formats.onnx.operator import OPSET, Integers, Operator
from caffelite.formats.onnx.patterns import recognise
from caffelite.net import Net
from caffelite.net.site import Site

_LARGEST_MESSAGE = 2**31 - 1


def to_model(net: Net) -> onnx.ModelProto:
    graph = Graph()
    inputs = {name: graph.read(net.blobs[name]) for name in net.inputs}
    tops = {site: _trace(site, graph) for site in net.wiring.sites}
    outputs = {name: graph.read(net.blobs[name]) for name in net.outputs}
    lowered = _lower(tops, list(outputs.values()))

    # A blob's name goes to its last version. An earlier one, before a layer that works in place, is named by its layer.
    names = _Names(inputs)
    results = {names.claim(name, lowered[y]): lowered[y] for name, y in outputs.items()}
    versions = [(site, top, y) for site in tops for top, y in zip(site.tops, tops[site], strict=True) if y in lowered]
    for site, top, y in sorted(versions, key=lambda version: version[1].kept is not None):
        names.of(lowered[y], top.name if top.kept is None else f"{top.name}/{site.layer.name}")

    opsets = [helper.make_opsetid("", OPSET)]
    model = onnx.ModelProto(producer_name="caffelite", producer_version=__version__, opset_import=opsets)
    model.ir_version, model.graph.name = helper.find_min_ir_version_for(opsets), net.name or "net"
    for ports, tensors in (model.graph.input, inputs), (model.graph.output, results):
        ports.extend(helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, x.shape) for n, x in tensors.items())
    _write(model.graph, results, names, graph)
    return model


class _Names:
    """A name for each tensor, no two alike."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._names, self._taken = {x: name for name, x in inputs.items()}, set(inputs)

    def of(self, x: Tensor, wish: str = "value") -> str:
        return self._names[x] if x in self._names else self.claim(wish, x)

    def claim(self, wish: str, x: Tensor) -> str:
        """A new name, which becomes x's unless x has one."""
        names = (f"{wish}_{number}" if number else wish for number in count())
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        self._names.setdefault(x, name)
        return name


def _trace(site: Site, graph: Graph) -> list[Tensor]:
    with graph.part(site.layer.name, site.place):
        for action in site.forward(lambda blob: Role.RESULT):
            if not isinstance(action, Traced):
                raise DefinitionError(f"a {site.layer.type} layer runs in NumPy, and cannot be exported to ONNX")
            action.trace(graph)
    return [graph.read(blob) for blob in site.top]


def _lower(tops: Mapping[Site, Sequence[Tensor]], outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """What becomes of each tensor that the outputs need. It goes layer by layer so that an error can name one."""
    readers = Counter([*outputs, *(x for y in topological(outputs) for x in y.inputs)])
    lowered: dict[Tensor, Tensor] = {}
    for site, tensors in tops.items():
        with blaming(site.place):
            for y in topological(tensors, stop=lowered):
                if y in readers:
                    (lowered[y],) = rewrite([recognise(y, readers)], lowered, lower)
    return lowered


def _write(proto: onnx.GraphProto, results: Mapping[str, Tensor], names: _Names, graph: Graph) -> None:
    nodes = [y for y in topological(results.values()) if isinstance(y.op, Operator)]
    for y in reversed(nodes):  # what has no name yet is called after its reader
        for number, x in enumerate(y.inputs):
            names.of(x, f"{names.of(y)}:{number}")
    for y in nodes:
        assert isinstance(y.op, Operator)
        proto.node.append(helper.make_node(y.op.type, [names.of(x) for x in y.inputs], [names.of(y)], names.of(y)))
        proto.node[-1].attribute.extend(helper.make_attribute(*attribute) for attribute in y.op.attributes)
    proto.node.extend(helper.make_node("Identity", [names.of(y)], [n]) for n, y in results.items() if names.of(y) != n)

    fixed = [x for x in dict.fromkeys([*results.values(), *(x for y in nodes for x in y.inputs)]) if x.learned]
    if (size := 4 * sum(x.count for x in fixed)) > _LARGEST_MESSAGE:
        raise DefinitionError(f"the weights take {size:,} bytes, but an ONNX file holds at most {_LARGEST_MESSAGE:,}")
    for x in fixed:
        array = x.op.array if isinstance(x.op, Integers) else _evaluate(x, graph)
        proto.initializer.append(numpy_helper.from_array(array, names.of(x)))


def _evaluate(x: Tensor, traced: Graph) -> Array:
    """The value of a learned tensor of that graph."""
    blob = Blob()

    def trace(graph: Graph) -> None:
        graph.sources.update(traced.sources)
        graph.write(blob, x)

    Pass([Traced("export", "", trace)], Workspace())()
    return blob.peek()
