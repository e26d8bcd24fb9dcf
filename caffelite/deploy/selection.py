"""Which layers of a definition a deploy net starts from, and what each is there for."""

from caffelite.deploy.graph import Graph, Node
from caffelite.errors import DefinitionError, blaming
from caffelite.layers import OpLayer
from caffelite.layers.base import layer_class
from caffelite.net.filtering import is_included
from caffelite.net.splits import unknown_bottoms
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetState, Phase

_METRICS = "Accuracy", "SegAccuracy", "LabelsequenceAccuracy", "DetectionEvaluate"


def is_loss(layer: LayerParameter) -> bool:
    """A Python layer is one by its weight, and a type that is not supported also by its name."""
    if layer.type == "Python" or not (kind := layer_class(layer.type)):
        return any(layer.loss_weight) or layer.type.endswith("Loss")
    return kind.is_loss


def is_scorer(layer: LayerParameter) -> bool:
    """Whether it compares predictions with labels."""
    return bool(layer.bottom) and (layer.type in _METRICS or is_loss(layer))


def sources(graph: Graph) -> list[Node]:
    """The Input and data layers. DummyData is one if there is no other, and is else a constant."""
    found = [n for n in graph.nodes if not n.bottoms and not issubclass(layer_class(n.layer.type) or object, OpLayer)]
    return [node for node in found if node.layer.type != "DummyData"] or found


def select(definition: NetDefinition, level: int, stages: list[str]) -> Graph:
    """The layers of TEST, with the losses of TRAIN that tell what its ends mean. Without test data, TRAIN's."""
    layers = definition.param.layer
    test, train = (_included(definition, phase, level, stages) for phase in (TEST, TRAIN))

    def is_whole(numbers: list[int]) -> bool:
        return bool(numbers) and not any(unknown_bottoms([layers[number] for number in numbers]))

    if not is_whole(test) and is_whole(train):
        return Graph(definition, train)
    if not test:
        raise DefinitionError(f"{definition.origin} has no layers in TEST or TRAIN at this level and stage")
    made = {top for number in test for top in layers[number].top}
    read = {bottom for number in test if not is_scorer(layers[number]) for bottom in layers[number].bottom}
    losses = [
        number
        for number in sorted({*train} - {*test})
        if is_scorer(layers[number]) and made.issuperset(layers[number].bottom) and layers[number].bottom[0] not in read
    ]
    return Graph(definition, test + losses)


def _included(definition: NetDefinition, phase: Phase.ValueType, level: int, stages: list[str]) -> list[int]:
    state = NetState(phase=phase, level=level, stage=[*definition.param.state.stage, *stages])
    numbers = []
    for number, layer in enumerate(definition.param.layer):
        with blaming(f"{definition.where(number)}: layer '{layer.name}'"):
            if is_included(layer, state):
                numbers.append(number)
    return numbers
