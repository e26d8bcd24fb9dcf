"""The accuracy of a segmentation."""

from collections.abc import Sequence

import numpy as np

from caffelite.engine import Blob, Shape, Tensor, concatenate, current_graph, equal, maximum, positions, truncate, where
from caffelite.errors import FormatError, ShapeError
from caffelite.layers.losses.labels import Labels
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import AccuracyParameter, SegAccuracyParameter


class SegAccuracy(OpLayer, type="SegAccuracy", bottoms=2, tops=1):
    """From scores and masks: the pixel accuracy, the mean recall of the classes that occur, and the mean IoU.

    The top is (1, 1, 1, 3). As in DeepLab, the higher class wins a tie, and a class that neither occurs nor is
    predicted has an IoU of 1. So on small batches the third number flatters, unlike that of `caffelite evaluate`.
    """

    param: SegAccuracyParameter
    labels = (0, 1)

    def parameters(self, *shapes: Shape) -> list[Learned]:
        self._totals = Blob((3, image_shape(shapes[0])[1]))
        self.carried = [] if self.param.reset else [self._totals]
        return []

    def value(self, x: Tensor, mask: Tensor) -> Tensor:
        counts = self._count(x, mask)
        if not self.param.reset:
            graph = current_graph()
            if graph.shape(self._totals) != counts.shape:
                raise ShapeError("without reset, the number of classes must stay the same")
            counts = counts + graph.read(self._totals)
            graph.write(self._totals, counts)
        hits, true, predicted = counts[0:1], counts[1:2], counts[2:3]
        union = true + predicted - hits
        accuracy = hits.sum() / maximum(true.sum(), 1)
        recall = (hits / maximum(true, 1)).sum() / maximum((true > 0).sum(), 1)
        iou = where(union > 0, hits / maximum(union, 1), 1).sum() / x.shape[1]
        return concatenate([accuracy, recall, iou], 1).reshape(1, 1, 1, 3)

    def _count(self, x: Tensor, mask: Tensor) -> Tensor:
        """Three rows: each class's pixels that are rightly predicted, that are in the masks, and that are predicted."""
        batch, classes, height, width = image_shape(x.shape)
        if mask.shape != (batch, 1, height, width) or not classes:
            raise ShapeError(f"scores of shape {x.shape} need a class, and masks of shape {(batch, 1, height, width)}")
        ignoring = AccuracyParameter()
        for label in self.param.ignore_label:  # Labels knows of one, so the others become the first
            ignoring.ignore_label = self.param.ignore_label[0]
            mask = where(equal(truncate(mask), label), ignoring.ignore_label, mask)
        labels = Labels(mask, x, 1, ignoring)
        numbers = positions(x.shape, 1)
        best = where(equal(x, x.max([1])), numbers, -1).max([1])
        predicted = equal(numbers, best) * labels.counted
        kinds = predicted * labels.one_hot, labels.one_hot, predicted
        return concatenate([pixels.sum([0, 2, 3]).reshape(1, classes) for pixels in kinds], 0)

    def save_state(self) -> list[int]:
        return [int(count) for blob in self.carried for count in blob.peek().flat]

    def load_state(self, state: Sequence[int]) -> None:
        for blob in self.carried:
            if len(state) != blob.count:
                raise FormatError(f"The saved state has {len(state)} counts, where the layer has {blob.count}")
            blob.data[...] = np.reshape(state, blob.shape)
