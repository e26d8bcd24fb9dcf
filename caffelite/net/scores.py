"""A net's outputs as scores: their means over batches, and the way Caffe logs them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Blob
from caffelite.errors import ShapeError
from caffelite.layers.losses.accuracy import Accuracy
from caffelite.net.net import Net

Scores = Mapping[str, NDArray[np.floating[Any]]]


def evaluate(net: Net, batches: int, each: Callable[[int, Scores], None] | None = None) -> tuple[float, Scores]:
    """The means of the loss and of every output over the next batches. `each` sees every batch's number and outputs.

    For a class's accuracy, a batch counts as often as it has labels of that class.
    """
    loss, totals, class_counts = 0.0, dict[str, NDArray[np.float64]](), _class_counts(net)
    weights: dict[str, Any] = dict.fromkeys(net.outputs, 0)
    for batch in range(batches):
        loss += net._forward(0, len(net.layers) - 1)
        scores = outputs(net)
        for name, values in scores.items():
            total = totals.setdefault(name, np.zeros(values.shape))
            if total.shape != values.shape:
                raise ShapeError(f"output '{name}' has no mean: its shape went from {total.shape} to {values.shape}")
            weight = class_counts[name].peek().astype(np.float64) if name in class_counts else 1
            total += values * weight
            weights[name] += weight
        if each:
            each(batch, scores)
    means = {name: np.asarray(total / np.maximum(weights[name], 1)) for name, total in totals.items()}
    return loss / max(batches, 1), means


def _class_counts(net: Net) -> dict[str, Blob]:
    """For each blob that is an accuracy by class, the blob that has the counts of the last batch's labels."""
    return {
        top.name: site.layer.class_counts
        for site in net.wiring.sites
        for top in site.tops[1:]
        if isinstance(site.layer, Accuracy) and top.kept is None
    }


def outputs(net: Net) -> Scores:
    return {name: net.blobs[name].peek() for name in net.outputs}


def describe(scores: Scores, loss_weights: Mapping[str, float]) -> Iterator[str]:
    """A line for each element, such as `loss = 0.5 (* 2 = 1 loss)`."""
    for name, values in scores.items():
        weight = loss_weights.get(name)
        for value in values.ravel().tolist():
            yield f"{name} = {value:g}" + (f" (* {weight:g} = {weight * value:g} loss)" if weight else "")
