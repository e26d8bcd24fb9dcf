"""The ops that only this back end has: one for each kernel that computes in a way of its own."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar

from caffelite.ir.dtypes import FLOAT, DType
from caffelite.ir.ops.leaves import Noise, Ramp
from caffelite.ir.ops.pooling import Pool
from caffelite.ir.ops.rows import Gather, ScatterAdd
from caffelite.ir.records import record
from caffelite.ir.tensor import Op, Order, Shape, Tensor, channels_last, plain
from caffelite.ir.window import Window
from caffelite.jit import Launch
from caffelite.kernels import large_windows
from caffelite.kernels.counting import count_from
from caffelite.kernels.few_rows import few_row_product
from caffelite.kernels.filters import transform_filters
from caffelite.kernels.formula import Fusion
from caffelite.kernels.machine import Machine
from caffelite.kernels.neighbours import neighbour_sums
from caffelite.kernels.noise import uniform
from caffelite.kernels.patches import Filterings
from caffelite.kernels.product import product
from caffelite.kernels.region import Region
from caffelite.kernels.rows import gather, scatter_add
from caffelite.kernels.skipping import skipping_product
from caffelite.kernels.stencil import stencil, stencil_gradient
from caffelite.kernels.unpool import unpool
from caffelite.kernels.weight_gradient import weight_gradient
from caffelite.kernels.winograd import Problem, winograd


@record
class Copy(Op):
    """The input, dense in this order."""

    order: Order

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return self.order

    def result_dtype(self, *inputs: Tensor) -> DType:
        return inputs[0].dtype


class Kernel(Op):
    """Its result comes channels last, and passes through an epilogue."""

    learned_last = True
    works_in_place: ClassVar[bool] = False
    """Whether it heeds an epilogue that is `in_place`. Other kernels may finish some results twice."""

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return channels_last(len(shape))

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        """`out` has its axes in the order of `result_order`."""
        raise NotImplementedError

    def algorithm(self, *inputs: Tensor) -> str:
        """Its name in a plan or a profile."""
        raise NotImplementedError


def _by_pixel(x: Region) -> Region:
    return x.transposed(channels_last(len(x.shape)))


@record
class Product(Kernel):
    """a (*batch, *rows, *depth) times packed panels. It gives (first row axis, batch x columns, other rows)."""

    batch_rank: int
    depth_rank: int
    columns: int
    works_in_place: ClassVar[bool] = True

    def result_shape(self, *inputs: Tensor) -> Shape:
        shape = inputs[0].shape
        first, *others = shape[self.batch_rank : len(shape) - self.depth_rank]
        return first, prod(shape[: self.batch_rank]) * self.columns, *others

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        a, panels = inputs
        rows, batch = len(out.results[0].shape) - 1, a.shape[: self.batch_rank]
        axes = *range(rows, rows + len(batch)), *range(rows), rows + len(batch)
        out = out.each(lambda region: region.split(rows, (*batch, self.columns)).transposed(axes))
        return self.multiply(a, panels, out, machine)

    def multiply(self, a: Region, panels: Region, out: Fusion[Region], machine: Machine) -> Launch:
        return product(a, panels, out, self.batch_rank, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        _, panels = inputs
        return "product" if panels.dtype == FLOAT else f"{panels.dtype.name} product"

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        a, panels = inputs
        group = 1 if panels.dtype == FLOAT else panels.shape[-1]
        return y.count * prod(a.shape[-self.depth_rank :]) * group


@record
class SkippingProduct(Product):
    density: float
    works_in_place: ClassVar[bool] = False
    """The share of the rows' elements that are expected not to be zero."""

    def multiply(self, a: Region, panels: Region, out: Fusion[Region], machine: Machine) -> Launch:
        return skipping_product(a, panels, out, self.density, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "skipping product"


@record
class Winograd(Kernel):
    """Inputs: x, a pixel of zeros, the packed weights, and either their transform or the G to make it with."""

    problem: Problem
    pads: tuple[int, int]

    def result_shape(self, *inputs: Tensor) -> Shape:
        images, *space = self.problem.shape
        return images, self.problem.groups * self.problem.columns, *space

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        x, zeros, taps, transform = inputs
        return winograd(self.problem, _by_pixel(x), zeros, taps, transform, self.pads, out, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return f"winograd {self.problem.name}"

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        return y.count * self.problem.channels * self.problem.taps


@record
class Stencil(Kernel):
    """Inputs: x, the pixel that lies outside it, and for a weighted sum the weights as (y, x, turn, channel)."""

    kind: str
    windows: tuple[Window, Window]
    space: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        return *inputs[0].shape[:2], *self.space

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        x, outside, *weights = inputs
        taps = weights[0] if weights else None
        return stencil(self.kind, _by_pixel(x), outside, taps, self.windows, out, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        _, _, *weights = inputs
        if not weights:
            return f"{self.kind} pool"
        return "depthwise" if weights[0].shape[2] == 1 else "narrow groups"

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        return y.count * prod(inputs[2].shape[:3]) if len(inputs) > 2 else 0


@record
class LargePool(Kernel):
    """The maximum or the sum of each window."""

    pool: Pool

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.pool.result_shape(*inputs)

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        (x,) = inputs
        return large_windows.pool(self.pool.kind, _by_pixel(x), self.pool.windows, out, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return f"{self.pool.kind} pool"


@record
class Neighbours(Kernel):
    channels: int
    reach: int
    squared: bool

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        (x,) = inputs
        return neighbour_sums(_by_pixel(x), self.channels, self.reach, self.squared, out, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "channel sum"


@record
class FewRowProduct(Kernel):
    """A few rows (row, depth) times panels (panel, depth, width)."""

    rows: int
    columns: int

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.rows, self.columns

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        a, panels = inputs
        return few_row_product(self.rows, a, panels, out, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "few-row product"

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        return y.count * inputs[0].shape[1]


@record
class Indexed(Kernel):
    op: Gather | ScatterAdd

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.op.result_shape(*inputs)

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        x, indices = inputs
        return (gather if isinstance(self.op, Gather) else scatter_add)(x, indices, out, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "gather" if isinstance(self.op, Gather) else "scatter"


@record
class Counting(Kernel):
    ramp: Ramp

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.ramp.shape

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        return count_from(self.ramp.start, out, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "counting"


@record
class Drawing(Kernel):
    """Noise from a seed. Each number depends only on its position, so any order is as cheap as another."""

    noise: Noise
    order: Order

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.noise.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return self.order

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        positions = Region.dense(None, self.noise.shape, self.noise.numbering).transposed(self.order)
        return uniform(inputs[0], positions, out, machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "noise"


class WholeKernel(Kernel):
    """It returns to its results until it ends, and so has no epilogue."""


@record
class MaxUnpool(WholeKernel):
    """Inputs: the pooling's input, the pixel that lies outside it, and the gradient of its result."""

    windows: tuple[Window, Window]

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        x, dy = map(_by_pixel, inputs[::2])
        return unpool(x, inputs[1], dy, self.windows, out.results[0], machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "max unpool"


@record
class LargeMaxUnpool(WholeKernel):
    """Inputs: the pooling's input, and the gradient of its result."""

    windows: tuple[Window, ...]

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        x, dy = map(_by_pixel, inputs)
        return large_windows.max_unpool(x, dy, self.windows, out.results[0], machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "max unpool"


@record
class Filters(WholeKernel):
    """From taps (batch, panel, channel, y, x, width) to points (batch, panel, point, channel, width).

    The second input is the first filtering's G.
    """

    filterings: Filterings

    def result_shape(self, *inputs: Tensor) -> Shape:
        (down, across), (batches, panels, depth, *_, width) = self.filterings, inputs[0].shape
        return batches, panels, down.size * across.size, depth, width

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(len(shape))

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        (down, across), (taps, matrix) = self.filterings, inputs
        return transform_filters(self.filterings, taps, matrix, out.results[0].split(2, (down.size, across.size)))

    def algorithm(self, *inputs: Tensor) -> str:
        return "packing"


@record
class GradientSums(WholeKernel):
    """Parts of a weight gradient, to be added up. Inputs: x, dy and a pixel of zeros."""

    shape: Shape

    def result_shape(self, *inputs: Tensor) -> Shape:
        return self.shape

    def result_order(self, shape: Shape, *inputs: Tensor) -> Order:
        return plain(len(shape))


@record
class StencilSums(GradientSums):
    windows: tuple[Window, Window]

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        x, dy = map(_by_pixel, inputs[:2])
        return stencil_gradient(x, dy, inputs[2], self.windows, out.results[0], machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return "depthwise gradient"

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        return inputs[1].count * prod(self.shape[1:3])


@record
class WinogradSums(GradientSums):
    problem: Problem
    pads: tuple[int, int]

    def launch(self, inputs: Sequence[Region], out: Fusion[Region], machine: Machine) -> Launch:
        x, dy = map(_by_pixel, inputs[:2])
        return weight_gradient(self.problem, x, dy, inputs[2], self.pads, out.results[0], machine)

    def algorithm(self, *inputs: Tensor) -> str:
        return f"gradient {self.problem.name}"

    def multiply_adds(self, y: Tensor, *inputs: Tensor) -> int:
        return inputs[1].count * self.problem.channels * self.problem.taps
