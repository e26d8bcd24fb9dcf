"""Layers that change only the gradient, as adversarial domain adaptation needs."""

from caffelite.engine import Tensor, minimum, tanh, where, with_gradient
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.faces.annealing import Annealed
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import GradientScalerParameter


class GradientScaler(Annealed, type="GradientScaler", bottoms=1, tops=1):
    """y = x, and the gradient is multiplied by `scale_factor`, as in DA-Faster R-CNN.

    Without that setting it is Ganin's gradient reversal, as in Xlearn. After t passes the factor is -(`lower_bound` +
    (`upper_bound` - `lower_bound`) tanh(`alpha` p / 2)), with p = min(1, t / `max_iter`).
    """

    param: GradientScalerParameter

    def value(self, x: Tensor) -> Tensor:
        factor = self.param.scale_factor if self.param.HasField("scale_factor") else -self._strength()
        return with_gradient(x, [x], lambda y, dy: [dy * factor])

    def _strength(self) -> Tensor:
        param = self.param
        if not param.max_iter > 0:
            raise DefinitionError(f"max_iter must be positive, not {param.max_iter:g}")
        progress = minimum(self.count_pass().reshape() / param.max_iter, 1)
        return param.lower_bound + (param.upper_bound - param.lower_bound) * tanh(param.alpha / 2 * progress)


class GradientSilent(OpLayer, type="GradientSilent", bottoms=2, tops=1):
    """y = x, and the gradient passes only if the first value of the second bottom is not 0."""

    labels = (1,)

    def value(self, x: Tensor, switch: Tensor) -> Tensor:
        if x.count and not switch.count:
            raise ShapeError("the second bottom is empty")
        return with_gradient(x, [x], lambda y, dy: [where(switch.reshape(switch.count)[:1].sum(0), dy, 0)])
