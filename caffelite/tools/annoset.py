"""Databases of AnnotatedDatums, which are images with boxes, for SSD."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from pathlib import Path
from typing import Literal, NamedTuple

from caffelite.data import decode_image
from caffelite.data.decoders.exif import Turn
from caffelite.data.images import decode_file, exif_turn
from caffelite.data.lists import numbered_lines, split_pair
from caffelite.errors import DataError, DefinitionError, blaming, warn
from caffelite.files import StrPath, read_bytes
from caffelite.proto.caffe_pb2 import AnnotatedDatum, AnnotationGroup, Datum, NormalizedBBox
from caffelite.tools import sources
from caffelite.tools.annotations.boxes import Annotation, Fitting, Size, has_area
from caffelite.tools.annotations.finding import Finder, Labelled, LabelType, Unannotated
from caffelite.tools.annotations.numbering import Numbering, checked_label_map, compare_with_neighbours, new_label_map
from caffelite.tools.imageset import ImageFormat, Reader, Shape
from caffelite.tools.output import Split
from caffelite.tools.sources import Sample, on_disk, prefix_of, skipping


class _Image(NamedTuple):
    name: str  # of the file, below the root
    label: int  # its rarest class, by which a split deals it
    place: str  # where it was listed, for messages
    annotation: Annotation
    labels: list[int]  # of its boxes


def convert_annoset(
    root: StrPath,
    annotations: StrPath | None,
    database: StrPath,
    form: ImageFormat = ImageFormat(),  # noqa: B008, as it is frozen
    fitting: Fitting = Fitting(),  # noqa: B008, as it is frozen
    *,
    anno_type: Literal["classification", "detection"] | None = None,
    label_type: LabelType | None = None,
    label_map_file: StrPath | None = None,
    check_label: bool = False,
    classes: Sequence[str] = (),
    unannotated: Unannotated | None = None,
    backend: str = "lmdb",
    check_size: bool = False,
    skip_bad: bool = False,
    split: Split | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
) -> dict[Path, int]:
    """Store the images below `root` with their boxes, and count the records of each database.

    `annotations` is a list file, a COCO file, or a folder of VOC or YOLO files. By default they are found in `root`.
    Without a list file, the images are shuffled unless `shuffle` is False.
    """
    is_list = annotations is not None and Path(annotations).suffix.lower() != ".json" and Path(annotations).is_file()
    listing = annotations if is_list else None
    shuffle = listing is None if shuffle is None else shuffle
    converter = _Converter(prefix_of(root), form, fitting)
    if anno_type == "classification" or (anno_type is None and listing and _has_labels(listing)):
        if listing is None:
            raise DefinitionError("-anno_type classification needs a list file. For folders, use convert_imageset")
        samples = sources.from_list(listing, skip_bad)
        return Reader(converter.classified, check_size, skip_bad).store(
            samples, database, backend, classes, split, shuffle, seed
        )

    label_map = checked_label_map(label_map_file, check_label) if label_map_file else None
    finder = Finder(root, label_type, unannotated, skip_bad, classes)
    listed = finder.find(annotations)
    if label_map is None:
        found = chain((one.annotation for one in listed if one.annotation), finder.unlisted())
        label_map = new_label_map(found, classes or finder.classes)
    images = _numbered(listed, Numbering(label_map), skip_bad)
    if not images:
        raise DataError(f"{annotations or root} has no images with usable annotations")
    if len(images) < len(listed):
        warn(f"Skipped {len(listed) - len(images):,} of {len(listed):,} images for want of a usable annotation")
    if not label_map_file:
        compare_with_neighbours(label_map, database)

    reader = Reader(converter.annotated, check_size, skip_bad)
    counts = reader.store(images, database, backend, label_map, split, shuffle, seed)
    for remark, names in converter.remarks.items():
        warn(f"{len(names):,} of the images, such as {min(names)!r}, {remark}")
    return counts


def _has_labels(listing: StrPath) -> bool:
    """Whether the first line of a list file ends in a label, and not in the name of an annotation file."""
    pair = split_pair(next(numbered_lines(listing), (0, ""))[1])
    return pair is not None and pair[1].lstrip("+-").isdecimal()


def _numbered(listed: Sequence[Labelled], numbering: Numbering, skip_bad: bool) -> list[_Image]:
    images = []
    for name, place, annotation in listed:
        if annotation is not None:
            with skipping(skip_bad):
                images.append(_Image(name, -1, place, annotation, numbering.labels(annotation)))
    counts = Counter(label for image in images for label in set(image.labels))
    if 0 in counts:
        warn(f"{counts[0]:,} of the images have boxes with label 0, which MultiBoxLoss takes for the background")
    if images and not counts:
        warn("None of the images has a box")
    return [image._replace(label=min(image.labels, key=counts.__getitem__, default=-1)) for image in images]


@dataclass
class _Converter:
    """Makes the record of an image, on any thread."""

    prefix: str
    form: ImageFormat
    fitting: Fitting
    remarks: dict[str, list[str]] = field(default_factory=dict)  # and the images to which each applies

    def classified(self, sample: Sample) -> tuple[AnnotatedDatum, Shape]:
        datum, _, _ = self._read(sample.name, sample.label)
        return AnnotatedDatum(datum=datum), (datum.channels, datum.height, datum.width)

    def annotated(self, image: _Image) -> tuple[AnnotatedDatum, Shape]:
        datum, size, turn = self._read(image.name, -1)
        with blaming(image.name):
            corners, remarks = self.fitting.fit(image.annotation, size, turn)
        for remark in remarks:
            self.remarks.setdefault(remark, []).append(image.name)

        record = AnnotatedDatum(datum=datum, type=AnnotatedDatum.BBOX)
        groups: dict[int, AnnotationGroup] = {}
        boxes = zip(image.labels, corners.tolist(), image.annotation.boxes, strict=True)
        for label, (left, top, right, bottom), box in compress(boxes, has_area(corners)):
            if label not in groups:
                groups[label] = record.annotation_group.add(group_label=label)
            members = groups[label].annotation
            bbox = NormalizedBBox(xmin=left, ymin=top, xmax=right, ymax=bottom, difficult=box.difficult)
            members.add(instance_id=len(members), bbox=bbox)
        return record, (datum.channels, datum.height, datum.width)

    def _read(self, name: str, label: int) -> tuple[Datum, Size, Turn]:
        """The image's Datum, its size before any resizing, and how it was turned upright.

        A data layer takes a stored file as it is, so one is kept only if it is upright and has the right channels.
        """
        form, path = self.form, on_disk(self.prefix + name)
        content, ending = read_bytes(path), Path(path).suffix
        may_keep = form.encodes_as(ending)
        pixels = decode_file(content, path, None if may_keep else not form.gray)
        turn = exif_turn(content)
        if may_keep and (any(turn) or len(pixels) != (1 if form.gray else 3)):
            may_keep, pixels = False, decode_image(content, not form.gray)
        with blaming(path):
            resized = form.resized(pixels)
            if may_keep and resized is pixels:
                datum = Datum(data=content, label=label, encoded=True)
            else:
                datum = form.datum(resized, label, ending)
        datum.channels, datum.height, datum.width = resized.shape
        return datum, (pixels.shape[2], pixels.shape[1]), turn
