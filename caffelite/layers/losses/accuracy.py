"""Classification accuracy."""

from caffelite.engine import Tensor, maximum, where
from caffelite.errors import DefinitionError
from caffelite.layers.losses.labels import Labels
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import AccuracyParameter


class Accuracy(OpLayer, type="Accuracy", bottoms=2, tops=(1, 2)):
    """The share of labels that are among the `top_k` scores; a tie counts against them. A second top is by class."""

    param: AccuracyParameter
    labels = (0, 1)

    def value(self, x: Tensor, label: Tensor) -> list[Tensor]:
        labels = Labels(label, x, self.param.axis, self.param)
        classes, others = x.shape[labels.axis], [axis for axis in range(x.ndim) if axis != labels.axis]
        if not 1 <= self.param.top_k <= classes:
            raise DefinitionError(f"top_k must be from 1 to the number of classes, {classes}, not {self.param.top_k}")
        true_score = where(labels.one_hot, x, 0).sum([labels.axis])
        rank = (1 - (x < true_score)).sum([labels.axis])  # a NaN on either side counts against the label
        hit = (rank <= self.param.top_k) * labels.counted
        by_class = (hit * labels.one_hot).sum(others) / maximum(labels.one_hot.sum(others), 1)
        return [(hit.sum() / maximum(labels.counted.sum(), 1)).reshape(), by_class.reshape(classes)]
