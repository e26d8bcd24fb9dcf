"""A classifier as a .tflite file, in the form that suits XNNPACK.

Activations are channels last, BatchNorm and Scale are folded into the weights, and rectifiers are fused.
"""

from dataclasses import dataclass
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from caffelite import Net
from caffelite.files import replacing
from caffelite.layers import Layer
from harness.processes import EngineError

Op, Padding, Activation = schema.BuiltinOperator, schema.Padding, schema.ActivationFunctionType
_FUSING = Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.FULLY_CONNECTED, Op.ADD


@dataclass(eq=False)
class Node:
    """A tensor and the operator that makes it. An input of the net has no operator."""

    shape: tuple[int, ...]
    op: int | None = None
    inputs: "list[Node | np.ndarray] | None" = None
    options: object = None
    shared: bool = False
    """Whether several layers read it, so that none may be fused into it."""

    @property
    def can_fuse(self) -> bool:
        return self.op in _FUSING and not self.shared and not self.options.fusedActivationFunction


def export(net: Net, path: Path) -> None:
    nodes: dict[str, Node] = {}
    for site in net.wiring.sites:
        layer, bottoms = site.layer, [nodes[bottom.name] for bottom in site.bottoms]
        if layer.type not in _RULES:
            raise EngineError(f"the benchmark cannot write {layer.type} layers for it")
        for top in site.tops:
            batch, channels, *space = top.blob.shape
            nodes[top.name] = _RULES[layer.type](layer, (batch, *space, channels), *bottoms)
    content = _serialized([nodes[name] for name in net.inputs], [nodes[name] for name in net.outputs])
    with replacing(path) as draft:
        draft.write_bytes(content)


def _options(kind: str, **fields: object) -> object:
    return getattr(schema, f"{kind}OptionsT")(**fields)


def _pair(param, name: str, stem: str, default: int) -> tuple[int, int]:
    """The height and width of a kernel, stride or padding, however the layer spells them."""
    if param.HasField(f"{stem}_h"):
        return getattr(param, f"{stem}_h"), getattr(param, f"{stem}_w")
    values = [int(value) for value in np.ravel(getattr(param, name))] or [default]
    return values[0], values[-1]


