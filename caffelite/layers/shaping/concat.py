"""Joining blobs along an axis."""

from collections.abc import Sequence

from google.protobuf.message import Message

from caffelite.engine import Blob, Tensor, concatenate
from caffelite.errors import DefinitionError
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import ConcatParameter


def chosen_axis(param: Message, old_name: str) -> int:
    """The `axis` field, which may go by its old name."""
    if param.HasField("axis") and param.HasField(old_name):
        raise DefinitionError(f"give either axis or {old_name}, not both")
    return int(getattr(param, old_name if param.HasField(old_name) else "axis"))


class Concat(OpLayer, type="Concat", bottoms=(1, None), tops=1):
    """The bottoms one after another along `axis`."""

    param: ConcatParameter
    only_picks = True

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.shares_data = self.shares_diff = len(bottom) == 1
        super().setup(bottom, top)

    def value(self, *xs: Tensor) -> Tensor:
        return concatenate(xs, chosen_axis(self.param, "concat_dim"))
