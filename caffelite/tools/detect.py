"""Finding objects in an image with an SSD or a YOLO, and drawing their boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from caffelite import io
from caffelite.classifier import ImageModel
from caffelite.errors import DataError, DefinitionError
from caffelite.files import StrPath
from caffelite.layers.detection.nms import suppress
from caffelite.net import Net
from caffelite.text import printable
from caffelite.tools.drawing import Box, outline, save_photo, to_picture

_LISTS = "DetectionOutput", "Yolov3DetectionOutput"
_YOLO_OVERLAP = 0.45  # as in Darknet's own detector


class Detection(NamedTuple):
    label: int
    score: float
    box: tuple[float, ...]
    """Left, top, right and bottom, in pixels of the image."""

    def name(self, labels: Sequence[str] | None) -> str:
        if labels is not None and self.label >= len(labels):
            raise DataError(
                f"There are {len(labels)} labels, but the net found class {self.label}: give a line for each"
            )
        return printable(labels[self.label]) if labels else ""


def is_detector(net: Net) -> bool:
    return bool(_heads(net, *_LISTS, "Region"))


def other_outputs(net: Net) -> list[str]:
    """The outputs of a detector that `detect` does not turn into boxes."""
    heads = _heads(net, *_LISTS, "Region")
    return [name for name in net.outputs if name not in heads]


def detect(net: ImageModel, image: io.Image, threshold: float = 0.5) -> list[Detection]:
    """What the net scores above the threshold, best first."""
    net.forward_image(image)
    return found_boxes(net, image.shape[:2], (0, 0, image.shape[1], image.shape[0]), threshold)


def found_boxes(net: Net, image_size: Sequence[int], region: Sequence[float], threshold: float) -> list[Detection]:
    """The detections of the last pass, whose input was this region (left, top, right, bottom) of one image."""
    if any(layer.type == "DetectionOutput" and not layer.param.normalized_bbox for layer in net.layers):
        raise DefinitionError("The net's boxes are in pixels, as an R-CNN's are: only SSD's and YOLO's can be drawn")
    rows = [net.blobs[top].data.reshape(-1, 7)[:, 1:] for top in _heads(net, *_LISTS)]
    if regions := [net.blobs[top].data for top in _heads(net, "Region")]:
        table = np.concatenate([region.reshape(region.shape[-2:]) for region in regions])
        centres, sizes, _, scores = np.hsplit(table, [2, 4, 5])
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
        labels, kept = suppress(boxes, scores.T, _YOLO_OVERLAP, above=threshold)
        rows.append(np.column_stack([labels, scores[kept, labels], boxes[kept]]))
    found = np.concatenate(rows)
    (height, width), (left, top, right, bottom) = image_size, region
    edges = found[:, 2:].clip(0, 1) * ((right - left, bottom - top) * 2) + (left, top) * 2
    found[:, 2:] = edges.clip(0, (width, height) * 2)
    found = found[(found[:, 0] >= 0) & (found[:, 1] > threshold) & (found[:, 2:4] <= found[:, 4:]).all(axis=1)]
    return sorted((Detection(int(n), score, tuple(box)) for n, score, *box in found.tolist()), key=lambda d: -d.score)


def draw_boxes(
    path: StrPath, image: io.Image, detections: Sequence[Detection], labels: Sequence[str] | None = None
) -> None:
    """Save the image as a PNG, with each box, its class and its score. The best ones lie on top."""
    picture = to_picture(image)
    boxes = [
        Box(found.box, found.label, f"{found.name(labels) or found.label} {found.score:.2f}") for found in detections
    ]
    outline(picture, boxes[::-1])
    save_photo(path, picture)


def _heads(net: Net, *kinds: str) -> list[str]:
    """The tops of these types of layer."""
    return [net.top_names[name][0] for name, layer in net.layer_dict.items() if layer.type in kinds]
