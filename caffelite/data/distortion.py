"""What `distort_param` asks for: random changes of brightness, contrast, saturation, hue and the channels' order."""

from math import inf

import numpy as np
from numpy.typing import NDArray

from caffelite.data.settings import check_order, check_range
from caffelite.kernels import colours
from caffelite.proto.caffe_pb2 import DistortionParameter

_HUES = 180  # in a turn, as OpenCV counts them in bytes


def check_distortion(param: DistortionParameter) -> None:
    for step in "brightness", "contrast", "saturation", "hue", "random_order":
        check_range(param, f"{step}_prob", 0, 1)
    for step in "brightness", "hue":
        check_range(param, f"{step}_delta", 0, inf)
    for step in "contrast", "saturation":
        check_range(param, f"{step}_lower", 0, inf)
        check_range(param, f"{step}_upper", 0, inf)
        check_order(param, f"{step}_lower", f"{step}_upper")


def draw_colours(param: DistortionParameter, count: int, random: np.random.Generator) -> NDArray[np.float32]:
    """A row of the settings of `kernels.colours` for each image."""

    def sometimes(chance: float, low: float, high: float, otherwise: float) -> NDArray[np.float64]:
        return np.where(random.random(count) < chance, random.uniform(low, high, count), otherwise)

    settings = np.tile(np.array(colours.UNCHANGED, np.float32), (count, 1))
    contrast = sometimes(param.contrast_prob, param.contrast_lower, param.contrast_upper, 1)
    is_early = random.random(count) < 0.5
    settings[:, colours.BRIGHTNESS] = sometimes(
        param.brightness_prob, -param.brightness_delta, param.brightness_delta, 0
    )
    settings[:, colours.EARLY_CONTRAST] = np.where(is_early, contrast, 1)
    settings[:, colours.SATURATION] = sometimes(
        param.saturation_prob, param.saturation_lower, param.saturation_upper, 1
    )
    settings[:, colours.HUE] = sometimes(param.hue_prob, -param.hue_delta, param.hue_delta, 0) / _HUES % 1
    settings[:, colours.LATE_CONTRAST] = np.where(is_early, 1, contrast)
    if param.random_order_prob:
        is_shuffled = random.random(count) < param.random_order_prob
        settings[is_shuffled, colours.ORDER :] = random.permuted(settings[is_shuffled, colours.ORDER :], axis=1)
    return settings
