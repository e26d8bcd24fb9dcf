"""Matching stored weights to a net's layers by name, and storing them again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from caffelite.engine import Blob
from caffelite.errors import WeightsError, blaming, warn
from caffelite.layers import Layer
from caffelite.log import logger
from caffelite.proto import StoredBlob, StoredLayer
from caffelite.proto.caffe_pb2 import NetParameter

_RENAME = "To learn this layer from scratch instead, rename it."
_LARGE = 1 << 14  # floats. Kernels read smaller blobs where they lie, and so want them to start on a cache line


class _Weighted(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def blobs(self) -> Sequence[object]: ...


W = TypeVar("W", bound=_Weighted)


def load(
    layers: Sequence[Layer], files: Sequence[tuple[str, Sequence[StoredLayer]]], *, strict: bool, adopt: bool = False
) -> None:
    """Copy the weights of each (origin, layers) in turn. Nothing changes unless all of it fits.

    With `adopt`, the caller gives the stored arrays up, so that large ones need no copy.
    """
    matches: list[tuple[Layer, StoredLayer]] = []
    needy = _needy(layers)
    for origin, stored in files:
        with blaming(origin):
            found = list(_matches(layers, stored))
            for layer, source in found:
                _check_shapes(layer, source)
            if needy and not found:
                theirs = _listing(source for source in stored if source.blobs) or "no layer"
                raise WeightsError(
                    f"no layer names in common: it has weights for {theirs}, and the net needs {_listing(needy)}"
                )
        matches += found

    filled = {blob.data_storage for match in matches for _, blob, _ in _pairs(*match)}
    used = {id(source) for _, source in matches}
    unused = [source for _, stored in files for source in stored if source.blobs and id(source) not in used]
    if empty := [layer for layer in needy if not all(blob.data_storage in filled for blob in layer.blobs)]:
        complaint = f"{' and '.join(origin for origin, _ in files)}: no weights for {_listing(empty)}."
        complaint += f" The stored weights of {_listing(unused)} went unused." if unused else ""
        if strict:
            raise WeightsError(complaint)
        warn(complaint)

    for source in unused:
        logger.debug(f"Ignoring source layer {source.name}")
    # One adopted array keeps its whole file in memory.
    adopt = adopt and len(files) == 1 and 8 * _count(unused) <= _count(source for _, source in matches)
    for layer, source in matches:
        for _, blob, values in _pairs(layer, source):
            (blob.adopt if adopt and blob.count >= _LARGE else blob.assign)(values.data.reshape(blob.shape))


def share(layers: Sequence[Layer], owners: Sequence[Layer], *, quiet: bool) -> None:
    """Make each layer use the very data of its namesake among the owners."""
    matches = list(_matches(layers, owners))
    for layer, owner in matches:
        mine, theirs = [blob.shape for blob in layer.blobs], [blob.shape for blob in owner.blobs]
        if mine != theirs:
            raise WeightsError(f"layer '{layer.name}' cannot share weights of shapes {theirs}, since it needs {mine}")
    storages = {b.data_storage: o for layer, owner in matches for b, o in zip(layer.blobs, owner.blobs, strict=True)}
    left = [layer for layer in _needy(layers) if not all(blob.data_storage in storages for blob in layer.blobs)]
    if left and not quiet:
        warn(f"{_listing(left)} got no weights: the net that this one shares weights with has no such layer.")
    for blob in (blob for layer in layers for blob in layer.blobs if blob.data_storage in storages):
        blob.share_data(storages[blob.data_storage])


def to_proto(name: str, layers: Sequence[Layer], *, diffs: bool) -> NetParameter:
    net = NetParameter(name=name)
    for layer in layers:
        stored = net.layer.add()
        stored.CopyFrom(layer.layer_param)
        for blob in layer.blobs:
            blob.to_proto(diffs, into=stored.blobs.add())
    return net


def to_stored(layers: Sequence[Layer], *, diffs: bool) -> list[StoredLayer]:
    """The layers that have weights, with copies of them."""
    return [
        StoredLayer(layer.name, [StoredBlob(b.peek(), b.peek(diff=True) if diffs else None) for b in layer.blobs])
        for layer in layers
        if layer.blobs
    ]


def _needy(layers: Sequence[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer.blobs and not layer.self_sufficient]


def _matches(layers: Sequence[Layer], sources: Sequence[W]) -> Iterator[tuple[Layer, W]]:
    """Layers that have weights, with their namesakes. Where a name repeats, they pair off in order."""
    by_name: defaultdict[str, list[W]] = defaultdict(list)
    for source in sources:
        if source.blobs:
            by_name[source.name].append(source)
    for layer in layers:
        if layer.blobs and by_name[layer.name]:
            yield layer, by_name[layer.name].pop(0)


def _pairs(layer: Layer, source: StoredLayer) -> list[tuple[int, Blob, StoredBlob]]:
    """Each stored blob with its number and its target. An HDF5 file may leave out those that the layer shares."""
    numbers, needed = source.numbers or range(len(source.blobs)), set(range(len(layer.blobs)))
    shared = {number for number, spec in enumerate(layer.layer_param.param) if spec.name and source.numbers}
    if not needed - shared <= set(numbers) <= needed:
        raise WeightsError(
            f"layer '{layer.name}' has {len(layer.blobs)} blobs, but {len(source.blobs)} are stored. {_RENAME}"
        )
    return [(number, layer.blobs[number], stored) for number, stored in zip(numbers, source.blobs, strict=True)]


def _check_shapes(layer: Layer, source: StoredLayer) -> None:
    for number, blob, stored in _pairs(layer, source):
        if not stored.fits(blob.shape):
            theirs, ours = ("x".join(map(str, shape)) or "a scalar" for shape in (stored.data.shape, blob.shape))
            raise WeightsError(
                f"blob {number} of layer '{layer.name}' is stored as {theirs}, but the net needs {ours}. {_RENAME}"
            )


def _count(layers: Iterable[StoredLayer]) -> int:
    return sum(blob.data.size for layer in layers for blob in layer.blobs)


def _listing(layers: Iterable[_Weighted], most: int = 8) -> str:
    names = [repr(layer.name) for layer in layers]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
