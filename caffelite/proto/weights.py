"""Layer names and blobs from a caffemodel of any age or fork.

Forks give the same field numbers different meanings, so nothing else is decoded. Walking the encoding by hand also
leaves the values where they are: a caffemodel costs its own size in memory, once.
"""

import os
from contextlib import suppress
from dataclasses import replace
from io import BufferedReader
from itertools import pairwise

import numpy as np
from google.protobuf.message import DecodeError

from caffelite.encoding import to_text
from caffelite.errors import FormatError, blaming
from caffelite.files import StrPath, reading
from caffelite.proto import hdf5, wire
from caffelite.proto.blobs import StoredBlob, StoredLayer, decode_blob
from caffelite.proto.caffe_pb2 import BlobProto, LayerParameter, NetParameter, V0LayerParameter, V1LayerParameter
from caffelite.proto.diagnosis import decoding

# NVCaffe adds two fields to BlobProto: an element type, and the values as bytes.
_RAW_TYPE, _RAW_DATA = 10, 12
_RAW_TYPES = {b"\0": "<f8", b"\1": "<f4", b"\2": "<f2"}
_PIECE = 1 << 16  # bytes, at least


def read_weights(source: StrPath | bytes) -> list[StoredLayer]:
    """Every layer of a caffemodel (a path, or the file's content; binary or HDF5), with or without blobs."""
    pieces, origin = (
        ([memoryview(source)], "<weights>") if isinstance(source, bytes) else (_read(source), os.fspath(source))
    )
    if pieces[0][: len(hdf5.SIGNATURE)] == hdf5.SIGNATURE:
        return hdf5.read_weights(pieces[0], origin)
    with decoding(pieces[0], NetParameter, origin, sum(map(len, pieces))), blaming(origin):
        return [layer for piece in pieces for layer in _layers(piece)]


def _layers(content: memoryview) -> list[StoredLayer]:
    layers = []
    for number, kind, layer, _ in wire.fields(content):
        if (number, kind) == (NetParameter.LAYER_FIELD_NUMBER, wire.SIZED):
            layers.append(_layer(layer, LayerParameter))
        elif (number, kind) == (NetParameter.LAYERS_FIELD_NUMBER, wire.SIZED):
            v0 = wire.payloads(layer, V1LayerParameter.LAYER_FIELD_NUMBER)
            layers.append(_layer(v0[0], V0LayerParameter) if v0 else _layer(layer, V1LayerParameter))
    if not content.readonly:
        for stored in layers:
            stored.blobs[:] = [_aligned(blob, content) for blob in stored.blobs]
    return layers


def _read(path: StrPath) -> list[memoryview]:
    """The file in pieces, so that each large layer's memory can be freed alone.

    The memory is from NumPy, which has huge pages if it is large. They fill several times as fast.
    """
    with reading(path) as file:
        pieces = [np.empty(size, np.uint8).data for size in _piece_sizes(file)]
        pieces = [piece[: file.readinto(piece)] for piece in pieces]
        rest = file.read()  # a pipe has no size
    return [memoryview(b"".join([*pieces, rest]))] if rest else pieces


def _piece_sizes(file: BufferedReader) -> list[int]:
    """Each piece is whole fields. A file that is not made of fields is one piece."""
    size, cuts, end = os.fstat(file.fileno()).st_size, [0], 0
    with suppress(DecodeError):
        while end < size:
            if end >= cuts[-1] + _PIECE:
                cuts.append(end)
            file.seek(end)
            end += wire.field_size(file.read(wire.LONGEST_HEADER))
    if size:
        file.seek(0)
    return [stop - start for start, stop in pairwise([*cuts, size])] if end == size else [size]


def _aligned(blob: StoredBlob, content: memoryview) -> StoredBlob:
    """Slide values back to where a float may start. The four or more bytes before them are tags and sizes."""
    if blob.data.flags.aligned:
        return blob
    address, size = blob.data.ctypes.data, blob.data.nbytes
    start = address - np.asarray(content).ctypes.data
    place = content[start - address % 4 :][:size]
    place[:] = content[start : start + size]
    return replace(blob, data=np.frombuffer(place, np.float32).reshape(blob.data.shape))


def _layer(message: memoryview, schema: type[LayerParameter | V1LayerParameter | V0LayerParameter]) -> StoredLayer:
    sized = [field for field in wire.fields(message) if field.kind == wire.SIZED]
    names = [field.payload for field in sized if field.number == schema.NAME_FIELD_NUMBER]
    name = to_text(bytes(names[-1])) if names else ""
    with blaming(f"layer '{name}'"):
        return StoredLayer(name, [_blob(field.payload) for field in sized if field.number == schema.BLOBS_FIELD_NUMBER])


def _blob(message: memoryview) -> StoredBlob:
    """Take the values out as a view, and leave the rest to protobuf."""
    values, dtype, rest = None, "<f4", []
    for field in wire.fields(message):
        if field.number in (BlobProto.DATA_FIELD_NUMBER, _RAW_DATA):
            if field.kind != wire.SIZED or values is not None:  # legal, but not one run of bytes
                return decode_blob(BlobProto.FromString(bytes(message)))
            values = field.payload
        elif field.number == _RAW_TYPE:
            if bytes(field.payload) not in _RAW_TYPES:
                raise FormatError("a blob holds NVCaffe raw data that is not floating-point")
            dtype = _RAW_TYPES[bytes(field.payload)]
        else:
            rest.append(field.whole)
    proto = BlobProto.FromString(b"".join(rest))
    if values is None or proto.double_data:
        return decode_blob(proto)
    if len(values) % np.dtype(dtype).itemsize:
        raise DecodeError("unfinished value")
    return decode_blob(proto, np.frombuffer(values, dtype))
