"""Layers whose rules in OpenCV no change to a definition can express, mostly since they depend on shapes.

The dot in their types' names keeps them out of the list of types that a definition can name.
"""

import json
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, cast

import numpy as np

from caffelite.engine import Blob, Shape, Tensor, affine, canonical_axis, exp, log, pad, sqrt, where
from caffelite.engine.blob import checked_shape
from caffelite.errors import DefinitionError, ShapeError
from caffelite.ir.ops.views import broadcast
from caffelite.layers import Layer, OpLayer
from caffelite.layers.arithmetic import eltwise
from caffelite.layers.base import create_layer
from caffelite.layers.detection import proposal
from caffelite.layers.normalization import mvn
from caffelite.layers.normalization.batch_norm import standardized
from caffelite.layers.op_layer import Elementwise, Learned
from caffelite.layers.shaping import reshape
from caffelite.layers.vision import convolution, pooling
from caffelite.proto.caffe_pb2 import (
    LayerParameter,
    ScaleParameter,
    SoftmaxParameter,
)


def become(param: LayerParameter, kind: type[Layer], **facts: Any) -> None:
    """Make a definition that of one of dnn's own layers, with facts for which Caffe has no field."""
    param.type, param.python_param.param_str = kind.type, json.dumps(facts)


def facts_of(layer: Layer) -> Any:
    return json.loads(layer.layer_param.python_param.param_str)


