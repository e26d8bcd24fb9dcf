"""The WindowData layer."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count

import numpy as np

from caffelite import rng
from caffelite.data import DataTransformer, resize
from caffelite.data.images import decode_file
from caffelite.data.windows import Window, read_windows, spans
from caffelite.data.workers import on_all_cores
from caffelite.device import Share
from caffelite.engine import Array, Shape
from caffelite.engine.blob import checked_shape
from caffelite.engine.memory import new_batch
from caffelite.errors import DataError, DefinitionError, ShapeError, blaming, warn
from caffelite.files import read_bytes
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import WindowDataParameter


class WindowData(PrefetchingLayer, type="WindowData", bottoms=0, tops=2):
    """Windows of images, warped to `crop_size` and drawn at random: background first, then foreground.

    As in Caffe, `scale` is the one in `window_data_param`, while crop, mirror and mean come from `transform_param`.
    """

    param: WindowDataParameter
    also_reads = ("transform_param",)
    transforms = "crop_size", "mean_file", "mean_value", "mirror", "force_color", "scale"  # scale has its own warning

    def open_feed(self) -> Feed:
        param, transform = self.param, self.layer_param.transform_param
        self.check_source(param, "mean_file", "crop_size", "mirror")
        if transform.scale != 1:
            warn(f"Layer '{self.name}' ignores scale in transform_param, as Caffe does: use window_data_param")
        if transform.crop_size <= 2 * param.context_pad:
            raise DefinitionError(f"transform_param needs a crop_size above twice the context_pad, {param.context_pad}")
        if param.crop_mode not in ("warp", "square"):
            raise DefinitionError(f"crop_mode is 'warp' or 'square', not '{param.crop_mode}'")
        if not 0 <= param.fg_fraction <= 1:
            raise DefinitionError(f"fg_fraction must be from 0 to 1, not {param.fg_fraction:g}")
        checked_shape((param.batch_size, 3, transform.crop_size, transform.crop_size))
        return _WindowFeed(param, DataTransformer(transform, self.phase))


class _WindowFeed(Feed):
    def __init__(self, param: WindowDataParameter, transformer: DataTransformer) -> None:
        self._param = param
        self._crop, self._mirror = transformer.param.crop_size, transformer.param.mirror
        self._mean = _central(transformer.mean, self._crop)
        self._read = cache(read_bytes) if param.cache_images else read_bytes
        background, foreground = [], []
        for window in read_windows(param.source):
            if window.overlap >= param.fg_threshold:
                if window.label <= 0:
                    raise DataError(f"{param.source}, line {window.line}: a foreground window needs a label above 0")
                foreground.append(window)
            elif window.overlap < param.bg_threshold:
                background.append(window._replace(label=0))
        wanted = int(np.float32(param.batch_size) * np.float32(param.fg_fraction))
        self._kinds = (background, param.batch_size - wanted), (foreground, wanted)
        for name, (windows, needed) in zip(("background", "foreground"), self._kinds, strict=True):
            if needed and not windows:
                raise DataError(f"{param.source} has no {name} windows, but each batch needs {needed}")

    def shapes(self) -> Sequence[Shape]:
        return (self._param.batch_size, 3, self._crop, self._crop), (self._param.batch_size,)

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        for number in count(first):
            random, batch = rng.generator(keys.transform, share.draw(number)), new_batch(self.shapes()[0])
            windows = [kind[n] for kind, needed in self._kinds for n in random.integers(len(kind), size=needed)]
            mirrored = random.integers(1 + self._mirror, size=len(windows)).astype(bool)
            on_all_cores(lambda job: self._warp(*job), list(zip(windows, mirrored, batch, strict=True)))
            yield batch, np.array([window.label for window in windows], np.float32)

    def _warp(self, window: Window, mirror: bool, y: Array) -> None:
        param = self._param
        with blaming(f"{param.source}, line {window.line}"):
            content = self._read(param.root_folder + window.image)
            image = decode_file(content, window.image, color=True)
            square = param.crop_mode == "square"
            rows, columns = spans(window, image.shape, self._crop, param.context_pad, square=square, mirror=mirror)
        warped = resize(image[:, rows.source, columns.source], rows.size, columns.size)
        inside = slice(None), *(slice(span.padding, span.padding + span.size) for span in (rows, columns))
        y[...] = 0
        y[inside] = (warped[..., :: -1 if mirror else 1] - self._mean[inside]) * param.scale


def _central(mean: Array, crop: int) -> Array:
    """The mean of a crop. Caffe takes the offset of both axes from the width."""
    offset = max(mean.shape[2] - crop, 0) // 2
    part = mean[:, offset : offset + crop, offset : offset + crop]
    if len(mean) not in (1, 3) or (mean.shape[1:] != (1, 1) and part.shape[1:] != (crop, crop)):
        raise ShapeError(f"the mean has shape {mean.shape}, which does not cover a crop of {(3, crop, crop)}")
    return np.broadcast_to(part, (3, crop, crop))
