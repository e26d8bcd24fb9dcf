"""Writing a translated net as a prototxt and a caffemodel."""

from collections.abc import Sequence
from copy import deepcopy

from caffelite.errors import FileError
from caffelite.files import StrPath, as_path, together
from caffelite.proto import write_binary, write_text
from caffelite.proto.caffe_pb2 import NetParameter


def check_distinct(sources: Sequence[StrPath], targets: Sequence[StrPath]) -> None:
    taken = {as_path(path).resolve() for path in sources}
    for path in targets:
        if as_path(path).resolve() in taken:
            raise FileError(f"{path} is already in use here: the inputs and the outputs must be different files")
        taken.add(as_path(path).resolve())


def without_weights(net: NetParameter) -> NetParameter:
    definition = deepcopy(net)
    for layer in definition.layer:
        layer.ClearField("blobs")
    return deepcopy(definition)  # a message keeps the memory of the fields that were cleared


def write_net(net: NetParameter, prototxt: StrPath, caffemodel: StrPath | None) -> None:
    """The net has its weights inside it. Neither file appears until both are whole."""
    with together():
        if caffemodel is not None:
            write_binary(caffemodel, net)
        write_text(prototxt, without_weights(net))
