"""Input layers in place of data layers, with a record of how those prepared their images."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from caffelite.data.transformer import crop_of, read_mean
from caffelite.deploy.graph import Graph, Node, Value
from caffelite.engine import Array, Blob, Shape
from caffelite.engine.blob import checked_shape
from caffelite.errors import CaffeError, DefinitionError, FileError, ShapeError, blaming, warn
from caffelite.files import as_path
from caffelite.formats.plain import bvlc
from caffelite.layers import create_layer
from caffelite.layers.base import layer_class
from caffelite.layers.data.prefetching import PrefetchingLayer
from caffelite.proto import NetDefinition, StoredLayer
from caffelite.proto.caffe_pb2 import TEST, LayerParameter, ResizeParameter, TransformationParameter

Size = tuple[int, int]
"""A height and a width."""

_AUGMENTATION = "mirror", "distort_param", "expand_param", "emit_constraint"
_CROP = "crop_size", "crop_h", "crop_w"
_SAMPLED = 16
"""So many images tell whether a data set has one size."""


class Source:
    """A data or Input layer, and what its definition, its mean and its data tell of its images."""

    def __init__(self, graph: Graph, node: Node, images_dim: Size | None = None) -> None:
        self.node, self.place = node, graph.place(node)
        self.transform = _test_transform(node.layer)
        self.mean = self._read_mean(Path(graph.origin).parent)
        self.resized = images_dim or _new_size(node.layer)
        """The size that an image has before it is cropped, where that is known."""
        if self.mean is not None and not self.transform.HasField("resize_param"):
            self.resized = self.resized or (self.mean.shape[1], self.mean.shape[2])
        if (crop := self._crop()) and images_dim and (images_dim[0] < crop[0] or images_dim[1] < crop[1]):
            raise ShapeError(f"{self.place}: its crop of {crop} does not fit into images of {images_dim}")
        self._own_shapes: list[Shape] = []
        self._first_size: Shape = ()
        self._failure = ""
        try:
            self._own_shapes = self._opened()
        except CaffeError as error:
            self._failure = f" Its data could not be read: {error}"

    def shapes(self, channels: int | None, size: Size | None) -> dict[Value, Shape]:
        """Those of its tops that can be known. The image has these channels and this size if nothing else tells."""
        if self._own_shapes:
            return dict(zip(self.node.tops, self._own_shapes, strict=False))
        size, channels = self._trained_size() or size, self._channels() or channels
        return {self.node.tops[0]: (1, channels, *size)} if size and channels else {}

    def unknown_shape(self, top: Value) -> DefinitionError:
        advice = f"Give it with -shape {top.name}=N,C,H,W."
        return DefinitionError(f"{self.place}: the shape of '{top.name}' is not known. {advice}{self._failure}")

    def record(self, into: LayerParameter) -> None:
        """Write the preprocessing into the Input layer of its first top, as far as it suits that one's shape."""
        shape, transform = tuple(into.input_param.shape[0].dim), self.transform
        if len(shape) == 4:
            self._adapt(shape[2:])
        if transform.ByteSize() or _reads_images(self.node.layer):
            into.transform_param.CopyFrom(transform)
        if self.resized and (not transform.HasField("resize_param") or _new_size(self.node.layer)):
            into.image_data_param.new_height, into.image_data_param.new_width = self.resized
        elif self._crop() and self._failure and not transform.HasField("resize_param"):
            warn(
                f"{self.place}: the size of its images before their crop is not known, so `predict` will crop them as "
                "they are. Give that size with -images_dim."
            )

    def _adapt(self, size: Shape) -> None:
        """At another size than training's, whole images are resized to it."""
        transform, resize = self.transform, self.transform.resize_param
        if (self._crop() or self._first_size or self._trained_size()) in (None, size):
            return
        self.resized = size[0], size[1]
        for name in _CROP:
            transform.ClearField(name)  # type: ignore[arg-type]
        if resize.height:
            resize.height, resize.width = size
        if self.mean is not None:
            warn(f"{self.place}: its mean image does not fit the new size, so each channel's mean takes its place.")
            transform.ClearField("mean_file")
            transform.mean_value[:] = self.mean.mean(axis=(1, 2)).tolist()
            self.mean = None

    def _trained_size(self) -> Size | None:
        resize = self.transform.resize_param
        return self._crop() or ((resize.height, resize.width) if resize.height else self.resized)

    def _crop(self) -> Size | None:
        with blaming(self.place):
            return crop_of(self.transform)

    def _channels(self) -> int | None:
        layer, transform = self.node.layer, self.transform
        if self.mean is not None:
            return len(self.mean)
        for block in "image_data_param", "dense_image_data_param":
            if layer.HasField(block):
                return 3 if getattr(layer, block).is_color else 1
        if transform.force_color or transform.force_gray:
            return 3 if transform.force_color else 1
        return len(transform.mean_value) if len(transform.mean_value) > 1 else None

    def _read_mean(self, folder: Path) -> Array | None:
        if not (name := self.transform.mean_file):
            return None
        beside = folder / as_path(name)
        try:
            with blaming(self.place):
                return read_mean(str(beside) if self.node.layer.type == "Input" and beside.is_file() else name)
        except FileError as error:
            warn(f"{error}. The deploy net names that mean, and `predict` will need it.")
            return None

    def _opened(self) -> list[Shape]:
        """The shapes that the layer gives its tops, with a batch of one. It also finds the size of the images."""
        definition = copy.deepcopy(self.node.layer)
        if definition.type == "Input":
            return [tuple(shape.dim) for shape in definition.input_param.shape] * len(definition.top)
        if definition.type == "Python":  # it may need a training run around it, and sets its shapes as it goes
            return []
        definition.phase = TEST
        if definition.HasField("transform_param") and definition.type != "WindowData":
            definition.transform_param.CopyFrom(self.transform)
            for name in *_CROP, "mean_file":
                definition.transform_param.ClearField(name)  # type: ignore[arg-type]
        for _, block in definition.ListFields():
            if getattr(block, "batch_size", 0):
                block.batch_size = 1
        if definition.dense_image_data_param.crop_height:
            definition.dense_image_data_param.crop_height = definition.dense_image_data_param.crop_width = 0
        layer, tops = create_layer(definition), [Blob() for _ in definition.top]
        layer.setup([], tops)
        layer.reshape([], tops)
        shapes = [top.shape for top in tops]
        if _reads_images(self.node.layer) and definition.type != "WindowData":
            self._first_size = shapes[0][2:]
            sizes = set()
            for _ in range(_SAMPLED):
                layer.forward([], tops)
                sizes.add((tops[0].shape[2], tops[0].shape[3]))
            if len(sizes) == 1 and not (self.transform.HasField("resize_param") or self.transform.scale_factors):
                self.resized = self.resized or sizes.pop()
            shapes[0] = (*shapes[0][:2], *(self._crop() or self._first_size))
        return shapes


