"""Exporting a net: build the model, check it, and only then write it."""

from importlib.util import find_spec
from typing import NamedTuple

from caffelite.engine import Shape
from caffelite.errors import DefinitionError
from caffelite.extras import require
from caffelite.files import StrPath, write_bytes
from caffelite.net import Net

PRECISIONS = "f32", "int8"


class Export(NamedTuple):
    """What was written. A dynamic axis has a name in place of its length."""

    inputs: dict[str, tuple[int | str, ...]]
    outputs: dict[str, tuple[int | str, ...]]
    static: dict[str, str]
    """Which of batch, height and width could not be dynamic, and why."""
    checks: list[tuple[dict[str, Shape], float]]
    """The input shapes of each run in ONNX Runtime, and its largest difference over the blob's largest value."""


def export_onnx(net: Net, path: StrPath, *, dynamic: bool = True, check: bool = True) -> Export:
    """Write the net's forward pass, with its present weights, in standard ONNX operators.

    Batch, height and width are `dynamic` as far as the net allows. With `check`, and ONNX Runtime installed, a model
    that does not give the net's results is an error and is not written. The net itself stays as it is.
    A net in int8 is written in QDQ form, with its own scales.
    """
    if net.precision not in PRECISIONS:
        raise DefinitionError(f"ONNX export writes {' or '.join(PRECISIONS)}, but the net is in {net.precision}")
    require("onnx", "onnx")
    from caffelite.formats.onnx.check import compare
    from caffelite.formats.onnx.model import Model

    model = Model(net, dynamic=dynamic)
    checks = compare(model, net) if check and find_spec("onnxruntime") else []
    write_bytes(path, model.proto.SerializeToString())
    inputs, outputs = (
        {port.name: tuple(dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim) for port in ports}
        for ports in (model.proto.graph.input, model.proto.graph.output)
    )
    return Export(inputs, outputs, model.static, checks)
