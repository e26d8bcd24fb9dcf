"""Taking out what only training needs."""

from caffelite.deploy.graph import Graph, Node
from caffelite.deploy.selection import is_scorer, sources
from caffelite.errors import warn
from caffelite.net.weights import listing
from caffelite.proto.caffe_pb2 import TEST, LayerParameter, PowerParameter

_OF_TRAINING = "include", "exclude", "phase", "loss_weight", "propagate_down"
_IGNORED_BY_ALL = (
    "engine", "multinode", "forward_type", "backward_type", "forward_math", "backward_math", "cudnn_math_override",
)  # fmt: skip
"""Forks' settings that change no result, and that BVLC Caffe cannot parse."""


def use_stored_statistics(graph: Graph) -> None:
    """In a net that was written for training alone, `use_global_stats: false` is not meant for predictions."""
    feeding = [node.layer for node in sources(graph)]
    has_test_data = any(rule.HasField("phase") and rule.phase == TEST for layer in feeding for rule in layer.include)
    if has_test_data or not any(is_scorer(node.layer) for node in graph.nodes):
        return
    for node in graph.nodes:
        if node.layer.batch_norm_param.HasField("use_global_stats"):
            node.layer.batch_norm_param.use_global_stats = True


def prune(graph: Graph) -> None:
    """Keep the layers that the outputs need. A Silence layer keeps their spare tops from being outputs too."""
    needed = graph.needed_for(graph.outputs)
    graph.nodes = [node for node in graph.nodes if not needed.isdisjoint(node.tops)]
    if spare := [top for node in graph.nodes for top in node.tops if top not in needed]:
        graph.nodes.append(Node(LayerParameter(name="silence", type="Silence"), spare))


def settle(graph: Graph) -> None:
    """Make each layer that of TEST in any state: not random, and writing no files."""
    if sampling := [node for node in graph.nodes if node.layer.dropout_param.sample_weights_test]:
        warn(f"{graph.origin}: {listing(sampling)} drop at random in TEST too. The deploy net does not sample.")
    for node in sampling:
        node.layer.dropout_param.ClearField("sample_weights_test")
    for node in graph.nodes:
        clear_training_fields(node.layer)
        if node.layer.detection_output_param.HasField("save_output_param"):
            node.layer.detection_output_param.ClearField("save_output_param")


def clear_training_fields(layer: LayerParameter) -> None:
    for name in *_OF_TRAINING, *_IGNORED_BY_ALL:
        layer.ClearField(name)  # type: ignore[arg-type]


def remove_margins(graph: Graph) -> None:
    """LabelSpecificAdd changes nothing in TEST, but reads the labels."""
    graph.bypass(node for node in graph.nodes if node.layer.type == "LabelSpecificAdd" and node.bottoms and node.tops)


def remove_dropout(graph: Graph) -> None:
    """One that scales in TEST becomes a Power layer. So does one that gives an output its name."""
    idle: list[Node] = []
    for node in graph.nodes:
        if node.layer.type != "Dropout":
            continue
        param, (bottom,), (top,) = node.layer.dropout_param, node.bottoms, node.tops
        scale = 1 if param.scale_train else 1 - param.dropout_ratio
        if scale == 1 and (top.name == bottom.name or top not in graph.outputs):
            idle.append(node)
        else:
            node.layer = LayerParameter(name=node.name, type="Power", power_param=PowerParameter(scale=scale))
    graph.bypass(idle)


def forget_learning(layer: LayerParameter) -> None:
    """Clear the random fillers and the rates of a convolution or an inner product. Shared weights stay shared."""
    for block in "convolution_param", "inner_product_param":
        if layer.HasField(block):
            param = getattr(layer, block)
            param.ClearField("bias_filler")
            if param.weight_filler.type != "bilinear":  # tool chains know an upsampling by it
                param.ClearField("weight_filler")
            if not any(spec.name for spec in layer.param):
                layer.ClearField("param")
