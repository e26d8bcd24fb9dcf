"""Comparing a net, blob by blob, with another or with recorded arrays."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from caffelite.errors import DataError, did_you_mean, warn
from caffelite.net import Net
from caffelite.testing.comparison import WHOLE_NET, Difference, Tolerance, difference

Arrays = Mapping[str, ArrayLike]

DRIFT = {"int16": 1e-3, "f16": 1e-2, "bf16": 5e-2, "int8": 1e-1}
"""As a share of a blob's largest value: some tens of roundings in each type, for the layers before it to add up."""


def compare(
    net: Net, expected: Net | Arrays, inputs: Arrays | None = None, tolerance: Tolerance | None = None
) -> dict[str, Difference]:
    """Run a forward pass, and give each computed blob's difference, in the order in which they get their last values.

    Both sides get the same inputs and batch: what `inputs` has, and otherwise what the expected side has. The default
    tolerance suits the coarser of the two precisions.
    """
    fed = list(net.wiring.fed)
    for name in (inputs := inputs or {}).keys() - fed:
        raise DataError(f"'{name}' is not one of the net's inputs, {fed}.{did_you_mean(name, fed)}")
    tolerance = tolerance or tolerance_for(*(side.precision for side in (net, expected) if isinstance(side, Net)))
    if isinstance(expected, Net):
        inputs = _run(expected, inputs)
        expected = {name: blob.peek() for name, blob in expected.blobs.items() if name in net.blobs}
    else:
        inputs = _recorded_inputs(net, expected, inputs)

    computing = [site for site in net.wiring.sites if not site.is_source and site.layer.type != "Split"]
    last_writers = {top.name: number for number, site in enumerate(computing) for top in site.tops}
    names = sorted((name for name in last_writers if name in expected), key=last_writers.__getitem__)
    if not names:
        raise DataError(f"none of the expected arrays {list(expected)} is named as a blob that the net computes")
    if strangers := [name for name in expected if name not in net.blobs]:
        warn(f"The net has no blobs {strangers}, so those arrays are not compared.")
    _run(net, inputs)
    return {name: difference(net.blobs[name].peek(), expected[name], tolerance, infinities=True) for name in names}


def tolerance_for(*precisions: str) -> Tolerance:
    """For a blob deep in a net, between runs in these precisions."""
    return Tolerance(of_peak=max(DRIFT.get(name, WHOLE_NET.of_peak) for name in precisions))


def _recorded_inputs(net: Net, recorded: Arrays, given: Arrays) -> Arrays:
    overwritten = {version.name for site in net.wiring.sites for version in site.overwrites}
    inputs = {name: recorded[name] for name in net.wiring.fed if name in recorded and name not in overwritten} | {
        **given
    }
    for name in net.inputs:
        if name not in inputs:
            cause = "a layer overwrites it in place" if name in recorded else "the recorded arrays lack it"
            raise DataError(f"input '{name}' must be given apart, because {cause}")
    return inputs


def _run(net: Net, inputs: Arrays) -> Arrays:
    """A forward pass in which `inputs` replace what the sources give. Returns what the other layers started from."""
    sites = net.wiring.sites
    for number, site in enumerate(sites):
        if site.is_source:
            net.runner.forward(number, number)
    for name, values in inputs.items():
        net.blobs[name].reshape(np.shape(values))
        net.blobs[name].assign(values)
    used = {name: net.blobs[name].peek() for name in net.wiring.fed}
    for source, stretch in groupby(range(len(sites)), lambda number: sites[number].is_source):
        if not source:
            numbers = list(stretch)
            net.runner.forward(numbers[0], numbers[-1])
    return used
