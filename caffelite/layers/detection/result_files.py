"""Detections as the files that the scorers of VOC, COCO and ILSVRC read."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np

from caffelite.data.label_map import read_label_map
from caffelite.engine import Array
from caffelite.errors import DefinitionError, FileError
from caffelite.files import as_path, describe, explaining_write, together, write_bytes
from caffelite.layers.detection.image_sizes import in_pixels, read_image_sizes
from caffelite.proto.caffe_pb2 import DetectionOutputParameter

FORMATS = "VOC", "COCO", "ILSVRC"


class _Detection(NamedTuple):
    image: str
    label: int
    score: float
    box: list[float]
    """Left, top, width and height, in pixels to two decimals."""

    @property
    def scored_corners(self) -> str:
        """As SSD truncates them: the far corner is the sum of two whole numbers."""
        left, top, width, height = map(int, self.box)
        return f"{self.score:g} {left} {top} {left + width} {top + height}"


class ResultFiles:
    """Gathers the detections of a test's images, and writes them all once the last one has come."""

    def __init__(self, output: DetectionOutputParameter) -> None:
        """A FileError says that something is missing for writing."""
        param = output.save_output_param
        for field in "output_format", "label_map_file", "name_size_file":
            if not getattr(param, field):
                raise FileError(f"Its save_output_param has no {field}")
        self._param, self._images = param, read_image_sizes(param.name_size_file)
        if param.output_format not in FORMATS:
            raise DefinitionError(f"output_format must be one of {', '.join(FORMATS)}, not {param.output_format!r}")
        if not output.normalized_bbox:
            raise DefinitionError("result files are made from fractions of the image, and so need normalized_bbox")
        if param.HasField("num_test_image") and not 1 <= param.num_test_image <= len(self._images):
            raise DefinitionError(
                f"num_test_image must be from 1 to the {len(self._images)} images of {describe(param.name_size_file)}"
            )
        del self._images[param.num_test_image or len(self._images) :]

        known = {item.label: item.name for item in reversed(read_label_map(param.label_map_file).item)}
        self._names: dict[int, str] = {}
        for label in (label for label in range(output.num_classes) if label != output.background_label_id):
            if label not in known:
                raise DefinitionError(f"label {label} has no name in {describe(param.label_map_file)}")
            self._names[label] = known[label]
        self._files = {label: self._file_name(name) for label, name in self._names.items()}
        self._found: list[Array] = []
        self.position = 0
        """The number of the next image."""

    def seek(self, position: int) -> None:
        """Follow the data to another image. A test of which some images were not seen writes no files."""
        self.position, self._found = position % len(self._images), []

    def add(self, rows: Array) -> None:
        """Take the next image's rows of DetectionOutput's top."""
        self._found.append(rows[np.isfinite(rows).all(axis=1)])
        self.position = (self.position + 1) % len(self._images)
        if self.position == 0:
            found, self._found = self._found, []
            if len(found) == len(self._images):
                self._write(self._texts(self._detections(found)))

    def _file_name(self, class_name: str) -> str:
        prefix, format = self._param.output_name_prefix, self._param.output_format
        name = prefix + {"VOC": f"{class_name}.txt", "COCO": ".json", "ILSVRC": ".txt"}[format]
        if PureWindowsPath(name).name != name or "\0" in name:  # Windows has every system's separators
            raise DefinitionError(f"{name!r}, from output_name_prefix and the label map, is not a plain file name")
        return name

    def _detections(self, found: Sequence[Array]) -> Iterator[_Detection]:
        for image, rows in zip(self._images, found, strict=True):
            corners = in_pixels(rows[:, 3:], image, self._param.resize_param)
            boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]], dtype=np.float64).round(2)
            for (label, score), box in zip(rows[:, 1:3].tolist(), boxes.tolist(), strict=True):
                yield _Detection(image.name, int(label), score, box)

    def _texts(self, detections: Iterator[_Detection]) -> dict[str, str]:
        """The content of each file, by its name. A class without detections has an empty one."""
        lines: dict[str, list[str]] = {file: [] for file in self._files.values()}
        for detection in detections:
            lines[self._files[detection.label]].append(self._line(detection))
        if self._param.output_format == "COCO":
            return {file: "[\n" + ",\n".join(entries) + "\n]\n" for file, entries in lines.items()}
        return {file: "".join(f"{line}\n" for line in entries) for file, entries in lines.items()}

    def _line(self, detection: _Detection) -> str:
        image, label, score, box = detection
        match self._param.output_format:
            case "VOC":
                return f"{image} {detection.scored_corners}"
            case "ILSVRC":
                return f"{image} {label} {detection.scored_corners}"
        ids = {"image_id": _identifier(image), "category_id": _identifier(self._names[label])}
        return json.dumps(ids | {"bbox": box, "score": float(f"{score:g}")})

    def _write(self, texts: Mapping[str, str]) -> None:
        folder = as_path(self._param.output_directory)
        with explaining_write(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with together():
            for file, text in texts.items():
                write_bytes(folder / file, text.encode())


def _identifier(name: str) -> int | str:
    """COCO's scorer wants numbers where the names are such."""
    return int(name) if re.fullmatch("-?[0-9]{1,18}", name) else name
