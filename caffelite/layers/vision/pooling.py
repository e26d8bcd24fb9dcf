"""Pooling."""

from caffelite.engine import Pool, Shape, Tensor, Window
from caffelite.errors import DefinitionError, ShapeError, warn
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import per_axis
from caffelite.proto.caffe_pb2 import PoolingParameter


class Pooling(OpLayer, type="Pooling", bottoms=1, tops=1):
    """The maximum or the average of each window, over all axes after the channels. Sizes round up by default."""

    param: PoolingParameter
    _warned = False

    def value(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise ShapeError("pooling needs a batch axis, a channel axis and at least one more")
        if self.param.pool == PoolingParameter.STOCHASTIC:
            raise DefinitionError("stochastic pooling is not supported")
        windows = self._windows(x.shape[2:])
        space = self._pooled_space(windows, x.shape[2:])
        return Pool(self.param.pool == PoolingParameter.AVE, windows, space, tuple(w.pad for w in windows))(x)

    def _windows(self, space: Shape) -> tuple[Window, ...]:
        param, rank = self.param, len(space)
        strides, pads = per_axis(param, "stride", rank, 1), per_axis(param, "pad", rank, 0)
        if not param.global_pooling:
            sizes = per_axis(param, "kernel_size", rank)
        elif param.kernel_size or param.kernel_h or param.kernel_w or max(strides) > 1 or any(pads):
            raise DefinitionError("global_pooling takes no kernel size, stride or pad")
        else:
            sizes = space
        if not all(space):
            raise ShapeError("there is nothing to pool")
        if any(pad >= size for pad, size in zip(pads, sizes, strict=True)):
            raise DefinitionError(f"pad {tuple(pads)} must be less than the kernel size {tuple(sizes)}")
        return tuple(Window(size, stride, pad=pad) for size, stride, pad in zip(sizes, strides, pads, strict=True))

    def _pooled_space(self, windows: tuple[Window, ...], space: Shape) -> Shape:
        rounds_up = self.param.round_mode == PoolingParameter.CEIL and self.param.ceil_mode
        sizes = []
        for window, size in zip(windows, space, strict=True):
            last = (size + 2 * window.pad - window.size + rounds_up * (window.stride - 1)) // window.stride
            if last * window.stride >= size + window.pad:  # the last window would start beyond the input
                if any(w.pad for w in windows):
                    last -= 1
                else:
                    self._warn_of_empty_window()
            sizes.append(last + 1)
        if min(sizes) < 1:
            raise ShapeError(f"a kernel of size {tuple(w.size for w in windows)} does not fit into {space}")
        return tuple(sizes)

    def _warn_of_empty_window(self) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"The last window of Pooling layer '{self.name}' lies wholly outside its input, and gives "
                f"{'0' if self.param.pool else '-3.4e38'}. Unless the weights depend on that, set round_mode: FLOOR."
            )