def _windowed(x: Node, shape, param, kernel, *, zeros: bool = False) -> tuple[Node, dict[str, int]]:
    """The input of a sliding window, and its options. It is padded apart if SAME is not Caffe's padding.

    With `zeros` it always is, since SAME would leave the padding out of an average.
    """
    strides, before = _pair(param, "stride", "stride", 1), np.array(_pair(param, "pad", "pad", 0))
    sizes, outputs = np.array(x.shape[1:3]), np.array(shape[1:3])
    total = np.maximum((outputs - 1) * strides + kernel - sizes, before)
    options = {"strideH": strides[0], "strideW": strides[1], "padding": Padding.VALID}
    if not total.any():
        return x, options
    if not zeros and (before == total // 2).all() and (outputs == -(-sizes // strides)).all():
        return x, options | {"padding": Padding.SAME}
    margins = np.int32([(0, 0), *zip(before, total - before, strict=True), (0, 0)])
    return Node(tuple(x.shape + margins.sum(1)), Op.PAD, [x, margins]), options


def _weights_and_bias(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    weights, *bias = (blob.peek() for blob in layer.blobs)
    return weights, bias[0] if bias else np.zeros(len(weights), np.float32)


def _convolution(layer: Layer, shape, x: Node) -> Node:
    weights, bias = _weights_and_bias(layer)
    x, window = _windowed(x, shape, layer.param, weights.shape[2:])
    if weights.shape[1] > 1 or layer.param.group == 1:
        return Node(shape, Op.CONV_2D, [x, np.moveaxis(weights, 1, -1), bias], _options("Conv2D", **window))
    options = _options("DepthwiseConv2D", depthMultiplier=shape[-1] // x.shape[-1], **window)
    return Node(shape, Op.DEPTHWISE_CONV_2D, [x, np.moveaxis(weights, 0, -1), bias], options)


def _inner_product(layer: Layer, shape, x: Node) -> Node:
    weights, bias = _weights_and_bias(layer)
    weights = weights.reshape(len(weights), x.shape[-1], -1).swapaxes(1, 2).reshape(len(weights), -1)
    return Node(shape, Op.FULLY_CONNECTED, [x, weights, bias], _options("FullyConnected"))


def _pooling(layer: Layer, shape, x: Node) -> Node:
    """A maximum may be padded with zeros, which is right after a ReLU. The benchmark checks the output."""
    param, averages = layer.param, layer.param.pool == layer.param.AVE
    height, width = kernel = x.shape[1:3] if param.global_pooling else _pair(param, "kernel_size", "kernel", 1)
    if averages and kernel == x.shape[1:3] and shape[1:3] == (1, 1):
        return Node(shape, Op.MEAN, [x, np.int32([1, 2])], _options("Reducer", keepDims=True))
    x, window = _windowed(x, shape, param, kernel, zeros=averages)
    options = _options("Pool2D", filterHeight=height, filterWidth=width, **window)
    return Node(shape, Op.AVERAGE_POOL_2D if averages else Op.MAX_POOL_2D, [x], options)


def _affine(x: Node, scale: np.ndarray, shift: np.ndarray | float = 0.0) -> Node:
    if not x.can_fuse or x.op == Op.ADD:
        product = Node(x.shape, Op.MUL, [x, scale], _options("Mul"))
        return _sum(None, x.shape, product, np.zeros_like(scale) + shift)
    source, weights, bias = x.inputs
    weights = weights * scale if x.op == Op.DEPTHWISE_CONV_2D else (weights.T * scale).T
    x.inputs = [source, weights, bias * scale + shift]
    return x


def _batch_norm(layer: Layer, shape, x: Node) -> Node:
    means, variances, weight = (blob.peek() for blob in layer.blobs)
    scale = (variances / weight + layer.param.eps) ** -0.5
    return _affine(x, scale, -means / weight * scale)


def _rectifier(layer: Layer, shape, x: Node) -> Node:
    if slope := layer.param.negative_slope:
        return Node(shape, Op.LEAKY_RELU, [x], _options("LeakyRelu", alpha=slope))
    if not x.can_fuse:
        return Node(shape, getattr(Op, layer.type.upper()), [x])
    x.options.fusedActivationFunction = getattr(Activation, layer.type.upper())
    return x


def _sum(layer: Layer | None, shape, x: Node, *others: Node | np.ndarray) -> Node:
    for other in others:
        x = Node(shape, Op.ADD, [x, other], _options("Add"))
    return x


def _lrn(layer: Layer, shape, x: Node) -> Node:
    """XNNPACK has none, so LiteRT's own kernel runs it."""
    param = layer.param
    fields = {"radius": param.local_size // 2, "bias": param.k, "alpha": param.alpha / param.local_size}
    options = _options("LocalResponseNormalization", beta=param.beta, **fields)
    return Node(shape, Op.LOCAL_RESPONSE_NORMALIZATION, [x], options)


def _split(layer: Layer, shape, x: Node) -> Node:
    x.shared = True
    return x


_RULES = {
    "Input": lambda layer, shape: Node(shape),
    "Convolution": _convolution,
    "InnerProduct": _inner_product,
    "Pooling": _pooling,
    "BatchNorm": _batch_norm,
    "Scale": lambda layer, shape, x: _affine(x, *(blob.peek() for blob in layer.blobs)),
    "ReLU": _rectifier,
    "ReLU6": _rectifier,
    "Eltwise": _sum,
    "LRN": _lrn,
    "Concat": lambda layer, shape, *xs: Node(shape, Op.CONCATENATION, list(xs), _options("Concatenation", axis=-1)),
    "Softmax": lambda layer, shape, x: Node(shape, Op.SOFTMAX, [x], _options("Softmax", beta=1.0)),
    "Split": _split,
    "Dropout": lambda layer, shape, x: x,
}


def _serialized(inputs: list[Node], outputs: list[Node]) -> bytes:
    graph, buffers = schema.SubGraphT(tensors=[], operators=[]), [schema.BufferT()]
    codes: dict[int, int] = {}
    numbers: dict[Node, int] = {}

    def tensor(shape, **fields) -> int:
        graph.tensors.append(schema.TensorT(shape=np.int32(shape), name=str(len(graph.tensors)), **fields))
        return len(graph.tensors) - 1

    def number(x: Node | np.ndarray) -> int:
        """The tensor's place in the graph. It is added after all that it is made from."""
        if isinstance(x, np.ndarray):
            buffers.append(schema.BufferT(data=np.frombuffer(x.tobytes(), np.uint8)))
            return tensor(x.shape, type=getattr(schema.TensorType, x.dtype.name.upper()), buffer=len(buffers) - 1)
        if x not in numbers:
            sources = [number(source) for source in x.inputs or ()]
            numbers[x] = tensor(x.shape)
            if x.op is not None:
                kind = getattr(schema.BuiltinOptions, type(x.options).__name__[:-1]) if x.options else 0
                code = codes.setdefault(x.op, len(codes))
                graph.operators.append(schema.OperatorT(code, sources, [numbers[x]], kind, x.options))
        return numbers[x]

    graph.inputs, graph.outputs = list(map(number, inputs)), list(map(number, outputs))
    operators = [schema.OperatorCodeT(deprecatedBuiltinCode=op, builtinCode=op) for op in codes]
    model = schema.ModelT(version=3, operatorCodes=operators, subgraphs=[graph], buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return builder.Output()
