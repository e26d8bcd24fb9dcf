"""A model as nodes and values, in which every shape is known and whatever does not depend on an input is a constant."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from caffelite.engine import Shape
from caffelite.errors import FormatError
from caffelite.formats.onnx_import.reading import STANDARD_DOMAINS, first_line, opset_of, true_inputs

_LONGEST_SETTING = 256
"""Shape inference sees constants up to this size. Larger ones are weights, which decide no shape."""
_GROWING = "ConstantOfShape", "Expand", "Tile", "Range"
_LARGEST_CONSTANT = 2**29
_POOLING_OPSET = 22
"""From it on, shape inference drops a last window that starts in the padding, as the runtimes always did."""


class UnsupportedError(FormatError):
    """A node, or a model, has no equal in Caffe's layers."""


@dataclass(eq=False)
class Value:
    name: str
    shape: Shape
    element_type: int = onnx.TensorProto.FLOAT
    array: NDArray[Any] | None = None
    """What it holds, if it is a constant."""
    node: Node | None = None
    """What computes it, unless it is a constant or an input."""

    @classmethod
    def of(cls, array: Any, name: str = "") -> Value:
        array = np.asarray(array)
        return cls(name, array.shape, helper.np_dtype_to_tensor_dtype(array.dtype), array)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.array is not None

    @property
    def scalar(self) -> float | None:
        """The number, if it is a constant of one element."""
        return float(self.array.item()) if self.array is not None and self.array.size == 1 else None

    def constant(self) -> NDArray[Any]:
        if self.array is None:
            raise UnsupportedError(f"its input '{self.name}' must be a constant")
        return self.array


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Value]
    """One that is left out is ABSENT."""
    outputs: list[Value]
    attributes: dict[str, Any]
    source: onnx.NodeProto
    """The node of the file that it stands for."""

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def y(self) -> Value:
        return self.outputs[0]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def axis(self, default: int = 0) -> int:
        return int(self.get("axis", default)) % max(self.x.rank, 1)

    def optional(self, number: int, default: Any = None) -> Any:
        """The array of an input that must be a constant if it is there."""
        is_there = number < len(self.inputs) and self.inputs[number] is not ABSENT
        return self.inputs[number].constant() if is_there else default

    def integers(self, number: int, attribute: str = "") -> list[int]:
        """A list that is an input, or in older opsets an attribute. It is empty if it is left out."""
        return [int(n) for n in np.ravel(self.optional(number, self.get(attribute, ())))]

    def scales(self) -> NDArray[np.float32] | None:
        """A Resize's scale for each axis, or None if it has sizes instead."""
        if not np.size(given := self.optional(2, ())):
            return None
        scales = np.ones(self.x.rank, np.float32)
        scales[self.get("axes", slice(None))] = given
        return scales

    def become(self, op: str, *inputs: Value, **attributes: Any) -> None:
        self.op, self.inputs, self.attributes = op, list(inputs), attributes


ABSENT = Value.of(np.zeros(0, np.float32))


@dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: dict[str, Value]
    opset: int
    unresolved: list[tuple[onnx.NodeProto, str]] = field(default_factory=list)
    """The nodes whose results have no known shape, and why. Those that merely follow such a node have no reason."""
    stranded: set[Value] = field(default_factory=set)
    """What those nodes read."""

    def prune(self) -> None:
        """Drop each Identity, and the nodes on which no output depends."""
        same: dict[Value, Value] = {}
        for node in self.nodes:
            node.inputs = [same.get(x, x) for x in node.inputs]
            if node.op == "Identity":
                same[node.y] = node.x
        self.outputs = {name: same.get(y, y) for name, y in self.outputs.items()}
        self.stranded = {same.get(x, x) for x in self.stranded}
        needed, kept = {*self.outputs.values(), *self.stranded}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]

    def readers(self) -> dict[Value, list[Node]]:
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                readers.setdefault(value, []).append(node)
        return readers