class Convolution(convolution.Convolution, type="dnn.Convolution"):
    """It has as many groups as the bottom's channels and the weights' call for, and may pad each side by itself."""

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        channels = shapes[0][canonical_axis(self.param.axis, shapes[0])]
        each = facts_of(self)["channels_per_group"]
        if not each or channels % each or self.param.num_output % (channels // each):
            raise ShapeError(f"its weights take {each * self.param.group} channel(s), not {channels}")
        self.param.group = channels // each
        return super().parameters(*shapes)

    def convolve(self, x: Tensor, weights: Tensor) -> Tensor:
        if sides := facts_of(self)["sides"]:
            if len(sides) != 2 * len(x.shape[2:]):
                raise ShapeError(f"{len(sides)} values of pad do not suit an image of size {x.shape[2:]}")
            before, after = sides[: len(sides) // 2], sides[len(sides) // 2 :]
            space = [first + size + last for first, size, last in zip(before, x.shape[2:], after, strict=True)]
            x = pad(x, 2, before, checked_shape((*x.shape[:2], *space))[2:], 0)
        return super().convolve(x, weights)


class _Spreading(OpLayer):
    """Its parameters have the shapes in which they are stored."""

    narrows = "as an epilogue"

    def parameters(self, *shapes: Shape) -> list[Learned]:
        return [Learned(tuple(shape)) for shape in facts_of(self)["shapes"]]


def _spread(operand: Tensor, x: Tensor, axis: int) -> Tensor:
    """The operand, whatever its shape, over as many of x's axes from `axis` on as have its number of elements."""
    if operand.count == 1:
        return operand.reshape()
    start = canonical_axis(axis, x.shape)
    for end in range(start + 1, x.ndim + 1):
        if prod(x.shape[start:end]) == operand.count:
            return operand.reshape(*x.shape[start:end]).aligned(start, x.ndim)
    raise ShapeError(f"{operand.count} values do not match {x.shape} from axis {start} on")


class Scale(_Spreading, type="dnn.Scale", bottoms=(1, 2), tops=1):
    """With `bias_term`, a lone operand is the bias."""

    param: ScaleParameter

    def value(self, x: Tensor, *operands: Tensor) -> Tensor:
        first, *others = (_spread(operand, x, self.param.axis) for operand in operands)
        return affine(x, shift=first) if self.param.bias_term and not others else affine(x, first, *others)


class PReLU(_Spreading, type="dnn.PReLU", bottoms=1, tops=1):
    def value(self, x: Tensor, slope: Tensor) -> Tensor:
        return where(x > 0, x, _spread(slope, x, 1) * x)


class Eltwise(eltwise.Eltwise, type="dnn.Eltwise"):
    """A bottom may have one value for each channel of each item."""

    def value(self, *xs: Tensor) -> Tensor:
        gates = [x.ndim > 2 and all(size == 1 for size in x.shape[2:]) for x in xs]
        shape = next((x.shape for x, is_gate in zip(xs, gates, strict=True) if not is_gate), xs[0].shape)
        gate = (*shape[:2], *[1] * (len(shape) - 2))
        return super().value(*(broadcast(x, shape) if x.shape == gate != shape else x for x in xs))


class Reshape(reshape.Reshape, type="dnn.Reshape", bottoms=(1, 2)):
    """Fixed sizes replace only as many of the last axes as they fill. A second bottom gives its shape."""

    def value(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        if like is not None:
            return x.reshape(*like.shape)
        param, dims = self.param, list(self.param.shape.dim)
        end = x.ndim if param.num_axes == -1 else param.axis + param.num_axes
        if min(dims, default=0) > 0 and 0 <= param.axis < end <= x.ndim:
            for start in *range(param.axis, end), *reversed(range(param.axis)):
                if prod(x.shape[start:end]) == prod(dims):
                    return x.reshape(*x.shape[:start], *dims, *x.shape[end:])
        return super().value(x)


class Pooling(pooling.Pooling, type="dnn.Pooling"):
    """A window may lie wholly outside the image, and then gives 0."""

    only_picks = False
    _warned = True

    def value(self, x: Tensor) -> list[Tensor]:
        y, *mask = super().value(x)
        return [where(y <= float(np.finfo(np.float32).min), 0, y), *mask]

    def _check_pads(self, pads: Shape, kernel: Shape) -> None:
        """Any will do."""


class Each(OpLayer, type="dnn.Each", bottoms=(1, None), tops=(1, None)):
    """An activation of several bottoms. The last ones need no tops."""

    def value(self, *xs: Tensor) -> list[Tensor]:
        if self.top_count > len(xs):
            raise DefinitionError(f"it has {self.top_count} tops for {len(xs)} bottoms")
        activation = cast(Elementwise, create_layer(facts_of(self)["activation"]))
        return [activation.formula(x) for x in xs[: self.top_count]]


class MVN(mvn.MVN, type="dnn.MVN"):
    """`eps` is added to the variance, and the top has the bottom's shape."""

    def value(self, x: Tensor) -> Tensor:
        if not self.param.normalize_variance:
            return super().value(x).reshape(*x.shape)
        image = x.aligned(0, max(4, x.ndim))
        axes = list(range(1 if self.param.across_channels else 2, image.ndim))
        if facts_of(self)["across_batch"]:
            axes.insert(0, 0)
        return standardized(image, axes, lambda variance: sqrt(variance + self.param.eps)).reshape(*x.shape)


class LogSoftmax(OpLayer, type="dnn.LogSoftmax", bottoms=1, tops=1):
    param: SoftmaxParameter

    def value(self, x: Tensor) -> Tensor:
        axes = [canonical_axis(self.param.axis, x.shape)]
        x = x - x.max(axes)
        return x - log(exp(x).sum(axes))


class Proposal(proposal.Proposal, type="dnn.Proposal"):
    """There are always `post_nms_topn` rows: the regions, and then zeros. The scores are a column."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if bottom[2].count < 2:
            raise ShapeError("the third bottom must start with the image's height and width")
        super().reshape([*bottom[:2], Blob(3)], top)
        for blob, columns in zip(top, (5, 1), strict=False):
            blob.reshape(self.param.post_nms_topn, columns)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        image_size, found = Blob(3), [Blob() for _ in top]
        image_size.assign(np.append(bottom[2].peek().ravel()[:2], 1))
        super().forward([*bottom[:2], image_size], found)
        for blob, rows in zip(top, found, strict=True):
            blob.assign(np.pad(rows.peek().ravel(), (0, blob.count - rows.count)).reshape(blob.shape))
