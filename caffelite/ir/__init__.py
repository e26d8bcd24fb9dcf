"""The graph that layers are written in and back ends read: sizes, tensors, ops and their gradients."""

from caffelite.ir.ops import assembly, pointwise, reductions, views  # noqa: F401  (they give Tensor its methods)
