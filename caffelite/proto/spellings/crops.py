"""The Crop that finds its own offset: the one at which the centres of both bottoms' pixels coincide."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from caffelite.errors import DefinitionError
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter

_SLIDING = {"Convolution", "ConvolutionDepthwise", "DepthwiseConvolution", "Im2col", "Deconvolution", "Pooling"}
_KEEPING_PLACES = {
    "AbsVal", "BatchNorm", "Bias", "BN", "BNLL", "Clip", "Dropout", "Eltwise", "ELU", "Exp", "Log", "LRN", "Mish",
    "MVN", "Normalize", "Power", "PReLU", "ReLU", "ReLU6", "Scale", "Sigmoid", "Softmax", "Split", "Swish", "TanH",
    "Threshold",
}  # fmt: skip


class Axis(NamedTuple):
    """Pixel i lies at `start + i * step`."""

    start: Fraction = Fraction(0)
    step: Fraction = Fraction(1)


class Grid(NamedTuple):
    """Where a blob's rows and columns lie in the earliest blob that it can be traced back to."""

    origin: object
    axes: tuple[Axis, ...] = (Axis(), Axis())


def crops_with_grids(net: NetParameter) -> Iterator[tuple[int, list[Grid]]]:
    """The number of each crop that states no offset, with its bottoms' grids. Later grids follow any that it gets."""
    grids: dict[str, Grid] = {}
    for number, layer in enumerate(net.layer):
        bottoms = [grids.setdefault(name, Grid(object())) for name in layer.bottom]
        if _is_bare_crop(layer):
            yield number, bottoms
        grid = _grid_after(layer, bottoms[0]) if bottoms else None
        grids.update((name, grid or Grid(object())) for name in layer.top)


def _is_bare_crop(layer: LayerParameter) -> bool:
    return layer.type == "AutoCrop" or (layer.type == "Crop" and not layer.HasField("crop_param"))


def aligning_offsets(bottoms: list[Grid]) -> list[int]:
    """The row and the column of the first bottom at which the second one starts."""
    if len(bottoms) != 2:
        raise DefinitionError(f"a crop takes 2 bottom blobs, not {len(bottoms)}.")
    source, like = bottoms
    advice = 'Write it as type: "Crop" with crop_param { offset: ... }.'
    if source.origin is not like.origin:
        raise DefinitionError(f"its bottoms do not come from one blob by layers whose geometry is known. {advice}")
    offsets = []
    for ours, theirs in zip(source.axes, like.axes, strict=True):
        if ours.step != theirs.step:
            raise DefinitionError(f"its bottoms have different strides, {ours.step} and {theirs.step}. {advice}")
        offset = (theirs.start - ours.start) / ours.step
        if offset.denominator != 1 or not 0 <= offset < 2**32:
            raise DefinitionError(f"its bottoms align at an offset of {float(offset):g}, where it cannot cut. {advice}")
        offsets.append(int(offset))
    return offsets


def _grid_after(layer: LayerParameter, grid: Grid) -> Grid | None:
    if layer.type in _KEEPING_PLACES or _is_along_channels(layer):
        return grid
    if layer.type == "Crop" and layer.crop_param.axis in (0, 1, 2):
        offsets = (list(layer.crop_param.offset or [0]) * 2)[-2:]
        axes = zip(grid.axes, offsets, strict=True)
        return Grid(grid.origin, tuple(Axis(start + offset * step, step) for (start, step), offset in axes))
    if layer.type not in _SLIDING:
        return None
    param = layer.pooling_param if layer.type == "Pooling" else layer.convolution_param
    defaults = {"kernel_size": 0, "stride": 1, "pad": 0, "dilation": 1}
    kernels, strides, pads, dilations = settings = [_pair(param, *setting) for setting in defaults.items()]
    if any(len(sizes) != 2 for sizes in settings) or 0 in kernels + strides:
        return None
    if layer.type == "Pooling":
        pads = [pads[0] + layer.pooling_param.pad_t, pads[1] + layer.pooling_param.pad_l]
    moved = []
    for (start, step), kernel, stride, pad, dilation in zip(grid.axes, kernels, strides, pads, dilations, strict=True):
        centre = Fraction((kernel - 1) * dilation, 2) - pad  # of the first window
        if layer.type == "Deconvolution":
            moved.append(Axis(start - centre * step / stride, step / stride))
        else:
            moved.append(Axis(start + centre * step, step * stride))
    return Grid(grid.origin, tuple(moved))


def _is_along_channels(layer: LayerParameter) -> bool:
    concat, cut = layer.concat_param, layer.slice_param
    return (layer.type == "Concat" and concat.axis == concat.concat_dim == 1) or (
        layer.type == "Slice" and cut.axis == cut.slice_dim == 1
    )


def _pair(param: Any, field: str, default: int) -> list[int]:
    """A window's setting down and across. Whether it is sound is for the layer to say."""
    given = {known.name: list(value) if known.is_repeated else [value] for known, value in param.ListFields()}
    stem = field.removesuffix("_size")
    if f"{stem}_h" in given or f"{stem}_w" in given:
        return [getattr(param, f"{stem}_h"), getattr(param, f"{stem}_w")]
    sizes = list(given[f"{stem}_shape"][0].dim) if f"{stem}_shape" in given else given.get(field, [default])
    return sizes * 2 if len(sizes) == 1 else sizes
