"""Finding the few layers whose rounding costs a net most, which are those to keep in float."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from caffelite.errors import DataError
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.net.calibration import Batch, fill, has_product, heads
from caffelite.net.precision import INTEGERS, Integers, Scales, narrows, only_picks, round_with
from caffelite.net.site import Site, Version
from caffelite.tools.quantize import forward_and_record, replay

_MOST_ITEMS = 8
"""Each layer's trial runs on whole batches until it has had this many items."""


class Sensitivity(NamedTuple):
    product: str
    """A layer that multiplies by weights."""
    layers: list[str]
    """It, and the layers that round its input. Only with all of them in float is that input exact."""
    error: float
    """The root mean square error of the net's heads, over that of their values, when only these layers round."""


def rank_layers(net: Net, scales: Scales, batches: Iterable[Batch], precision: str = "int8") -> list[Sensitivity]:
    """Try each product that the scales do not keep in float, in an otherwise exact net. The costliest comes first."""
    sites = net.wiring.sites
    answers = [version.name for version in heads(sites) if version.kept is None]
    samples, items = [], 0
    for batch in batches:
        fill(net, batch)
        samples.append((forward_and_record(net), {name: net.blobs[name].peek().astype(np.float64) for name in answers}))
        items += math.prod(sites[0].top[0].shape[:1])
        if items >= _MOST_ITEMS:
            break
    if not samples:
        raise DataError("there is no batch to try the layers on")
    signal = sum(np.square(values).sum() for _, wanted in samples for values in wanted.values())

    def error_with(rounding: Sequence[str]) -> float:
        trial = Net(net.wiring.definition, TEST, net.wiring.state.level, net.wiring.state.stage)
        trial.share_with(net, quiet=True)
        others = {site.layer.name for site in sites}.difference(rounding).union(scales.in_float)
        round_with(trial.wiring.sites, Integers(INTEGERS[precision], replace(scales, in_float=others)))
        noise = 0.0
        for fed, wanted in samples:
            replay(trial, fed)
            for name, values in wanted.items():
                actual = trial.blobs[name].peek()
                noise += np.square(actual - values).sum() if actual.shape == values.shape else math.inf
        return math.sqrt(noise / (signal or 1))

    writers = {top: site for site in sites for top in site.tops}
    groups = {
        site.layer.name: list(dict.fromkeys([*_rounders(site.bottoms, writers), site.layer.name]))
        for site in sites
        if has_product(site) and site.layer.name not in scales.in_float
    }
    trials = [Sensitivity(product, layers, error_with(layers)) for product, layers in groups.items()]
    return sorted(trials, key=lambda trial: -trial.error)


def _rounders(values: Sequence[Version], writers: dict[Version, Site]) -> Iterator[str]:
    """The layers that have rounded these values, as far back as they were only picked or joined."""
    pending, seen = list(values), set[Site]()
    while pending:
        if (writer := writers[pending.pop()]) not in seen:
            seen.add(writer)
            if narrows(writer):
                yield writer.layer.name
            if only_picks(writer):
                pending += writer.bottoms
