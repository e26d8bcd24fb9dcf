"""A deploy net's outputs: what the losses took for predictions, as probabilities or boxes."""

from collections import defaultdict
from collections.abc import Sequence

from caffelite.deploy.graph import Graph, Node, Value
from caffelite.deploy.selection import is_loss, is_scorer, sources
from caffelite.errors import DefinitionError
from caffelite.proto.caffe_pb2 import LayerParameter, MultiBoxLossParameter, SoftmaxParameter

_SYMMETRIC = "EuclideanLoss", "L1Loss", "SmoothL1Loss"
"""The losses whose prediction may be either bottom."""
_MARGINS = "MarginInnerProduct", "LargeMarginInnerProduct"
"""These need the label, and are there to train the features that they read."""


def add_heads(graph: Graph) -> tuple[list[Value], list[str]]:
    """Add the layers that turn scores into predictions. Returns the net's outputs, and notes on what was left out."""
    scorers = [node for node in graph.nodes if is_scorer(node.layer)]
    outputs, notes = _loose_ends(graph, scorers), []
    by_label: defaultdict[Value | Node, list[Node]] = defaultdict(list)
    trained = {_prediction(node) for node in scorers if is_loss(node.layer)}
    for node in scorers:
        if is_loss(node.layer) or _prediction(node) not in trained:
            by_label[_label(node) or node].append(node)
    for rivals in by_label.values():
        main = max(reversed(rivals), key=lambda node: (_weight(node), len(graph.needed_for([_prediction(node)]))))
        outputs.append(_head(graph, main))
        used = graph.needed_for(outputs)
        auxiliary = [node for node in rivals if is_loss(node.layer) and _prediction(node) not in used]
        notes += [f"Left out the auxiliary head '{_prediction(node).name}' of '{node.name}'" for node in auxiliary]
    return list(dict.fromkeys(outputs)), notes


def _loose_ends(graph: Graph, scorers: Sequence[Node]) -> list[Value]:
    """The tops that nothing reads and no label or loss feeds. In a net without any, those that it silences."""
    readers, feeding = graph.readers(), sources(graph)
    labels = graph.needed_for(filter(None, map(_label, scorers))) - graph.needed_for(map(_prediction, scorers))
    of_training = {value for value in labels if value.producer in feeding}
    for node in graph.nodes:
        if node in scorers or not of_training.isdisjoint(node.bottoms):
            of_training.update(node.tops)
    tops = [top for node in graph.nodes if node not in feeding for top in node.tops]
    ends = [top for top in tops if not readers[top] and top not in of_training]
    if ends or scorers:
        return ends
    return [top for top in tops if all(reader.layer.type == "Silence" for reader in readers[top])]


def _is_swapped(node: Node) -> bool:
    """Whether the label is the first bottom."""
    bottoms = node.bottoms
    return (
        node.layer.type in _SYMMETRIC and len(bottoms) > 1 and not _is_learned(bottoms[0]) and _is_learned(bottoms[1])
    )


def _is_learned(value: Value) -> bool:
    while not (value.producer.layer.HasField("convolution_param") or value.producer.layer.type == "InnerProduct"):
        if not value.producer.bottoms:
            return False
        value = value.producer.bottoms[0]
    return True


def _prediction(node: Node) -> Value:
    value = node.bottoms[1 if _is_swapped(node) else 0]
    return next(iter(value.producer.bottoms), value) if value.producer.layer.type in _MARGINS else value


def _label(node: Node) -> Value | None:
    place = {"MultiBoxLoss": 3, "ContrastiveLoss": 2}.get(node.layer.type, 0 if _is_swapped(node) else 1)
    return node.bottoms[place] if place < len(node.bottoms) else None


def _weight(node: Node) -> float:
    """A metric counts for less than any loss."""
    return abs(next(iter(node.layer.loss_weight), 1)) if is_loss(node.layer) else -1


def _head(graph: Graph, scorer: Node) -> Value:
    layer, scores = scorer.layer, _prediction(scorer)
    if scorer.bottoms[0].producer.layer.type in _MARGINS:
        return scores
    match layer.type:
        case "SoftmaxWithLoss" | "SoftmaxWithLossOHEM":
            return _softmax(graph, scores, layer.softmax_param.axis)
        case "InfogainLoss":
            return _softmax(graph, scores, layer.infogain_loss_param.axis)
        case "Accuracy" | "SegAccuracy" if not layer.accuracy_param.min_is_better:
            return _softmax(graph, scores, layer.accuracy_param.axis)
        case "CtcLoss" | "WarpCTCLoss":
            return _softmax(graph, scores, 2)
        case "SigmoidCrossEntropyLoss":
            return _reading(graph, scores, "Sigmoid") or graph.append("prob", LayerParameter(type="Sigmoid"), scores)
        case "MultiBoxLoss":
            return _reading(graph, scores, "DetectionOutput") or _detections(graph, scorer)
    return scores


def _reading(graph: Graph, value: Value, kind: str) -> Value | None:
    """The top of a layer of this type that reads the value, if the net has one already."""
    return next((node.tops[0] for node in graph.readers()[value] if node.layer.type == kind and node.tops), None)


def _softmax(graph: Graph, scores: Value, axis: int) -> Value:
    if scores.producer.layer.type in ("Softmax", "Sigmoid"):
        return scores
    return _reading(graph, scores, "Softmax") or graph.append("prob", _softmax_layer(axis), scores)


def _softmax_layer(axis: int) -> LayerParameter:
    return LayerParameter(type="Softmax", softmax_param=None if axis == 1 else SoftmaxParameter(axis=axis))


def _detections(graph: Graph, loss: Node) -> Value:
    """The tail of the SSD fork's deploy nets, with the thresholds that they have."""
    if len(loss.bottoms) < 4:
        raise DefinitionError(f"{graph.place(loss)}: MultiBoxLoss takes 4 to 6 bottom blob(s), not {len(loss.bottoms)}")
    param = loss.layer.multibox_loss_param
    offsets, scores, priors, _, *first_stage = loss.bottoms
    layer = LayerParameter(type="DetectionOutput")
    output = layer.detection_output_param
    output.num_classes = param.num_classes
    output.share_location = param.share_location
    output.background_label_id = param.background_label_id
    output.code_type = param.code_type
    output.nms_param.nms_threshold = 0.45
    output.nms_param.top_k = 400
    output.keep_top_k = 200
    output.confidence_threshold = 0.01
    if param.encode_variance_in_target:
        output.variance_encoded_in_target = True
    if first_stage:  # RefineDet's loss reads these scores as probabilities already
        output.objectness_score = param.objectness_score
    return graph.append("detection_out", layer, offsets, _class_scores(graph, scores, param), priors, *first_stage)


def _class_scores(graph: Graph, logits: Value, param: MultiBoxLossParameter) -> Value:
    if param.conf_loss_type == param.LOGISTIC:
        return graph.append(f"{logits.name}_sigmoid", LayerParameter(type="Sigmoid"), logits)
    reshape = LayerParameter(type="Reshape")
    reshape.reshape_param.shape.dim.extend([0, -1, param.num_classes])
    rows = graph.append(f"{logits.name}_reshape", reshape, logits)
    probabilities = graph.append(f"{logits.name}_softmax", _softmax_layer(2), rows)
    return graph.append(f"{logits.name}_flatten", LayerParameter(type="Flatten"), probabilities)
