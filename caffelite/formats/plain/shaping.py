"""Rules for layers that only move values, or make constant ones."""

from itertools import zip_longest
from math import prod

import numpy as np

from caffelite.engine import canonical_axis
from caffelite.formats.plain import forms
from caffelite.formats.plain.builder import Builder
from caffelite.formats.plain.rules import evaluate, rule
from caffelite.layers import Layer
from caffelite.proto.caffe_pb2 import ReorgParameter

_MOST_TAPS = 128


@rule("ShuffleChannel")
def shuffle_channel(net: Builder, layer: Layer, x: str) -> str:
    channels = net.shapes[x][1]
    return forms.mixed(
        net, x, 1, forms.identity(channels)[np.arange(channels).reshape(layer.param.group, -1).T.ravel()]
    )


@rule("Flip")
def flip(net: Builder, layer: Layer, x: str) -> str:
    param, shape = layer.param, net.shapes[x]
    axes = {canonical_axis(axis, shape) for axis in param.axis or [2] * param.flip_height + [3] * param.flip_width}
    for axis in sorted(axes):
        x = forms.mixed(net, x, axis, forms.identity(shape[axis])[::-1])
    return x


@rule("Subarray")
def subarray(net: Builder, layer: Layer, x: str) -> str:
    shape = net.wanted[0]
    starts = [0] * canonical_axis(layer.param.axis, shape) + list(layer.param.start)
    return forms.cropped(net, x, [start for start, _ in zip_longest(starts, shape, fillvalue=0)], shape)


@rule("CropCenter")
def crop_center(net: Builder, layer: Layer, x: str) -> str:
    return forms.cropped(net, x, layer.param.crop_size, net.wanted[0])


@rule("Permute")
def permute(net: Builder, layer: Layer, x: str) -> str:
    """Brings each run of axes forward to its place. Those of length 1 need no moving."""
    shape, order = net.shapes[x], list(layer.param.order)
    order += [axis for axis in range(len(shape)) if axis not in order]
    wanted = [axis for axis in order if shape[axis] > 1]
    present = sorted(wanted)
    while present != wanted:
        place = next(n for n, axis in enumerate(wanted) if axis != present[n])
        start = end = present.index(wanted[place])
        while end < len(present) and present[end] == wanted[place + end - start]:
            end += 1
        runs = present[:place], present[place:start], present[start:end], present[end:]
        x = _swapped(net, x, *(prod(shape[axis] for axis in run) for run in runs))
        present = [*runs[0], *runs[2], *runs[1], *runs[3]]
    return forms.reshaped(net, x, net.wanted[0])


def _swapped(net: Builder, x: str, outer: int, first: int, second: int, inner: int) -> str:
    """The values as (outer, second, first, inner), by kernels that each pick one place along the second axis.

    A long axis moves a factor at a time, which takes far fewer weights.
    """
    while second > 1:
        taps = next((n for n in range(_MOST_TAPS, 1, -1) if second % n == 0), second)
        second //= taps
        rows = forms.reshaped(net, x, (outer, 1, first, taps * second * inner))
        x = forms.convolved(net, rows, forms.identity(taps)[:, None, None], dilation=[1, second * inner])
        outer *= taps
    return x


@rule("Reorg")
def reorg(net: Builder, layer: Layer, x: str) -> str:
    """A convolution whose window is a block of pixels, and each of whose kernels picks one of them."""
    side, order, (batch, channels, _, width) = layer.param.stride, layer.param.order, net.shapes[x]
    to_space = order in (ReorgParameter.PIXEL_SHUFFLE, ReorgParameter.DEPTH_TO_SPACE)
    planes, picks = min(channels, net.wanted[0][1]), forms.identity(side * side).reshape(-1, 1, side, side)
    if order in (ReorgParameter.PIXEL_SHUFFLE, ReorgParameter.PIXEL_UNSHUFFLE):
        kernels = np.tile(picks, (planes, 1, 1, 1))
        return forms.convolved(net, x, kernels, transposed=to_space, group=planes, stride=[side])
    if order in (ReorgParameter.DEPTH_TO_SPACE, ReorgParameter.SPACE_TO_DEPTH):
        kernels = np.kron(picks, forms.identity(planes)[:, :, None, None])
        return forms.convolved(net, x, kernels, transposed=to_space, stride=[side])
    plane = forms.reshaped(net, x, (batch, 1, prod(net.shapes[x][1:3]) // side, width * side))  # as Darknet reads it
    return forms.reshaped(net, forms.convolved(net, plane, picks, stride=[side]), net.wanted[0])


@rule("PriorBox", "ContinuationIndicator")
def constant(net: Builder, layer: Layer, *bottoms: str) -> str:
    """For layers that read only their bottoms' shapes."""
    values = evaluate(layer.layer_param, *(np.zeros(net.shapes[bottom], np.float32) for bottom in bottoms))
    y = net.add("Parameter", weights=[values], shape={"dim": values.shape})
    net.freeze()
    return y
