"""Turning a net's definition into one that goes through its test data in order, and ends where scoring begins."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from caffelite.data.label_map import warn_of_disagreement
from caffelite.errors import DefinitionError, did_you_mean
from caffelite.files import StrPath
from caffelite.net.filtering import is_included
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import DetectionEvaluateParameter, LayerParameter, NetState

_COMPARING = (
    ("DetectionEvaluate",),
    ("Accuracy", "SegAccuracy"),
    ("SoftmaxWithLoss", "SoftmaxWithLossOHEM", "MultinomialLogisticLoss", "InfogainLoss", "HingeLoss"),
)
"""The types whose first two bottoms are predictions and labels, most telling first."""
_PREDICTING = ("DetectionOutput",), ("Softmax",)
"""The types whose top is a prediction, for a net that does not compare it with its labels."""

_RANDOM_IN_SOURCES = "shuffle", "rand_skip", "mirror", "batch_sampler"
_RANDOM_IN_TRANSFORMS = "mirror", "distort_param", "expand_param"


class Task(NamedTuple):
    """What to run, and what to compare afterwards."""

    definition: NetDefinition
    predictions: str
    labels: str
    """The names of two blobs."""
    axis: int
    """The axis of the predictions that has the classes."""
    ignored_labels: list[int]
    min_is_better: bool
    """Whether the lowest score is the prediction, as among distances."""
    detection: DetectionEvaluateParameter | None
    """For a detector, the rules by which a detection is true."""
    place: str
    """For errors: the file, the line and the layer that all this comes from."""


def find_task(definition: NetDefinition, state: NetState, layer_name: str | None, database: StrPath | None) -> Task:
    """From the layer of this name, or else the last of the most telling type. The definition is left as it is."""
    param = copy.deepcopy(definition.param)
    included = {number: layer for number, layer in enumerate(param.layer) if is_included(layer, state)}
    sources = [layer for layer in included.values() if not layer.bottom and any(_source_blocks(layer))]
    if not sources:
        raise DefinitionError(
            f"{definition.origin} has no data layer in TEST that reads a database or a list: use the train_val or test "
            "prototxt. Input, Python and MemoryData layers cannot tell their examples"
        )
    number = _scored_layer(included, layer_name, definition.origin)
    scored = copy.deepcopy(param.layer[number])
    place = f"{definition.where(number)}: layer '{scored.name}'"
    compares = _is_among(scored, _COMPARING)
    blobs = scored.bottom[:2] if compares else [*scored.top[:1], *sources[0].top[1:2]]
    if len(blobs) < 2:
        raise DefinitionError(f"{place} has no labels to be compared with")

    for layer in sources:
        _make_plain(layer)
    for layer in included.values():
        if layer.type == "Dropout":
            layer.dropout_param.ClearField("sample_weights_test")
        elif layer.type == "DetectionOutput":
            layer.detection_output_param.save_output_param.ClearField("output_directory")
    detection = _detection_rules(scored)
    if database is not None:
        _redirect(sources, database)
        if detection:
            detection.ClearField("name_size_file")  # it describes the net's own database
    del param.layer[number if compares else number + 1 :]
    axis, ignored = _axis_and_ignored(scored)
    lowest = scored.type == "Accuracy" and scored.accuracy_param.min_is_better
    return Task(replace(definition, param=param), blobs[0], blobs[1], axis, ignored, lowest, detection, place)


def _scored_layer(layers: dict[int, LayerParameter], name: str | None, origin: str) -> int:
    known = {n: layer for n, layer in layers.items() if _is_among(layer, _COMPARING + _PREDICTING)}
    if name is not None:
        numbers = {layer.name: number for number, layer in known.items()}
        if name not in numbers:
            hint = did_you_mean(name, numbers)
            raise DefinitionError(f"{origin} has no layer {name!r} to score in TEST, only {list(numbers)}.{hint}")
        return numbers[name]
    is_detector = any(layer.type in ("MultiBoxLoss", "PriorBox") for layer in layers.values())
    for types in (_COMPARING[0], _PREDICTING[0]) if is_detector else _COMPARING + _PREDICTING:
        if found := [number for number, layer in known.items() if layer.type in types]:
            return found[-1]
    if is_detector:
        raise DefinitionError(f"{origin} has no DetectionOutput layer in TEST: use the detector's test prototxt")
    raise DefinitionError(
        f"{origin} has nothing to score in TEST: it needs an Accuracy, a Softmax or a loss of classes"
    )


def _is_among(layer: LayerParameter, groups: tuple[tuple[str, ...], ...]) -> bool:
    return any(layer.type in types for types in groups)


def _source_blocks(layer: LayerParameter) -> Iterator[Any]:
    """Its `data_param`, `image_data_param` and the like."""
    return (block for field, block in layer.ListFields() if field.name.endswith("data_param") and _has(block, "source"))


def _has(message: Any, field: str) -> bool:
    return field in message.DESCRIPTOR.fields_by_name


def _make_plain(layer: LayerParameter) -> None:
    """Take out all that is random."""
    for field, block in layer.ListFields():
        if field.name.endswith("_param"):
            for name in _RANDOM_IN_TRANSFORMS if field.name == "transform_param" else _RANDOM_IN_SOURCES:
                if _has(block, name):
                    block.ClearField(name)
    transform, dense = layer.transform_param, layer.dense_image_data_param
    if len(transform.resize_param.interp_mode) > 1:
        del transform.resize_param.interp_mode[1:]
    if len(transform.scale_factors) > 1:
        transform.ClearField("scale_factors")
    if dense.crop_height and dense.crop_width:  # this crop is random in TEST too, and the other is centred
        transform.crop_h, transform.crop_w = dense.crop_height, dense.crop_width
        dense.crop_height = dense.crop_width = 0


def _redirect(sources: list[LayerParameter], database: StrPath) -> None:
    if len(sources) > 1:
        raise DefinitionError(f"one database cannot stand for the layers {[layer.name for layer in sources]}")
    for block in _source_blocks(sources[0]):
        warn_of_disagreement(block.source, database)
        block.source = str(database)
        if _has(block, "backend"):
            block.ClearField("backend")


def _detection_rules(layer: LayerParameter) -> DetectionEvaluateParameter | None:
    if layer.type == "DetectionOutput":
        param = layer.detection_output_param
        background = param.background_label_id if param.background_label_id >= 0 else param.num_classes
        return DetectionEvaluateParameter(num_classes=param.num_classes, background_label_id=background)
    return layer.detection_evaluate_param if layer.type == "DetectionEvaluate" else None


def _axis_and_ignored(layer: LayerParameter) -> tuple[int, list[int]]:
    if layer.type == "SegAccuracy":
        return 1, list(layer.seg_accuracy_param.ignore_label)
    ignoring = layer.accuracy_param if layer.type == "Accuracy" else layer.loss_param
    axes = {"Accuracy": layer.accuracy_param.axis, "InfogainLoss": layer.infogain_loss_param.axis}
    return axes.get(layer.type, layer.softmax_param.axis), [ignoring.ignore_label] * ignoring.HasField("ignore_label")
