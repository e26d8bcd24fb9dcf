"""Matching stored weights to a net's layers by name, and storing them again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple, Protocol, TypeVar

from caffelite.encoding import to_bytes
from caffelite.engine import Shape
from caffelite.errors import WeightsError, blaming, warn
from caffelite.layers import Layer
from caffelite.layers.extensible import Extensible
from caffelite.log import logger
from caffelite.net.wiring import Wiring
from caffelite.proto import StoredBlob, StoredLayer
from caffelite.proto.caffe_pb2 import NetParameter

_RENAME = "To learn this layer from scratch instead, rename it."
_LARGE = 1 << 14  # floats. Kernels read smaller blobs where they lie, and so want them to start on a cache line


class _Named(Protocol):
    @property
    def name(self) -> str: ...


class _Weighted(_Named, Protocol):
    @property
    def blobs(self) -> Sequence[object]: ...


W = TypeVar("W", bound=_Weighted)
Files = Sequence[tuple[str, Sequence[StoredLayer]]]
"""For each file of weights, its name and its layers."""


class _Match(NamedTuple):
    layer: Layer
    source: StoredLayer
    blobs: dict[int, StoredBlob]
    """The source's blobs, by the numbers of the layer's blobs that they go into."""


def load(wiring: Wiring, files: Files, *, strict: bool, adopt: bool = False) -> None:
    """Copy the weights of each file in turn. Nothing changes unless all of it fits.

    With `adopt`, the caller gives the stored arrays up, so that large ones need no copy.
    """
    matches, shapes = _fit(wiring.layers, files)
    matched = {id(match.source) for match in matches}
    unused = [source for _, stored in files for source in stored if source.blobs and id(source) not in matched]
    if empty := _left_empty(wiring.layers, matches):
        complaint = f"{' and '.join(origin for origin, _ in files)}: no weights for {listing(empty)}."
        complaint += f" The stored weights of {listing(unused)} went unused." if unused else ""
        if strict:
            raise WeightsError(complaint)
        warn(complaint)

    for source in unused:
        logger.debug(f"Ignoring source layer {source.name}")
    _extend(wiring, shapes)
    for match in matches:
        for number, values in match.blobs.items():
            blob = match.layer.blobs[number]
            array = values.data.reshape(blob.shape)
            if blob.count < _LARGE:
                blob.assign(array)
            else:
                blob.adopt_weights(array if adopt else array.copy())
        if isinstance(match.layer, Extensible):
            match.layer.after_loading()


def share(wiring: Wiring, owner: Wiring, *, quiet: bool) -> None:
    """Make each layer use the very data of its namesake in the owner, also of blobs that either of them gains later."""
    storages = _share(wiring, owner.layers)
    wiring.partners.add(owner)
    owner.partners.add(wiring)
    left = [layer for layer in _needy(wiring.layers) if not all(b.data_storage in storages for b in layer.blobs)]
    if left and not quiet:
        warn(f"{listing(left)} got no weights: the net that this one shares weights with has no such layer.")


def blob_shapes(layers: Iterable[Layer]) -> list[list[Shape]]:
    return [[blob.shape for blob in layer.blobs] for layer in layers]


def conform(wiring: Wiring, shapes: Sequence[Sequence[Shape]]) -> None:
    """Give a net the blobs that another net of its definition has gained. `shapes` are that one's `blob_shapes`."""
    _extend(wiring, dict(zip(wiring.layers, shapes, strict=True)))


def shapes_after(layers: Sequence[Layer], files: Files) -> list[list[Shape]]:
    """What `blob_shapes` would give once these weights were loaded."""
    return list(_fit(layers, files)[1].values())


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


def _fit(layers: Sequence[Layer], files: Files) -> tuple[list[_Match], dict[Layer, list[Shape]]]:
    """What goes into which layer, and the shapes that each layer's blobs will then have. It raises at a misfit."""
    shapes, matches = dict(zip(layers, blob_shapes(layers), strict=True)), list[_Match]()
    for origin, stored in files:
        found = [_arranged(layer, source) for layer, source in _namesakes(layers, stored)]
        with blaming(origin):
            if (needy := _needy(layers)) and not found:
                theirs = listing(source for source in stored if source.blobs) or "no layer"
                raise WeightsError(
                    f"no layer names in common: it has weights for {theirs}, and the net needs {listing(needy)}"
                )
            for match in found:
                taken = _shapes_for(match.layer, [blob.data.shape for blob in match.blobs.values()])
                shapes[match.layer] = max(shapes[match.layer], taken, key=len)
                _check_shapes(match, shapes[match.layer])
        matches += found
    return matches, shapes


