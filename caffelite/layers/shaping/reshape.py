"""The same elements in another shape."""

from math import prod

from caffelite.engine import Tensor, canonical_axis
from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.sizes import exact_quotient
from caffelite.layers.op_layer import OpLayer
from caffelite.proto.caffe_pb2 import FlattenParameter, ReshapeParameter


class Flatten(OpLayer, type="Flatten", bottoms=1, tops=1):
    """Merges the axes from `axis` to `end_axis`, both included."""

    param: FlattenParameter
    shares_data = shares_diff = True

    def value(self, x: Tensor) -> Tensor:
        start, end = canonical_axis(self.param.axis, x.shape), canonical_axis(self.param.end_axis, x.shape) + 1
        if start > end:
            raise DefinitionError(f"axis {self.param.axis} comes after end_axis {self.param.end_axis}")
        return x.reshape(*x.shape[:start], prod(x.shape[start:end]), *x.shape[end:])


class Reshape(OpLayer, type="Reshape", bottoms=1, tops=1):
    """Replaces `num_axes` axes from `axis` on with `shape`, in which 0 keeps a size and one -1 takes what is left."""

    param: ReshapeParameter
    shares_data = shares_diff = True

    def value(self, x: Tensor) -> Tensor:
        param, dims = self.param, list(self.param.shape.dim)
        start = param.axis if param.axis >= 0 else x.ndim + param.axis + 1
        end = x.ndim if param.num_axes == -1 else start + param.num_axes
        if not 0 <= start <= end <= x.ndim:
            raise ShapeError(f"num_axes {param.num_axes} from axis {param.axis} on is out of range for shape {x.shape}")
        if dims.count(-1) > 1 or min(dims, default=0) < -1:
            raise DefinitionError(f"shape {dims} may have one -1, and no other negative size")
        if 0 in dims[x.ndim - start :]:
            raise ShapeError(f"shape {dims} has a 0 where the bottom has no axis to copy")
        shape = [*x.shape[:start], *(dim or x.shape[axis] for axis, dim in enumerate(dims, start)), *x.shape[end:]]
        if -1 in shape:
            # Leaving out empty axes that stay, such as an empty batch, keeps the size known.
            count = prod(filter(None, x.shape)) if 0 in shape else x.count
            size = exact_quotient(count, known := -prod(filter(None, shape)))
            shape[shape.index(-1)] = size if size is not None else -1 if x.count else count // known
        return x.reshape(*shape)
