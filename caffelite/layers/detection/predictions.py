"""The shapes of what an SSD predicts, as its loss and its output take it."""

from collections.abc import Sequence
from typing import TypeVar

from caffelite.engine import Blob, Tensor
from caffelite.errors import ShapeError

Shaped = TypeVar("Shaped", Blob, Tensor)


def sizes_of(
    offsets: Shaped, scores: Shaped, priors: Shaped, classes: int, locations: int, *, variances: bool = True
) -> tuple[int, int]:
    """The numbers of images and of priors, which have so many `locations` each, and may need no `variances`."""
    _, rows, length, *rest = priors.shape + (1,) * (3 - len(priors.shape))
    if not priors.count or rows not in ((2,) if variances else (1, 2)) or length % 4 or any(n != 1 for n in rest):
        raise ShapeError(f"the priors have shape {priors.shape}, not (1, 2, 4 * boxes)")
    images, count = offsets.shape[0] if offsets.shape else 0, length // 4
    wanted = count * 4 * locations, count * classes
    if (offsets.count, scores.count) != (images * wanted[0], images * wanted[1]):
        raise ShapeError(
            f"{count} priors and {classes} classes need {wanted[0]} offsets and {wanted[1]} scores for each image"
        )
    return images, count


def first_stage_among(extra: Sequence[Shaped]) -> Sequence[Shaped]:
    """RefineDet's scores, and perhaps offsets, among DetectionOutput's bottoms after the priors. An image is none."""
    return () if len(extra) == 1 and len(extra[0].shape) > 3 else extra


def check_first_stage(stage: Sequence[Shaped], images: int, priors: int) -> None:
    if any(x.count != images * priors * each for x, each in zip(stage, (2, 4), strict=False)):
        raise ShapeError(f"RefineDet's first stage needs {priors * 2} scores and {priors * 4} offsets for each image")
