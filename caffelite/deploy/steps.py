"""The steps from a definition to a checked deploy net."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from caffelite.data.label_map import known_labels
from caffelite.deploy import folding, trimming
from caffelite.deploy.check import compare
from caffelite.deploy.deployment import Deployment
from caffelite.deploy.graph import Graph, Node, Value
from caffelite.deploy.heads import add_heads
from caffelite.deploy.inputs import Size, Source, declare_inputs, input_node, make_plain, trained_channels
from caffelite.deploy.selection import is_scorer, select, sources
from caffelite.engine import Array, Shape
from caffelite.errors import DefinitionError, ShapeError, WeightsError
from caffelite.files import StrPath
from caffelite.formats.plain import to_plain
from caffelite.formats.writing import without_weights
from caffelite.net import Net
from caffelite.net import weights as stored_weights
from caffelite.net.site import Site
from caffelite.proto import StoredLayer, decode_blob, read_net, read_weights
from caffelite.proto.caffe_pb2 import NetParameter


class _Sizes(NamedTuple):
    """What the caller says of the inputs."""

    shapes: Mapping[str, Sequence[int]] | Sequence[int] | None
    input_size: Size | None
    images_dim: Size | None


def deploy(
    model: StrPath | NetParameter,
    weights: StrPath | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | Sequence[int] | None = None,
    input_size: Size | None = None,
    images_dim: Size | None = None,
    outputs: Iterable[str] = (),
    fold: bool = False,
    plain: bool = False,
    check: bool = True,
    strict: bool = True,
    level: int | None = None,
    stages: Iterable[str] = (),
) -> Deployment:
    """A net for predictions, with Input layers in place of data layers, and Softmax and the like in place of losses.

    `shapes` is the first input's shape, or has shapes by the names of blobs. A blob inside the net becomes an input.
    `input_size` changes only the first input's height and width. `images_dim` is the size that training's images had
    before their crop, which is needed only if neither the data nor a mean image is at hand.
    `outputs` names the blobs to end at. `fold` merges BatchNorm and Scale into the weights before them, and `plain`
    leaves only what BVLC Caffe 1.0 reads.

    With `check`, a result that differs from the original's is a CheckError. With `strict`, a layer that gets no weights
    is a WeightsError.
    """
    definition = declare_inputs(read_net(model), shapes if isinstance(shapes, Mapping) else ())
    graph = select(definition, level or 0, list(stages))
    stored = [] if weights is None else read_weights(weights)
    trimming.use_stored_statistics(graph)
    trimming.remove_margins(graph)
    notes = _choose_outputs(graph, [outputs] if isinstance(outputs, str) else list(outputs))
    means = _add_inputs(graph, _Sizes(shapes, input_size, images_dim), stored)
    unpruned = graph.nodes
    trimming.prune(graph)
    stored = _without_namesakes(stored, unpruned, {*unpruned} - {*graph.nodes})
    trimming.settle(graph)

    original = Net(graph.definition())
    if weights is not None:
        stored_weights.load(original.wiring, [(os.fspath(weights), stored)], strict=strict, adopt=True)
    is_trained = weights is not None or all(layer.self_sufficient for layer in original.wiring.layers if layer.blobs)
    if plain and not is_trained:
        raise WeightsError("a plain net needs -weights, since its rewrites make weights of their own")
    sites = _sites(graph, original)
    if is_trained:
        _take_weights(sites)
    trimming.remove_dropout(graph)
    if fold:
        notes += _fold(graph, sites)
    net = graph.definition().param
    if plain:
        net = _plain(net)

    deployed, names = Net(without_weights(net)), [output.name for output in graph.outputs]
    error = None
    if check and is_trained:
        _load_as_from_a_file(deployed, net)
        error = compare(original, deployed, names)
    labels = known_labels(definition)
    return Deployment(net, _shapes(deployed, deployed.inputs), _shapes(deployed, names), means, notes, error, labels)


def _choose_outputs(graph: Graph, names: Sequence[str]) -> list[str]:
    """A name may also be that of a head which the deploy net gains. Returns notes."""
    heads, notes = add_heads(graph)
    graph.outputs = [graph.blob(name) for name in dict.fromkeys(names)] or heads
    for node in (value.producer for value in graph.needed_for(graph.outputs) if is_scorer(value.producer.layer)):
        raise DefinitionError(f"{graph.place(node)} compares predictions with labels, so no output can come from it")
    if not graph.outputs:
        raise DefinitionError(f"{graph.origin} computes nothing from its data, so there is nothing to deploy")
    return [] if names else notes


def _add_inputs(graph: Graph, sizes: _Sizes, stored: Sequence[StoredLayer]) -> dict[str, Array]:
    """Give each value that comes from outside an Input layer. Returns the mean images, by those layers' names."""
    feeding, readers = sources(graph), graph.readers()
    named = sizes.shapes if isinstance(sizes.shapes, Mapping) else {}
    given = {_input_named(graph, feeding, name): tuple(shape) for name, shape in named.items()}
    needed = graph.needed_for(graph.outputs, given)
    fed = [top for node in graph.nodes for top in node.tops if top in needed and (node in feeding or top in given)]
    if unused := [value.name for value in given if value not in needed]:
        raise DefinitionError(f"{graph.origin}: a shape is given for '{unused[0]}', which the outputs do not need")
    if fed and sizes.shapes and not named:
        given[fed[0]] = tuple(sizes.shapes)  # type: ignore[arg-type]

    trained = {layer.name: layer for layer in stored if layer.blobs}
    opened = {node: Source(graph, node, sizes.images_dim) for node in feeding if not needed.isdisjoint(node.tops)}
    shapes: dict[Value, Shape] = {}
    for node, source in opened.items():
        shapes |= source.shapes(trained_channels(readers[node.tops[0]], trained), sizes.input_size)
    shapes |= given

    inputs, means = [], {}
    for value in fed:
        origin = value.producer
        if value not in shapes:
            raise opened[origin].unknown_shape(value)
        shape = _resized(value.name, shapes[value], sizes.input_size) if value is fed[0] else shapes[value]
        inputs.append(node := input_node(value, shape, origin.line))
        if origin in opened and value is origin.tops[0]:
            opened[origin].record(node.layer)
            if (mean := opened[origin].mean) is not None:
                means[node.name] = mean
        _release(origin, value)
    graph.nodes = inputs + graph.nodes
    return means


