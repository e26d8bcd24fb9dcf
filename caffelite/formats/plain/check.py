"""Running the rewritten net against the original."""

import numpy as np

from caffelite.errors import CaffeError
from caffelite.net import Net
from caffelite.net.site import Version
from caffelite.testing.comparison import WHOLE_NET, difference

_STEPS = ("ArgMax", "Threshold")
"""The types whose results a rounding in their bottom can change altogether."""


def check_equal(original: Net, plain: Net) -> None:
    names, rng = _comparable(original), np.random.default_rng(0)
    inputs = {name: rng.random(original.blobs[name].shape, np.float32) for name in original.inputs}  # valid as indices
    names = [name for name in names if name in plain.blobs and name not in inputs]
    expected, actual = (net.forward(names, None, None, **inputs) for net in (original, plain))
    for name in names:
        undefined = np.isnan(expected[name])  # noise may be outside what the net is made for
        got, wanted = (np.where(undefined, 0, results[name]) for results in (actual, expected))
        if complaint := difference(got, wanted, WHOLE_NET, infinities=True).complaint:
            raise CaffeError(f"The plain net disagrees with the original: '{name}' {complaint}")


def _comparable(net: Net) -> list[str]:
    """The outputs, but in place of what follows a step or a mask, the blobs before it."""
    unsteady, names = set[Version](), dict.fromkeys(net.outputs)
    for site in net.wiring.sites:
        if site.layer.type in _STEPS or site.layer.shows_ties or unsteady.intersection(site.bottoms):
            unsteady.update(site.tops)
            names |= {bottom.name: None for bottom in site.bottoms}
    left_out = {version.name for version in unsteady}
    return [name for name in names if name not in left_out]
