"""What every format is read into, and how its boxes are fitted to their image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from caffelite.data.decoders.exif import Turn
from caffelite.errors import DataError

Size = tuple[float, float]  # width, height

_SLACK = 2  # pixels. A box passes its image's edge by less if it counts from 1, or was rounded


class Box(NamedTuple):
    name: str  # of its class
    corners: tuple[float, float, float, float]  # left, top, right, bottom
    difficult: bool
    line: int
    label: int | None = None  # in formats that number their classes


class Annotation(NamedTuple):
    """The boxes of one image."""

    path: str
    boxes: Sequence[Box]
    size: Size | None = None  # of the image, if the file states it
    line: int = 0  # where it does
    in_fractions: bool = False  # of the image. Otherwise corners are in pixels


class Fitted(NamedTuple):
    corners: NDArray[np.float64]
    """A row for each box, in fractions of the upright image. That of a box that was left out has no area."""
    remarks: list[str]
    """What was done that the user should hear of, in words that follow "3 images"."""


@dataclass(frozen=True)
class Fitting:
    """What to do where an annotation does not fit its image. The fields are flags of `convert_annoset`."""

    clip_boxes: bool = False
    trust_size: Literal["annotation", "image"] | None = None
    unturned: bool = False

    def fit(self, annotation: Annotation, size: Size, turn: Turn) -> Fitted:
        """Place the boxes on an image that has this `size` once it is turned upright."""
        stored = size[::-1] if turn.transposes else size
        is_unturned = self.unturned or annotation.size == stored != size
        remarks = []
        if any(turn):
            drawn = "as stored, and are turned with it" if is_unturned else "on the upright photo"
            remarks.append(f"had an EXIF rotation. The boxes are taken to be drawn {drawn}")
        actual = stored if is_unturned else size
        frame = self._frame(annotation, actual)
        if frame != actual:
            remarks.append("had another size than the annotation states. The boxes are scaled to fit")

        scale = np.tile(frame, 2)
        corners = np.array([box.corners for box in annotation.boxes], np.float64).reshape(-1, 4)
        if not annotation.in_fractions and _look_like_fractions(corners):
            raise DataError(
                f"{annotation.path}, line {annotation.boxes[0].line}: the boxes look like fractions of their image, "
                f"but this format counts pixels. Multiply them by its {_show(frame)}"
            )
        fractions = corners if annotation.in_fractions else corners / scale
        inside = fractions.clip(0, 1)
        faults = {
            "has its corners the wrong way round": (fractions[:, 2:] < fractions[:, :2]).any(axis=1),
            "lies outside": (abs(fractions - inside) * scale >= _SLACK).any(axis=1),
            "has no area": ~has_area(inside),
        }
        inverted, outside, empty = faults.values()
        for fault, found in faults.items():
            if found.any() and (found is inverted or not self.clip_boxes):
                raise _bad_box(annotation, int(found.argmax()), fault, frame, can_clip=found is not inverted)
        if (outside & ~empty).any():
            remarks.append("had boxes that are cut to the image")
        if empty.any():
            remarks.append("had boxes with no area in the image, which are left out")
        return Fitted(_turned(inside, turn) if is_unturned else inside, remarks)

    def _frame(self, annotation: Annotation, actual: Size) -> Size:
        """The size of the image on which the boxes were drawn."""
        stated = annotation.size
        if stated is None or stated == actual or self.trust_size == "image":
            return actual
        is_alike = abs(stated[0] * actual[1] - stated[1] * actual[0]) <= max(*stated, *actual)  # but for a pixel
        if not is_alike and self.trust_size is None:
            raise DataError(
                f"{annotation.path}, line {annotation.line}: the size is given as {_show(stated)}, but the image is "
                f"{_show(actual)}. Pass -trust_size annotation if the image was stretched after it was labelled, "
                "or -trust_size image if the given size is a mistake"
            )
        return stated


def has_area(corners: NDArray[np.floating]) -> NDArray[np.bool_]:
    """For each row, in the precision that a record has."""
    left, top, right, bottom = corners.astype(np.float32).T
    return np.asarray((left < right) & (top < bottom))


def class_name(text: str) -> str:
    """One spelling for names that look the same, however their accents and spaces were typed."""
    return " ".join(normalize("NFC", text).split())


def stated_size(width: float, height: float) -> Size | None:
    """Tools write 0 for an image that they could not measure."""
    return (width, height) if width > 0 and height > 0 else None


def _look_like_fractions(corners: NDArray[np.float64]) -> bool:
    """Whether all of an image's boxes would lie in its first pixel or two."""
    return bool((corners < _SLACK).all() and (corners % 1).any())


def _turned(corners: NDArray[np.float64], turn: Turn) -> NDArray[np.float64]:
    left, top, right, bottom = corners.T
    if turn.transposes:
        left, top, right, bottom = top, left, bottom, right
    if turn.reverses_rows:
        top, bottom = 1 - bottom, 1 - top
    if turn.reverses_columns:
        left, right = 1 - right, 1 - left
    return np.stack([left, top, right, bottom], axis=1)


def _bad_box(annotation: Annotation, index: int, fault: str, frame: Size, can_clip: bool) -> DataError:
    box = annotation.boxes[index]
    left, top, right, bottom = np.multiply(box.corners, np.tile(frame, 2) if annotation.in_fractions else 1)
    return DataError(
        f"{annotation.path}, line {box.line}: the box of {box.name!r} from ({left:g}, {top:g}) to "
        f"({right:g}, {bottom:g}) {fault} {'' if fault == 'lies outside' else 'in '}its image of {_show(frame)}"
        + ". Pass -clip_boxes to cut boxes to their images and leave out empty ones"
        * can_clip
    )


def _show(size: Size) -> str:
    return f"{size[0]:g} x {size[1]:g} pixels"
