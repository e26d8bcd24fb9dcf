"""Non-maximum suppression, with OpenCV's arguments."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.errors import DataError, ShapeError
from caffelite.layers.detection.nms import suppress

Kept = NDArray[np.int32] | tuple[()]
"""The numbers of the surviving boxes, best first. As in OpenCV, none is an empty tuple."""


def NMSBoxes(
    bboxes: ArrayLike, scores: ArrayLike, score_threshold: float, nms_threshold: float, eta: float = 1.0, top_k: int = 0
) -> Kept:
    """Of the best `top_k` boxes (x, y, width, height) above the score threshold, those that overlap no better one."""
    return NMSBoxesBatched(bboxes, scores, np.zeros(np.size(scores)), score_threshold, nms_threshold, eta, top_k)


def NMSBoxesBatched(
    bboxes: ArrayLike,
    scores: ArrayLike,
    class_ids: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> Kept:
    """`NMSBoxes`, in which a box suppresses only those of its own class."""
    boxes, confidences = np.asarray(bboxes, np.float32), np.asarray(scores, np.float32).ravel()
    labels = np.ravel(class_ids)
    if len(labels) != len(confidences) or (boxes.shape != (len(labels), 4) and (boxes.size or len(labels))):
        raise ShapeError(f"boxes of shape {boxes.shape} do not match {len(confidences)} scores, as (count, 4) would")
    if not (nms_threshold >= 0 and eta > 0):
        raise DataError(f"nms_threshold must not be negative and eta must be positive, not {nms_threshold} and {eta}")
    boxes = boxes.reshape(-1, 4)
    candidates = np.flatnonzero(confidences > np.float32(score_threshold))
    best = candidates[np.argsort(-confidences[candidates], kind="stable")][: top_k if top_k > 0 else None]
    if not len(best):
        return ()
    corners = np.hstack([boxes[best, :2], boxes[best, :2] + boxes[best, 2:]])
    by_class: NDArray[Any] = np.where(np.unique(labels[best])[:, None] == labels[best], confidences[best], -np.inf)
    return best[np.sort(suppress(corners, by_class, nms_threshold, eta=eta)[1])].astype(np.int32)