def _input_named(graph: Graph, feeding: Sequence[Node], name: str) -> Value:
    """A data layer's top is meant as it arrives, even if a later layer changes it in place."""
    return next((top for node in feeding for top in node.tops if top.name == name), None) or graph.blob(name)


def _release(node: Node, value: Value) -> None:
    """The layer may stay for its other tops, and must then write this one under another name."""
    node.tops[node.tops.index(value)] = Value(f"{value.name}_unused", node)


def _resized(name: str, shape: Shape, size: Size | None) -> Shape:
    if size and len(shape) < 4:
        raise ShapeError(f"'{name}' has shape {shape}, with no height and width to change. Give its whole -shape")
    return (*shape[:-2], *size) if size else shape


def _without_namesakes(stored: Sequence[StoredLayer], nodes: Sequence[Node], gone: set[Node]) -> list[StoredLayer]:
    """Layers of one name pair off with their weights in order, so the weights of those that are gone must go too."""
    waiting: defaultdict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.layer.type != "Input":
            waiting[node.name].append(node)
    weighted = [layer for layer in stored if layer.blobs]
    counts = Counter(layer.name for layer in weighted)
    paired = {name for name, count in counts.items() if count == len(waiting[name]) > 1}
    return [layer for layer in weighted if layer.name not in paired or waiting[layer.name].pop(0) not in gone]


def _sites(graph: Graph, net: Net) -> dict[Node, Site]:
    """Each node's layer in the net that was built from the graph, which has Splits of its own besides."""
    sites = [site for site in net.wiring.sites if site.layer.type != "Split"]
    nodes = [node for node in graph.nodes if node.layer.type != "Split"]
    return dict(zip(nodes, sites, strict=True))


def _take_weights(sites: Mapping[Node, Site]) -> None:
    """Give each node its layer's blobs, and its layer's definition, which the weights may have amended."""
    for node, site in sites.items():
        if site.layer.blobs:
            node.layer.CopyFrom(site.layer.layer_param)
            trimming.clear_training_fields(node.layer)
            trimming.forget_learning(node.layer)
            node.weights = [blob.peek() for blob in site.layer.blobs]


def _fold(graph: Graph, sites: dict[Node, Site]) -> list[str]:
    folded, left = folding.fold(graph, sites)
    notes = [f"Folded {len(folded)} layers into the weights before them"] * bool(folded)
    return notes + [f"Did not fold {stored_weights.listing(nodes, 3)}: {cause}" for cause, nodes in left.items()]


def _plain(net: NetParameter) -> NetParameter:
    for layer in net.layer:
        if layer.type == "Input":
            make_plain(layer)
    return to_plain(net, check=False)


def _load_as_from_a_file(net: Net, weights: NetParameter) -> None:
    stored = [StoredLayer(layer.name, list(map(decode_blob, layer.blobs))) for layer in weights.layer]
    stored_weights.load(net.wiring, [("the deploy net", stored)], strict=True, adopt=True)


def _shapes(net: Net, names: Iterable[str]) -> dict[str, Shape]:
    return {name: net.blobs[name].shape for name in names}
