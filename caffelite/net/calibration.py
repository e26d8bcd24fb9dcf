"""Finding the range of each value that an integer precision rounds, by running a net on typical data."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine import Array, Tensor, current_graph
from caffelite.errors import DataError
from caffelite.files import StrPath
from caffelite.layers import TEST
from caffelite.net.net import Net, Weights
from caffelite.net.precision import Precision, Scales, checksums, round_with
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import NetParameter

Batch = Mapping[str, ArrayLike]
"""Arrays by the name of their input. For a net with data layers it is empty."""


class _Watcher(Precision):
    spares_losses = False  # the deploy net has a Softmax there

    def __init__(self) -> None:
        self.ranges: dict[str, tuple[float, float]] = {}

    def stored(self, x: Tensor, name: str) -> Tensor:
        self.ranges.setdefault(name, (0.0, 0.0))
        for extreme in (x.min(), x.max(), (x - x).sum()) if x.count else ():  # the last shows any NaN
            current_graph().check(extreme, partial(self._include, name))
        return x

    def _include(self, name: str, extreme: Array) -> None:
        value, (low, high) = extreme.item(), self.ranges[name]
        if not math.isfinite(value):
            raise DataError(f"blob '{name}' is not finite on the calibration data, so no scale can hold it")
        self.ranges[name] = min(low, value), max(high, value)


def calibrate(
    definition: StrPath | NetParameter | NetDefinition,
    weights: Weights | None,
    batches: Iterable[Batch],
    *,
    powers_of_two: bool = False,
    in_float: Collection[str] = (),
    level: int | None = None,
    stages: Iterable[str] | None = None,
) -> Scales:
    """Scales for both int8 and int16 that hold every value which the net takes on these batches."""
    net, watcher = Net(definition, TEST, level, stages, weights, strict=True), _Watcher()
    for name in in_float:
        net._index(name)
    round_with(net.wiring.sites, watcher)
    count = 0
    for batch in batches:
        fill(net, batch)
        net.runner.forward(0, None)
        count += 1
    if not count:
        raise DataError("there is no batch to calibrate on")
    return Scales(watcher.ranges, powers_of_two, tuple(in_float), checksums(net.wiring))


def fill(net: Net, batch: Batch) -> None:
    """Give the inputs the batch's shapes and values."""
    for name in batch.keys() & net.inputs:
        net.blobs[name].reshape(np.shape(batch[name]))
    net._fill(batch, net._input_blobs, diff=False)
