"""cv2.dnn's model classes: a net together with the way from an image to its input, and from its output to an answer."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffelite.dnn.images import Scalar, blobFromImage, per_channel
from caffelite.dnn.net import Net
from caffelite.dnn.readers import Source, readNet
from caffelite.engine import Array
from caffelite.errors import DefinitionError, ShapeError

_IMAGE_SCALE = 1.6
"""What OpenCV tells a Faster R-CNN that the image was enlarged by."""


class Model:
    """Takes a net, or the files that `readNet` takes."""

    def __init__(self, model: Net | Source = "", config: Source = "", *, network: Net | None = None) -> None:
        self._net = net = network or (model if isinstance(model, Net) else readNet(model, config))
        self._outputs = list(net.getUnconnectedOutLayersNames())
        self._takes_image_size = net.getLayer(0).outputNameToIndex("im_info") >= 0
        self.setInputParams(size=next((shape[:1:-1] for shape in net.declared_shapes if len(shape) == 4), None))

    def setInputParams(
        self,
        scale: float = 1.0,
        size: Sequence[int] | None = None,
        mean: Scalar | None = None,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """The arguments for `blobFromImage`."""
        self._settings: dict[str, Any] = {"size": size, "mean": mean, "swapRB": swapRB, "crop": crop}
        self.setInputScale(scale)

    def setInputSize(self, width: int | Sequence[int] = 0, height: int | None = None, *, size: Any = None) -> Self:
        return self._set(size=size or (width if height is None else (width, height)))

    def setInputScale(self, scale: Scalar) -> Self:
        """One number for all channels, or one for each."""
        first, *others = np.ravel(scale)
        self._channel_scales = scale if any(others) else None
        return self._set(scalefactor=1 if any(others) else first)

    def setInputMean(self, mean: Scalar) -> Self:
        return self._set(mean=mean)

    def setInputSwapRB(self, swapRB: bool) -> Self:
        return self._set(swapRB=swapRB)

    def setInputCrop(self, crop: bool) -> Self:
        return self._set(crop=crop)

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._outputs = list(outNames)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        self._net.enableWinograd(useWinograd)
        return self

    def predict(self, frame: ArrayLike) -> tuple[Array, ...]:
        """The net's outputs for an image."""
        if self._settings["size"] is None:
            raise DefinitionError("The size of the net's input is not known: call setInputSize(width, height).")
        blob = blobFromImage(frame, **self._settings)
        if self._channel_scales is not None:
            blob *= per_channel(self._channel_scales, blob.shape[1]).reshape(-1, 1, 1)
        self._net.setInput(blob)
        if self._takes_image_size:
            self._net.setInput(np.array([[*blob.shape[2:], _IMAGE_SCALE]], np.float32), "im_info")
        return self._net.forward(self._outputs)

    def _only_output(self, frame: ArrayLike) -> Array:
        if len(self._outputs) != 1:
            raise DefinitionError(f"{type(self).__name__} needs one output of {self._outputs}: call setOutputNames.")
        return self.predict(frame)[0]

    def _set(self, **settings: Any) -> Self:
        self._settings |= settings
        return self


class ClassificationModel(Model):
    _applies_softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._applies_softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._applies_softmax

    def classify(self, frame: ArrayLike) -> tuple[int, float]:
        """The best class and its score."""
        scores = self._only_output(frame).ravel()
        best = int(scores.argmax())
        return best, float(1 / np.exp(scores - scores[best]).sum() if self._applies_softmax else scores[best])


class SegmentationModel(Model):
    def segment(self, frame: ArrayLike) -> NDArray[np.uint8]:
        """The best class of each pixel of the net's first output."""
        scores = self.predict(frame)[0]
        if scores.ndim != 4:
            raise ShapeError(f"SegmentationModel needs a map for each class, but the output has shape {scores.shape}")
        classes: NDArray[np.uint8] = scores[0].argmax(axis=0).astype(np.uint8)
        return classes


class KeypointsModel(Model):
    def estimate(self, frame: ArrayLike, thresh: float = 0.5) -> Array:
        """Rows of (x, y). A net may give them itself, or give a heat map for each and a last for the background.

        A map's point is its peak in the image's pixels, or (-1, -1) if the peak is not above `thresh`.
        """
        output = self._only_output(frame)[0]
        if output.ndim == 2 and output.shape[1] >= 2:
            return np.array(output[:, :2])
        if output.ndim != 3:
            raise ShapeError(f"KeypointsModel needs heat maps or points, but an item's output has shape {output.shape}")
        height, width = output.shape[1:]
        maps = output[:-1].reshape(-1, height * width)
        rows, columns = np.divmod(maps.argmax(axis=1), width)
        zoom = np.array(np.shape(frame)[1::-1]) / (width, height)
        points: Array = (np.stack([columns, rows], axis=1) * zoom).astype(np.float32)
        points[maps.max(axis=1) <= thresh] = -1
        return points
