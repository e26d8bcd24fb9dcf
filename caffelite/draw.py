"""pycaffe's `draw`: a net as a picture, laid out by Graphviz.

A box is a layer, with the layers that work in place on its top stacked below it. An arrow is a blob, labelled
unless it is named after its layer. Blobs that nothing reads end in an oval.
"""

import html
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from caffelite.errors import CaffeError, FileError
from caffelite.extras import require
from caffelite.files import StrPath, write_bytes
from caffelite.net.filtering import is_included
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter, NetState, Phase, PoolingParameter
from caffelite.proto.definitions import read_net_leniently
from caffelite.proto.lenient import warn_of
from caffelite.text import printable

_COLORS = {  # by the end of a type's name
    ("Data", "Input"): "#d9dee3",
    ("Convolution", "Deconvolution"): "#a9cdf0",
    ("InnerProduct", "Embed", "LSTM", "RNN"): "#cdbdf0",
    ("Pooling", "SPP"): "#ffd59e",
    ("Loss", "Accuracy", "Softmax"): "#f6b3b0",
    ("Norm", "Normalize", "LRN", "MVN", "Scale", "Bias"): "#f7efb2",
    ("LU", "Sigmoid", "TanH", "Swish", "Dropout"): "#c4e7c0",
}
_FONT = {"fontname": "Helvetica", "fontsize": 11}


def get_pooling_types_dict() -> dict[int, str]:
    return {number: name for name, number in PoolingParameter.PoolMethod.items()}


def choose_color_by_layertype(layertype: str) -> str:
    return next((color for endings, color in _COLORS.items() if layertype.endswith(endings)), "#bfe6e4")


def get_edge_label(layer: LayerParameter) -> str:
    """What the definition alone says of the size of a layer's top."""
    if layer.data_param.batch_size:
        return f"batch {layer.data_param.batch_size}"
    if outputs := layer.convolution_param.num_output or layer.inner_product_param.num_output:
        return f"{outputs} outputs"
    return ", ".join("x".join(map(str, shape.dim)) for shape in layer.input_param.shape)


def get_layer_lr_mult(layer: LayerParameter) -> tuple[float | str, float | str]:
    """The rate multipliers of the weights and of the bias; '' for one that is not stated."""
    stated: list[float | str] = [*(spec.lr_mult for spec in layer.param), "", ""]
    return stated[0], stated[1]


def get_layer_label(layer: LayerParameter, rankdir: str = "LR", display_lrm: bool = False) -> str:
    """A layer's name, type and main settings, as lines of plain text."""
    only = [name for name, phase in Phase.items() if _phases(layer) == {phase}]
    lines = [layer.name, ", ".join([layer.type, *only]), ", ".join(_window(layer)), get_edge_label(layer)]
    if display_lrm and layer.param:
        lines.append("lr_mult " + ", ".join(f"{spec.lr_mult:g}" for spec in layer.param))
    return "\n".join(map(printable, lines[:1] + [line for line in lines[1:] if line]))


def _window(layer: LayerParameter) -> Iterator[str]:
    pooling = layer.HasField("pooling_param")
    param = layer.pooling_param if pooling else layer.convolution_param
    given = {field.name: list(value) if field.is_repeated else [value] for field, value in param.ListFields()}
    for name in "kernel_size", "stride", "pad":
        for shape in given.get(f"{name.removesuffix('_size')}_shape", []):
            given[name] = list(shape.dim)
    if pooling:
        yield "global " * layer.pooling_param.global_pooling + get_pooling_types_dict()[layer.pooling_param.pool]
    if kernel := given.get("kernel_h", []) + given.get("kernel_w", []) or given.get("kernel_size"):
        yield "x".join(map(str, kernel * 2 if len(kernel) == 1 else kernel))
    for name, usual in ("stride", 1), ("pad", 0), ("dilation", 1), ("group", 1):
        sizes = given.get(f"{name}_h", []) + given.get(f"{name}_w", []) or given.get(name, [])
        if set(sizes) - {usual}:
            yield f"{name} {'x'.join(map(str, sizes))}"


