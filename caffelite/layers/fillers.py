"""The first values of learned blobs, as a FillerParameter describes them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from caffelite import rng
from caffelite.engine import Array, Shape
from caffelite.errors import DefinitionError, did_you_mean
from caffelite.proto.caffe_pb2 import FillerParameter
from caffelite.proto.forks import fork_of_filler

if TYPE_CHECKING:
    from numpy.random import Generator


def fill(shape: Shape, filler: FillerParameter, key: int) -> Array:
    """A new array. The same key gives the same values."""
    check(shape, filler)
    # Zeros come from the system as untouched pages, which cost nothing if stored weights replace them.
    if 0 in shape or (filler.type == "constant" and filler.value == 0):
        return np.zeros(shape, np.float32)
    return _FILLERS[filler.type](shape, filler, rng.generator(key))


def check(shape: Shape, filler: FillerParameter) -> None:
    """Raise what `fill` would, without drawing anything."""
    if filler.type not in _FILLERS:
        if fork := fork_of_filler(filler.type):
            raise DefinitionError(f"Unknown filler name: {filler.type}. It belongs to {fork}, and is not supported.")
        hint = did_you_mean(filler.type, _FILLERS) or f" The fillers are {', '.join(_FILLERS)}."
        raise DefinitionError(f"Unknown filler name: {filler.type}.{hint}")
    if filler.sparse != -1 and filler.type != "gaussian":
        raise DefinitionError(f"only the gaussian filler can be sparse, not {filler.type}.")
    if not -1 <= filler.sparse <= _axis(shape, 0):
        raise DefinitionError(f"sparse is {filler.sparse}, but must be between 0 and the {_axis(shape, 0)} outputs.")
    if filler.type == "uniform" and not filler.min <= filler.max:
        raise DefinitionError(f"the uniform filler's min ({filler.min:g}) is above its max ({filler.max:g}).")
    if filler.type == "gaussian" and not filler.std >= 0:
        raise DefinitionError(f"the gaussian filler's std ({filler.std:g}) is negative.")
    if filler.type in ("bilinear", "diagonal") and len(shape) < 3:
        raise DefinitionError(f"the {filler.type} filler makes convolution kernels, but the blob's shape is {shape}.")


def _constant(shape: Shape, filler: FillerParameter, random: Generator) -> Array:
    return np.full(shape, filler.value, np.float32)


def _uniform(shape: Shape, filler: FillerParameter, random: Generator) -> Array:
    return _stretch(random.random(shape, np.float32), filler.max - filler.min, filler.min)


def _gaussian(shape: Shape, filler: FillerParameter, random: Generator) -> Array:
    values = _stretch(_normal(shape, random), filler.std, filler.mean)
    if filler.sparse >= 0:
        values *= random.random(shape, np.float32) < filler.sparse / _axis(shape, 0)
    return values


def _xavier(shape: Shape, filler: FillerParameter, random: Generator) -> Array:
    """Uniform with variance 1 / fan (Glorot and Bengio, 2010)."""
    limit = math.sqrt(3 / _fan(shape, filler))
    return _stretch(random.random(shape, np.float32), 2 * limit, -limit)


def _msra(shape: Shape, filler: FillerParameter, random: Generator) -> Array:
    """Normal with variance 2 / fan (He et al., 2015)."""
    return _stretch(_normal(shape, random), math.sqrt(2 / _fan(shape, filler)), 0)


def _positive_unitball(shape: Shape, filler: FillerParameter, random: Generator) -> Array:
    """Positive values that sum to 1 for each output."""
    rows = _stretch(random.random(shape, np.float32), -1, 1).reshape(_axis(shape, 0), -1)  # in (0, 1]
    rows /= rows.sum(axis=1, keepdims=True)
    return rows.reshape(shape)


def _bilinear(shape: Shape, filler: FillerParameter, random: Generator) -> Array:
    """The kernel with which a Deconvolution interpolates: a tent along each spatial axis."""
    values = np.ones(shape, np.float32)
    for position, size in zip(np.indices(shape[2:], sparse=True), shape[2:], strict=True):
        values *= 1 - abs(position - (size - 1) / 2) / math.ceil(size / 2)
    return values


def _diagonal(shape: Shape, filler: FillerParameter, random: Generator) -> Array:
    """FlowNet's: output n is the mean of input n's window, times `diag_val[n]` if that is given."""
    values = np.zeros(shape, np.float32)
    for n in range(min(shape[:2])):
        values[n, n] = (filler.diag_val[n] if n < len(filler.diag_val) else 1) / math.prod(shape[2:])
    return values


_FILLERS: dict[str, Callable[[Shape, FillerParameter, Generator], Array]] = {
    "constant": _constant,
    "uniform": _uniform,
    "gaussian": _gaussian,
    "xavier": _xavier,
    "msra": _msra,
    "positive_unitball": _positive_unitball,
    "bilinear": _bilinear,
    "diagonal": _diagonal,
}


def _normal(shape: Shape, random: Generator) -> Array:
    """Box and Muller's transform. It runs on vectors, which makes it three times as quick as NumPy's own sampler."""
    count = math.prod(shape)
    pairs = random.random((2, (count + 1) // 2), np.float32)
    radius = 1 - pairs[0]
    np.sqrt(_stretch(np.log(radius, out=radius), -2, 0), out=radius)
    pairs[1] *= 2 * math.pi
    np.cos(pairs[1], out=pairs[0])
    np.sin(pairs[1], out=pairs[1])
    pairs *= radius
    return pairs.reshape(-1)[:count].reshape(shape)


def _stretch(values: Array, scale: float, shift: float) -> Array:
    values *= scale
    values += shift
    return values


def _fan(shape: Shape, filler: FillerParameter) -> float:
    fan_in, fan_out = (math.prod(shape) / _axis(shape, axis) for axis in (0, 1))
    fans = {filler.FAN_IN: fan_in, filler.FAN_OUT: fan_out, filler.AVERAGE: (fan_in + fan_out) / 2}
    return fans[filler.variance_norm]


def _axis(shape: Shape, axis: int) -> int:
    return shape[axis] if axis < len(shape) else 1
