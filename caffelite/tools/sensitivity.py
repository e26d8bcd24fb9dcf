"""Finding the few layers whose rounding costs a net most, which are those to keep in float."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Blob, Tensor, current_graph, where
from caffelite.errors import DataError
from caffelite.ir.dtypes import INT8, INT16, DType
from caffelite.ir.ops.convolution import swapped
from caffelite.ir.ops.narrowing import Dequantize, integer_weights, quantized, widened
from caffelite.layers import TEST
from caffelite.layers.op_layer import Rounding
from caffelite.layers.vision.convolution import Deconvolution
from caffelite.net import Net
from caffelite.net.calibration import Batch, fill, has_product, heads
from caffelite.net.precision import INTEGERS, Scales, narrows, only_picks, scale_names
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
    """The root mean square error of the net's heads, over that of their values, when only this product is rounded."""


class _Switch(Rounding):
    """Rounds a product's inputs and weights while it is on. That is a blob's value, so one plan serves all trials."""

    def __init__(self, site: Site, formats: Sequence[tuple[DType, float]], scales: Scales) -> None:
        self._layer, self._formats, self._on = site.layer, formats, Blob(())
        self._scheme = Dequantize("multiply", scales.powers_of_two, scales.error_diffusion)

    def turn(self, *, on: bool) -> None:
        self._on.assign(np.float32(on))

    def bottom(self, number: int, x: Tensor) -> Tensor:
        return self._either(quantized(x, *self._formats[number], self._scheme.powers_of_two), x)

    def parameter(self, number: int, x: Tensor) -> Tensor:
        if number > 0:  # a bias
            return x
        dtype = INT16 if self._formats[0][0] == INT16 else INT8
        integers, steps = integer_weights(self._swapped(x), dtype, self._scheme)
        return self._either(self._swapped(widened(integers) * steps), x)

    def _swapped(self, weights: Tensor) -> Tensor:
        """Between the layer's own order of axes and the one with outputs first, in either direction."""
        if isinstance(self._layer, Deconvolution):
            return swapped(weights, self._layer.param.group)
        return swapped(weights, 1) if self._layer.layer_param.inner_product_param.transpose else weights

    def _either(self, rounded: Tensor, exact: Tensor) -> Tensor:
        return where(current_graph().read(self._on, learned=True), widened(rounded), exact)


def rank_layers(net: Net, scales: Scales, batches: Iterable[Batch], precision: str = "int8") -> list[Sensitivity]:
    """Round each product in turn in a copy of an f32 net, except those kept in float. The costliest comes first."""
    trial = Net(net.wiring.definition, TEST, net.wiring.state.level, net.wiring.state.stage)
    trial.share_with(net, quiet=True)
    sites = trial.wiring.sites
    names, switches = scale_names(sites), dict[Site, _Switch]()
    for site in sites:
        if has_product(site) and site.layer.name not in scales.in_float:
            formats = [scales.format(names[bottom], INTEGERS[precision]) for bottom in site.bottoms]
            site.rounding = switches[site] = _Switch(site, formats, scales)

    answers = [version.blob for version in heads(sites) if version.kept is None]
    signal, noise, items = 0.0, dict.fromkeys(switches, 0.0), 0
    for batch in batches:
        fill(trial, batch)
        fed = forward_and_record(trial)
        wanted = [blob.peek().astype(np.float64) for blob in answers]
        signal += sum(np.square(values).sum() for values in wanted)
        for site, switch in switches.items():
            switch.turn(on=True)
            replay(trial, fed)
            noise[site] += sum(map(_squared_error, answers, wanted))
            switch.turn(on=False)
        if (items := items + math.prod(sites[0].top[0].shape[:1])) >= _MOST_ITEMS:
            break
    if not items:
        raise DataError("there is no batch to try the layers on")

    writers = {top: site for site in sites for top in site.tops}
    return [
        Sensitivity(site.layer.name, _rounders(site, writers), math.sqrt(noise[site] / (signal or 1)))
        for site in sorted(noise, key=noise.__getitem__, reverse=True)
    ]


def _squared_error(blob: Blob, wanted: NDArray[np.float64]) -> float:
    """It is infinite if the rounding has changed the shape, as it can the number of a net's proposals."""
    actual = blob.peek()
    return float(np.square(actual - wanted).sum()) if actual.shape == wanted.shape else math.inf


def _rounders(product: Site, writers: dict[Version, Site]) -> list[str]:
    """The layers that round a product's inputs, as far back as those were only picked or joined, and then itself."""
    pending, found = list(product.bottoms), [product]
    while pending:
        if (writer := writers[pending.pop()]) not in found:
            found.append(writer)
            pending += writer.bottoms if only_picks(writer) else []
    return [site.layer.name for site in reversed(found) if narrows(site)]
