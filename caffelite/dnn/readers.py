"""Nets from files, or from their content as bytes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.dnn.darknet import DarknetNet
from caffelite.dnn.importer import read_definition
from caffelite.dnn.net import Net
from caffelite.errors import FormatError
from caffelite.files import StrPath
from caffelite.proto import NetDefinition, read_weights
from caffelite.proto.text import decode_text, read_text

Source = StrPath | bytes | bytearray | memoryview | NDArray[np.uint8]
"""A file's path, or its content."""

_BUFFER = "<buffer>"
_DEFINITIONS = {".prototxt": "caffe", ".cfg": "darknet"}
_WEIGHTS = {".caffemodel": "caffe", ".weights": "darknet"}


def readNetFromCaffe(
    prototxt: Source = "", caffeModel: Source | None = None, *, bufferProto: Source = "", bufferModel: Source = ""
) -> Net:
    definition, weights = _given(prototxt, bufferProto), _given(caffeModel, bufferModel)
    if not definition:
        raise FormatError("The prototxt's name, or its buffer, is empty.")
    text = decode_text(definition, _BUFFER) if isinstance(definition, bytes) else read_text(definition)
    net, unknown = read_definition(text, _name(definition))
    return Net(net, read_weights(weights) if weights else (), _name(weights), unknown)


def readNetFromDarknet(
    cfgFile: Source = "", darknetModel: Source | None = None, *, bufferCfg: Source = "", bufferModel: Source = ""
) -> Net:
    from caffelite.formats.darknet import translate_darknet

    cfg, weights = _given(cfgFile, bufferCfg), _given(darknetModel, bufferModel)
    net = NetDefinition(translate_darknet(cfg, weights or None, "opencv"), _name(cfg))
    return DarknetNet(net, _name(weights))


def readNet(model: Source = "", config: Source = "", framework: Source = "", **buffers: Source) -> Net:
    """`readNet(model, config)`, in either order, or `readNet(framework, bufferModel, bufferConfig)`."""
    kind, definition, weights = identify(model, config, framework, **buffers)
    if kind not in READERS:
        raise FormatError(
            f"readNet reads Caffe's and Darknet's files ({', '.join(_DEFINITIONS | _WEIGHTS)}), and not {kind!r}. "
            'If yours only have other names, add framework="caffe" or framework="darknet".'
        )
    return READERS[kind](definition, weights)


READERS: dict[str, Callable[[Source, Source], Net]] = {"caffe": readNetFromCaffe, "darknet": readNetFromDarknet}


def identify(
    model: Source = "",
    config: Source = "",
    framework: Source = "",
    bufferModel: Source = "",
    bufferConfig: Source = "",
    **others: Any,
) -> tuple[str, str | bytes, str | bytes]:
    """The framework, the definition and the weights among `readNet`'s arguments."""
    first, second, third = _given(model), _given(config), _given(framework)
    if isinstance(first, str) and (isinstance(second, bytes) or _given(bufferModel)):
        kind = first or str(third)
        return kind.lower(), _given(bufferConfig, third if first else ""), _given(second, bufferModel)
    suffixes = [Path(name).suffix.lower() if isinstance(name, str) else "" for name in (first, second)]
    known = [owner for suffix in suffixes if (owner := (_DEFINITIONS | _WEIGHTS).get(suffix))]
    swapped = suffixes[0] in _DEFINITIONS or suffixes[1] in _WEIGHTS
    kind = str(third).lower() or (known[0] if known else suffixes[0])
    return (kind, first, second) if swapped else (kind, second, first)


def _given(*sources: Source | None) -> str | bytes:
    """The first that is not empty, as a path or as content."""
    plain = (os.fspath(s) if isinstance(s, str | os.PathLike) else bytes(s) for s in sources if s is not None)
    return next(filter(None, plain), "")


def _name(source: str | bytes) -> str:
    """For messages."""
    return _BUFFER if isinstance(source, bytes) else source or "no weights file was given"
