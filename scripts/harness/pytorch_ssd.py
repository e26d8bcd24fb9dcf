"""SSD's loss with its usual settings, as a PyTorch user would write it for speed: a whole batch at a time."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from caffelite.proto.caffe_pb2 import MultiBoxLossParameter
from harness.pytorch import Trainer


class DetectorTrainer(Trainer):
    """Its batches are augmented already, and each image's objects are padded to one length with empty boxes."""

    def _loss(self, images: Tensor, objects: Tensor) -> Tensor:
        layer, blobs = self.param.net_param.layer[-1], self._model.blobs(images)
        offsets, logits = (blobs[name].unflatten(1, (self._priors.shape[1], -1)) for name in layer.bottom[:2])
        return multibox_loss(layer.multibox_loss_param, offsets, logits, *self._priors, objects)

    def _load(self, part: str) -> tuple[list[Tensor], list[Tensor]]:
        arrays = {name: torch.from_numpy(array).to(self._device) for name, array in np.load(f"{part}.npz").items()}
        self._priors = arrays.pop("priors")
        images = [batch.contiguous(memory_format=torch.channels_last) for batch in arrays.pop("images")]
        items = range(len(images[0]))
        return images, [pad_sequence([x[x[..., 0] == n] for n in items], batch_first=True) for x in arrays.values()]

    def _epochs(self, images: list[Tensor], objects: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        return cycle(zip(images, objects, strict=True))


def multibox_loss(
    param: MultiBoxLossParameter, offsets: Tensor, logits: Tensor, priors: Tensor, variances: Tensor, objects: Tensor
) -> Tensor:
    """`objects` are (images, most objects, 8), with rows as in AnnotatedData's top."""
    best, owners, positive = match(overlaps(priors, objects[..., 3:7]), param.overlap_threshold)
    image, prior = positive.nonzero(as_tuple=True)
    matched = objects[image, owners[image, prior]]
    targets = encoded(priors[prior], matched[:, 3:7]) / variances[prior]
    box_loss = functional.smooth_l1_loss(offsets[image, prior], targets, reduction="sum")

    classes = torch.zeros_like(owners).index_put_((image, prior), matched[:, 1].long())
    losses = functional.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none").view_as(classes)
    quotas = (positive.sum(1, keepdim=True) * param.neg_pos_ratio).long().clamp(max=len(priors))
    hardest = losses.masked_fill(positive | (best >= param.neg_overlap), 0).topk(int(quotas.max())).values
    class_loss = losses[image, prior].sum() + (hardest * (torch.arange(hardest.shape[1]).to(quotas) < quotas)).sum()
    return (param.loc_weight * box_loss + class_loss) / max(len(image), 1)


def overlaps(priors: Tensor, boxes: Tensor) -> Tensor:
    """(images, objects, priors)"""
    (left, top, right, bottom), (x1, y1, x2, y2) = priors.T.contiguous(), boxes[..., None].unbind(2)
    shared = (right.minimum(x2) - left.maximum(x1)).relu_() * (bottom.minimum(y2) - top.maximum(y1)).relu_()
    return shared / ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared)


def match(ious: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each prior's best overlap, its object, and whether it is positive. Every object gets a prior of its own."""
    best, owners = ious.max(1)
    positive, images = best >= threshold, torch.arange(len(ious))
    for _ in range(ious.shape[1]):
        bids, favourites = ious.max(2)
        bid, winner = bids.max(1)
        image, winner = images[bid > 1e-6], winner[bid > 1e-6]
        prior = favourites[image, winner]
        owners[image, prior], positive[image, prior] = winner, True
        ious[image, winner], ious[image, :, prior] = 0, 0
    return best, owners, positive


def encoded(priors: Tensor, boxes: Tensor) -> Tensor:
    size, shift = priors[:, 2:] - priors[:, :2], boxes - priors
    return torch.cat([(shift[:, :2] + shift[:, 2:]) / 2 / size, ((boxes[:, 2:] - boxes[:, :2]) / size).log()], 1)
