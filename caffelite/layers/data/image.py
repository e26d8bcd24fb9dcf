"""The ImageData layer."""

from collections.abc import Iterator, Sequence

import numpy as np

from caffelite import rng
from caffelite.data import DataTransformer, ListedImage, read_image, read_image_list, resize
from caffelite.data.datum import Pixels
from caffelite.data.resizer import Resizer
from caffelite.data.workers import on_all_cores
from caffelite.device import Share
from caffelite.engine import Array, Shape
from caffelite.errors import DefinitionError, blaming
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import ImageDataParameter


class ImageData(PrefetchingLayer, type="ImageData", bottoms=0, tops=(1, 2)):
    """Batches of the image files that a text file lists, and their labels, which may be floats or vectors."""

    param: ImageDataParameter
    also_reads = ("transform_param",)
    transforms = *PrefetchingLayer.transforms, "resize_param", "noise_param"

    def open_feed(self) -> Feed:
        self.check_source(self.param, "scale", "mean_file", "crop_size", "mirror")
        if bool(self.param.new_height) != bool(self.param.new_width):
            raise DefinitionError("give both new_height and new_width, or neither")
        if not 1 <= self.param.label_count <= 2**24:
            raise DefinitionError(f"label_count must be from 1 to {2**24}, not {self.param.label_count}")
        self.transforms += ("force_color" if self.param.is_color else "force_gray",)  # it says the same
        return _ImageFeed(self.param, DataTransformer(self.layer_param.transform_param, self.phase))


class _ImageFeed(Feed):
    def __init__(self, param: ImageDataParameter, transformer: DataTransformer) -> None:
        self._param = param
        self._transformer = transformer
        self._resizer = Resizer(transformer.param)
        self._listed = read_image_list(param.source, param.label_count)
        self._label_shape = (param.batch_size, param.label_count)[: 1 + (param.label_count > 1)]

    def shapes(self) -> Sequence[Shape]:
        (image,) = self._read(self._listed[:1], rng.generator(0))
        return (self._param.batch_size, *self._transformer.output_shape(image.shape)), self._label_shape

    def example_names(self) -> Iterator[str]:
        return (entry.name for entry in self._listed)

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        for number, indices in enumerate(keys.listed(len(self._listed), self._param, share, first), first):
            listed = [self._listed[index] for index in indices]
            labels = np.array([entry.labels for entry in listed], np.float32).reshape(self._label_shape)
            random = rng.generator(keys.transform, share.draw(number))
            yield self._transformer(self._read(listed, random), random), labels

    def _read(self, listed: Sequence[ListedImage], random: np.random.Generator) -> list[Pixels]:
        images = self._resizer.whole(on_all_cores(self._read_one, listed), random, lambda n: self._place(listed[n]))
        self._transformer.check_batch(images, lambda n: self._place(listed[n]), lambda n: f"'{listed[n].name}'")
        return images

    def _read_one(self, entry: ListedImage) -> Pixels:
        param = self._param
        with blaming(self._place(entry)):
            image = read_image(param.root_folder + entry.name, param.is_color)
            return resize(image, param.new_height, param.new_width) if param.new_height else image

    def _place(self, entry: ListedImage) -> str:
        return f"{self._param.source}, line {entry.line}"
