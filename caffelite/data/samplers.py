"""SSD's batch samplers, which propose random crops that overlap an image's boxes as much as is asked."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.data.boxes import Boxes, Rectangles, area
from caffelite.data.settings import check_order, check_range
from caffelite.errors import DefinitionError, blaming
from caffelite.proto.caffe_pb2 import BatchSampler

MOST_TRIALS = 10_000
_MEASURES = "jaccard_overlap", "sample_coverage", "object_coverage"
_WHOLE_IMAGE = np.array([[0], [0], [1], [1]], np.float32)
_TINY = np.finfo(np.float32).tiny


class Samplers:
    """All trials of all samplers are drawn at once, for a whole batch. Each array here has a column for each trial."""

    def __init__(self, params: Sequence[BatchSampler]) -> None:
        for number, param in enumerate(params, 1):
            with blaming(f"batch_sampler {number}"):
                _check(param)
        params = [param for param in params if param.use_original_image]
        trials = [param.max_trials for param in params]
        if sum(trials) > MOST_TRIALS:
            raise DefinitionError(
                f"the samplers' max_trials add up to {sum(trials):,}, and the limit is {MOST_TRIALS:,}"
            )

        def by_trial(values: Sequence[object], dtype: type = np.float32) -> NDArray[Any]:
            return np.array(values, dtype).repeat(trials, axis=0).T.copy()

        self.trials = sum(trials)
        self._scales = by_trial([(p.sampler.min_scale, p.sampler.max_scale) for p in params])
        self._aspects = by_trial([(p.sampler.min_aspect_ratio, p.sampler.max_aspect_ratio) for p in params])
        self._quotas = by_trial([p.max_sample if p.HasField("max_sample") else inf for p in params])
        self._is_free = by_trial([not p.sample_constraint.ListFields() for p in params], bool)
        self._first_trials = (np.cumsum(trials, dtype=np.intp) - trials).repeat(trials).astype(np.intp)
        self._bounds = {
            measure: by_trial(bounds)
            for measure in _MEASURES
            if set(bounds := [_bounds(param, measure) for param in params]) != {(-inf, inf)}
        }

    def draw(self, boxes: Boxes, count: int, random: np.random.Generator) -> Rectangles:
        """For each of `count` images, one of the crops that succeed, or else the whole image."""
        crops = self._propose(count, random)
        succeeds = self._meets_bounds(crops, boxes) | self._is_free
        so_far = succeeds.cumsum(1, np.int16)
        before_sampler = (so_far - succeeds)[:, self._first_trials]
        so_far = (succeeds & (so_far - before_sampler <= self._quotas)).cumsum(1, np.int16)
        successes = so_far[:, -1]
        chosen = (so_far > random.integers(np.maximum(successes, 1))[:, np.newaxis]).argmax(1)
        return np.where(successes > 0, crops[:, np.arange(count), chosen], _WHOLE_IMAGE)

    def _propose(self, count: int, random: np.random.Generator) -> Rectangles:
        """(4, images, trials)"""
        uniform = random.random((4, count, self.trials), np.float32)
        scale, aspect = (
            low + (high - low) * part for (low, high), part in zip((self._scales, self._aspects), uniform, strict=False)
        )
        stretch = np.minimum(np.maximum(np.sqrt(aspect), scale), 1 / scale)  # so that both sides fit
        sides = np.minimum([scale * stretch, scale / stretch], 1)
        corner = uniform[2:] * (1 - sides)
        return np.concatenate([corner, corner + sides])

    def _meets_bounds(self, crops: Rectangles, boxes: Boxes) -> NDArray[np.bool_]:
        """Whether some box of the image is within all the bounds of the trial: (images, trials)."""
        items, corners = boxes.items, boxes.corners.astype(np.float32)[..., np.newaxis]
        found = np.zeros(crops.shape[1:], bool)
        crops = crops[:, items]  # (4, boxes, trials)
        sides = np.maximum(np.minimum(crops[2:], corners[2:]) - np.maximum(crops[:2], corners[:2]), 0)
        common, of_crop, of_box = sides[0] * sides[1], area(crops), area(corners)
        wholes = dict(zip(_MEASURES, (of_crop + of_box - common, of_crop, of_box), strict=True))
        meets = np.ones(common.shape, bool)
        for measure, (low, high) in self._bounds.items():
            share = np.minimum(common / np.maximum(wholes[measure], _TINY), 1)
            meets &= (low <= share) & (share <= high)
        with_boxes, first_boxes = np.unique(items, return_index=True)
        found[with_boxes] = np.logical_or.reduceat(meets, first_boxes)
        return found


def _bounds(param: BatchSampler, measure: str) -> tuple[float, float]:
    given = {field.name: value for field, value in param.sample_constraint.ListFields()}
    return given.get(f"min_{measure}", -inf), given.get(f"max_{measure}", inf)


def _check(param: BatchSampler) -> None:
    for quantity, most in ("scale", 1), ("aspect_ratio", inf):
        check_range(param.sampler, f"min_{quantity}", 1e-6, most)
        check_range(param.sampler, f"max_{quantity}", 1e-6, most)
        check_order(param.sampler, f"min_{quantity}", f"max_{quantity}")
    for measure in _MEASURES:
        check_range(param.sample_constraint, f"min_{measure}", 0, 1)
        if param.sample_constraint.HasField(f"max_{measure}"):  # type: ignore[arg-type]
            check_range(param.sample_constraint, f"max_{measure}", 0, inf)
            check_order(param.sample_constraint, f"min_{measure}", f"max_{measure}")
