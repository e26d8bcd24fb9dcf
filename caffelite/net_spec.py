"""pycaffe's NetSpec: a net written as Python calls.

n = NetSpec()
n.data = layers.Input(shape={"dim": [1, 3, 8, 8]})
n.pool = layers.Pooling(n.data, kernel_size=2, pool=params.Pooling.MAX)
prototxt = str(n.to_proto())
"""

from __future__ import annotations

import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from caffelite import plugins
from caffelite.errors import DefinitionError, blaming
from caffelite.proto import blocks, caffe_pb2
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter
from caffelite.proto.copying import assign
from caffelite.proto.strings import with_encoded_strings
from caffelite.proto.text import unknown_field


def param_name_dict() -> dict[str, str]:
    """For each layer type with a message of its own, that field's name less `_param`: InnerProduct, inner_product."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in LayerParameter.DESCRIPTOR.fields
        if field.message_type and field.name.endswith("_param")
    }


_INTEGERS = (
    FieldDescriptor.CPPTYPE_INT32, FieldDescriptor.CPPTYPE_INT64,
    FieldDescriptor.CPPTYPE_UINT32, FieldDescriptor.CPPTYPE_UINT64,
)  # fmt: skip
_OWN_FIELDS = {kind: f"{name}_param" for kind, name in param_name_dict().items()}


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field. A dict fills a message, and a repeated field takes a sequence or a single value."""
    field = proto.DESCRIPTOR.fields_by_name.get(name)
    if field is None:
        raise DefinitionError(unknown_field(name, proto.DESCRIPTOR))
    value = val.tolist() if hasattr(val, "tolist") else val
    for item in value if field.is_repeated and isinstance(value, list | tuple | range) else [value]:
        if field.message_type and isinstance(item, Mapping):
            part = getattr(proto, name).add() if field.is_repeated else getattr(proto, name)
            for key, setting in item.items():
                assign_proto(part, key, setting)
            continue
        if field.cpp_type in _INTEGERS and isinstance(item, float) and item.is_integer():
            item = int(item)  # such as channels / 2, which Python 2 made an int
        try:
            assign(proto, name, os.fspath(item) if isinstance(item, os.PathLike) else item)
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"{name} cannot be {item!r}: {error}") from None


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn, self.n = fn, n

    def __repr__(self) -> str:
        return f"<top {self.n} of a {self.fn.type_name} layer>"

    def to_proto(self) -> NetParameter:
        """The layers that this top depends on."""
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it reads, and its settings."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))

    def configure(self, layer: LayerParameter) -> LayerParameter:
        """Write the settings into `layer`: each in the type's own message if that has such a field."""
        own = getattr(layer, _OWN_FIELDS.get(self.type_name, ""), layer)
        settings = dict(self.params)
        if settings.keys() - {*own.DESCRIPTOR.fields_by_name, *layer.DESCRIPTOR.fields_by_name}:
            plugins.import_installed([self.type_name])
        if declared := blocks.by_type.get(self.type_name):
            own = layer.Extensions[declared]  # type: ignore[index]
            for key, value in settings.pop(declared.name, {}).items():
                assign_proto(own, key, value)
        for key, value in settings.items():
            in_own, in_layer = (key in message.DESCRIPTOR.fields_by_name for message in (own, layer))
            assign_proto(layer if in_layer and (key.endswith("param") or not in_own) else own, key, value)
        return layer


class NetSpec:
    """Tops by name. Assign them as attributes or items; a layer is named after its first top."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("tops", ()):
            raise AttributeError(f"the NetSpec has no top '{name}'")
        return self.tops[name]

    __setattr__, __delattr__ = __setitem__, __delitem__

    def __getattribute__(self, name: str) -> Any:
        """A top hides a method of the SSD fork, whose name is free in BVLC's NetSpec."""
        if name in ("keys", "vals", "update") and name in self.tops:
            return self.tops[name]
        return super().__getattribute__(name)

    def keys(self) -> list[str]:
        """The names of the tops, in the order of assignment."""
        return list(self.tops)

    def vals(self) -> list[Any]:
        """The tops, in the order of assignment."""
        return list(self.tops.values())

    def update(self, name: str, params: Mapping[str, Any]) -> None:
        """Add or replace settings of the layer that makes the top `name`."""
        top = self.tops[name]
        (top.fn if isinstance(top, Top) else top).params.update(params)

    def to_proto(self) -> NetParameter:
        """The net, with layers in the order of assignment. `str` of it is the prototxt."""
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise TypeError(f"'{name}' is not a Top (type is {type(top)})")
        return _write(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops: Top) -> NetParameter:
    """The layers that these tops depend on, named by type and number."""
    return _write(tops, {})


def _write(ends: Iterable[Top | Function], names: dict[Top | Function, str]) -> NetParameter:
    net, written, counts = NetParameter(), dict[Function, LayerParameter](), Counter[str]()

    def name(part: Top | Function, kind: str) -> str:
        if part not in names:
            counts[kind] += 1
            names[part] = f"{kind}{counts[kind]}"
        return names[part]

    # Depth first, on a stack of its own: nets are deeper than Python's recursion limit.
    stack = [end.fn if isinstance(end, Top) else end for end in ends][::-1]
    while stack:
        fn = stack.pop()
        if missing := [top.fn for top in fn.inputs if top.fn not in written]:
            stack += [fn, *reversed(missing)]
        elif fn not in written:
            kind, bottoms = fn.type_name, [written[top.fn].top[top.n] for top in fn.inputs]
            tops = bottoms if fn.in_place else [name(top, kind) for top in fn.tops]
            layer = net.layer.add(name=name(fn.tops[0] if fn.tops else fn, kind), type=kind, bottom=bottoms, top=tops)
            with blaming(f"layer '{layer.name}'"):
                written[fn] = fn.configure(layer)
    return with_encoded_strings(net)


class Layers:
    """`layers.Type(*bottoms, ntop=1, in_place=False, **settings)` gives the top, the tops, or with none the layer."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):
            raise AttributeError(type_name)

        def layer(*bottoms: Top, **settings: Any) -> Any:
            fn = Function(type_name, bottoms, settings)
            return fn.tops[0] if fn.ntop == 1 else fn.tops or fn

        return layer


class Parameters:
    """The constants of each layer type: `params.Pooling.MAX`."""

    def __getattr__(self, type_name: str) -> Any:
        return getattr(caffe_pb2, f"{type_name}Parameter")


layers = Layers()
params = Parameters()
