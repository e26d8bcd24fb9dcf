"""SSD's changes of colour, on vectors of pixels inside a kernel. Each step saturates and rounds to a byte's values."""

from collections.abc import Sequence

from caffelite.jit import Vec, View, maximum, minimum

BRIGHTNESS, EARLY_CONTRAST, SATURATION, HUE, LATE_CONTRAST, ORDER = range(6)
"""An image's settings, in the order of their steps. Hue is in turns. From ORDER on come the three channels' places."""
UNCHANGED = (0, 1, 1, 0, 1, 0, 1, 2)

_WHOLE = 1.5 * 2**23  # a float32 this large has no fraction, and its lowest bits count by ones


def distorted(channels: Sequence[Vec], settings: View) -> list[Vec]:
    """Gray or BGR pixels after all steps but the change of order."""
    brightness, early, saturation, hue, late = (settings[step].splat() for step in range(ORDER))
    channels = [saturated(saturated(x + brightness) * early) for x in channels]
    if len(channels) == 3:
        channels = _recoloured(channels, saturation, hue)
    return [saturated(x * late) for x in channels]


def saturated(x: Vec) -> Vec:
    """The nearest whole number from 0 to 255."""
    return _nearest(minimum(maximum(x, 0), 255))


def _recoloured(channels: Sequence[Vec], saturation: Vec, turns: Vec) -> list[Vec]:
    """To HSV and back, with the saturation multiplied and the hue turned."""
    blue, green, red = channels
    value = maximum(maximum(blue, green), red)
    chroma = value - minimum(minimum(blue, green), red)
    sixths = value.equals(red).select(
        green - blue, value.equals(green).select(blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = sixths / maximum(6 * chroma, 1) + turns
    chroma = minimum(chroma * saturation, value)

    def channel(own_hue: float) -> Vec:
        """It is full within a sixth of a turn from its own hue, and lowest from a third on."""
        distance = abs(hue - own_hue - _nearest(hue - own_hue))
        return _nearest(value - chroma * minimum(maximum(6 * distance - 1, 0), 1))

    return [channel(2 / 3), channel(1 / 3), channel(0)]


def _nearest(x: Vec) -> Vec:
    return x + _WHOLE - _WHOLE
