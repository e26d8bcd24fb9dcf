"""The boxes of a batch, and how they follow their images into crops."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.data.annotated import Objects
from caffelite.proto.caffe_pb2 import EmitConstraint

Rectangles = NDArray[np.floating]
"""Left, top, right and bottom on the first axis, as fractions of an image."""

_ITEM, _CORNERS = 0, slice(3, 7)
_COLUMNS = 8


class Boxes(NamedTuple):
    rows: NDArray[np.float64]
    """Item, class, instance, left, top, right, bottom and difficult, in the order of the items."""

    @staticmethod
    def of(images: Sequence[Objects]) -> "Boxes":
        items = np.arange(len(images)).repeat([len(objects.labels) for objects in images])
        return Boxes(np.column_stack([items, *map(np.concatenate, zip(*images, strict=True))]).astype(np.float64))

    @property
    def items(self) -> NDArray[np.intp]:
        return self.rows[:, _ITEM].astype(np.intp)

    @property
    def corners(self) -> Rectangles:
        return self.rows[:, _CORNERS].T

    def within(self, crops: Rectangles, constraint: EmitConstraint | None = None) -> "Boxes":
        """The boxes as fractions of each item's crop, and clipped to it.

        Those are dropped that miss the crop or do not meet the constraint. A crop may reach beyond its image.
        """
        crops = crops[:, self.items]
        corners = (self.corners - crops[[0, 1, 0, 1]]) / (crops[2:] - crops[:2])[[0, 1, 0, 1]]
        clipped = corners.clip(0, 1)
        stays = area(clipped) > 0
        if constraint is not None and constraint.emit_type == EmitConstraint.CENTER:
            centres = (corners[:2] + corners[2:]) / 2
            stays &= ((centres >= 0) & (centres <= 1)).all(0)
        elif constraint is not None:
            stays &= area(clipped) > constraint.emit_overlap * area(corners)
        return Boxes(self._with(clipped).rows[stays])

    def mirrored(self, which: NDArray[np.bool_]) -> "Boxes":
        """With the boxes of these items flipped from left to right."""
        left, top, right, bottom = self.corners
        return self._with(np.where(which[self.items], [1 - right, top, 1 - left, bottom], self.corners))

    def scaled(self, across: float, down: float) -> "Boxes":
        return self._with(self.corners * [[across], [down], [across], [down]])

    def as_top(self) -> NDArray[np.float32]:
        """SSD's label blob, (1, 1, boxes, 8). A batch without boxes has one row of -1."""
        rows = self.rows if len(self.rows) else np.full((1, _COLUMNS), -1)
        return rows.astype(np.float32, "C").reshape(1, 1, -1, _COLUMNS)

    def _with(self, corners: Rectangles) -> "Boxes":
        rows = self.rows.copy()
        rows[:, _CORNERS] = corners.T
        return Boxes(rows)


def area(rectangles: Rectangles) -> NDArray[np.floating]:
    """0 for one that is turned inside out."""
    width, height = np.maximum(rectangles[2:] - rectangles[:2], 0)
    product: NDArray[np.floating] = width * height
    return product


def as_fractions(windows: NDArray[np.int64], sizes: NDArray[np.int64]) -> Rectangles:
    """From rows of top, left, height and width in pixels, and rows of the images' height and width."""
    top, left, height, width = windows.T
    rows, columns = sizes.T
    return np.array([left / columns, top / rows, (left + width) / columns, (top + height) / rows])
