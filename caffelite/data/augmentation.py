"""SSD's augmentation of images with boxes: distort, expand, sample a crop, resize, filter, crop and mirror.

The first three steps touch no pixel. They only choose a window and its colours, which the resizer then makes.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from caffelite.data.boxes import Boxes, as_fractions
from caffelite.data.datum import Pixels
from caffelite.data.distortion import check_distortion, draw_colours
from caffelite.data.raw import locate
from caffelite.data.resizer import Cutout, Resizer
from caffelite.data.samplers import Samplers
from caffelite.data.settings import check_range
from caffelite.data.transformer import DataTransformer
from caffelite.engine import Array, Shape
from caffelite.errors import blaming
from caffelite.kernels import crop
from caffelite.kernels.resample import Window
from caffelite.proto.caffe_pb2 import BatchSampler, ResizeParameter, TransformationParameter

LARGEST_EXPANSION = 100

Windows = NDArray[np.int64]
"""A row of top, left, height and width for each image, in its pixels."""


class Augmenter:
    """It keeps no state: whatever is random comes from the generators that it is given."""

    def __init__(self, param: TransformationParameter, samplers: Sequence[BatchSampler], phase: int) -> None:
        with blaming("distort_param"):
            check_distortion(param.distort_param)
        with blaming("expand_param"):
            check_range(param.expand_param, "prob", 0, 1)
            check_range(param.expand_param, "max_expand_ratio", 1, LARGEST_EXPANSION)
        check_range(param.emit_constraint, "emit_overlap", 0, 1)
        self._param = param
        self._constraint = param.emit_constraint if param.HasField("emit_constraint") else None
        self._samplers = Samplers(samplers)
        self._resizer = Resizer(param)
        self.transformer = DataTransformer(param, phase)

    def output_shape(self, shape: Shape) -> Shape:
        """What an image of this shape becomes, if it is neither expanded nor sampled."""
        return self.transformer.output_shape((shape[0], *self._resizer.fit(*shape[1:]).frame))

    def resized(
        self, images: Sequence[Pixels], boxes: Boxes, random: np.random.Generator, place: Callable[[int], str]
    ) -> tuple[list[Pixels], Boxes]:
        """All steps before the last crop. For a message, `place` describes an image by its number."""
        sizes = np.array([image.shape[1:] for image in images])
        colours = [b""] * len(images)
        if self._param.HasField("distort_param"):
            colours = [row.tobytes() for row in draw_colours(self._param.distort_param, len(images), random)]

        windows = self._canvases(sizes, random)
        boxes = boxes.within(as_fractions(windows, sizes), self._constraint)
        if self._samplers.trials:
            crops = self._crops(windows[:, 2:], boxes, random)
            boxes = boxes.within(as_fractions(crops, windows[:, 2:]), self._constraint)
            windows = np.hstack([windows[:, :2] + crops[:, :2], crops[:, 2:]])

        cutouts = list(map(Cutout, images, map(Window._make, windows.tolist()), colours))
        resized = self._resizer(cutouts, random, place)
        if self._param.resize_param.resize_mode == ResizeParameter.FIT_LARGE_SIZE_AND_PAD:
            fits = np.array([self._resizer.fit(*size) for size in windows[:, 2:].tolist()])
            corners, inner_sizes, frames = np.hsplit(fits, 3)
            boxes = boxes.within(as_fractions(np.hstack([-corners, frames]), inner_sizes))
        return resized, boxes

    def batch(self, images: Sequence[Pixels], boxes: Boxes, random: np.random.Generator) -> tuple[Array, Boxes]:
        """The transformer's steps, for the results of `resized`."""
        located = locate(images)
        table = self.transformer.choose(located, [random])
        batch = self.transformer.apply(located, table)
        height, width = batch.shape[2:]
        if self.transformer.crop:
            crops = np.hstack([table[:, crop.TOP : crop.LEFT + 1], np.tile([height, width], (len(batch), 1))])
            boxes = boxes.within(as_fractions(crops, located.shapes[:, 1:]), self._constraint)
        if self._param.mirror:
            boxes = boxes.mirrored(table[:, crop.MIRRORED] > 0)
        resize = self._param.resize_param
        if resize.resize_mode == ResizeParameter.FIT_SMALL_SIZE and resize.height_scale and resize.width_scale:
            boxes = boxes.scaled(width / resize.width_scale, height / resize.height_scale)
        return batch, boxes

    def _canvases(self, sizes: NDArray[np.int64], random: np.random.Generator) -> Windows:
        """What each image is expanded to. That is the image itself if the ratio is 1, as it is by default."""
        param = self._param.expand_param
        ratios = random.uniform(1, param.max_expand_ratio, (len(sizes), 1))
        canvases = (sizes * np.where(random.random(ratios.shape) < param.prob, ratios, 1)).astype(np.int64)
        offsets = (random.random(sizes.shape) * (canvases - sizes)).astype(np.int64)
        return np.hstack([-offsets, canvases])

    def _crops(self, sizes: NDArray[np.int64], boxes: Boxes, random: np.random.Generator) -> Windows:
        """The samplers' choice within canvases of these sizes."""
        left, top, right, bottom = self._samplers.draw(boxes, len(sizes), random)
        sides = (np.column_stack([bottom - top, right - left]) * sizes).astype(np.int64).clip(1, sizes)
        corners = (np.column_stack([top, left]) * sizes).astype(np.int64)
        return np.hstack([np.minimum(corners, sizes - sides), sides])
