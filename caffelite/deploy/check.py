"""Running a deploy net beside the layers that it was made from."""

from collections.abc import Container, Iterable

import numpy as np

from caffelite.engine import Array, Blob
from caffelite.errors import CaffeError
from caffelite.layers import OpLayer
from caffelite.net import Net
from caffelite.net.site import Site, Version
from caffelite.testing.comparison import WHOLE_NET, difference


class CheckError(CaffeError):
    """A deploy net does not give the results of the net that it was made from."""


def compare(original: Net, deployed: Net, outputs: Iterable[str]) -> float:
    """The largest difference on random inputs, as a share of its blob's largest value. It raises if that is too much.

    A rounding can change what a layer such as DetectionOutput picks, and a Softmax hides or magnifies errors. So the
    bottoms of such a layer are compared, and the deploy net then goes on from the original's.
    """
    for name in original.inputs:
        values = _sample(original, name)
        original.blobs[name].assign(values)
        deployed.blobs[name].assign(values)
    outputs = list(outputs)
    stops = _stops(deployed, outputs, original.blobs)
    expected = original.forward([*outputs, *(name for bottoms in stops.values() for name in bottoms)])

    differences, first = [0.0], 0
    for number, bottoms in stops.items():
        deployed.runner.forward(first, number - 1)
        for name, blob in bottoms.items():
            differences.append(_difference(name, blob.peek(), expected[name]))
            blob.assign(expected[name])
        first = number
    deployed.runner.forward(first, None)
    return max(differences + [_difference(name, deployed.blobs[name].peek(), expected[name]) for name in outputs])


def _stops(net: Net, outputs: list[str], known: Container[str]) -> dict[int, dict[str, Blob]]:
    """By the number of each sensitive layer, those of its bottoms whose names are `known`."""
    written = {top for layer in net.wiring.definition.param.layer for top in layer.top}
    stops, names = {}, dict[Version, str]()
    for number, site in enumerate(net.wiring.sites):
        # The tops of an automatic Split go by its bottom's name, since theirs change with folding.
        names |= {top: top.name if top.name in written else names[site.bottoms[0]] for top in site.tops}
        bottoms = {names[bottom]: bottom.blob for bottom in site.bottoms if names[bottom] in known}
        if bottoms and site.tops and _is_sensitive(site, outputs):
            stops[number] = bottoms
    return stops


def _is_sensitive(site: Site, outputs: list[str]) -> bool:
    layer = site.layer
    if site.overwrites:  # the original no longer holds its bottom
        return False
    if layer.type == "Sigmoid":
        return site.tops[0].name in outputs
    return layer.shows_ties or not isinstance(layer, OpLayer) or layer.type in ("Softmax", "ArgMax", "Threshold")


def _sample(net: Net, name: str) -> Array:
    """Random pixels, if the net says how they are prepared. Otherwise noise from 0 to 1."""
    site = next(site for site in net.wiring.sites if net.blobs[name] in site.top)
    noise = np.random.default_rng(0).random(net.blobs[name].shape, np.float32)
    if not site.layer.layer_param.HasField("transform_param"):
        return noise
    transform = site.layer.layer_param.transform_param
    mean = np.mean(transform.mean_value or [128 if transform.mean_file else 0])
    return np.asarray((noise * 255 - mean) * transform.scale, np.float32)


def _difference(name: str, actual: Array, expected: Array) -> float:
    found = difference(actual, expected, WHOLE_NET, infinities=True)
    if np.isnan(expected).any():
        raise CheckError(
            f"the original gives NaN in '{name}' on random inputs, so nothing can be checked. "
            "Its weights may be damaged. Pass -nocheck to write the deploy net anyway"
        )
    if found.complaint:
        raise CheckError(f"the deploy net is not written, because its '{name}' {found.complaint}")
    return found.largest
