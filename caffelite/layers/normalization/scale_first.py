"""The two orders of the five blobs of a BatchNorm that has its own scale and bias.

Ours is that of NVCaffe 0.16 and later, which OpenCV reads: mean, variance, one number, scale, bias.
NVCaffe 0.15, DIGITS and Vitis AI have the scale first: scale, bias, mean, variance, one number.
"""

from collections.abc import Sequence

import numpy as np

from caffelite.proto import StoredBlob
from caffelite.proto.caffe_pb2 import LayerParameter, ParamSpec

_PLACES = 2, 3, 4, 0, 1
"""Where each of our blobs is when the scale comes first."""


def arrange_specs(definition: LayerParameter) -> None:
    """Put the definition's `param` entries into our order, if they are for the other one."""
    specs, learns = list(definition.param), [spec.lr_mult != 0 for spec in definition.param]
    frozen_whole = len(specs) in (2, 4) and not definition.batch_norm_param.scale_bias  # a field of 0.16
    if len(specs) <= 5 and not any(learns[3:4]) and (any(learns[:2]) or frozen_whole):
        specs += [ParamSpec()] * (5 - len(specs))
        definition.ClearField("param")
        definition.param.extend(specs[place] for place in _PLACES)


def arrange_blobs(stored: Sequence[StoredBlob], definition: LayerParameter) -> list[StoredBlob]:
    """Five stored blobs in our order, without axes of size 1. The number is 1 where the statistics are averages."""
    arrays = [np.atleast_1d(blob.data.squeeze()) for blob in stored]
    scale_first = _has_scale_first(stored, definition)
    mean, variance, number, scale, bias = [arrays[place] for place in _PLACES] if scale_first else arrays
    if scale_first or (variance.any() and not number.any()):  # the forks never read it, and most leave it 0
        number = np.ones_like(number)
    return list(map(StoredBlob, (mean, variance, number, scale, bias)))


def _has_scale_first(stored: Sequence[StoredBlob], definition: LayerParameter) -> bool:
    third, last = stored[2].data, stored[4].data
    if (third.size, last.size) != (1, 1):
        return last.size == 1
    # With one channel, sizes do not tell. Where cuDNN wrote the file, the number has fewer axes than the others.
    if third.ndim != last.ndim:
        return last.ndim < third.ndim
    # Otherwise values do: the number is 0 or 1, and a bias that learns is not exactly 0.
    bias_learns = all(spec.lr_mult for spec in definition.param[4:])
    return bias_learns and last.item() == 0 and third.item() not in (0, 1)
