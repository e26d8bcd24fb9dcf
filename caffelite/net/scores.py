"""A net's outputs as scores: their means over batches, and the way Caffe logs them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Blob
from caffelite.errors import ShapeError, blaming
from caffelite.layers.losses.accuracy import Accuracy
from caffelite.net.average_precision import Rankings
from caffelite.net.net import Net

Scores = Mapping[str, NDArray[np.floating[Any]]]


def evaluate(
    net: Net,
    batches: int,
    each: Callable[[int, Scores], None] | None = None,
    ranked: Mapping[str, Rankings] | None = None,
) -> tuple[float, Scores]:
    """The means of the loss and of every output over the next batches. `each` sees every batch's number and outputs.

    For a class's accuracy, a batch counts as often as it has labels of that class.
    The rows that judge detections go to `ranked` (by default, new `rankings`) and not to `each`. They give the mAP.
    """
    ranked = rankings(net) if ranked is None else ranked
    loss, totals, class_counts = 0.0, dict[str, NDArray[np.float64]](), _class_counts(net)
    weights: dict[str, Any] = dict.fromkeys(net.outputs, 0)
    for batch in range(batches):
        loss += net._forward(0, len(net.layers) - 1)
        scores = dict(outputs(net))
        for name, ranking in ranked.items():
            with blaming(f"output '{name}'"):
                ranking.add(scores.pop(name))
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
    means |= {name: np.asarray(ranking.mean()) for name, ranking in ranked.items()}
    return loss / max(batches, 1), {name: means[name] for name in net.outputs if name in means}


def rankings(net: Net, ap_version: str = "Integral", *, by_shape: bool = False) -> dict[str, Rankings]:
    """Empty ones for each output of a DetectionEvaluate layer, and `by_shape` for any other that is 1 x 1 x n x 5."""
    judged = {top.name for site in net.wiring.sites if site.layer.type == "DetectionEvaluate" for top in site.tops}
    if by_shape:
        judged |= {name for name, blob in net.blobs.items() if blob.shape[:2] + blob.shape[3:] == (1, 1, 5)}
    return {name: Rankings(ap_version) for name in net.outputs if name in judged}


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
