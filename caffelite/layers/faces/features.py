"""Feature vectors beside a matrix that has a row for each class."""

from math import prod

from caffelite.engine import Shape, Tensor, canonical_axis
from caffelite.errors import DefinitionError, ShapeError
from caffelite.proto.caffe_pb2 import CenterLossParameter, MarginInnerProductParameter

Classes = CenterLossParameter | MarginInnerProductParameter


def matrix_shape(param: Classes, features: Shape) -> Shape:
    """(classes, the length of a feature vector)"""
    if not param.num_output:
        raise DefinitionError("num_output is missing")
    return param.num_output, prod(features[canonical_axis(param.axis, features) :])


def feature_rows(param: Classes, x: Tensor, matrix: Tensor) -> Tensor:
    """x with one feature vector to a row."""
    if matrix.shape != (needed := matrix_shape(param, x.shape)):
        raise ShapeError(f"the layer's blob is {matrix.shape}, but this bottom needs {needed}")
    return x.reshape(prod(x.shape[: canonical_axis(param.axis, x.shape)]), matrix.shape[1])
