"""Drawing the features of each class together."""

from collections.abc import Iterator

from caffelite.engine import Shape, Tensor, full, gather, with_gradient
from caffelite.ir.ops.rows import ScatterAdd
from caffelite.layers.faces.features import feature_rows, matrix_shape
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.losses.labels import Labels, batch_size
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import CenterLossParameter


class CenterLoss(OpLayer, type="CenterLoss", bottoms=2, tops=1):
    """Half the mean of |x - c[label]|², where the blob c has a centre for each class.

    A centre's diff is not its gradient, and ignores the loss weight: it is the sum of c - x over the class's items,
    divided by their number plus 1.
    """

    param: CenterLossParameter
    is_loss = True
    labels = (1,)
    keeps = Keeps(bottoms=ALL)

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        yield Learned(matrix_shape(self.param, shapes[0]), self.param.center_filler)

    def value(self, features: Tensor, label: Tensor, centres: Tensor) -> Tensor:
        x, classes = feature_rows(self.param, features, centres), centres.shape[0]
        members = Labels(label, full((x.shape[0], classes), 0), 1).one_hot.sum([0]).reshape(classes, 1)
        label = label.reshape(label.count)
        offsets = x - gather(centres, label)
        pull = -ScatterAdd(classes)(offsets, label) / (members + 1)
        loss = (offsets * offsets).sum().reshape() / batch_size(x) / 2
        return with_gradient(loss, [x, centres], lambda _, dy: [offsets * (dy / batch_size(x)), pull])
