"""What every layer is, and the registry of layer types."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, SupportsIndex

from google.protobuf.descriptor import FieldDescriptor

from caffelite import device, plugins
from caffelite.caching import cached_property
from caffelite.engine import Blob
from caffelite.errors import DefinitionError, FormatError, did_you_mean, warn
from caffelite.layers import discovery
from caffelite.proto import blocks, caffe_pb2, fork_of, read_layer
from caffelite.proto.caffe_pb2 import LayerParameter
from caffelite.proto.spellings import users_types
from caffelite.rng import StreamKeys

TRAIN: int = caffe_pb2.TRAIN
TEST: int = caffe_pb2.TEST

Count = int | tuple[int, int | None]
"""How many bottoms or tops a layer takes: exactly, or at least and at most."""

_registry: dict[str, type[Layer]] = {}
_FIELDS = {field.message_type.name: field.name for field in LayerParameter.DESCRIPTOR.fields if field.message_type}


def _rewiring(change: Callable[..., Any]) -> Any:
    @functools.wraps(change)
    def method(blobs: list[Blob], /, *arguments: Any, **options: Any) -> Any:
        for blob in blobs:
            blob.rewired()
        return change(blobs, *arguments, **options)

    return method


class BlobList(list[Blob]):
    """A layer's parameters. The next pass sees any change to which blob is where."""

    __setitem__, __delitem__ = _rewiring(list.__setitem__), _rewiring(list.__delitem__)
    insert, pop, remove = _rewiring(list.insert), _rewiring(list.pop), _rewiring(list.remove)
    clear, reverse, sort = _rewiring(list.clear), _rewiring(list.reverse), _rewiring(list.sort)

    def add_blob(self, *dims: SupportsIndex) -> None:
        self.append(Blob(dims))


