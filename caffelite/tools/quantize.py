"""What an integer precision costs a net, and the data to calibrate it on."""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from caffelite.encoding import to_text
from caffelite.errors import DataError, DefinitionError
from caffelite.files import StrPath
from caffelite.net import Net
from caffelite.net.calibration import Batch, fill
from caffelite.net.site import Site, Version
from caffelite.proto import NetDefinition


class BlobError(NamedTuple):
    layers: list[str]
    """The layer that makes the blob, and those that then work on it in place."""
    blob: str
    error: float
    """The root mean square of its difference from float, over that of its values. It includes earlier layers'."""


class Cost(NamedTuple):
    blobs: list[BlobError]
    scores: dict[str, tuple[float, float]]
    """The mean of each output that is one number, such as an accuracy or a loss: in float, and quantised."""


def measure_cost(exact: Net, quantized: Net, batches: Iterable[Batch]) -> Cost:
    """Run a net in two precisions on the same data: the batches, and whatever the first one's data layers give."""
    sites = [site for site in quantized.wiring.sites if site.bottoms and site.layer.type not in ("Split", "PriorBox")]
    finals = [top for site in sites for top in site.tops if top.kept is None and top.blob.shape]
    signal, noise = (dict.fromkeys(finals, 0.0) for _ in range(2))
    totals, count = {name: np.zeros(2) for name in exact.outputs if not exact.blobs[name].shape}, 0
    for batch in batches:
        fill(exact, batch)
        _forward_both(exact, quantized)
        for top in finals:
            wanted, actual = exact.blobs[top.name].peek().astype(np.float64), top.blob.peek()
            signal[top] += np.square(wanted).sum()
            noise[top] += np.square(actual - wanted).sum() if actual.shape == wanted.shape else math.nan
        for name, total in totals.items():
            total += [net.blobs[name].peek().item() for net in (exact, quantized)]
        count += 1
    if not count:
        raise DataError("there is no batch to compare the precisions on")
    blobs = [BlobError(_writers(sites, top), top.name, math.sqrt(noise[top] / (signal[top] or 1))) for top in finals]
    return Cost(blobs, {name: (total[0] / count, total[1] / count) for name, total in totals.items()})


def reading_from(definition: NetDefinition, database: StrPath) -> NetDefinition:
    """The net with its Data layers on another database, of either format."""
    param = copy.deepcopy(definition.param)
    layers = [layer for layer in param.layer if layer.type == "Data"]
    if not layers:
        raise DefinitionError(f"{definition.origin} has no Data layer to read a database: use the training prototxt")
    for layer in layers:
        layer.data_param.source = to_text(str(database))
        layer.data_param.ClearField("backend")
    return replace(definition, param=param)


def _forward_both(exact: Net, quantized: Net) -> None:
    """Data layers shuffle and crop at random, so only one net's may run."""
    numbered = enumerate(exact.wiring.sites)
    for is_source, group in groupby(numbered, lambda pair: not pair[1].bottoms):
        numbers = [number for number, _ in group]
        exact.runner.forward(numbers[0], numbers[-1])
        if is_source:
            for top in (top for number in numbers for top in exact.wiring.sites[number].tops):
                quantized.blobs[top.name].copy_from(top.blob)
        else:
            quantized.runner.forward(numbers[0], numbers[-1])


def _writers(sites: Iterable[Site], top: Version) -> list[str]:
    return [site.layer.name for site in sites if top.blob in site.top]
