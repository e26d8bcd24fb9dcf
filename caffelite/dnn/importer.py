"""From a prototxt to the layers that OpenCV would make of it, under the names that it would give them."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from caffelite.dnn import custom
from caffelite.dnn.rewrites import OPENCV_TYPES
from caffelite.dnn.settings import Settings, known_settings, unknown_settings
from caffelite.errors import DefinitionError, blaming
from caffelite.layers import TEST
from caffelite.layers.base import layer_class
from caffelite.net.filtering import is_included
from caffelite.proto import NetDefinition, StoredBlob, StoredLayer, decode_blob
from caffelite.proto.caffe_pb2 import BlobShape, LayerParameter, NetParameter, NetState
from caffelite.proto.lenient import Skipped, parse_leniently
from caffelite.proto.outline import outline
from caffelite.proto.syntax import read_fields
from caffelite.proto.upgrade import upgrade_in_place

_SHOWN_AS = {"ConvolutionDepthwise": "Convolution", "Resample": "Resize"}


@dataclass(frozen=True)
class Imported:
    """One of OpenCV's layers. A layer of the definition may make several."""

    name: str
    param: LayerParameter
    index: int
    """Which layer of the definition it comes from."""
    settings: Settings = field(default_factory=dict)
    stored: Sequence[StoredBlob] = ()

    @property
    def type(self) -> str:
        """What OpenCV calls its type."""
        return _SHOWN_AS.get(self.param.type, self.param.type)


def read_definition(text: str, origin: str) -> tuple[NetDefinition, dict[int, Settings]]:
    """The net without the fields that the schema lacks, and those fields by the numbers of their layers."""
    net, skipped = parse_leniently(text, NetParameter, origin)
    unknown = _by_layer(net, skipped, text, origin) if skipped else {}
    _settle_inputs(net)
    sources: list[int | None] = list(range(len(net.layer)))
    if net.layers or not all(layer.type in OPENCV_TYPES or custom.name_for(layer) for layer in net.layer):
        with blaming(origin):  # only then, since a name that a fork shares with OpenCV has OpenCV's meaning
            sources = upgrade_in_place(net)
    elif net.input:
        inputs = LayerParameter(name="input", type="Input", top=net.input)
        inputs.input_param.shape.extend(net.input_shape)
        net.layer.insert(0, inputs)
        sources.insert(0, None)
    spans = outline(text)
    lines = [None if source is None else spans[source].start[0] for source in sources]
    return NetDefinition(net, origin, lines), {n: unknown[s] for n, s in enumerate(sources) if s in unknown}


def import_layers(net: NetParameter, weighted: list[StoredLayer], unknown: Mapping[int, Settings]) -> list[Imported]:
    """The layers that run, with the Input layers. Their weights are taken out of `weighted`."""
    layers, seen = list[Imported](), Counter[str]()
    for index in _running(net):
        param = net.layer[index]
        name = f"{param.name}_{seen[param.name]}" if seen[param.name] else param.name
        seen[param.name] += param.type != "Input" or index > 0 or param.name != "input"
        settings = known_settings(param) | unknown.get(index, {})
        layers += _parts(Imported(name, param, index, settings, _take_weights(param, weighted)))
    return layers


def _by_layer(net: NetParameter, skipped: Sequence[Skipped], text: str, origin: str) -> dict[int, Settings]:
    """A bad value is an error, as in OpenCV, unless it is for a class of the user's to judge."""
    starts = [block.start for block in read_fields(text).fields if block.name in ("layer", "layers")]
    numbers = {start: number for number, start in enumerate(starts)}
    unknown = defaultdict[int, Settings](dict)
    for skip in skipped:
        number = numbers.get(skip.layer.start) if skip.layer else None
        layer = net.layer[number] if number is not None and net.layer else None
        is_users = layer is not None and (custom.name_for(layer) or not layer_class(layer.type))
        if (skip.kind != "field" and not is_users) or not starts:
            line = text.count("\n", 0, skip.field.start) + 1
            raise DefinitionError(f"{origin}:{line}: {f'layer {layer.name!r}: ' if layer else ''}{skip.complaint}")
        if number is not None:
            unknown[number] |= unknown_settings(skip.field)
    return unknown


