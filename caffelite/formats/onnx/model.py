"""Writing a net's graph of operators as a ModelProto."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from caffelite._version import __version__
from caffelite.engine import Blob, Graph, Pass, Tensor, Traced, Workspace
from caffelite.errors import DefinitionError
from caffelite.formats.onnx.axes import generalize
from caffelite.formats.onnx.operator import ABSENT, OPSET, Integers, Operator, StoredAs
from caffelite.formats.onnx.quantization import Rounded, rounding_of
from caffelite.formats.onnx.tracing import Trace
from caffelite.ir.ops.leaves import Constant
from caffelite.ir.sizes import hint, is_symbolic, same
from caffelite.ir.tensor import topological
from caffelite.layers import OpLayer
from caffelite.net import Net
from caffelite.net.site import Site

_LARGEST_MESSAGE = 2**31 - 1


class Model:
    def __init__(self, net: Net, *, dynamic: bool) -> None:
        if not net.outputs:
            raise DefinitionError("the net has no outputs, so there is nothing to export")
        trace, self.static = generalize(net, dynamic=dynamic)
        self.trace, tensors = trace, trace.lowered

        # A blob's name goes to its last version. One that a layer overwrites in place is named by its own layer.
        names = _Names(trace.inputs)
        outputs = {name: tensors[y] for name, y in trace.outputs.items()}
        results = {name if trace.inputs.get(name) is y else names.claim(name, y): y for name, y in outputs.items()}
        tops = [(s, top, y) for s, ys in trace.tops.items() for top, y in zip(s.tops, ys, strict=True) if y in tensors]
        for site, top, y in sorted(tops, key=lambda version: version[1].kept is not None):
            names.of(tensors[y], top.name if top.kept is None else f"{top.name}/{site.layer.name}")

        opsets = [helper.make_opsetid("", OPSET)]
        self.proto = proto = onnx.ModelProto(producer_name="caffelite", producer_version=__version__)
        proto.opset_import.extend(opsets)
        proto.ir_version, proto.graph.name = helper.find_min_ir_version_for(opsets), net.name or "net"
        _declare(proto.graph, trace, list(results))
        _write(proto.graph, results, names, trace.graph)

        self.rounded = {x for x in tensors if isinstance(x.op, Rounded)}
        """The values of the trace that an int8 net holds as integers."""
        written = {each.output[-1] for each in proto.graph.node}
        self.handovers: dict[int, dict[int, str]] = {}
        """What the model calls each bottom that is rounded or that a layer picks from, by layer and bottom number."""
        for number, (site, xs) in enumerate(trace.bottoms.items()):
            for n, x in enumerate(xs):
                if (_chooses(site) or rounding_of(x)) and x in tensors and names.of(tensors[x]) in written:
                    self.handovers.setdefault(number, {})[n] = names.of(tensors[x])


def _chooses(site: Site) -> bool:
    return not isinstance(site.layer, OpLayer) or (site.layer.type == "Pooling" and len(site.tops) > 1)


class _Names:
    """A name for each tensor, no two alike."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._names, self._taken = {ABSENT: ""} | {x: name for name, x in inputs.items()}, set(inputs)

    def of(self, x: Tensor, wish: str = "value") -> str:
        return self._names[x] if x in self._names else self.claim(wish, x)

    def claim(self, wish: str, x: Tensor) -> str:
        """A new name, which becomes x's unless x has one."""
        names = (f"{wish}_{number}" if number else wish for number in count())
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        self._names.setdefault(x, name)
        return name


def _declare(proto: onnx.GraphProto, trace: Trace, outputs: Sequence[str]) -> None:
    """A dynamic axis has the name of the input's axis that it equals, or else one of its own."""

    def dimension(size: int, own_name: str) -> int | str:
        symbols = (symbol for symbol, variable in trace.variables.items() if same(size, variable))
        return next(symbols, own_name) if is_symbolic(size) else hint(size)

    def port(name: str, x: Tensor) -> onnx.ValueInfoProto:
        shape = [dimension(size, f"{name}_{axis}") for axis, size in enumerate(x.shape)]
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    proto.input.extend(map(port, trace.inputs, trace.inputs.values()))
    proto.output.extend(map(port, outputs, trace.outputs.values()))


def _write(proto: onnx.GraphProto, results: Mapping[str, Tensor], names: _Names, graph: Graph) -> None:
    nodes = [y for y in topological(results.values()) if isinstance(y.op, Operator)]
    for y in reversed(nodes):  # what has no name yet is called after its reader
        for x in y.inputs:
            names.of(x, f"{names.of(y).partition(':')[0]}:{getattr(x.op, 'type', 'constant')}")
    for y in nodes:
        assert isinstance(y.op, Operator)
        outputs = [*(names.claim(f"{names.of(y)}:unused", y) for _ in range(1, y.op.outputs)), names.of(y)]
        proto.node.append(helper.make_node(y.op.type, [names.of(x) for x in y.inputs], outputs, names.of(y)))
        proto.node[-1].attribute.extend(helper.make_attribute(*attribute) for attribute in y.op.attributes)
    proto.node.extend(helper.make_node("Identity", [names.of(y)], [n]) for n, y in results.items() if names.of(y) != n)

    fixed = [x for x in dict.fromkeys([*results.values(), *(x for y in nodes for x in y.inputs)]) if x.learned]
    fixed = [x for x in fixed if x is not ABSENT]
    if (size := 4 * sum(x.count for x in fixed)) > _LARGEST_MESSAGE:
        raise DefinitionError(f"the weights take {size:,} bytes, but an ONNX file holds at most {_LARGEST_MESSAGE:,}")
    for x in fixed:
        proto.initializer.append(numpy_helper.from_array(_evaluate(x, graph), names.of(x)))
    _separate_fills(proto)


def _separate_fills(proto: onnx.GraphProto) -> None:
    """Give Pad a copy of a fill value that another operator reads too. OpenCV would take it for a second image."""
    shared = {name for node in proto.node if node.op_type != "Pad" for name in node.input}
    constants = {each.name: each for each in proto.initializer if each.name in shared}
    for node in proto.node:
        if node.op_type == "Pad" and len(node.input) > 2 and node.input[2] in constants:
            fill = numpy_helper.to_array(constants[node.input[2]])
            node.input[2] = f"{node.name}:fill"
            proto.initializer.append(numpy_helper.from_array(fill, node.input[2]))


def _evaluate(x: Tensor, traced: Graph) -> NDArray[Any]:
    """The value of a learned tensor of that graph."""
    if isinstance(x.op, Integers | Constant):
        return x.op.array
    if isinstance(x.op, StoredAs):
        return np.asarray(np.rint(_evaluate(x.inputs[0], traced)), x.op.dtype)
    blob = Blob()

    def trace(graph: Graph) -> None:
        graph.sources.update(traced.sources)
        graph.write(blob, x)

    Pass([Traced("export", "", trace)], Workspace())()
    return blob.peek()
