"""Old syntax to today's: V0 and V1 layers, `input` fields, BatchNorm's multipliers and `solver_type`."""

import copy
from collections.abc import Sequence

from caffelite.errors import DefinitionError, did_you_mean, warn
from caffelite.proto.caffe_pb2 import BlobShape, LayerParameter, NetParameter, SolverParameter, V1LayerParameter
from caffelite.proto.copying import assign
from caffelite.proto.spellings import rewrite_spellings

_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")  # by SolverType's number

# The V1 types that are not simply their words, capitalised and joined.
_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "CONVOLUTION3D": "Convolution3D",
    "CROP": "AutoCrop",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "NONE": "",
    "POOLING3D": "Pooling3D",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_V1_PARAM_SPECS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_V1_FIELDS = {"softmaxloss_param": "loss_param"}
_TRANSFORMS = ("scale", "mean_file", "crop_size", "mirror")

# The V0 types and fields whose V1 names differ by more than letter case.
_V0_TYPES = {"conv": "convolution", "images": "image_data", "innerproduct": "inner_product", "pool": "pooling"}
_V0_FIELDS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}


def upgrade_net(net: NetParameter) -> NetParameter:
    """A copy of `net` in today's syntax. Forks' spellings stay, since a binary file numbers their fields otherwise."""
    net = copy.deepcopy(net)
    upgrade_syntax(net)
    return net


def upgrade_in_place(net: NetParameter) -> list[int | None]:
    """`upgrade_syntax`, and then forks' spellings are rewritten too."""
    sources = upgrade_syntax(net)
    rewrite_spellings(net)
    return sources


def upgrade_syntax(net: NetParameter) -> list[int | None]:
    """Upgrade `net`, and give for each of its layers the index of the one that it was written as, if any."""
    if net.layer and net.layers:
        raise DefinitionError("the net has both `layer` and the old `layers` blocks. Write all of them one way.")
    sources: list[int | None] = list(range(len(net.layer)))
    for index, old in _without_padding_layers(net.layers):
        net.layer.append(_from_v1(_from_v0(old) if old.HasField("layer") else old))
        sources.append(index)
    net.ClearField("layers")
    if net.input:
        if net.input_shape or net.input_dim:  # old caffemodels name their inputs without shapes
            net.layer.insert(0, _input_layer(net))
            sources.insert(0, None)
        del net.input[:], net.input_shape[:], net.input_dim[:]
    for layer in net.layer:
        if layer.type == "BatchNorm" and len(layer.param) == 3:  # statistics, which a solver must leave alone
            for spec in layer.param:
                spec.lr_mult = spec.decay_mult = 0
    return sources


def upgrade_solver(solver: SolverParameter) -> SolverParameter:
    """A copy of `solver` in today's syntax. Nets inside it are upgraded when they are read."""
    solver = copy.deepcopy(solver)
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise DefinitionError("the solver has both `type` and the old `solver_type`. Keep `type` only.")
        solver.type = _SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")
    return solver


def _input_layer(net: NetParameter) -> LayerParameter:
    has_clips = len(net.input_dim) == 5 * len(net.input) and any(layer.type == "Convolution3D" for layer in net.layer)
    rank = 5 if has_clips else 4  # C3D's blobs have a length too
    field, given, each = ("input_shape", net.input_shape, 1) if net.input_shape else ("input_dim", net.input_dim, rank)
    if len(given) != (needed := each * len(net.input)):
        complaint = f"the net has {len(given)} `{field}` entries, but its inputs {list(net.input)} take {needed}."
        if len(given) < needed:
            raise DefinitionError(f"{complaint} Give each input an input_shape {{ dim: ... }}.")
        warn(f"{complaint} The rest are ignored.")
    layer = LayerParameter(name="input", type="Input", top=net.input)
    layer.input_param.shape.extend(
        net.input_shape[:needed] or [BlobShape(dim=net.input_dim[i : i + rank]) for i in range(0, needed, rank)]
    )
    return layer


def _without_padding_layers(layers: Sequence[V1LayerParameter]) -> list[tuple[int, V1LayerParameter]]:
    """Fold each V0 `padding` layer into the layers that read it, and keep the others with their indices."""
    producers: dict[str, V1LayerParameter] = {}
    for layer in layers:
        for bottom in list(layer.bottom):
            if bottom in producers and (padding := producers[bottom]).layer.type == "padding":
                if layer.layer.type not in ("conv", "pool") or len(layer.bottom) != 1 or len(padding.bottom) != 1:
                    raise DefinitionError(
                        f"padding layer '{padding.layer.name}' must take one blob to a conv or pool layer, "
                        f"but feeds '{layer.layer.name}'."
                    )
                layer.layer.pad, layer.bottom[0] = padding.layer.pad, padding.bottom[0]
        producers.update(dict.fromkeys(layer.top, layer))
    return [(index, layer) for index, layer in enumerate(layers) if layer.layer.type != "padding"]


def _from_v0(old: V1LayerParameter) -> V1LayerParameter:
    """V0 kept the settings of all types side by side. Move each into the message of the layer's type."""
    v0, layer = old.layer, V1LayerParameter(bottom=old.bottom, top=old.top)
    kind = _V0_TYPES.get(v0.type, v0.type)
    types = V1LayerParameter.LayerType.keys()
    if kind.upper() not in types:
        hint = did_you_mean(v0.type, [*_V0_TYPES, *map(str.lower, types)])
        raise DefinitionError(f"layer '{v0.name}' has the unknown V0 type '{v0.type}'.{hint}")
    settings = getattr(layer, f"{kind}_param", None)
    for field, value in v0.ListFields():
        name = _V0_FIELDS.get(field.name, field.name.removeprefix("det_"))
        if name == "type":
            assign(layer, name, kind.upper())
        elif name in layer.DESCRIPTOR.fields_by_name:
            assign(layer, name, value)
        elif name in _TRANSFORMS:
            assign(layer.transform_param, name, value)
        elif settings is not None and name in settings.DESCRIPTOR.fields_by_name:
            assign(settings, name, value)
        else:
            warn(f"layer '{v0.name}': `{field.name}` means nothing to a {v0.type} layer and is ignored.")
    return layer


def _from_v1(old: V1LayerParameter) -> LayerParameter:
    layer = LayerParameter()
    for field, value in old.ListFields():
        if field.name == "type":
            name = V1LayerParameter.LayerType.Name(value)
            layer.type = _V1_TYPES.get(name, name.title().replace("_", ""))
        elif field.name in _V1_PARAM_SPECS:
            for index, item in enumerate(value):
                spec = layer.param[index] if index < len(layer.param) else layer.param.add()
                assign(spec, _V1_PARAM_SPECS[field.name], item)
        else:
            assign(layer, _V1_FIELDS.get(field.name, field.name), value)
    source = {"Data": layer.data_param, "ImageData": layer.image_data_param, "WindowData": layer.window_data_param}
    if layer.type in source:
        for field, value in source[layer.type].ListFields():
            if field.name in _TRANSFORMS:
                assign(layer.transform_param, field.name, value)
                source[layer.type].ClearField(field.name)
    return layer
