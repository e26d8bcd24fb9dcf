"""Giving OpenCV 5 back the readers that it dropped."""

import importlib
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from caffelite.dnn import custom, readers
from caffelite.dnn.detection import DetectionModel
from caffelite.dnn.models import ClassificationModel, KeypointsModel, Model, SegmentationModel
from caffelite.dnn.net import Net
from caffelite.errors import CaffeError

_MODELS = Model, ClassificationModel, DetectionModel, KeypointsModel, SegmentationModel


def install(replace: bool = False) -> None:
    """Let `cv2.dnn` read Caffe's and Darknet's files through caffelite, for code that cannot be edited.

    An OpenCV that still has its own readers keeps them, unless `replace` is set. Other formats stay with OpenCV.
    """
    try:
        cv2: Any = importlib.import_module("cv2")
    except ImportError as error:
        raise CaffeError("install() needs OpenCV. Without it, use `from caffelite import dnn` for cv2.dnn.") from error
    present = getattr(cv2.dnn, "readNetFromCaffe", None)
    if present is readers.readNetFromCaffe or (present and not replace):
        return
    for reader in readers.READERS.values():
        setattr(cv2.dnn, reader.__name__, reader)
    cv2.dnn.readNet = _sharing_formats(cv2.dnn.readNet)
    for ours in _MODELS:
        shared = _sharing_models(getattr(cv2.dnn, ours.__name__), ours)
        setattr(cv2.dnn, ours.__name__, shared)
        setattr(cv2, f"dnn_{ours.__name__}", shared)
    cv2.dnn_registerLayer = _both(cv2.dnn_registerLayer, custom.registerLayer)
    cv2.dnn_unregisterLayer = _both(cv2.dnn_unregisterLayer, custom.unregisterLayer)


def _sharing_formats(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def readNet(*arguments: Any, **named: Any) -> Any:
        kind, definition, weights = readers.identify(*arguments[:3], **named)  # a fourth chooses OpenCV's engine
        return readers.READERS[kind](definition, weights) if kind in readers.READERS else theirs(*arguments, **named)

    return readNet


def _sharing_models(theirs: Callable[..., Any], ours: type[Model]) -> Callable[..., Any]:
    def make(*arguments: Any, **named: Any) -> Any:
        given = [*arguments, *named.values()]
        if all(isinstance(value, str | os.PathLike) for value in given):
            is_ours = readers.identify(*arguments, **named)[0] in readers.READERS
        else:
            is_ours = isinstance(given[0], Net)
        return (ours if is_ours else theirs)(*arguments, **named)

    return make


def _both(theirs: Callable[..., None], ours: Callable[..., None]) -> Callable[..., None]:
    @wraps(theirs)
    def call(*arguments: Any) -> None:
        theirs(*arguments)
        ours(*arguments)

    return call