def _settle_inputs(net: NetParameter) -> None:
    """Give each `input` one `input_shape`. OpenCV needs none, so it may be empty."""
    shapes = list(net.input_shape) or [BlobShape(dim=net.input_dim[n : n + 4]) for n in range(0, len(net.input_dim), 4)]
    shapes += [BlobShape()] * len(net.input)
    del net.input_shape[:], net.input_dim[:]
    net.input_shape.extend(shapes[: len(net.input)])


def _running(net: NetParameter) -> list[int]:
    """The numbers of the TEST phase's layers. Stages and levels count only if the net could not run without them."""
    state = NetState(stage=net.state.stage)
    tested = [number for number, layer in enumerate(net.layer) if _is_tested(layer)]
    layers = [net.layer[number] for number in tested]
    made = Counter(top for layer in layers for top in layer.top if top not in layer.bottom)
    ruled = [layer for layer in layers if layer.include or layer.exclude]
    if all(layer.type in OPENCV_TYPES and all(made[top] <= 1 for top in layer.top) for layer in ruled):
        return tested
    return [number for number in tested if is_included(net.layer[number], state)]


def _is_tested(layer: LayerParameter) -> bool:
    """Whether there is a stage or a level at which the TEST phase has it."""
    if layer.include:
        return any(rule.phase == TEST or not rule.HasField("phase") for rule in layer.include)
    return not any(rule.phase == TEST and len(rule.ListFields()) == 1 for rule in layer.exclude)


def _take_weights(param: LayerParameter, weighted: list[StoredLayer]) -> list[StoredBlob]:
    """Remove and return a layer's weights: those of its first namesake, or else those in its definition."""
    inline = list(map(decode_blob, param.blobs))
    param.ClearField("blobs")
    namesakes = [number for number, source in enumerate(weighted) if source.name == param.name]
    return weighted.pop(namesakes[0]).blobs if namesakes else inline


def _parts(layer: Imported) -> Iterator[Imported]:
    param, bottoms, tops = layer.param, list(layer.param.bottom), list(layer.param.top)

    def part(kind: str, bottom: Sequence[str], top: Sequence[str]) -> LayerParameter:
        return LayerParameter(name=param.name, type=kind, bottom=bottom, top=top)

    if param.type == "Convolution" and 0 < len(tops) == len(bottoms):
        for bottom, top in zip(bottoms, tops, strict=True):
            single = copy.deepcopy(param)
            single.bottom[:], single.top[:] = [bottom], [top]
            yield replace(layer, name=top, param=single)
    elif param.type == "Axpy" and len(bottoms) == 3 and not custom.name_for(param):
        scaled = f"{layer.name}/scale"
        yield Imported(scaled, part("Scale", bottoms[1::-1], [scaled]), layer.index, {"axis": [0]})
        yield Imported(layer.name, part("Eltwise", [scaled, bottoms[2]], tops), layer.index)
    elif param.type == "BatchNorm" and _standardizes_by_itself(layer):
        standardized, eps = f"{layer.name}/mvn", param.batch_norm_param.eps
        settings: Settings = {"eps": [eps], "across_batch": [True]}  # as in Caffe: OpenCV refuses a batch
        yield Imported(standardized, part("MVN", bottoms, [standardized]), layer.index, settings)
        ones = np.ones(layer.stored[0].data.size, np.float32)
        neutral = [StoredBlob(0 * ones), StoredBlob(ones)]
        yield Imported(layer.name, part("BatchNorm", [standardized], tops), layer.index, {"eps": [eps]}, neutral)
    else:
        yield layer


def _standardizes_by_itself(layer: Imported) -> bool:
    """Whether it is BVLC's BatchNorm, and told to leave its stored statistics aside."""
    param = layer.param.batch_norm_param
    return param.HasField("use_global_stats") and not param.use_global_stats and len(layer.stored) in (2, 3)
