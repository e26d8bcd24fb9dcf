"""Moving an image's pixels by a flow. A flow is (N, 2, H, W), with x before y."""

from math import nan

from caffelite.engine import Tensor, concatenate, constant, gather, minimum, pad, positions, truncate, where
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.op_layer import OpLayer
from caffelite.layers.vision.geometry import image_shape
from caffelite.proto.caffe_pb2 import FlowWarpParameter, WarpParameter

_MOST_PIXELS = 2**24  # they are numbered in floats


class FlowWarp(OpLayer, type="FlowWarp", bottoms=2, tops=1):
    """Samples an image bilinearly at each pixel plus its flow. Points outside [0, W) x [0, H) get `fill_value`."""

    param: FlowWarpParameter

    def value(self, image: Tensor, flow: Tensor) -> Tensor:
        x, y = _targets(image, flow)
        height, width = map(constant, image.shape[2:])
        inside = (x >= 0) * (x < width) * (y >= 0) * (y < height)
        return _sampled(image, x, y, inside, 0 if self.param.fill_value == FlowWarpParameter.ZERO else nan)


class Warp(OpLayer, type="Warp", bottoms=2, tops=1):
    """Samples an image bilinearly. Two forks have a layer of this name, and `coordinates` tells them apart.

    PWC-Net's takes a flow (RELATIVE), and gives 0 outside [0, W - 1] x [0, H - 1]. LiteFlowNet's takes the points
    themselves (ABSOLUTE), and counts each pixel outside as 0. A net with a Grid layer is taken for LiteFlowNet, and
    any other with a Correlation for PWC-Net.
    """

    param: WarpParameter

    def value(self, image: Tensor, field: Tensor) -> Tensor:
        if not self.param.HasField("coordinates"):
            raise DefinitionError(
                "two forks have a Warp layer, and nothing tells which this is. Write warp_param { coordinates: "
                "RELATIVE } for PWC-Net's, which takes a flow, or ABSOLUTE for LiteFlowNet's, which takes points. "
                "Or set the environment variable CAFFELITE_FORK to pwc-net or to liteflownet."
            )
        if self.param.coordinates == WarpParameter.RELATIVE:
            x, y = _targets(image, field)
        else:
            x, y = (plane + 1 for plane in _planes(image, field))
            image = pad(image, 2, [1, 1], [length + 2 for length in image.shape[2:]])
        bottom, right = (constant(length - 1) for length in image.shape[2:])
        return _sampled(image, x, y, (x >= 0) * (x <= right) * (y >= 0) * (y <= bottom), 0)


class Grid(OpLayer, type="Grid", bottoms=1, tops=1):
    """Each pixel's own x and y, as (N, 2, H, W). LiteFlowNet adds a flow to them for its Warp."""

    labels = (0,)

    def value(self, like: Tensor) -> Tensor:
        batch, _, height, width = image_shape(like.shape)
        plane = batch, 1, height, width
        return concatenate([positions(plane, axis).broadcast(plane) for axis in (3, 2)], 1)


def _planes(image: Tensor, field: Tensor) -> tuple[Tensor, Tensor]:
    batch, _, height, width = image_shape(image.shape)
    if field.shape != (batch, 2, height, width):
        raise ShapeError(f"the second bottom must have an x and a y for each pixel: {(batch, 2, height, width)}")
    return field[:, 0], field[:, 1]


def _targets(image: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    """The x and the y to which the flow takes each pixel, both (N, H, W)."""
    dx, dy = _planes(image, flow)
    return positions(dx.shape, 2) + dx, positions(dy.shape, 1) + dy


def _sampled(image: Tensor, x: Tensor, y: Tensor, inside: Tensor, fill: float) -> Tensor:
    """The image at the points that are `inside`, and `fill` elsewhere. The last row and column repeat."""
    batch, channels, height, width = image.shape
    if batch * height * width > _MOST_PIXELS:
        raise ShapeError(f"at most {_MOST_PIXELS:,} pixels can be warped at once: use a smaller batch")
    pixels = image.transpose(0, 2, 3, 1).reshape(batch * height * width, channels)
    x, y = where(inside, x, 0), where(inside, y, 0)
    left, top = truncate(x), truncate(y)
    right, bottom = minimum(left + 1, constant(width - 1)), minimum(top + 1, constant(height - 1))

    def at(row: Tensor, column: Tensor) -> Tensor:
        number = (positions(x.shape, 0) * constant(height) + row) * constant(width) + column
        return gather(pixels, number.reshape(x.count))

    def mixed(a: Tensor, b: Tensor, share: Tensor) -> Tensor:
        return a + (b - a) * share.reshape(x.count, 1)

    upper, lower = (mixed(at(row, left), at(row, right), x - left) for row in (top, bottom))
    values = where(inside.reshape(x.count, 1), mixed(upper, lower, y - top), fill)
    return values.reshape(*x.shape, channels).transpose(0, 3, 1, 2)
