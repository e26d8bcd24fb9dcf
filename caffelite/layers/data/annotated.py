"""The AnnotatedData layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from caffelite import rng
from caffelite.data.annotated import Objects, objects_in, parse_annotated
from caffelite.data.augmentation import Augmenter
from caffelite.data.boxes import Boxes
from caffelite.data.dataset import place_of
from caffelite.data.datum import Pixels, decode_datum
from caffelite.data.images import warn_if_cut_short
from caffelite.data.workers import over_images
from caffelite.db import Record, show_key
from caffelite.device import Share
from caffelite.engine import Array, Shape
from caffelite.errors import DataError, blaming
from caffelite.layers.data.database import DatabaseFeed, DatabaseLayer
from caffelite.layers.data.prefetching import Feed, Keys
from caffelite.proto.caffe_pb2 import AnnotatedDataParameter, DataParameter


class AnnotatedData(DatabaseLayer, type="AnnotatedData", bottoms=0, tops=(1, 2)):
    """SSD's batches: augmented images, and their boxes as (1, 1, boxes, 8). The database is that of `data_param`.

    A row is the item, class, instance, left, top, right, bottom and difficult. A batch without boxes has one row of -1.
    Records without a type give their Datums' labels instead, as (batch, 1, 1, 1).
    """

    param: AnnotatedDataParameter
    also_reads = "data_param", "transform_param"
    transforms = *DatabaseLayer.transforms, "distort_param", "expand_param", "emit_constraint"

    def open_feed(self) -> Feed:
        self.check_database(self.layer_param.data_param)
        augmenter = Augmenter(self.layer_param.transform_param, self.param.batch_sampler, self.phase)
        return _AnnotatedFeed(self.layer_param.data_param, augmenter, all_typed=self.param.HasField("anno_type"))


class _Example(NamedTuple):
    image: Pixels
    objects: Objects
    label: int


class _AnnotatedFeed(DatabaseFeed):
    def __init__(self, param: DataParameter, augmenter: Augmenter, *, all_typed: bool) -> None:
        super().__init__(param)
        self._augmenter = augmenter
        self._all_typed = all_typed
        first = key, value = self.first_record()
        with blaming(place_of(self.db, key)):
            annotated = parse_annotated(value)
        self._has_boxes = all_typed or annotated.HasField("type")
        example = self._read(first)
        self._decoded_pixels = example.image[0].size if annotated.datum.encoded else 0
        with blaming(place_of(self.db, key)):
            image_shape = augmenter.output_shape(example.image.shape)
        box_shape = Boxes.of([example.objects]).as_top().shape
        self._shapes = (param.batch_size, *image_shape), box_shape if self._has_boxes else (param.batch_size, 1, 1, 1)

    def shapes(self) -> Sequence[Shape]:
        return self._shapes

    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        for number, records in enumerate(self.bunches(keys, share, first), first):
            yield self._batch(list(records), rng.generator(keys.transform, share.draw(number)))

    def _batch(self, records: Sequence[Record], random: np.random.Generator) -> Sequence[Array]:
        def place(number: int) -> str:
            return place_of(self.db, records[number][0])

        images, objects, labels = zip(*over_images(self._read, records, self._decoded_pixels), strict=True)
        boxes = Boxes.of(objects)
        if len(broken := boxes.items[~np.isfinite(boxes.corners).all(0)]):
            raise DataError(f"{place(broken[0])}: A corner of a box is not a finite number")
        resized, boxes = self._augmenter.resized(images, boxes, random.spawn(1)[0], place)
        self._augmenter.transformer.check_batch(resized, place, lambda n: show_key(records[n][0]))
        batch, boxes = self._augmenter.batch(resized, boxes, random)
        return batch, boxes.as_top() if self._has_boxes else np.array(labels, np.float32).reshape(-1, 1, 1, 1)

    def _read(self, record: Record) -> _Example:
        place = place_of(self.db, record[0])
        with blaming(place):
            annotated = parse_annotated(record[1])
            if not self._all_typed and annotated.HasField("type") != self._has_boxes:
                raise DataError(
                    f"The record has {'no' if self._has_boxes else 'a'} type, unlike the first one. "
                    "With anno_type: BBOX in annotated_data_param, all records are read for their boxes"
                )
            datum = annotated.datum
            image = decode_datum(datum, self._augmenter.transformer.color)
        if datum.encoded:
            warn_if_cut_short(datum.data, place)
        return _Example(image, objects_in(annotated), datum.label)
