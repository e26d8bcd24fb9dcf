"""Which of SSD's priors learn from which true box, and which learn to be background."""

import heapq
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.engine import Array
from caffelite.errors import DataError
from caffelite.layers.detection.boxes import decoded, encoded, iou
from caffelite.layers.detection.nms import Indices, suppress
from caffelite.proto.caffe_pb2 import MultiBoxLossParameter

Mask = NDArray[np.bool_]

_LEAST_OVERLAP = 1e-6


class Matches(NamedTuple):
    """A prior has one location, or one for each class if locations are not shared."""

    classes: Array
    """(images, priors): what each should be taken for."""
    positive: Mask
    """(images, priors, locations)"""
    targets: Array
    """(images, priors, locations, 4): the offsets that would give the true box."""
    fitted: Mask
    """(images, priors, locations, 4): the targets that count."""
    candidates: Mask
    """(images, priors): those that mining may choose."""
    ignored: Mask
    """(images, priors): those that reach beyond the image, if that keeps them from learning."""


class Matcher:
    """MultiBoxLoss's decisions, as pure functions of arrays. Corners are on the first axis of all boxes.

    `offsets` are (images, priors, locations, 4), and `priors` (2, priors, 4): corners, then variances. RefineDet's
    `first_stage` is its scores (images, priors, 2) and its offsets (images, priors, 4).
    """

    def __init__(self, param: MultiBoxLossParameter, *, one_class: bool) -> None:
        """With `one_class`, all true boxes are of the class after the background."""
        self._param, self._one_class = deepcopy(param), one_class

    def check_truth(self, images: int, truth: Array) -> None:
        for fault, rows in self._faults(images, truth).items():
            if rows.any():
                item, label, _, *corners, _ = (f"{number:g}" for number in truth[rows.argmax()])
                raise DataError(f"the true box ({', '.join(corners)}) of class {label} in item {item} {fault}")

    def match(self, truth: Array, offsets: Array, priors: Array, *first_stage: Array) -> Matches:
        param, (images, count, locations, _) = self._param, offsets.shape
        items, labels, true_boxes = self._objects(images, truth)
        anchors = self._anchors(priors, *first_stage)
        boxes = anchors if param.use_prior_for_matching else self._moved(anchors, offsets, priors)
        groups = boxes.shape[2]  # of boxes that compete for the same objects
        inside = (boxes >= 0) & (boxes <= 1)
        ignored: Mask = np.asarray(~inside.all(axis=0)) & param.ignore_cross_boundary_bbox

        rivals = items % boxes.shape[1], labels % groups
        ious = iou(true_boxes[:, :, None], boxes[:, *rivals] if boxes.shape[1] * groups > 1 else boxes[:, 0])
        if param.ignore_cross_boundary_bbox:
            ious[ignored[rivals]] = 0
        np.fmax(ious, 0, out=ious)  # for NaN
        owners, best = self._assign(ious, items * groups + labels % groups, images * groups)

        image, group, prior = np.unravel_index(np.flatnonzero(owners >= 0), (images, groups, count))
        owner = owners[image * groups + group, prior]
        place = image, prior, labels[owner] % locations
        classes = np.full((images, count), param.background_label_id, offsets.dtype)
        positive, fitted = np.zeros(offsets.shape[:3], bool), np.zeros(offsets.shape, bool)
        targets, chosen = np.zeros_like(offsets), anchors[:, image % anchors.shape[1], 0, prior]
        classes[image, prior], positive[place] = labels[owner], True
        targets[place] = encoded(param.code_type, chosen, true_boxes[:, owner]).T / priors[1, prior]
        fitted[place] = inside[:, image % boxes.shape[1], group, prior].T if param.bp_inside else True

        # Mining is only for shared locations, which make one group.
        matched, ignored = positive[..., 0], np.broadcast_to(ignored[:, 0], classes.shape)
        candidates = first_stage[0][..., 1] >= np.float32(param.objectness_score) if first_stage else np.True_
        if param.mining_type == param.MAX_NEGATIVE:
            candidates = candidates & ~matched & ~ignored & (best[::groups] < np.float32(param.neg_overlap))
        else:
            candidates = (candidates | matched) & np.isin(range(images), items)[:, None]
        return Matches(classes, positive, targets, fitted, candidates, ignored)

    def mine(self, losses: Array, candidates: Array, positives: Array, *geometry: Array) -> tuple[Mask]:
        """Each image's hardest candidates. `positives` counts its matches, and `geometry` is as `match` takes it."""
        param, nms, count = self._param, self._param.nms_param, losses.shape[1]
        losses = np.where((candidates != 0) & ~np.isnan(losses), losses, -np.inf)
        if param.mining_type == param.MAX_NEGATIVE:
            quotas = positives.astype(np.float32) * np.float32(param.neg_pos_ratio)
        else:
            quotas = np.full(len(losses), param.sample_size)
        quotas = np.minimum(quotas, count).astype(np.int64)
        if not geometry:
            return (_largest(losses, quotas),)

        offsets, priors, *first_stage = geometry
        boxes = self._anchors(priors, *first_stage)
        boxes = boxes if param.use_prior_for_nms else self._moved(boxes, offsets, priors)
        chosen, top_k = np.zeros(losses.shape, bool), nms.top_k if nms.HasField("top_k") else -1
        for image, quota in enumerate(quotas.tolist()):
            own = boxes[:, image % boxes.shape[1], 0].T
            chosen[image, suppress(own, losses[image], nms.nms_threshold, top_k=top_k, limit=quota)[1]] = True
        return (chosen,)

    def _faults(self, images: int, truth: Array) -> dict[str, Mask]:
        """The rows that have each fault. One whose item is -1 stands for no box."""
        param, items, labels = self._param, truth[:, 0], np.trunc(truth[:, 1])
        classes = np.inf if self._one_class else param.num_classes
        advice = ": raise num_classes, or set map_object_to_agnostic" * (classes == 2)
        faults = {
            "has a number that is not finite": ~np.isfinite(truth).all(axis=1),
            f"is not in the batch of {images}": (items < 0) | (items >= images),
            "is of the background class": labels == param.background_label_id,
            "has a negative class": labels < 0,
            f"is beyond the {classes} classes, which include the background{advice}": labels >= classes,
            "is empty: xmax must be above xmin, and ymax above ymin": (truth[:, 5:7] <= truth[:, 3:5]).any(axis=1),
        }
        return {fault: rows & (items != -1) for fault, rows in faults.items()}

    def _objects(self, images: int, truth: Array) -> tuple[Indices, Indices, Array]:
        """The items, classes and corners of the boxes to learn from. Faulty ones are left to `check_truth`."""
        param = self._param
        skipped = np.any([truth[:, 0] == -1, *self._faults(images, truth).values()], axis=0)
        truth = truth[~skipped & (param.use_difficult_gt | (truth[:, 7] == 0))]
        labels = np.full(len(truth), param.background_label_id + 1) if self._one_class else truth[:, 1]
        return truth[:, 0].astype(np.int64), labels.astype(np.int64), truth[:, 3:7].T

    def _anchors(self, priors: Array, *first_stage: Array) -> Array:
        """(4, 1 or images, 1, priors): the priors, where RefineDet's first stage has moved them."""
        corners = priors[0].T.copy()[:, None, None]
        return self._moved(corners, first_stage[1][:, :, None], priors) if first_stage else corners

    def _moved(self, anchors: Array, offsets: Array, priors: Array) -> Array:
        """(4, images, locations, priors)"""
        deltas = offsets if self._param.encode_variance_in_target else offsets * priors[1][:, None]
        return decoded(self._param.code_type, anchors, deltas.transpose(3, 0, 2, 1).copy())

    def _assign(self, ious: Array, groups: Indices, group_count: int) -> tuple[Indices, Array]:
        """For each group's priors: the number of their object or -1, and their best overlap with any.

        `ious` is (objects, priors), and `groups` gives each object's group.
        """
        param, shape = self._param, (group_count, ious.shape[1])
        owners, best = np.full(shape, -1), np.zeros(shape, ious.dtype)
        for number, (group, row) in enumerate(zip(groups.tolist(), ious, strict=True)):
            np.putmask(owners[group], row > best[group], number)
            np.maximum(best[group], row, out=best[group])
        threshold = param.overlap_threshold if param.match_type == param.PER_PREDICTION else np.inf
        np.putmask(owners, (best < np.float32(threshold)) | (best <= _LEAST_OVERLAP), -1)
        for place, number in _greedy_pairs(ious, groups.tolist()).items():
            owners[place] = number
        return owners, best


