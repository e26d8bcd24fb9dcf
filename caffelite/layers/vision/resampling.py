"""Layers that change the size of an image without weights."""

from fractions import Fraction
from itertools import product

from caffelite.engine import (
    Array,
    Shape,
    Tensor,
    constant,
    current_graph,
    equal,
    full,
    gather,
    maximum,
    pad,
    positions,
    truncate,
    where,
)
from caffelite.engine.blob import checked_shape
from caffelite.errors import DataError, DefinitionError, ShapeError
from caffelite.ir.sizes import ceil_div, fixed, larger
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import CropCenterParameter, InterpParameter, PaddingParameter, UpsampleParameter


class Upsample(OpLayer, type="Upsample", bottoms=(1, 2), tops=1):
    """Repeats each pixel `scale` times both ways. Given a max pooling's mask too, puts each value where it was."""

    param: UpsampleParameter
    labels = (1,)

    @property
    def only_picks(self) -> bool:
        return len(self.layer_param.bottom) == 1

    @property
    def repeats(self) -> int:
        """With one bottom. The schema's default scale is for two."""
        return self.param.scale if self.param.HasField("scale") else 1

    def value(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, channels, height, width = image_shape(x.shape)
        if mask is not None:
            return _unpooled(x, mask, self._unpooled_size(height, width))
        if any(field.name != "scale" for field, _ in self.param.ListFields()) or not self.param.scale:
            raise DefinitionError("with one bottom, the only setting is a scale of at least 1")
        scale = self.repeats
        copies = x.reshape(batch, channels, height, 1, width, 1).transpose(0, 2, 3, 4, 5, 1)
        copies = copies.broadcast((batch, height, scale, width, scale, channels))
        return copies.reshape(batch, height * scale, width * scale, channels).transpose(0, 3, 1, 2)

    def _unpooled_size(self, height: int, width: int) -> Shape:
        param = self.param
        if param.upsample_h and param.upsample_w:
            return param.upsample_h, param.upsample_w
        if param.upsample_h or param.upsample_w or bool(param.scale_h) != bool(param.scale_w) or not param.scale:
            raise DefinitionError("give scale, or scale_h and scale_w, or upsample_h and upsample_w")
        down, across = param.scale_h or param.scale, param.scale_w or param.scale
        return height * down - param.pad_out_h, width * across - param.pad_out_w


def _unpooled(x: Tensor, mask: Tensor, size: Shape) -> Tensor:
    """As a gather. Each value has a block of the result, and its window reaches at most into the blocks around."""
    if mask.shape != x.shape or not all(x.shape[2:]) or any(length < 1 for length in size):
        raise ShapeError("the values and the mask must have the same shape, and neither they nor the top may be empty")
    batch, channels, *_ = checked_shape((*x.shape[:2], *size))
    steps = [_block_length(new, old) for new, old in zip(size, x.shape[2:], strict=True)]
    blocks = [ceil_div(new, step) for new, step in zip(size, steps, strict=True)]
    current_graph().check(_strays(mask, size, steps), _check_no_strays)

    covered = blocks[0] * steps[0], blocks[1] * steps[1]
    rows = positions(covered, 0).reshape(1, blocks[0], steps[0], 1, 1, 1)
    columns = positions(covered, 1).reshape(1, 1, 1, blocks[1], steps[1], 1)
    places = rows * constant(size[1]) + columns
    framed = [pad(t, 2, [1, 1], [n + 2 for n in blocks], fill) for t, fill in ((x, 0), (mask, -1))]
    y = full((), 0)
    for i, j in product(range(3), repeat=2):  # where two values claim a cell, the later one has it
        values, claims = (
            t[..., i : i + blocks[0], j : j + blocks[1]]
            .transpose(0, 2, 3, 1)
            .reshape(batch, blocks[0], 1, blocks[1], 1, channels)
            for t in framed
        )
        y = where(equal(claims, places), values, y)
    return y.reshape(batch, *covered, channels).transpose(0, 3, 1, 2)[..., : size[0], : size[1]]


def _block_length(new: int, old: int) -> int:
    """The pooling's stride, as far as the sizes tell: the whole number nearest to new / old."""
    return fixed(larger((2 * new + old) // (2 * old), 1))


def _strays(mask: Tensor, size: Shape, steps: list[int]) -> Tensor:
    """How many places are outside the result, or too far from their value's block."""
    row = truncate(mask / constant(size[1]))
    near = (mask >= 0) * (row < constant(size[0])) * equal(mask, truncate(mask))
    for axis, (place, step) in enumerate(zip((row, mask - row * constant(size[1])), steps, strict=True), 2):
        block = positions(mask.shape, axis) * step
        near = near * (place >= block - step) * (place < block + 2 * step)
    return (1 - near).sum()


def _check_no_strays(count: Array) -> None:
    if count.any():
        raise DataError(
            "the mask does not come from pooling an image of the top's size: check upsample_h, upsample_w and pad_out"
        )


class Interp(OpLayer, type="Interp", bottoms=(1, 2), tops=1):
    """Bilinear resizing in which the corner pixels keep their places. A second bottom gives the size, if nothing does.

    The `method` HALF_PIXEL is `cv2.resize`'s bilinear one, and NEAREST reads pixel floor(i * old size / new size).
    """

    param: InterpParameter

    def value(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        param, (_, _, height, width) = self.param, image_shape(x.shape)
        if max(param.pad_beg, param.pad_end) > 0:
            raise DefinitionError("pad_beg and pad_end must not be positive")
        if any(size + param.pad_beg + param.pad_end < 1 for size in (height, width)):
            raise ShapeError("there is nothing to resize")
        x = x[..., -param.pad_beg : height + param.pad_end, -param.pad_beg : width + param.pad_end]
        *_, height, width = checked_shape((*x.shape[:2], *self._size(x.shape[2:], like)))
        return stretched(stretched(x, 3, width, param.method), 2, height, param.method)

    def _size(self, old: Shape, like: Tensor | None) -> Shape:
        param = self.param
        if param.HasField("scale_h") or param.HasField("scale_w"):
            return _scaled(old[0], param.scale_h), _scaled(old[1], param.scale_w)
        factors = param.HasField("zoom_factor") + param.HasField("shrink_factor")
        if min(param.zoom_factor, param.shrink_factor) >= 1:
            if factors != 1 and min(param.height, param.width) >= 1:
                return param.height, param.width
            if factors:
                return tuple((size - 1) // param.shrink_factor * param.zoom_factor + 1 for size in old)
            if like is not None and all(size := image_shape(like.shape)[2:]):
                return size
        raise DefinitionError("give height and width, or zoom_factor, or shrink_factor, each at least 1")


def _scaled(size: int, scale: float) -> int:
    if not 0 < scale < 2**31:
        raise DefinitionError("give both scale_h and scale_w, positive and finite")
    ratio = Fraction(scale).limit_denominator(10_000)  # as it was written, and not as float32 has it
    if (scaled := size * ratio.numerator // ratio.denominator) < 1:
        raise ShapeError(f"a scale of {scale:g} leaves nothing of the image")
    return scaled


def stretched(x: Tensor, axis: int, size: int, method: int = InterpParameter.ALIGN_CORNERS) -> Tensor:
    """Resizing along one axis. By default it is linear, and the two ends keep their places."""
    old = x.shape[axis]
    if size == old:
        return x
    target = positions((size,), 0)
    swap = [axis if n == 0 else 0 if n == axis else n for n in range(x.ndim)]
    if method == InterpParameter.NEAREST:
        # The half keeps a whole quotient from being rounded to just below itself.
        nearest = truncate((target * constant(old) + 0.5) / constant(size))
        return gather(x.transpose(*swap), nearest).transpose(*swap)
    if method == InterpParameter.HALF_PIXEL:
        source = maximum((target + 0.5) * (constant(old) / constant(size)) - 0.5, 0)
    else:
        source = target * (constant(old - 1) / constant(larger(size - 1, 1)))
    before = truncate(source)
    low, high = (gather(x.transpose(*swap), place) for place in (before, before + 1))  # which stops at the last row
    return (low + (high - low) * (source - before).aligned(0, x.ndim)).transpose(*swap)


class Padding(OpLayer, type="Padding", bottoms=1, tops=1):
    """Frames each image with `pad_beg` rows and columns of zeros before it and `pad_end` after. Negative ones cut."""

    param: PaddingParameter

    def value(self, x: Tensor) -> Tensor:
        before, after = self.param.pad_beg, self.param.pad_end
        *_, height, width = image_shape(x.shape)
        if any(size + min(before, 0) + min(after, 0) < 1 for size in (height, width)):
            raise ShapeError("nothing is left of the image")
        shape = checked_shape((*x.shape[:2], height + before + after, width + before + after))
        first, cut = max(-before, 0), max(-after, 0)
        return pad(x[..., first : height - cut, first : width - cut], 2, [max(before, 0)] * 2, shape[2:], 0)


class CropCenter(OpLayer, type="CropCenter", bottoms=1, tops=1):
    """Removes `crop_size` elements from both ends of each axis."""

    param: CropCenterParameter
    only_picks = True

    def value(self, x: Tensor) -> Tensor:
        margins = list(self.param.crop_size)
        if len(margins) != x.ndim or any(0 < 2 * m >= size for m, size in zip(margins, x.shape, strict=True)):
            raise ShapeError(f"crop_size {margins} must have a margin for each axis, and leave something of it")
        return x[tuple(slice(m, size - m) for m, size in zip(margins, x.shape, strict=True))]
