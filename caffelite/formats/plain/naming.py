"""Giving the rewritten net's blobs the names that they had."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from caffelite.formats.plain import bvlc
from caffelite.formats.plain.builder import Names
from caffelite.net.site import Site, Version
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter


def restore_names(
    net: NetParameter, sites: Sequence[Site], values: Mapping[Version, str], outputs: Iterable[str]
) -> None:
    """Rename the blobs of a net in which every top is new. `values` has the blob for each top of the original.

    A name goes to its last value, but an input keeps its own. Layers that worked in place do so again where BVLC can.
    """
    names = {top.name: values[top] for site in sites for top in site.tops}
    _silence_unread(net, {names[name] for name in outputs if name in names})
    names |= {top.name: values[top] for site in sites if site.is_source for top in site.tops}
    in_place = {values[site.tops[0]] for site in sites if site.top and site.top[:1] == site.bottom[:1]}
    first = _runs_in_place(net, in_place)
    final = {first.get(blob, blob): name for name, blob in names.items()}
    for blobs in [blobs for layer in net.layer for blobs in (layer.bottom, layer.top)]:
        shared = [first.get(blob, blob) for blob in blobs]
        blobs[:] = [final.get(blob, blob) for blob in shared]


def _silence_unread(net: NetParameter, outputs: Container[str]) -> None:
    """Otherwise a Slice's spare tops, and blobs that gave only their size, would be outputs too."""
    read = {bottom for layer in net.layer for bottom in layer.bottom}
    if unread := [top for layer in net.layer for top in layer.top if top not in read and top not in outputs]:
        net.layer.add(name=Names(layer.name for layer in net.layer).fresh("unused"), type="Silence", bottom=unread)


def _runs_in_place(net: NetParameter, wanted: Container[str]) -> dict[str, str]:
    """For each of the wanted tops that may overwrite its bottom, the first blob in that memory."""
    readers = Counter(bottom for layer in net.layer for bottom in layer.bottom)
    shared = {top for layer in net.layer if _shares_memory(layer) for top in layer.top}
    first: dict[str, str] = {}
    for layer in net.layer:
        if layer.type in bvlc.IN_PLACE and layer.top and layer.top[0] in wanted:
            bottom = layer.bottom[0]
            if readers[bottom] == 1 and bottom not in shared:
                first[layer.top[0]] = first.get(bottom, bottom)
    return first


def _shares_memory(layer: LayerParameter) -> bool:
    return layer.type in bvlc.SHARING or (layer.type in ("Concat", "Slice") and len(layer.bottom) == len(layer.top))
