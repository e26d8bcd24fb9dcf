"""What an integer precision costs a net, and the data to calibrate it on."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from caffelite.encoding import to_text
from caffelite.engine import Array
from caffelite.errors import DataError, DefinitionError
from caffelite.files import StrPath
from caffelite.net import Net
from caffelite.net.calibration import Batch, fill
from caffelite.net.site import Site, Version
from caffelite.proto import NetDefinition
from caffelite.tools.answers import Boxes, TopAnswers, gives_boxes, top_answers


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
    top_answers: list[TopAnswers]
    boxes: Boxes | None
    """For an SSD or a YOLO that takes one image at a time."""


def measure_cost(exact: Net, quantized: Net, batches: Iterable[Batch], threshold: float = 0.5) -> Cost:
    """Run a net in two precisions on the same data: the batches, and whatever the first one's data layers give.

    A detector's box counts if its score is above `threshold`.
    """
    sites = [site for site in quantized.wiring.sites if site.bottoms and site.layer.type not in ("Split", "PriorBox")]
    finals = [top for site in sites for top in site.tops if top.kept is None and top.blob.shape]
    signal, noise = (dict.fromkeys(finals, 0.0) for _ in range(2))
    totals, count = {name: np.zeros(2) for name in exact.outputs if not exact.blobs[name].shape}, 0
    answers, boxes = top_answers(exact), None
    for batch in batches:
        fill(exact, batch)
        replay(quantized, forward_and_record(exact))
        for tally in answers:
            tally.add(exact, quantized)
        if gives_boxes(exact):
            boxes = boxes or Boxes(threshold)
            boxes.add(exact, quantized, count)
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
    scores = {name: (total[0] / count, total[1] / count) for name, total in totals.items()}
    return Cost(blobs, scores, answers, boxes)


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


def forward_and_record(net: Net) -> dict[str, Array]:
    """Run a net, and return what its inputs and data layers gave, before any layer worked on that in place."""
    fed: dict[str, Array] = {}
    for is_source, first, last in _stretches(net):
        net.runner.forward(first, last)
        if is_source:
            fed |= {top.name: top.blob.peek().copy() for site in net.wiring.between(first, last) for top in site.tops}
    return fed


def replay(net: Net, fed: Mapping[str, Array]) -> None:
    """Run a net on what another was fed. Its own data layers, which shuffle and crop at random, do not run."""
    for name, values in fed.items():
        net.blobs[name].reshape(values.shape)
        net.blobs[name].assign(values)
    for is_source, first, last in _stretches(net):
        if not is_source:
            net.runner.forward(first, last)


def _stretches(net: Net) -> Iterator[tuple[bool, int, int]]:
    """The runs of layers that are all sources or all not: which of the two, and the numbers of the first and last."""
    for is_source, group in groupby(enumerate(net.wiring.sites), lambda pair: not pair[1].bottoms):
        numbers = [number for number, _ in group]
        yield is_source, numbers[0], numbers[-1]


def _writers(sites: Iterable[Site], top: Version) -> list[str]:
    return [site.layer.name for site in sites if top.blob in site.top]
