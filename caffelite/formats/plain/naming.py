"""Giving the rewritten net's blobs the names that they had."""

from collections import Counter
from collections.abc import Container, Mapping

from caffelite.formats.plain import bvlc
from caffelite.formats.plain.builder import Names
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter


def restore_names(
    net: NetParameter, names: Mapping[str, str], outputs: Container[str], overwritten: Container[str]
) -> None:
    """Rename the blobs of a net in which no layer works in place, and silence those that are left over.

    `names` has the present name of each blob that is to get an old one. The layers that made the `overwritten` blobs
    worked in place, and do so again wherever BVLC can.
    """
    readers = Counter(bottom for layer in net.layer for bottom in layer.bottom)
    makers = {top: layer for layer in net.layer for top in layer.top}
    if unread := [top for top in makers if not readers[top] and top not in outputs]:
        net.layer.add(name=Names(layer.name for layer in net.layer).fresh("unused"), type="Silence", bottom=unread)
    first: dict[str, str] = {}  # of a run of layers in place, by each later top
    for layer in net.layer:
        if layer.type in bvlc.IN_PLACE and layer.bottom and layer.top and layer.top[0] in overwritten:
            bottom = layer.bottom[0]
            if readers[bottom] == 1 and not _is_view(makers[bottom]):
                first[layer.top[0]] = first.get(bottom, bottom)
    final = {first.get(present, present): name for name, present in names.items()}
    for blobs in [blobs for layer in net.layer for blobs in (layer.bottom, layer.top)]:
        shared = [first.get(blob, blob) for blob in blobs]
        blobs[:] = [final.get(blob, blob) for blob in shared]


def _is_view(layer: LayerParameter) -> bool:
    return layer.type in bvlc.VIEWS or (layer.type in ("Concat", "Slice") and len(layer.bottom) == len(layer.top))
