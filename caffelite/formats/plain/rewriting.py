"""Taking a net through the rules."""

from collections.abc import Sequence

from caffelite.engine import Blob
from caffelite.errors import blaming
from caffelite.formats.plain import activations, arithmetic, bvlc, norms, resizing, shaping, windows  # noqa: F401
from caffelite.formats.plain.builder import Builder, NoRewrite
from caffelite.formats.plain.check import check_equal
from caffelite.formats.plain.naming import restore_names
from caffelite.formats.plain.refusal import refusal
from caffelite.formats.plain.rules import RULES, weights_of
from caffelite.layers import Layer
from caffelite.net import Net
from caffelite.net.site import Site, Version
from caffelite.proto.caffe_pb2 import FillerParameter, LayerParameter, LossParameter, NetParameter

_IDLE_SETTINGS = {"engine", "per_fla_fuse", "deconv_ignore"}
"""Settings that BVLC lacks and that change no value."""


def to_plain(definition: NetParameter, *, check: bool = True) -> NetParameter:
    """The same net for testing, in the layers and fields of BVLC Caffe 1.0. Both nets have their weights inside them.

    The inputs, the outputs and the other blobs keep their names. The rewrites hold for the inputs' present sizes.
    With `check`, both nets run on noise, and must agree. Layers that have no rewrite raise one NotPlainError.
    """
    original = Net(definition)
    written = {layer.name for layer in original.wiring.definition.param.layer}
    net = Builder(definition.name, written, original.blobs)
    values: dict[Version, str] = {}
    refused: dict[Site, str] = {}
    for site in original.wiring.sites:
        bottoms = [values[bottom] for bottom in site.bottoms]
        try:
            # A layer that was not written is a Split, which BVLC will insert too.
            tops = _rewrite(net, site, bottoms) if site.layer.name in written else bottoms * len(site.tops)
        except NoRewrite as reason:
            refused[site] = str(reason)
            tops = [net.blob(top.name, top.blob.shape) for top in site.tops]
        values.update(zip(site.tops, tops, strict=True))
    if refused:
        raise refusal(original, refused)
    restore_names(
        net.net, [site for site in original.wiring.sites if site.layer.name in written], values, original.outputs
    )
    if check:
        check_equal(original, Net(net.net))
    return net.net


def _rewrite(net: Builder, site: Site, bottoms: list[str]) -> list[str]:
    """Append the layers that stand for this one, and return their tops."""
    layer, first = site.layer, len(net.net.layer)
    net.origin, net.wanted = layer.name, [blob.shape for blob in site.top]
    with blaming(f"rewriting layer '{layer.name}'"):
        results = RULES[layer.type](net, layer, *bottoms) if layer.type in RULES else None
    if results is None:
        _check_readable(layer, site.bottom)
        results = net.append(layer.layer_param, bottoms, net.wanted, weights_of(layer))
    tops = [results] if isinstance(results, str) else results
    tops = [net.add("Power", top) if top in bottoms else top for top in tops]  # each name needs a blob of its own
    added = net.net.layer[first:]
    if all(new.name != layer.name for new in added):
        added[-1].name = layer.name
    for new in added:
        _strip(new)
    return tops


def _check_readable(layer: Layer, bottoms: Sequence[Blob]) -> None:
    """Refuse a layer that BVLC would not run as it is."""
    if layer.type not in bvlc.TYPES:
        raise NoRewrite
    if layer.type in bvlc.AXES and len(bottoms[0].shape) not in bvlc.AXES[layer.type]:
        raise NoRewrite(f"a bottom with {len(bottoms[0].shape)} axes")
    if layer.type == "Input":  # whatever else it records, it only holds the input
        return
    settings = [
        field.name
        for holder, field in bvlc.foreign_fields(layer.layer_param)
        if not isinstance(holder, LayerParameter | FillerParameter)
        and field.name not in _IDLE_SETTINGS
        and getattr(holder, field.name) != field.default_value
    ]
    if layer.layer_param.loss_param.normalization == LossParameter.PRE_FIXED:
        settings.append("PRE_FIXED")
    if settings:
        raise NoRewrite(", ".join(settings))


def _strip(layer: LayerParameter) -> None:
    """Remove what BVLC would refuse to read, and what testing has no use for."""
    for name in "phase", "include", "exclude":
        layer.ClearField(name)
    for holder, field in list(bvlc.foreign_fields(layer)):
        if field.is_extension:
            holder.ClearExtension(field)  # type: ignore[arg-type]
        else:
            holder.ClearField(field.name)
    for block in [block for field, block in layer.ListFields() if field.name.endswith("_param")]:
        for field, value in block.ListFields():
            if field.name == "engine" or (isinstance(value, FillerParameter) and value.type not in bvlc.FILLERS):
                block.ClearField(field.name)