def declare_inputs(definition: NetDefinition, names: Iterable[str]) -> NetDefinition:
    """With an Input layer for each of these blobs that no layer makes, as where an old `input` lacks its shape."""
    layers = definition.param.layer
    made = {top for layer in layers for top in layer.top if top not in layer.bottom}
    read = {bottom for layer in layers for bottom in layer.bottom}
    missing = [name for name in names if name in read - made]
    for name in reversed(missing):
        layers.insert(0, LayerParameter(name=name, type="Input", top=[name]))
    return replace(definition, lines=[*[None] * len(missing), *definition.lines])


def input_node(value: Value, shape: Sequence[int], line: int | None) -> Node:
    """An Input layer that makes this value from now on."""
    node = Node(LayerParameter(name=value.name, type="Input"), line=line)
    with blaming(f"input '{value.name}'"):
        node.layer.input_param.shape.add(dim=checked_shape(shape))
    node.tops = [value]
    value.producer = node
    return node


def make_plain(layer: LayerParameter) -> None:
    """Put an Input layer's record into BVLC's fields, and warn of the steps that those cannot tell."""
    transform, reading = layer.transform_param, layer.image_data_param
    resize = transform.resize_param
    if resize.height and resize.resize_mode == resize.WARP and set(resize.interp_mode) <= {resize.LINEAR}:
        reading.new_height, reading.new_width = resize.height, resize.width
        transform.ClearField("resize_param")
    if transform.crop_h and transform.crop_h == transform.crop_w:
        transform.crop_size = transform.crop_h
        transform.ClearField("crop_h")
        transform.ClearField("crop_w")
    if lost := [field.name for field, _ in transform.ListFields() if not bvlc.has_field(field)]:
        warn(f"BVLC Caffe cannot read {' or '.join(lost)}, so '{layer.name}' no longer records that for `predict`.")


def trained_channels(readers: Sequence[Node], stored: Mapping[str, StoredLayer]) -> int | None:
    """How many channels the stored weights of a convolution or a BatchNorm among these layers take."""
    for node in (node for node in readers if node.name in stored):
        first = stored[node.name].blobs[0].data
        if node.layer.type == "Convolution" and first.ndim == 4:
            return int(first.shape[1] * node.layer.convolution_param.group)
        if node.layer.type == "BatchNorm":
            return first.size
    return None


def _new_size(layer: LayerParameter) -> Size | None:
    for block in layer.image_data_param, layer.dense_image_data_param:
        if block.new_height and block.new_width:
            return block.new_height, block.new_width
    return None


def _reads_images(layer: LayerParameter) -> bool:
    """Whether it is a data layer that takes images as they are unless it has a `transform_param`."""
    kind = layer_class(layer.type)
    return kind is not None and issubclass(kind, PrefetchingLayer) and "transform_param" in kind.also_reads


def _applies(layer: LayerParameter, field: str) -> bool:
    """Whether this field of `transform_param` counts in the layer. HDF5Data, for one, ignores them all."""
    kind = layer_class(layer.type)
    if kind is not None and issubclass(kind, PrefetchingLayer):
        return _reads_images(layer) and field in kind.transforms
    return layer.type != "Python"


def _test_transform(layer: LayerParameter) -> TransformationParameter:
    """What the layer does to its images, without all that is random."""
    transform, dense = copy.deepcopy(layer.transform_param), layer.dense_image_data_param
    for field, _ in transform.ListFields():
        if field.name in _AUGMENTATION or not _applies(layer, field.name):
            transform.ClearField(field.name)  # type: ignore[arg-type]
    if len(transform.scale_factors) > 1:
        transform.ClearField("scale_factors")
    if transform.noise_param.prob < 1:
        transform.ClearField("noise_param")
    if len(modes := transform.resize_param.interp_mode) > 1:
        modes[:] = [ResizeParameter.LINEAR if ResizeParameter.LINEAR in modes else modes[0]]
    if dense.crop_height and dense.crop_width:
        transform.crop_h, transform.crop_w = dense.crop_height, dense.crop_width
    if layer.type == "WindowData":
        transform.scale = layer.window_data_param.scale
    return transform