def get_pydot_graph(
    caffe_net: StrPath | NetParameter,
    rankdir: str = "LR",
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """The `pydot.Dot` of a net: of all its layers, or of those in a phase."""
    pydot = require("pydot", "plot")
    definition, skipped = read_net_leniently(caffe_net)
    warn_of(skipped, definition.origin)
    net = definition.param
    if phase is not None:
        net.state.MergeFrom(NetState(phase=Phase.ValueType(phase)))
    boxes, arrows, unread = _connect([layer for layer in net.layer if phase is None or is_included(layer, net.state)])
    graph = pydot.Dot(graph_type="digraph", rankdir=rankdir, ranksep=0.3, nodesep=0.3, pad=0.2)
    graph.set_node_defaults(shape="plain", **_FONT)
    graph.set_edge_defaults(color="#5b6570", fontcolor="#5b6570", arrowsize=0.7, **_FONT)
    # Nodes go by number and names appear only in escaped labels, so no name can be taken for Graphviz's syntax.
    for number, layers in enumerate(boxes):
        rows = "".join(_row(layer, display_lrm, stacked=layer is not layers[0]) for layer in layers)
        table = f'<table border="0" cellborder="1" cellspacing="0" cellpadding="5" color="#5b6570">{rows}</table>'
        graph.add_node(pydot.Node(f"layer{number}", label=f"<{table}>"))
    for source, blob, target in arrows:
        named = label_edges and blob and blob != boxes[source][0].name
        graph.add_edge(pydot.Edge(f"layer{source}", f"layer{target}", label=f"< {_escape(blob)} >" if named else '""'))
    for number, (source, blob) in enumerate(unread):
        graph.add_node(pydot.Node(f"output{number}", label=f"<{_escape(blob)} >", shape="oval", height=0.3))
        graph.add_edge(pydot.Edge(f"layer{source}", f"output{number}"))
    return graph


def _connect(
    layers: list[LayerParameter],
) -> tuple[list[list[LayerParameter]], list[tuple[int, str, int]], list[tuple[int, str]]]:
    """The layers in each box, the (box, blob, box) arrows, and the (box, blob) tops that nothing reads."""
    boxes: list[list[LayerParameter]] = []
    arrows: list[tuple[int, str, int]] = []
    writers = defaultdict[str, list[int]](list)  # several, if each phase has its own
    feeding: set[int] = set()
    for layer in layers:
        sources = [(box, b) for b in layer.bottom for box in writers[b] if _phases(layer) & _phases(boxes[box][0])]
        if len(sources) == 1 and layer.top == layer.bottom == boxes[box := sources[0][0]][0].top and box not in feeding:
            boxes[box].append(layer)
            continue
        feeding.update(source for source, _ in sources)
        arrows += [(source, blob, len(boxes)) for source, blob in sources]
        for top in layer.top:
            writers[top] = [len(boxes)] + ([] if top in layer.bottom else writers[top])
        boxes.append([layer])
    read = {(source, blob) for source, blob, _ in arrows}
    return boxes, arrows, [(box, blob) for blob, all_ in writers.items() for box in all_ if (box, blob) not in read]


def _phases(layer: LayerParameter) -> set[int]:
    limited = layer.include and all(rule.HasField("phase") for rule in layer.include)
    return {rule.phase for rule in layer.include} if limited else set(Phase.values())


def _row(layer: LayerParameter, display_lrm: bool, stacked: bool) -> str:
    name, *details = map(_escape, get_layer_label(layer, display_lrm=display_lrm).split("\n"))
    gap = "&nbsp;" if stacked else "<br/>"
    text = f'<b>{name or " "}</b>{gap}<font point-size="9">{gap.join(details)} </font>'
    return f'<tr><td bgcolor="{choose_color_by_layertype(layer.type)}">{text}</td></tr>'


def _escape(text: str) -> str:
    return html.escape(printable(text)).replace("\\", "\\\\")  # Graphviz expands \N and the like even in HTML


def draw_net(
    caffe_net: StrPath | NetParameter,
    rankdir: str = "LR",
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """The picture in one of Graphviz's formats, such as png, svg or pdf. `raw` is its source, and needs no Graphviz."""
    source: bytes = get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm).to_string().encode()
    if ext == "raw":
        return source
    try:
        dot = subprocess.run(["dot", f"-T{ext}"], input=source, capture_output=True, check=False)
    except FileNotFoundError:
        raise CaffeError("Drawing needs Graphviz, whose `dot` is not on the PATH: install graphviz") from None
    if dot.returncode:
        raise CaffeError(f"Graphviz could not draw the net: {dot.stderr.decode(errors='replace').strip()}")
    return dot.stdout


def draw_net_to_file(
    caffe_net: StrPath | NetParameter,
    filename: StrPath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Save the picture in the format that the file's extension names."""
    if not (ext := Path(filename).suffix[1:].lower()):
        raise FileError(f"{filename} needs an extension that names its format, such as .png, .svg or .pdf")
    write_bytes(filename, draw_net(caffe_net, rankdir, ext, phase, display_lrm))
