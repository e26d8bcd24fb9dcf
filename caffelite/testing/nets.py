"""Comparing a net, blob by blob, with another model or with recorded arrays."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from caffelite.errors import DataError, did_you_mean, warn
from caffelite.net import Net
from caffelite.testing.comparison import WHOLE_NET, Difference, Tolerance, difference
from caffelite.testing.matching import Recording, is_same_shape, match

Arrays = Mapping[str, ArrayLike]

DRIFT = {"int16": 1e-3, "f16": 1e-2, "bf16": 5e-2, "int8": 1e-1}
"""As a share of a blob's largest value: some tens of roundings in each type, for the layers before it to add up."""


class Reference(Protocol):
    """A model in another runtime."""

    inputs: Sequence[str]

    def record(self, inputs: Arrays, names: Collection[str]) -> Recording:
        """Run it, and keep its outputs, the arrays of these names and their successors."""


def compare(
    net: Net, expected: Net | Reference | Arrays, inputs: Arrays | None = None, tolerance: Tolerance | None = None
) -> dict[str, Difference]:
    """Run a forward pass, and give each computed blob's difference, in the order in which they get their last values.

    Both sides get the same inputs and batch: what `inputs` has, and otherwise what the expected side has, unless only
    the net has a data layer. The default tolerance suits the coarser of the two precisions.
    """
    fed = list(net.wiring.fed)
    for name in (inputs := inputs or {}).keys() - fed:
        raise DataError(f"'{name}' is not one of the net's inputs, {fed}.{did_you_mean(name, fed)}")
    tolerance = tolerance or tolerance_for(*(side.precision for side in (net, expected) if isinstance(side, Net)))
    if isinstance(expected, Mapping):
        _run(net, _draw(net) | _recorded_inputs(net, expected, inputs))
        theirs = Recording({name: np.asarray(values) for name, values in expected.items()})
    elif isinstance(expected, Net):
        theirs = _run_both(net, expected, inputs)
    else:
        _run(net, inputs := _draw(net) | dict(inputs))
        names = _input_names(fed, expected.inputs, expected.inputs)
        theirs = expected.record({other: inputs[name] for name, other in names.items()}, net.blobs.keys())

    ours = Recording.of(net)
    if not (pairs := match(ours, theirs)):
        known = list(theirs.outputs or theirs.arrays)
        raise DataError(f"none of the expected arrays {known} is named as a blob that the net computes")
    if isinstance(expected, Mapping):
        if strangers := [name for name in expected if name not in net.blobs and name not in pairs.values()]:
            warn(f"The net has no blobs {strangers}, so those arrays are not compared.")
    elif missed := [name for name in ours.outputs if name not in pairs]:
        warn(f"The other model has nothing named as the outputs {missed}, so those are not compared.")

    differences = {}
    for name, other in pairs.items():
        actual, wanted = ours.arrays[name], theirs.arrays[other]
        wanted = wanted.reshape(actual.shape) if is_same_shape(actual, wanted) else wanted
        differences[name] = replace(difference(actual, wanted, tolerance, infinities=True), counterpart=other)
    return differences


def tolerance_for(*precisions: str) -> Tolerance:
    """For a blob deep in a net, between runs in these precisions."""
    return Tolerance(of_peak=max(DRIFT.get(name, WHOLE_NET.of_peak) for name in precisions))


def _recorded_inputs(net: Net, recorded: Arrays, given: Arrays) -> dict[str, ArrayLike]:
    overwritten = {version.name for site in net.wiring.sites for version in site.overwrites}
    inputs = {name: recorded[name] for name in net.wiring.fed if name in recorded and name not in overwritten}
    inputs |= given
    for name in net.inputs:
        if name not in inputs:
            cause = "a layer overwrites it in place" if name in recorded else "the recorded arrays lack it"
            raise DataError(f"input '{name}' must be given apart, because {cause}")
    return inputs


def _run_both(net: Net, other: Net, given: Arrays) -> Recording:
    """Run two nets on the same inputs. Returns what the second one computed."""
    ours, theirs = _draw(net), _draw(other)
    for name, their_name in _input_names(list(ours), list(theirs), other.inputs).items():
        only_we_have_data = their_name in other.inputs and name not in net.inputs
        shared = given.get(name, ours[name] if only_we_have_data else theirs[their_name])
        ours[name] = theirs[their_name] = shared
    _run(net, ours | dict(given))
    _run(other, theirs)
    return Recording.of(other)


def _input_names(ours: Sequence[str], theirs: Sequence[str], needed: Sequence[str]) -> dict[str, str]:
    """The other model's name for each input that both have. The first ones are the same, whatever their names."""
    names = {name: name for name in ours if name in theirs}
    if ours and theirs and ours[0] not in names and theirs[0] not in names:
        names[ours[0]] = theirs[0]
    if unfed := [name for name in needed if name not in names.values()]:
        raise DataError(f"the other model's inputs {unfed} are not among the net's, {list(ours)}")
    return names


def _draw(net: Net) -> dict[str, ArrayLike]:
    """What the inputs hold, and the data layers' next batch."""
    for number, site in enumerate(net.wiring.sites):
        if site.is_source:
            net.runner.forward(number, number)
    return {name: blob.peek() for name, blob in net.wiring.fed.items()}


def _run(net: Net, inputs: Arrays) -> None:
    """A forward pass in which `inputs` stand for what the sources give."""
    sites = net.wiring.sites
    for name, values in inputs.items():
        net.blobs[name].reshape(np.shape(values))
        net.blobs[name].assign(values)
    for source, stretch in groupby(range(len(sites)), lambda number: sites[number].is_source):
        if not source:
            numbers = list(stretch)
            net.runner.forward(numbers[0], numbers[-1])