def _greedy_pairs(ious: Array, groups: list[int]) -> dict[tuple[int, int], int]:
    """The object of each (group, prior) when the free pair that overlaps most is joined again and again.

    Ties go to the lowest prior, then the lowest object. The overlaps of priors that are found taken are set to 0.
    """

    def bid(number: int) -> tuple[float, int, int]:
        prior = int(ious[number].argmax())
        return -ious.item(number, prior), prior, number

    pairs: dict[tuple[int, int], int] = {}
    bids = sorted(map(bid, range(len(ious))))
    while bids and -bids[0][0] > _LEAST_OVERLAP:
        _, prior, number = heapq.heappop(bids)
        if pairs.setdefault((groups[number], prior), number) != number:
            ious[number, prior] = 0
            heapq.heappush(bids, bid(number))
    return pairs


def _largest(values: Array, quotas: Indices) -> Mask:
    """Where each row's largest values are, up to its quota and without -inf. Ties go to the first."""
    least = np.take_along_axis(np.sort(values), -quotas.clip(1)[:, None], axis=1)
    above, tied = values > least, (values == least) & (least > -np.inf)
    room = quotas - np.count_nonzero(above, axis=1)
    for row in np.flatnonzero(np.count_nonzero(tied, axis=1) > room):
        tied[row, np.flatnonzero(tied[row])[room[row] :]] = False
    chosen: Mask = above | tied
    return chosen