def _share(wiring: Wiring, owners: Sequence[Layer]) -> set[object]:
    """Share the data of the owners' blobs, and return their storages."""
    matches, shapes = list(_namesakes(wiring.layers, owners)), {}
    for layer, owner in matches:
        (theirs,) = blob_shapes([owner])
        shapes[layer] = mine = _shapes_for(layer, theirs)
        if mine != theirs:
            raise WeightsError(f"layer '{layer.name}' cannot share weights of shapes {theirs}, since it needs {mine}")
    extended = wiring.extend(shapes)
    sources = {b.data_storage: o for layer, owner in matches for b, o in zip(layer.blobs, owner.blobs, strict=True)}
    for blob in (blob for layer in wiring.layers for blob in layer.blobs if blob.data_storage in sources):
        blob.share_data(sources[blob.data_storage])
    _pass_on(wiring, extended)
    return {blob.data_storage for blob in sources.values()}


def _extend(wiring: Wiring, shapes: Mapping[Layer, Sequence[Shape]]) -> None:
    _pass_on(wiring, wiring.extend(shapes))


def _pass_on(wiring: Wiring, extended: Sequence[Layer]) -> None:
    """Let the nets that share a net's weights have its new blobs too."""
    for partner in list(wiring.partners) if extended else ():
        _share(partner, extended)


def _needy(layers: Sequence[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer.blobs and not layer.self_sufficient]


def _left_empty(layers: Sequence[Layer], matches: Sequence[_Match]) -> list[Layer]:
    filled = {b.data_storage for match in matches for n, b in enumerate(match.layer.blobs) if n in match.blobs}
    return [layer for layer in _needy(layers) if not all(blob.data_storage in filled for blob in layer.blobs)]


def _namesakes(layers: Sequence[Layer], sources: Sequence[W]) -> Iterator[tuple[Layer, W]]:
    """Layers that can have weights, with their namesakes. Where a name repeats, they pair off in order."""
    by_name: defaultdict[str, list[W]] = defaultdict(list)
    for source in sources:
        if source.blobs:
            by_name[source.name].append(source)
    weighted = {layer.name for layer in layers if layer.blobs}
    for layer in layers:
        # Some writers put U+FFFD in the place of a name's bytes that are not UTF-8.
        namesakes = by_name[layer.name] or by_name[to_bytes(layer.name).decode(errors="replace")]
        if (layer.blobs or (isinstance(layer, Extensible) and layer.name not in weighted)) and namesakes:
            yield layer, namesakes.pop(0)


def _arranged(layer: Layer, source: StoredLayer) -> _Match:
    numbers = source.numbers or range(len(source.blobs))
    whole = numbers[-1] == len(numbers) - 1
    blobs = layer.arranged(source.blobs) if whole and isinstance(layer, Extensible) else source.blobs
    return _Match(layer, source, dict(zip(numbers, blobs, strict=False)))


def _shapes_for(layer: Layer, offered: Sequence[Shape]) -> list[Shape]:
    return layer.shapes_for(offered) if isinstance(layer, Extensible) else [blob.shape for blob in layer.blobs]


def _check_shapes(match: _Match, shapes: Sequence[Shape]) -> None:
    """An HDF5 file may leave out the blobs that the layer shares."""
    layer, needed = match.layer, set(range(len(shapes)))
    shared = {number for number, spec in enumerate(layer.layer_param.param) if spec.name and match.source.numbers}
    if not needed - shared <= match.blobs.keys() <= needed:
        raise WeightsError(
            f"layer '{layer.name}' has {len(shapes)} blobs, but {len(match.blobs)} are stored. {_RENAME}"
        )
    for number, stored in match.blobs.items():
        fits_loosely = not layer.layer_param.strict_dim and stored.data.size == prod(shapes[number])
        if not stored.fits(shapes[number]) and not fits_loosely:
            theirs, ours = ("x".join(map(str, shape)) or "a scalar" for shape in (stored.data.shape, shapes[number]))
            cause = _blame_input(layer, stored.data.shape, shapes[number]) or _RENAME
            raise WeightsError(
                f"blob {number} of layer '{layer.name}' is stored as {theirs}, but the net needs {ours}. {cause}"
            )


def _blame_input(layer: Layer, stored: Shape, needed: Shape) -> str:
    """If the shapes differ only in the axis that the layer's bottom decides, say so."""
    is_product = layer.type == "InnerProduct"
    if not (is_product or layer.type in ("Convolution", "Deconvolution")) or len(needed) < 2:
        return ""
    axis = 0 if layer.type == "Deconvolution" or layer.layer_param.inner_product_param.transpose else 1
    stored = stored[-len(needed) :]  # old files pad a matrix to four axes
    if len(stored) != len(needed) or [n for n, size in enumerate(needed) if size != stored[n]] != [axis]:
        return ""
    groups = layer.layer_param.convolution_param.group if axis else 1
    shape = f", which is {'x'.join(map(str, layer.first_blob.shape))}" if layer.first_blob is not None else ""
    return (
        f"Its bottom has {needed[axis] * groups} {'values an item' if is_product else 'channels'}, and it was trained "
        f"on {stored[axis] * groups}. Check the net's input{shape}, and the layers in between. "
        "If the change is meant, give the layer a new name, and it is learned anew."
    )


def listing(layers: Iterable[_Named], most: int = 8) -> str:
    """The layers' names, for a message."""
    names = [repr(layer.name) for layer in layers]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