class Layer:
    """A step from bottom blobs to top blobs. Subclass this to write one in NumPy, or OpLayer to write one in ops.

        class Negate(Layer, type="Negate", bottoms=1, tops=1): ...

    registers the type for prototxts. An annotation such as `param: ReLUParameter` makes `self.param` that message.
    It may also name a `Block` that the user declares.
    """

    type: ClassVar[str] = ""
    param: Any
    also_reads: ClassVar[tuple[str, ...]] = ()
    """The `..._param` blocks besides its own that it takes from `layer_param`."""
    is_loss: ClassVar[bool] = False
    """Whether the first top counts towards the loss unless the definition says otherwise."""
    labels: ClassVar[tuple[int, ...]] = ()
    """The bottoms that `force_backward` leaves without a gradient."""
    carried: Sequence[Blob] = ()
    """The blobs besides its parameters in which one pass leaves something for the next."""
    stream_keys: StreamKeys | None = None
    """A net gives all of its layers the same keys before setting them up, so that paired sources stay in step."""
    order_key: int | None = None
    """A net gives all of its layers one key before setting them up, so that paired sources stay in step."""
    first_blob: Blob | None = None
    """A net gives its layers the first of its blobs, which is as long as the batch."""
    shows_ties = False
    """Whether its tops tell which of several equal inputs it chose, as a pooling mask does."""
    direct = False
    """Whether it must give equal bits for equal windows, and so may not use Winograd's algorithm. A net sets this."""
    _counts: ClassVar[dict[str, Count]] = {"bottom": (0, None), "top": (0, None)}
    _field: ClassVar[str] = ""
    _declared: ClassVar[FieldDescriptor | None] = None

    def __init_subclass__(cls, type: str = "", bottoms: Count | None = None, tops: Count | None = None) -> None:
        given = {"bottom": bottoms, "top": tops}
        cls._counts = cls._counts | {side: count for side, count in given.items() if count is not None}
        if message := inspect.get_annotations(cls).get("param"):
            cls._declared = _declared_block(cls, message)
            cls._field = "" if cls._declared else _FIELDS.get(str(getattr(message, "__name__", message)), "")
        if type:
            cls.type = type
            if type not in _registry or not cls.__module__.startswith(f"{discovery.PACKAGE}."):
                _registry[type] = cls  # a user's class replaces ours, whichever is defined first
                blocks.by_type.pop(type, None)
                if cls._declared:
                    blocks.by_type[type] = cls._declared
            if not cls.__module__.startswith(f"{discovery.PACKAGE}."):
                users_types.add(type)

    def __init__(self, param: LayerParameter | str = "") -> None:
        """Take the layer's definition, as a message or as the text of its fields."""
        if self._declared and isinstance(param, str):
            param = blocks.bracketed(param, self._declared)
        self.layer_param = read_layer(param or LayerParameter())
        self.phase = int(self.layer_param.phase)
        self.share = device.share(training=self.phase == TRAIN)
        """This process's part of the data and of the random numbers, when several train together."""
        if self._field:
            self.param = getattr(self.layer_param, self._field)
        elif self._declared:
            self.param = blocks.settings_of(self.layer_param, self._declared)
        self.blobs = BlobList(Blob() for _ in self.layer_param.blobs)
        """The parameters: weights, biases and the like."""
        for blob, stored in zip(self.blobs, self.layer_param.blobs, strict=True):
            blob.from_proto(stored)
        self.self_sufficient = bool(self.blobs)
        """Whether its definition alone gives it meaningful parameters, so that it needs none from a weights file."""
        self.layer_param.ClearField("blobs")

    @cached_property
    def name(self) -> str:
        return self.layer_param.name

    def __repr__(self) -> str:
        return f"<{self.type or builtins.type(self).__name__} layer '{self.name}'>"

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Once, before all else: check the definition, make the parameters and shape the tops."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Shape the tops to fit the bottoms. A net calls it after `setup` and before every `forward`."""

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Compute the tops' data."""

    def backward(self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]) -> None:
        """From the tops' diffs, overwrite the diffs of the chosen bottoms and add to those of the parameters."""

    def save_state(self) -> list[int]:
        """What, besides its parameters, the layer needs to go on exactly where it is: a position, a random key."""
        return []

    def load_state(self, state: Sequence[int]) -> None:
        """The inverse of `save_state`."""

    def skip(self, passes: int) -> None:
        """Go to where the layer would be after this many forward passes from its start."""

    def check_counts(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        for (side, count), blobs in zip(self._counts.items(), (bottom, top), strict=True):
            least, most = (count, count) if isinstance(count, int) else count
            if len(blobs) < least or (most is not None and len(blobs) > most):
                wanted = f"at least {least}" if most is None else f"{least} to {most}" if most > least else least
                kind = self.type.rpartition(".")[2]
                raise DefinitionError(f"{kind} takes {wanted} {side} blob(s), not {len(blobs)}")


def _declared_block(layer: type[Layer], annotation: object) -> FieldDescriptor | None:
    """The extension that holds a layer's settings, if the annotation of its `param` names a Block."""
    if isinstance(annotation, str):
        annotation = getattr(sys.modules.get(layer.__module__), annotation, None)
    if not (isinstance(annotation, type) and issubclass(annotation, blocks.Block)):
        return None
    if annotation.extension is None:
        raise DefinitionError(f'{annotation.__name__} needs name="..._param" in its class line to be a layer\'s block')
    return annotation.extension


def saved_count(state: Sequence[int], kind: str) -> int:
    """For `load_state`, where the state is one counter. `kind` is the layer's type with its article."""
    if len(state) != 1 or state[0] < 0:
        raise FormatError(f"the saved state {list(state)} is not that of {kind} layer")
    return state[0]


def layer_type_list() -> list[str]:
    """The types that a definition can name. One with a dot in its name is private to the package that registers it."""
    discovery.import_all()
    return sorted(name for name in _registry if "." not in name)


def layer_class(name: str) -> type[Layer] | None:
    """The class that is registered for this type."""
    if name not in _registry:
        discovery.import_type(name)
    if name not in _registry:
        plugins.import_installed([name])
    return _registry.get(name)


def create_layer(param: LayerParameter | str) -> Layer:
    """A layer of the type that its definition names."""
    name = (read_layer(param) if isinstance(param, str) else param).type
    if found := layer_class(name):
        return _noting_ignored_blocks(found(param))
    raise DefinitionError(unknown_type(name))


def unknown_type(name: str) -> str:
    """Say that there is no such type, and where it comes from or what was probably meant."""
    if fork := fork_of(name):
        return f"Unknown layer type: {name}. It belongs to {fork}, and is not supported."
    return f"Unknown layer type: {name}.{did_you_mean(name, layer_type_list())}"


def _noting_ignored_blocks(layer: Layer) -> Layer:
    """Only of our own types do we know what they read."""
    if type(layer).__module__.startswith(f"{discovery.PACKAGE}.") and layer.type != "Python":
        for field, block in layer.layer_param.ListFields():
            if (
                field.name.endswith("_param")
                and field.name not in (layer._field, *layer.also_reads)
                and block.ByteSize()
            ):
                advice = f" Its settings go into {layer._field}." if layer._field else ""
                warn(f"{layer.type} layer '{layer.name}' ignores its {field.name}, as Caffe does.{advice}")
    return layer
