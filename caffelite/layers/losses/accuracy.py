"""Classification accuracy."""

from caffelite.engine import Blob, Shape, Tensor, current_graph, maximum, where
from caffelite.errors import DefinitionError
from caffelite.layers.losses.labels import Labels
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import AccuracyParameter


class Accuracy(OpLayer, type="Accuracy", bottoms=2, tops=(1, 2)):
    """The share of labels that are among the `top_k` scores; a tie counts against them.

    A second top has that share for each class, or 0 for a class without labels. In a test over several batches, it is
    the share of all of the class's labels.
    """

    param: AccuracyParameter
    labels = (0, 1)

    def parameters(self, *shapes: Shape) -> list[Learned]:
        self.class_counts = Blob()
        """If there is a second top: how many labels of each class the last batch had."""
        return []

    def value(self, x: Tensor, label: Tensor) -> list[Tensor]:
        labels = Labels(label, x, self.param.axis, self.param)
        classes, others = x.shape[labels.axis], [axis for axis in range(x.ndim) if axis != labels.axis]
        if not 1 <= self.param.top_k <= classes:
            raise DefinitionError(f"top_k must be from 1 to the number of classes, {classes}, not {self.param.top_k}")
        if self.param.min_is_better:
            x = -x
        true_score = where(labels.one_hot, x, 0).sum([labels.axis])
        rank = (1 - (x < true_score)).sum([labels.axis])  # a NaN on either side counts against the label
        hit = (rank <= self.param.top_k) * labels.counted
        counts = labels.one_hot.sum(others)
        if self.top_count > 1:
            current_graph().write(self.class_counts, counts.reshape(classes))
        by_class = (hit * labels.one_hot).sum(others) / maximum(counts, 1)
        return [(hit.sum() / maximum(labels.counted.sum(), 1)).reshape(), by_class.reshape(classes)]
