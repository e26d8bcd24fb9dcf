"""A net's learnable blobs, each once however many layers share it."""

from collections.abc import Iterator
from dataclasses import dataclass

from caffelite.engine import Blob
from caffelite.errors import DefinitionError
from caffelite.layers import Layer
from caffelite.proto.caffe_pb2 import ParamSpec


@dataclass(eq=False)
class Parameter:
    blobs: list[Blob]
    number: int
    """Its place among the `blobs` of its owner."""
    owner: str
    """The name of the first layer that has it."""
    spec: ParamSpec
    """Its `lr_mult` and `decay_mult`, from whichever of its layers states them."""

    @property
    def blob(self) -> Blob:
        """A script may put another in its place."""
        return self.blobs[self.number]


class Parameters:
    def __init__(self) -> None:
        self._all: list[Parameter] = []
        self._by_name: dict[str, Parameter] = {}

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._all)

    def add(self, layer: Layer) -> list[ParamSpec]:
        """Take in a layer's blobs, sharing those whose names are known. Returns each one's spec as it is written."""
        specs = list(layer.layer_param.param)
        if len(specs) > len(layer.blobs):
            raise DefinitionError(f"there are {len(specs)} param entries, but only {len(layer.blobs)} blobs")
        specs += [ParamSpec()] * (len(layer.blobs) - len(specs))
        for number, (blob, spec) in enumerate(zip(layer.blobs, specs, strict=True)):
            if spec.name in self._by_name:
                _share(blob, spec, self._by_name[spec.name])
                continue
            self._all.append(Parameter(layer.blobs, number, layer.name, ParamSpec()))
            self._all[-1].spec.CopyFrom(spec)
            if spec.name:
                self._by_name[spec.name] = self._all[-1]
        return specs


def _share(blob: Blob, spec: ParamSpec, shared: Parameter) -> None:
    complaint = f"cannot share param '{spec.name}' with layer '{shared.owner}'"
    fits = (
        blob.count == shared.blob.count if spec.share_mode == ParamSpec.PERMISSIVE else blob.shape == shared.blob.shape
    )
    if not fits:
        raise DefinitionError(f"{complaint}: its shape is {shared.blob.shape} there and {blob.shape} here")
    for field in "lr_mult", "decay_mult":
        if spec.HasField(field):
            if shared.spec.HasField(field) and getattr(spec, field) != getattr(shared.spec, field):
                raise DefinitionError(f"{complaint}: they give it different values of {field}")
            setattr(shared.spec, field, getattr(spec, field))
    blob.share_data(shared.blob)
    blob.share_diff(shared.blob)
