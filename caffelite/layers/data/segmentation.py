"""The layers that read images with their masks: SegNet's, DeepLab's and HED's. They differ in settings alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from caffelite import rng
from caffelite.data import DataTransformer, read_image_list
from caffelite.data.images import read_mask
from caffelite.data.lists import ListedPair, lists_pairs, read_pair_list
from caffelite.data.pairs import Example, Geometry, MaskReader, read_label_image, read_pair
from caffelite.data.transformer import crop_of
from caffelite.data.workers import on_all_cores
from caffelite.device import Share
from caffelite.engine import Array, Shape
from caffelite.engine.blob import MOST_PIXELS
from caffelite.engine.memory import new_batch
from caffelite.errors import DefinitionError, blaming
from caffelite.layers.base import TRAIN
from caffelite.layers.data.prefetching import Feed, Keys, PrefetchingLayer
from caffelite.proto.caffe_pb2 import DenseImageDataParameter, ImageDataParameter, TransformationParameter

_OF_PIXELS = "mean_file", "mean_value", "scale"  # the fields of transform_param that concern the image alone


class _PairLayer(PrefetchingLayer):
    also_reads = ("transform_param",)
    transforms = *PrefetchingLayer.transforms, "scale_factors"

    def geometry(self) -> Geometry:
        """What `new_height`, `new_width` and `transform_param` ask for."""
        transform = self.layer_param.transform_param
        if not all(0 < factor <= MOST_PIXELS for factor in transform.scale_factors):
            raise DefinitionError(f"scale_factors must be finite and above 0, not {list(transform.scale_factors)}")
        return Geometry(
            size=_size("new_height", self.param.new_height, "new_width", self.param.new_width),
            factors=tuple(transform.scale_factors),
            crop=crop_of(transform),
            crops_at_random=self.phase == TRAIN,
            mirrors=transform.mirror,
        )

    def transformer(self) -> DataTransformer:
        """Subtracts the mean and scales, once the geometry is settled."""
        fields = self.layer_param.transform_param.ListFields()
        settings = {field.name: value for field, value in fields if field.name in _OF_PIXELS}
        return DataTransformer(TransformationParameter(**settings), self.phase)


class DenseImageData(_PairLayer, type="DenseImageData", bottoms=0, tops=(1, 2)):
    """SegNet's batches of images and of their masks, (batch, 1, height, width), from a text file that lists both."""

    param: DenseImageDataParameter

    def open_feed(self) -> Feed:
        param = self.param
        self.check_source(param, "mean_file")
        geometry = self.geometry()
        if crop := _size("crop_height", param.crop_height, "crop_width", param.crop_width):
            if geometry.crop:
                raise DefinitionError("give a crop in dense_image_data_param or in transform_param, but not in both")
            geometry = replace(geometry, crop=crop, crops_at_random=True)
        geometry = replace(geometry, mirrors=geometry.mirrors or param.mirror)
        return _PairFeed(param, read_pair_list(param.source), geometry, self.transformer())


class ImageSegData(_PairLayer, type="ImageSegData", bottoms=0, tops=(1, 3)):
    """DeepLab's batches of images and masks. What is smaller than the crop is padded with the mean and `ignore_label`.

    A third top, (batch, 1, 1, 2), has the height and width of each file, or the batch's where those are smaller.
    """

    param: ImageDataParameter

    def open_feed(self) -> Feed:
        self.check_source(self.param, "scale", "mean_file", "crop_size", "mirror")
        if self.layer_param.transform_param.HasField("mean_file"):
            raise DefinitionError("ImageSegData pads with its mean, so it takes mean_value and no mean_file")
        transformer = self.transformer()
        geometry = replace(self.geometry(), padding=(transformer.mean, self.param.ignore_label))
        return _PairFeed(self.param, self._pairs(), geometry, transformer)

    def _pairs(self) -> list[ListedPair]:
        param = self.param
        if param.label_type != param.IMAGE:
            return read_pair_list(param.source, param.ignore_label if param.label_type == param.NONE else None)
        if lists_pairs(param.source, param.root_folder):
            raise DefinitionError(f"{param.source} lists images with masks, so write label_type: PIXEL")
        listed = read_image_list(param.source, integers=True)
        return [ListedPair(line, name, int(label)) for line, name, (label,) in listed]


class ImageLabelmapData(_PairLayer, type="ImageLabelmapData", bottoms=0, tops=(1, 2)):
    """HED's batches of images and of gray maps, such as of edges, with 0 for black and 1 for white.

    With `normalize: false` the maps are masks, and keep their numbers.
    """

    param: ImageDataParameter

    def open_feed(self) -> Feed:
        param = self.param
        self.check_source(param, "scale", "mean_file", "crop_size", "mirror")
        reader = partial(read_label_image, rounded=param.round_maps) if param.normalize else read_mask
        return _PairFeed(param, read_pair_list(param.source), self.geometry(), self.transformer(), reader)


@dataclass
class _PairFeed(Feed):
    """Its batches are images, masks and sizes."""

    param: DenseImageDataParameter | ImageDataParameter
    pairs: Sequence[ListedPair]
    geometry: Geometry
    transformer: DataTransformer
    mask_reader: MaskReader = read_mask

    def shapes(self) -> Sequence[Shape]:
        first = self._batch(self.pairs[:1], np.zeros((1, Geometry.DRAWS)))
        return [(self.param.batch_size, *array.shape[1:]) for array in first]

    def example_names(self) -> Iterator[str]:
        return (pair.image for pair in self.pairs)

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        for number, indices in enumerate(keys.listed(len(self.pairs), self.param, share, first), first):
            draws = rng.generator(keys.transform, share.draw(number)).random((self.param.batch_size, Geometry.DRAWS))
            yield self._batch([self.pairs[index] for index in indices], draws)

    def _batch(self, pairs: Sequence[ListedPair], draws: np.ndarray) -> Sequence[Array]:
        examples = on_all_cores(lambda job: self._example(*job), list(zip(pairs, draws.tolist(), strict=True)))
        images, masks, sizes = zip(*examples, strict=True)
        self.transformer.check_batch(
            images, lambda n: self._place(pairs[n]), lambda n: f"'{pairs[n].image}'", "a new_height and new_width"
        )
        return (
            self.transformer(images, None),
            np.stack(masks, out=new_batch((len(masks), *masks[0].shape))),
            np.minimum(sizes, masks[0].shape[1:]).astype(np.float32).reshape(-1, 1, 1, 2),
        )

    def _example(self, pair: ListedPair, draws: Sequence[float]) -> Example:
        with blaming(self._place(pair)):
            image, mask = read_pair(self.param.root_folder, pair, self.param.is_color, self.mask_reader)
            return self.geometry.apply(image, mask, draws)

    def _place(self, pair: ListedPair) -> str:
        return f"{self.param.source}, line {pair.line}"


def _size(height_name: str, height: int, width_name: str, width: int) -> tuple[int, int] | None:
    if bool(height) != bool(width):
        raise DefinitionError(f"give both {height_name} and {width_name}, or neither")
    return (height, width) if height else None
