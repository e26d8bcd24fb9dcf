"""How the answers of a net differ between two precisions: a classifier's top classes, and a detector's boxes."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from caffelite.layers.detection.boxes import overlaps
from caffelite.net import Net
from caffelite.tools.detect import Detection, found_boxes, is_detector

_SAME_BOX = 0.5
"""The intersection over union from which two boxes of one class are the same find, as in PASCAL VOC."""


@dataclass
class TopAnswers:
    """The items, or the pixels, whose best class is another than in float."""

    blob: str
    axis: int
    changed: int = 0
    total: int = 0

    def add(self, exact: Net, quantized: Net) -> None:
        wanted, actual = (net.blobs[self.blob].peek().argmax(self.axis) for net in (exact, quantized))
        self.changed += int((wanted != actual).sum()) if wanted.shape == actual.shape else wanted.size
        self.total += wanted.size


@dataclass
class Boxes:
    """What becomes of the boxes that score above a threshold. Their edges are in fractions of the input."""

    threshold: float
    kept: int = 0
    lost: list[tuple[int, Detection]] = field(default_factory=list)
    """Those that only the float net finds, each with the number of its batch."""
    new: list[tuple[int, Detection]] = field(default_factory=list)
    """Those that only the quantised net finds."""

    def add(self, exact: Net, quantized: Net, batch: int) -> None:
        wanted, unmatched = (found_boxes(net, (1, 1), (0, 0, 1, 1), self.threshold) for net in (exact, quantized))
        for box in wanted:
            if twin := _twin(box, unmatched):
                unmatched.remove(twin)
                self.kept += 1
            else:
                self.lost.append((batch, box))
        self.new += [(batch, box) for box in unmatched]


def top_answers(net: Net) -> list[TopAnswers]:
    """An empty count for each blob of class scores: what a classifier's loss reads, or what a deploy net gives."""
    axes: dict[str, int] = {}
    writers = {top: site for site in net.wiring.sites for top in site.tops}
    for site in net.wiring.sites:
        kind, param = site.layer.type, site.layer.layer_param
        if kind in ("Accuracy", "SoftmaxWithLoss"):
            scores = site.bottoms[0]
            if writers[scores].layer.type == "Split":
                scores = writers[scores].bottoms[0]
            axes[scores.name] = (param.accuracy_param if kind == "Accuracy" else param.softmax_param).axis
        for top in (top for top in site.tops if top.name in net.outputs and site.bottoms):
            if kind == "Softmax":
                axes[top.name] = param.softmax_param.axis
            elif len(top.blob.shape) > 1 and prod(top.blob.shape[2:]) == 1 and not is_detector(net):
                axes[top.name] = 1
    return [TopAnswers(name, axis) for name, axis in axes.items() if net.blobs[name].shape[axis] > 1]


def gives_boxes(net: Net) -> bool:
    """Whether the last pass was that of an SSD or a YOLO on one image."""
    in_pixels = any(layer.type == "DetectionOutput" and not layer.param.normalized_bbox for layer in net.layers)
    return is_detector(net) and not in_pixels and net.wiring.sites[0].top[0].shape[:1] == (1,)


def _twin(box: Detection, others: list[Detection]) -> Detection | None:
    """The box of the same class that overlaps it most, if that is enough."""
    alike = [other for other in others if other.label == box.label]
    if not alike:
        return None
    (shares,) = overlaps(np.array([box.box]), np.array([other.box for other in alike]))
    return alike[shares.argmax()] if shares.max() >= _SAME_BOX else None
