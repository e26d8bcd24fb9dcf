"""Caffe's messages (`caffe_pb2`) and the files that hold them."""

from caffelite.proto.binary import read_binary, read_state, write_binary
from caffelite.proto.blobs import StoredBlob, StoredLayer, decode_blob, encode_blob
from caffelite.proto.definitions import NetDefinition, read_layer, read_net, read_solver
from caffelite.proto.forks import fork_of
from caffelite.proto.text import parse_text, write_text
from caffelite.proto.upgrade import upgrade_net, upgrade_solver
from caffelite.proto.weights import read_weights

__all__ = [
    "NetDefinition",
    "StoredBlob",
    "StoredLayer",
    "decode_blob",
    "encode_blob",
    "fork_of",
    "parse_text",
    "read_binary",
    "read_layer",
    "read_net",
    "read_solver",
    "read_state",
    "read_weights",
    "upgrade_net",
    "upgrade_solver",
    "write_binary",
    "write_text",
]
