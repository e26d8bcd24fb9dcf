"""pycaffe's compiled module, from which scripts take `Blob`, `Solver` and the like. They are caffelite's own names."""

from typing import Any

import caffelite
from caffelite._version import CAFFE_VERSION
from caffelite.layers.base import BlobList
from caffelite.proto.caffe_pb2 import LayerParameter as LayerParameter
from caffelite.proto.caffe_pb2 import SolverParameter as SolverParameter

__version__ = CAFFE_VERSION
BlobVec = BlobList
BoolVec = DtypeVec = IntVec = LayerVec = NetVec = RawBlobVec = StringVec = list


def __getattr__(name: str) -> Any:
    if name not in caffelite.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(caffelite, name)
