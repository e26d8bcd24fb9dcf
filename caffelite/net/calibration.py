"""Finding the range of each value that an integer precision rounds, by running a net on typical data."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine import Array, Graph, Tensor, current_graph
from caffelite.errors import DataError, DefinitionError
from caffelite.files import StrPath
from caffelite.layers import TEST
from caffelite.layers.arithmetic.inner_product import InnerProduct
from caffelite.layers.vision.convolution import Convolution
from caffelite.net.histogram import Histogram, Range
from caffelite.net.net import Net, Weights
from caffelite.net.precision import INTEGERS, Precision, Scales, checksums, narrows, round_with, scale_names
from caffelite.net.site import Site, Version
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import NetParameter

Batch = Mapping[str, ArrayLike]
"""Arrays by the name of their input. For a net with data layers it is empty."""

METHODS = "extremes", "percentile", "least_error"
DEFAULT_METHOD = "least_error"
DEFAULT_PERCENTILE = 99.999


class _Watcher(Precision):
    spares_losses = False  # the deploy net has a Softmax there

    def __init__(self) -> None:
        self.histograms: defaultdict[str, Histogram] = defaultdict(Histogram)
        self._graph: Graph | None = None
        self._watched: set[tuple[Tensor, str]] = set()

    def stored(self, x: Tensor, name: str) -> Tensor:
        graph = current_graph()
        if graph is not self._graph:
            self._graph, self._watched = graph, set()
        if (x, name) not in self._watched:  # its writer and each of its readers all round it
            self._watched.add((x, name))
            graph.deliver(x, partial(self._count, name, self.histograms[name]))
        return x

    @staticmethod
    def _count(name: str, histogram: Histogram, values: Array) -> None:
        histogram.add(values)
        if not all(map(math.isfinite, histogram.extremes)):
            raise DataError(f"blob '{name}' is not finite on the calibration data, so no scale can hold it")


def calibrate(
    definition: StrPath | NetParameter | NetDefinition,
    weights: Weights | None,
    batches: Iterable[Batch],
    *,
    method: str = DEFAULT_METHOD,
    percentile: float = DEFAULT_PERCENTILE,
    powers_of_two: bool = False,
    asymmetric: bool = True,
    error_diffusion: bool = True,
    round_products: bool = False,
    in_float: Collection[str] = (),
    level: int | None = None,
    stages: Iterable[str] | None = None,
) -> Scales:
    """Scales for both int8 and int16, from the values that the net takes on these batches.

    `method` is one of `METHODS`. The `heads` of the net get their extremes by any method, as those are its answers.
    """
    if method not in METHODS:
        raise DefinitionError(f"The method must be one of {', '.join(METHODS)}, not '{method}'")
    if not 50 < percentile <= 100:
        raise DefinitionError(f"The percentile must be above 50 and at most 100, not {percentile:g}")
    net, watcher = Net(definition, TEST, level, stages, weights, strict=True), _Watcher()
    for name in in_float:
        net._index(name)
    sites = net.wiring.sites
    watcher.round_products = round_products
    round_with(sites, watcher)
    count = 0
    for batch in batches:
        fill(net, batch)
        net.runner.forward(0, None)
        count += 1
    if not count:
        raise DataError("there is no batch to calibrate on")

    scales = Scales({}, powers_of_two, tuple(in_float), checksums(net.wiring), round_products=round_products)
    scales = replace(scales, asymmetric=asymmetric and not powers_of_two, error_diffusion=error_diffusion)
    names = scale_names(sites)
    answers = {names[version] for version in heads(sites)}
    answers |= {names[site.tops[0]] for site in sites if site.layer.type == "Softmax"}

    def range_of(name: str, histogram: Histogram) -> Range:
        if method == "extremes" or name in answers:
            return histogram.extremes
        if method == "percentile":
            return histogram.percentile(percentile)
        return histogram.least_error(partial(_int8_grid, scales))

    ranges = {name: range_of(name, histogram) for name, histogram in watcher.histograms.items()}
    extremes = {name: each.extremes for name, each in watcher.histograms.items() if each.extremes != ranges[name]}
    return replace(scales, ranges=ranges, extremes=extremes)


def _int8_grid(scales: Scales, candidate: Range) -> tuple[Range, float]:
    dtype, step = scales.format_for(*candidate, INTEGERS["int8"])
    assert dtype.limits
    return (dtype.limits[0] * step, dtype.limits[1] * step), step


def has_product(site: Site) -> bool:
    """Whether a layer multiplies its input by weights that a narrow precision rounds."""
    return isinstance(site.layer, Convolution | InnerProduct)


def heads(sites: Sequence[Site]) -> list[Version]:
    """The rounded values behind which there is no further product: logits, a detector's raw maps, features."""
    inner: set[Version] = set()
    for site in reversed(sites):
        if has_product(site) or not inner.isdisjoint(site.tops):
            inner.update(site.bottoms)
    rounding = [site for site in sites if narrows(site) and site.layer.type != "Softmax"]
    return [top for site in rounding for top in site.tops if top not in inner]


def fill(net: Net, batch: Batch) -> None:
    """Give the inputs the batch's shapes and values."""
    for name in batch.keys() & net.inputs:
        net.blobs[name].reshape(np.shape(batch[name]))
    net._fill(batch, net._input_blobs, diff=False)
