"""pycaffe's Classifier: a net with the scaling and cropping of images around it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite import io
from caffelite.engine import Array
from caffelite.errors import DataError, DefinitionError, ShapeError
from caffelite.files import StrPath
from caffelite.layers import TEST
from caffelite.net import Net
from caffelite.net.batches import joined
from caffelite.net.precision import Scales
from caffelite.proto.caffe_pb2 import NetParameter


def _of_transformer(name: str) -> Callable[..., Any]:
    """A method that calls its namesake in the model's `transformer`."""
    return lambda model, *arguments: getattr(model.transformer, name)(*arguments)


class ImageModel(Net):
    """A trained net whose first input takes images, with the `transformer` that prepares them."""

    def __init__(
        self,
        model_file: StrPath | NetParameter,
        pretrained_file: StrPath | bytes,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        *,
        precision: str = "f32",
        scales: Scales | StrPath | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file, precision=precision, scales=scales)
        if not self.inputs or len(self.blobs[self.inputs[0]].shape) != 4:
            raise DefinitionError("The net needs an input of shape (batch, channels, height, width): use a deploy net")
        name = self.inputs[0]
        self.transformer = io.Transformer({name: tuple(self.blobs[name].shape)})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    # Until 2015, a net was its own transformer.
    set_mean, set_channel_swap = _of_transformer("set_mean"), _of_transformer("set_channel_swap")
    set_raw_scale, set_input_scale = _of_transformer("set_raw_scale"), _of_transformer("set_input_scale")
    preprocess, deprocess = _of_transformer("preprocess"), _of_transformer("deprocess")

    def forward_image(self, image: io.Image) -> None:
        """Run a batch of this one image, and leave the results in the blobs."""
        name = self.inputs[0]
        blob, pixels = self.blobs[name], self.transformer.preprocess(name, image)
        blob.reshape(1, *pixels.shape)
        blob.assign(pixels)
        self.forward()

    def run_images(self, images: Iterable[io.Image]) -> Array:
        """The first output for each image."""
        return self.outputs_for(images, self.outputs[:1])[self.outputs[0]]

    def outputs_for(self, images: Iterable[io.Image], names: Sequence[str]) -> dict[str, Array]:
        """These outputs for each image. Only one batch of images is in memory at a time."""
        name, batches = self.inputs[0], []
        shape, prepared = self.blobs[name].shape, (self.transformer.preprocess(name, image) for image in images)
        while batch := list(islice(prepared, shape[0])):
            if len(batch[0]) != shape[1]:
                raise ShapeError(f"Input '{name}' has {shape[1]} channel(s), but the image has {len(batch[0])}")
            outputs = self.forward_all(None, **{name: np.stack(batch)})
            batches.append({output: outputs[output] for output in names})
        if not batches:
            raise DataError("There are no images to run the net on")
        return joined(batches)


class Classifier(ImageModel):
    """Images are resized to `image_dims` and cropped to the net's input. The other options are the Transformer's."""

    def __init__(
        self,
        model_file: StrPath | NetParameter,
        pretrained_file: StrPath | bytes,
        image_dims: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        *,
        precision: str = "f32",
        scales: Scales | StrPath | None = None,
        gpu: bool = False,
    ) -> None:
        """`gpu` calls `set_mode_gpu`."""
        if gpu:
            self.set_mode_gpu()
        super().__init__(
            model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap, precision=precision, scales=scales
        )
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = self.crop_dims if image_dims is None or not len(image_dims) else image_dims

    def predict(self, inputs: Iterable[io.Image], oversample: bool = True) -> Array:
        """The first output for each (height, width, channels) image: the mean over ten crops, or the center's."""
        return self.predict_outputs(inputs, self.outputs[:1], oversample)[self.outputs[0]]

    def predict_outputs(
        self, inputs: Iterable[io.Image], names: Sequence[str], oversample: bool = True
    ) -> dict[str, Array]:
        """Like `predict`, for each of these outputs. One that has no row for each crop is not averaged."""
        images = (io.resize_image(image, self.image_dims) for image in inputs)
        if not oversample:
            return self.outputs_for((io.center_crop(image, self.crop_dims) for image in images), names)
        outputs = self.outputs_for((crop for image in images for crop in io.oversample([image], self.crop_dims)), names)
        batch = self.blobs[self.inputs[0]].shape[:1]
        for name, rows in outputs.items():
            if self.blobs[name].shape[:1] == batch:
                outputs[name] = rows.reshape(len(rows) // 10, 10, -1).mean(axis=1)
        return outputs
