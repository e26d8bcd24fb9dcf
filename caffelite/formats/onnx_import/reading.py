"""Reading an ONNX file into one checked model without functions, and choosing the shapes of its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.utils
import onnx.version_converter
from onnx.external_data_helper import load_external_data_for_model

from caffelite.engine import Shape
from caffelite.engine.blob import checked_shape
from caffelite.errors import FormatError, ShapeError, did_you_mean
from caffelite.files import StrPath, as_path, read_bytes

STANDARD_DOMAINS = "", "ai.onnx"
_NUMBERS = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code))
    for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")
}
_OLDEST_OPSET = 13
"""Older models are converted to this one, in which Softmax, Resize and others have their present meaning."""


def read_model(path: StrPath) -> tuple[onnx.ModelProto, set[Path]]:
    """The model with all its weights, and the other files that held them."""
    content, folder = read_bytes(path), as_path(path).parent
    with _refusing(f"{path} is damaged, or is not an ONNX model"):
        model = onnx.load_model_from_string(content)
        places = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        files = {folder / entry.value for entry in places if entry.key == "location"}
    with _refusing(f"The external data of {path} must be whole, in the model's folder, and not behind a link"):
        load_external_data_for_model(model, str(folder))
    with _refusing(f"{path} is not a valid ONNX model of at most 2 GB"):
        onnx.checker.check_model(model)
    return model, files


@contextmanager
def _refusing(verdict: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # those of protobuf and of onnx's C++ have no base of their own
        raise FormatError(f"{verdict}: {first_line(error)}") from error


def modernised(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model without local functions, in an opset that the translation knows."""
    with _refusing(f"export it with opset {_OLDEST_OPSET} or later, since onnx cannot convert it"):
        if model.functions:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        if opset_of(model) < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return model


def cut_at(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """The part of the model that computes these values."""
    known = [name for node in model.graph.node for name in node.output]
    for name in outputs:
        if name not in known:
            raise FormatError(f"no node computes '{name}'.{did_you_mean(name, known)}")
    described = {port.name for port in (*model.graph.value_info, *model.graph.output)}
    model.graph.value_info.extend(onnx.ValueInfoProto(name=name) for name in outputs if name not in described)
    with _refusing("it cannot be cut there"):
        inputs = [port.name for port in true_inputs(model)]
        return onnx.utils.Extractor(model).extract_model(inputs, list(dict.fromkeys(outputs)))


def opset_of(model: onnx.ModelProto) -> int:
    return next((int(s.version) for s in model.opset_import if s.domain in STANDARD_DOMAINS), _OLDEST_OPSET)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def true_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights among the inputs too."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return [port for port in model.graph.input if port.name not in stored]


def input_shapes(model: onnx.ModelProto, given: Mapping[str, Sequence[int]] | Sequence[int] | None) -> dict[str, Shape]:
    """A dynamic batch is 1 unless it is given. Any other dynamic axis must be given."""
    ports = {port.name: port for port in true_inputs(model)}
    if not ports or not model.graph.output:
        raise FormatError("the model needs at least one input and one output")
    if given is not None and not isinstance(given, Mapping):
        if len(ports) > 1:
            raise ShapeError(f"the model has the inputs {', '.join(ports)}: say which one the shape is for")
        given = dict.fromkeys(ports, given)
    given = given or {}
    for name in given.keys() - ports.keys():
        raise ShapeError(f"there is no input '{name}', only {', '.join(ports)}.{did_you_mean(name, ports)}")
    return {name: checked_shape(_input_shape(port, given.get(name))) for name, port in ports.items()}


def _input_shape(port: onnx.ValueInfoProto, given: Sequence[int] | None) -> Shape:
    if port.type.tensor_type.elem_type not in _NUMBERS:
        raise FormatError(f"input '{port.name}' must be a tensor of real numbers")
    dims = port.type.tensor_type.shape.dim
    declared = ",".join(str(dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?") for dim in dims)
    if given is None:
        if any(dim.dim_value < 1 for dim in dims[1:]):
            raise ShapeError(
                f"input '{port.name}' has dynamic axes. Give their lengths, as in -shape {port.name}={declared}"
            )
        return tuple(max(dim.dim_value, 1) for dim in dims)
    fits = (size > 0 and (dim.dim_value < 1 or dim.dim_value == size) for dim, size in zip(dims, given, strict=True))
    if len(given) != len(dims) or not all(fits):
        raise ShapeError(f"input '{port.name}' is {declared} in the model, which {','.join(map(str, given))} is not")
    return tuple(given)
