"""Giving each pixel of an image a class, and saving the result as numbers or as a picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from caffelite import io
from caffelite.classifier import ImageModel
from caffelite.data import resize_mask
from caffelite.errors import DataError, ShapeError
from caffelite.files import StrPath, replacing
from caffelite.net import Net
from caffelite.tools.drawing import VOID, class_colour, save_photo, tint, to_picture

Classes = NDArray[Any]  # (height, width) class numbers

UNSEEN = -1
"""The class of a pixel that was cropped away. Files have the usual void class in its place."""


def is_segmenter(net: Net, blob: str | None = None) -> bool:
    """Whether the blob, by default the first output, is a map: (batch, channels, height, width), and no mere line."""
    shape = net.blobs[blob or net.outputs[0]].shape if net.outputs else ()
    return len(shape) == 4 and shape[1] > 0 and min(shape[2:]) > 1


def segment(net: ImageModel, image: io.Image, threshold: float = 0.5) -> Classes:
    """The best class for each pixel of the image, by the net's first output, which is stretched to the image's size.

    An output of one channel gives class 1 where it is above the threshold, unless it is an ArgMax's class numbers.
    """
    net.forward_image(image)
    return found_mask(net, net.outputs[0], image.shape[:2], (0, 0, image.shape[1], image.shape[0]), threshold)


def found_mask(net: Net, blob: str, image_size: Sequence[int], region: Sequence[float], threshold: float) -> Classes:
    """The classes by a blob of the last pass, whose input was this region (left, top, right, bottom) of one image.

    The pixels outside the region are `UNSEEN`.
    """
    left, top, right, bottom = map(round, region)
    seen = _best_classes(net, blob, max(bottom - top, 1), max(right - left, 1), threshold)
    mask = np.full(image_size, UNSEEN, np.int32)
    inside = mask[max(top, 0) : bottom, max(left, 0) : right]
    inside[...] = seen[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]]
    return mask


def _best_classes(net: Net, name: str, height: int, width: int, threshold: float) -> Classes:
    if not is_segmenter(net, name):
        raise ShapeError(f"Output '{name}' has shape {tuple(net.blobs[name].shape)}, which is not a map of scores")
    scores = net.blobs[name].peek()[0]
    if any(layer.type == "ArgMax" and name in layer.layer_param.top for layer in net.layers):
        return np.asarray(resize_mask(scores[:1], height, width)[0], np.int32)
    if len(scores) == 1:
        return (_stretched(scores[0], height, width) > threshold).astype(np.int32)
    best, classes = np.full((height, width), -np.inf, np.float32), np.zeros((height, width), np.int32)
    for label, plane in enumerate(scores):  # one at a time, as 150 classes at a photo's size would take gigabytes
        stretched = _stretched(plane, height, width)
        classes[stretched > best] = label
        np.maximum(best, stretched, out=best)
    return classes


def class_shares(mask: Classes, labels: Sequence[str] | None = None) -> list[tuple[int, str, float]]:
    """The number, name and share of the pixels of each class that occurs, the commonest first."""
    numbers, counts = np.unique(mask[mask != UNSEEN], return_counts=True)
    if labels is not None and numbers.max(initial=0) >= len(labels):
        raise DataError(f"There are {len(labels)} labels, but the net found class {numbers[-1]}: give a line for each")
    ranked = sorted(zip(numbers.tolist(), counts.tolist(), strict=True), key=lambda entry: -entry[1])
    return [(number, labels[number] if labels else "", count / mask.size) for number, count in ranked]


def save_mask(path: StrPath, mask: Classes) -> None:
    """Write a PNG from which `read_mask` gets the numbers back: with a palette, or in 16 bits for classes above 255."""
    if mask.max() > 255:  # either cast turns UNSEEN into the type's largest number
        picture = Image.fromarray(mask.astype(np.uint16))
    else:
        picture = Image.fromarray(mask.astype(np.uint8))
        picture.putpalette([0, 0, 0, *(part for label in range(1, 256) for part in class_colour(label))])
    with replacing(path) as draft:
        picture.save(draft, "PNG")


def draw_mask(path: StrPath, image: io.Image, mask: Classes) -> None:
    """Save the image as a PNG, with the classes' colours over it."""
    picture = to_picture(image)
    tint(picture, np.where(mask == UNSEEN, VOID, mask))
    save_photo(path, picture)


def _stretched(plane: NDArray[Any], height: int, width: int) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(plane.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))
