"""pycaffe's Detector: a classifier run on windows of images, as in R-CNN."""

import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite import io
from caffelite.classifier import ImageModel
from caffelite.errors import DataError, DefinitionError
from caffelite.files import StrPath
from caffelite.net.precision import Scales
from caffelite.proto.caffe_pb2 import NetParameter


class Detector(ImageModel):
    """`context_pad` is how many pixels along each edge of the net's input show a window's surroundings."""

    def __init__(
        self,
        model_file: StrPath | NetParameter,
        pretrained_file: StrPath | bytes,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
        *,
        precision: str = "f32",
        scales: Scales | StrPath | None = None,
    ) -> None:
        super().__init__(
            model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap, precision=precision, scales=scales
        )
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        _, channels, height, width = self.blobs[self.inputs[0]].shape
        if not 0 <= 2 * (context_pad or 0) < min(height, width):
            raise DefinitionError(f"context_pad {context_pad} does not fit an input of {height}x{width}")
        self.context_pad, self.crop_dims = context_pad, np.array([height, width, channels])
        self.crop_mean = self.transformer.deprocess(self.inputs[0], np.zeros((channels, height, width)))

    def detect_windows(self, images_windows: Iterable[tuple[StrPath, Iterable[ArrayLike]]]) -> list[dict[str, Any]]:
        """The `filename`, `window` and `prediction` for each (ymin, xmin, ymax, xmax) window of each image file."""
        jobs = [(filename, list(windows)) for filename, windows in images_windows]
        places = [{"filename": filename, "window": window} for filename, windows in jobs for window in windows]
        images = ((io.load_image(filename, color=self.crop_dims[2] != 1), windows) for filename, windows in jobs)
        crops = (self.crop(image, window) for image, windows in images for window in windows)
        predictions: Iterable[Any] = self.run_images(crops) if places else []
        return [{**place, "prediction": prediction} for place, prediction in zip(places, predictions, strict=True)]

    def detect_selective_search(self, image_fnames: Iterable[StrPath]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of the separate MATLAB package selective_search_ijcv_with_python."""
        search = importlib.import_module("selective_search_ijcv_with_python")
        paths = [str(Path(name).absolute()) for name in image_fnames]
        return self.detect_windows(zip(paths, search.get_windows(paths, cmd="selective_search_rcnn"), strict=True))

    def crop(self, im: io.Image, window: ArrayLike) -> io.Image:
        """The window. With `context_pad` it is widened and warped to the input, with the mean beyond the image."""
        start, end = np.reshape(window, (2, 2))
        if not self.context_pad:
            return _cut(im, start, end, window)
        size, half = self.crop_dims[:2], (end - start + 1) / 2
        reach = half * (size / (size - 2 * self.context_pad))
        start, end = np.round(start + half - reach), np.round(start + half + reach)
        zoom = size / (end - start + 1)
        corner = np.round(np.maximum(-start, 0) * zoom).astype(int)
        inside = np.minimum(end, im.shape[:2]) - np.maximum(start, 0) + 1
        extent = np.minimum(np.round(inside * zoom).astype(int), size - corner)
        crop = self.crop_mean.copy()
        crop[tuple(map(slice, corner, corner + extent))] = io.resize_image(_cut(im, start, end, window), extent)
        return crop


def _cut(image: io.Image, start: ArrayLike, end: ArrayLike, window: ArrayLike) -> io.Image:
    (top, left), (bottom, right) = np.maximum(np.array([start, end], int), 0)
    part = image[top:bottom, left:right]
    if not part.size:
        raise DataError(f"The window {window!r} holds no pixel of an image of shape {image.shape}")
    return part
