"""Layer names and blobs from a caffemodel of any age or fork.

Forks give the same field numbers different meanings, so nothing else is decoded. Walking the encoding by hand also
leaves the values where they are: a caffemodel costs its own size in memory, once.
"""

import os

import numpy as np
from google.protobuf.message import DecodeError

from caffelite.errors import FormatError, blaming
from caffelite.files import StrPath, read_bytes
from caffelite.proto import hdf5, wire
from caffelite.proto.blobs import StoredBlob, StoredLayer, decode_blob
from caffelite.proto.caffe_pb2 import BlobProto, LayerParameter, NetParameter, V0LayerParameter, V1LayerParameter
from caffelite.proto.diagnosis import decoding

# NVCaffe adds two fields to BlobProto: an element type, and the values as bytes.
_RAW_TYPE, _RAW_DATA = 10, 12
_RAW_TYPES = {b"\0": "<f8", b"\1": "<f4", b"\2": "<f2"}


def read_weights(source: StrPath | bytes) -> list[StoredLayer]:
    """Every layer of a caffemodel (a path, or the file's content; binary or HDF5), with or without blobs."""
    content, origin = (source, "<weights>") if isinstance(source, bytes) else (read_bytes(source), os.fspath(source))
    if content.startswith(hdf5.SIGNATURE):
        return hdf5.read_weights(content, origin)
    layers = []
    with decoding(content, NetParameter, origin), blaming(origin):
        for number, kind, layer, _ in wire.fields(memoryview(content)):
            if (number, kind) == (NetParameter.LAYER_FIELD_NUMBER, wire.SIZED):
                layers.append(_layer(layer, LayerParameter))
            elif (number, kind) == (NetParameter.LAYERS_FIELD_NUMBER, wire.SIZED):
                v0 = wire.payloads(layer, V1LayerParameter.LAYER_FIELD_NUMBER)
                layers.append(_layer(v0[0], V0LayerParameter) if v0 else _layer(layer, V1LayerParameter))
    return layers


def _layer(message: memoryview, schema: type[LayerParameter | V1LayerParameter | V0LayerParameter]) -> StoredLayer:
    names = wire.payloads(message, schema.NAME_FIELD_NUMBER)
    name = str(names[-1], "utf-8", "replace") if names else ""
    with blaming(f"layer '{name}'"):
        return StoredLayer(name, [_blob(blob) for blob in wire.payloads(message, schema.BLOBS_FIELD_NUMBER)])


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
