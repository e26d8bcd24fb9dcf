"""The geometry that ONNX's convolutions and poolings share."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from caffelite.engine import Shape
from caffelite.formats.onnx_import.graph import Node


class Windows(NamedTuple):
    """Each field has a length for each spatial axis."""

    image: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    @classmethod
    def of(cls, node: Node) -> Self:
        """With the pads that `auto_pad` stands for."""
        image, rank = node.x.shape[2:], node.x.rank - 2
        kernel = tuple(node.get("kernel_shape") or node.inputs[1].shape[2:])
        strides, dilations = (tuple(node.get(name, [1] * rank)) for name in ("strides", "dilations"))
        pads = tuple(node.get("pads", [0] * 2 * rank))
        windows = cls(image, kernel, strides, dilations, pads[:rank], pads[rank:])
        if not node.get("auto_pad", "").startswith("SAME"):
            return windows
        totals = [max(span - size, 0) for span, size in zip(windows.spans(node.y.shape[2:]), image, strict=True)]
        less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
        is_upper = node.get("auto_pad") == "SAME_UPPER"
        return windows._replace(before=less if is_upper else more, after=more if is_upper else less)

    def spans(self, counts: Sequence[int]) -> Shape:
        """How many cells so many windows cover, from the first tap to the last."""
        axes = zip(counts, self.strides, self.kernel, self.dilations, strict=True)
        return tuple((count - 1) * stride + (size - 1) * dilation + 1 for count, stride, size, dilation in axes)

    def counts(self, before: Shape, after: Shape, *, round_up: bool = False) -> Shape:
        """How many windows fit into the image with these pads."""
        axes = zip(self.image, before, after, self.spans([1] * len(self.image)), self.strides, strict=True)
        return tuple(
            (size + head + tail - extent + (stride - 1 if round_up else 0)) // stride + 1
            for size, head, tail, extent, stride in axes
        )


def per_axis(lengths: Sequence[int], default: int | None = None) -> list[int]:
    """As a prototxt gives them: once if all are the same, and not at all if they are the default."""
    if len(set(lengths)) > 1:
        return list(lengths)
    return [] if lengths[0] == default else [lengths[0]]
