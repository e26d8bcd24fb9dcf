"""Importing a model: translate it, check the net, and only then write it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from caffelite.engine import Shape
from caffelite.errors import blaming
from caffelite.extras import require
from caffelite.files import StrPath, as_path
from caffelite.formats.writing import check_distinct, write_net
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import NetParameter

Shapes = Mapping[str, Sequence[int]] | Sequence[int] | None
"""The shape of each input by its name, or that of the only input."""


class Import(NamedTuple):
    """What was written."""

    net: NetParameter
    """With its weights inside it."""
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    difference: float | None
    """The largest from ONNX Runtime, over the output's largest value. Like the next, it is None without the check."""
    any_batch: bool | None
    """Whether the net works at other batch sizes."""


def translate_onnx(path: StrPath, shapes: Shapes = None, outputs: Sequence[str] = ()) -> NetParameter:
    """The net with its weights inside it, as `import_onnx` would write it, but unchecked."""
    require("onnx", "onnx")
    from caffelite.formats.onnx_import.reading import cut_at, input_shapes, read_model
    from caffelite.formats.onnx_import.translation import translate

    model, _ = read_model(path)
    with blaming(str(path)):
        model = cut_at(model, outputs) if outputs else model
        return translate(model, input_shapes(model, shapes), as_path(path).stem)


def import_onnx(
    path: StrPath,
    prototxt: StrPath,
    caffemodel: StrPath,
    *,
    shapes: Shapes = None,
    outputs: Sequence[str] = (),
    plain: bool = False,
    check: bool = True,
) -> Import:
    """Write the model as a Caffe net and its weights: both files, or on any error neither.

    `shapes` are needed if an axis besides the batch is dynamic. `outputs` names values at which to cut the model.
    With `plain`, the net has only what BVLC Caffe 1.0 reads. With `check`, it must give ONNX Runtime's results.
    """
    require("onnx", "onnx")
    from caffelite.formats.onnx_import.check import compare, takes_any_batch
    from caffelite.formats.onnx_import.reading import cut_at, input_shapes, read_model
    from caffelite.formats.onnx_import.translation import translate
    from caffelite.formats.plain import to_plain

    model, data_files = read_model(path)
    check_distinct([path, *data_files], [prototxt, caffemodel])
    with blaming(str(path)):
        model = cut_at(model, outputs) if outputs else model
        inputs = input_shapes(model, shapes)
        definition = translate(model, inputs, as_path(path).stem)
        if plain:
            definition = to_plain(definition, check=False)
        net = Net(definition)
        results = {port.name: tuple(net.blobs[port.name].shape) for port in model.graph.output}
        verdict = (compare(model, net), takes_any_batch(model, net)) if check else (None, None)
    write_net(definition, prototxt, caffemodel)
    return Import(definition, inputs, results, *verdict)