def folded(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> Graph:
    """The model's graph for inputs of these shapes."""
    inputs = [Value(port.name, shapes[port.name], port.type.tensor_type.elem_type) for port in true_inputs(model)]
    graph = Graph(inputs, [], {}, opset_of(model))
    values = {"": ABSENT, **{value.name: value for value in inputs}}
    _add_graph(graph, model.graph, values)
    graph.outputs = {port.name: values[port.name] for port in model.graph.output if port.name in values}
    if len(graph.outputs) == len({port.name for port in model.graph.output}):
        graph.unresolved.clear()  # no output depends on them
    graph.stranded = {values[name] for node, _ in graph.unresolved for name in node.input if name in values}
    graph.prune()
    return graph


def _add_graph(graph: Graph, source: onnx.GraphProto, values: dict[str, Value]) -> None:
    if source.sparse_initializer:
        raise UnsupportedError("its weights are stored as sparse tensors, which are not supported")
    for tensor in source.initializer:
        values[tensor.name] = Value.of(_array(tensor), tensor.name)
    for node in source.node:
        if any(name not in values for name in node.input):
            graph.unresolved.append((node, ""))
            continue
        try:
            results = _add_node(graph, node, values)
        except UnsupportedError as error:
            graph.unresolved.append((node, str(error)))
        else:
            values.update((name, value) for name, value in zip(node.output, results, strict=False) if name)


def _add_node(graph: Graph, source: onnx.NodeProto, values: dict[str, Value]) -> Sequence[Value]:
    op, inputs = source.op_type, [values[name] for name in source.input]
    if source.domain not in STANDARD_DOMAINS:
        raise UnsupportedError(f"it is not a standard operator, but one of '{source.domain}'")
    attributes = {attribute.name: _setting(attribute) for attribute in source.attribute}
    if op == "If" and inputs[0].is_constant:
        branch = attributes["then_branch" if inputs[0].scalar else "else_branch"]
        _add_graph(graph, branch, values)
        if any(port.name not in values for port in branch.output):
            raise UnsupportedError("its branch is not supported")
        return [values[port.name] for port in branch.output]
    if op in ("If", "Loop", "Scan") or op.startswith(("Random", "Bernoulli", "Multinomial")):
        raise UnsupportedError("a net has no control flow, and draws no random numbers")
    if op == "Identity" and not inputs[0].is_constant:
        return inputs
    if op == "Cast" and (uncast := _uncast(inputs[0], attributes["to"])):
        return [uncast]
    if op == "CastLike":
        source = helper.make_node("Cast", source.input[:1], source.output, source.name, to=inputs[1].element_type)
        return _add_node(graph, source, values)
    if (array := _shortcut(op, inputs, attributes)) is not None:
        return [Value.of(array, source.output[0])]
    if all(value.is_constant for value in inputs):
        if op in _GROWING and prod(shape := _inferred(source, inputs, graph.opset)[0].shape) > _LARGEST_CONSTANT:
            raise UnsupportedError(f"its result, of shape {shape}, is too large for a caffemodel")
        return _evaluated(source, inputs, graph.opset)
    node = Node(op, inputs, _inferred(source, inputs, graph.opset), attributes, source)
    if op == "Resize" and (scales := node.scales()) is not None:
        # Runtimes multiply in float32, where 10 * 1.3 is 13. Shape inference makes it 12.
        node.y.shape = tuple(int(size) for size in scales * np.array(node.x.shape, np.float32))
    for value in node.outputs:
        value.node = node
        if 0 in value.shape:
            value.array = np.zeros(value.shape, helper.tensor_dtype_to_np_dtype(value.element_type))
    if not all(value.is_constant for value in node.outputs):
        graph.nodes.append(node)
    return node.outputs


def _uncast(x: Value, element_type: int) -> Value | None:
    """What already is x in this type: x itself, or the truth values from which it was cast."""
    if x.node and x.node.op == "Cast" and x.node.x.element_type == element_type == onnx.TensorProto.BOOL:
        return x.node.x
    return x if x.element_type == element_type else None


def _shortcut(op: str, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Any:
    """The result of a node that needs no evaluator, or None."""
    if op == "Shape":
        return np.array(inputs[0].shape[attributes.get("start") : attributes.get("end")], np.int64)
    if op == "Size":
        return np.int64(prod(inputs[0].shape))
    return attributes.get("value") if op == "Constant" else None


def _array(tensor: onnx.TensorProto) -> NDArray[Any]:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(f"its tensor '{tensor.name}' is damaged: {error}") from error


def _setting(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def evaluate(source: onnx.NodeProto, arrays: Mapping[str, NDArray[Any]], opset: int) -> list[NDArray[Any]]:
    """The node's results, by ONNX's reference implementation."""
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(n) for n in names if n] for names in (arrays, source.output)
    )
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(helper.make_graph([source], "node", inputs, outputs), opsets={"": opset})
            return [np.asarray(result) for result in evaluator.run(None, dict(arrays))]
    except Exception as error:  # it raises whatever NumPy does
        raise UnsupportedError(f"it cannot be evaluated: {first_line(error)}") from error


def _evaluated(source: onnx.NodeProto, inputs: Sequence[Value], opset: int) -> list[Value]:
    arrays = {name: value.constant() for name, value in zip(source.input, inputs, strict=True) if name}
    # A constant that is only rearranged keeps its name, which tells what it is.
    is_moved = source.op_type in ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Cast")
    names: Iterable[str] = [inputs[0].name] if is_moved else source.output
    return [Value.of(array, name) for array, name in zip(evaluate(source, arrays, opset), names, strict=False)]


def _inferred(source: onnx.NodeProto, inputs: Sequence[Value], opset: int) -> list[Value]:
    named = {name: value for name, value in zip(source.input, inputs, strict=True) if name}
    types = {name: helper.make_tensor_type_proto(value.element_type, value.shape) for name, value in named.items()}
    settings = {
        name: numpy_helper.from_array(value.array, name)
        for name, value in named.items()
        if value.array is not None and value.array.size <= _LONGEST_SETTING
    }
    try:
        schema = onnx.defs.get_schema(
            source.op_type, max(opset, _POOLING_OPSET) if source.op_type.endswith("Pool") else opset
        )
        results = onnx.shape_inference.infer_node_outputs(
            schema, source, types, settings, opset_imports=[helper.make_opsetid("", opset)]
        )
    except Exception as error:
        shapes = ", ".join(str(value.shape) for value in named.values())
        raise UnsupportedError(f"it does not fit its inputs, of shapes {shapes}: {first_line(error)}") from error
    outputs = []
    for name in filter(None, source.output):
        tensor = results.get(name, onnx.TypeProto()).tensor_type
        if results.get(name, onnx.TypeProto()).HasField("sequence_type"):
            raise UnsupportedError("a blob cannot hold a sequence")
        if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            raise UnsupportedError("the shape of its result depends on the data")
        outputs.append(Value(name, tuple(dim.dim_value for dim in tensor.shape.dim), tensor.elem_type))
    return outputs
