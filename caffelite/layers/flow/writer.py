"""Saving flows in Middlebury's format."""

from collections.abc import Sequence
from pathlib import Path

from caffelite.data.flows import write_flow
from caffelite.engine import Blob
from caffelite.errors import DefinitionError, ShapeError
from caffelite.files import as_path, explaining_write
from caffelite.layers.base import Layer, saved_count
from caffelite.proto.caffe_pb2 import WriterParameter


class FLOWriter(Layer, type="FLOWriter", bottoms=1, tops=0):
    """Saves each flow as a Middlebury `.flo` file, such as `folder/prefix0000012suffix.flo` in pass 12, from 0 on.

    In a batch of several, the item's number follows that of the pass: `0000012(003)`.
    """

    param: WriterParameter

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        if self.param.normalize or self.param.scale != 1:
            raise DefinitionError("FLOWriter writes flows as they are: scale them with a Power layer before it")
        self._passes = 0
        self.reshape(bottom, top)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        shape = bottom[0].shape
        if len(shape) != 4 or shape[1] != 2:
            raise ShapeError(f"a flow has shape (batch, 2, height, width), not {shape}")
        if self.param.file and shape[0] > 1:
            raise DefinitionError(f"one file cannot hold a batch of {shape[0]} flows: give a folder instead")

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        param, batch = self.param, bottom[0].shape[0]
        for number, flow in enumerate(bottom[0].peek()):
            item = f"({number:03})" if batch > 1 else ""
            name = f"{param.prefix}{self._passes:07}{item}{param.suffix}.flo"
            path = as_path(param.file or Path(param.folder, name))
            with explaining_write(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            write_flow(path, flow)
        self._passes += 1

    def save_state(self) -> list[int]:
        return [self._passes]

    def load_state(self, state: Sequence[int]) -> None:
        self._passes = saved_count(state, "a FLOWriter")
