"""Blobs, the ops that layers are written in, and what turns a graph of them into a fast pass."""

from caffelite.engine.backend import StepTime
from caffelite.engine.blob import Blob
from caffelite.engine.cpu import Workspace
from caffelite.engine.graph import Graph, Role, current_graph, with_gradient, without_gradient
from caffelite.engine.memory import Array
from caffelite.engine.passes import Action, Pass, Traced, schedule
from caffelite.ir.autodiff import gradients
from caffelite.ir.ops.assembly import concatenate, pad, slide
from caffelite.ir.ops.callbacks import callback
from caffelite.ir.ops.convolution import Convolution, TransposedConvolution, linear
from caffelite.ir.ops.leaves import constant, full, positions, uniform
from caffelite.ir.ops.named_axes import rearrange
from caffelite.ir.ops.normalization import ChannelNorm, Softmax
from caffelite.ir.ops.pointwise import (
    affine,
    equal,
    exp,
    fma,
    log,
    maximum,
    minimum,
    sigmoid,
    sign,
    sqrt,
    tanh,
    truncate,
    where,
)  # fmt: skip
from caffelite.ir.ops.pooling import Pool
from caffelite.ir.ops.rows import gather
from caffelite.ir.sizes import ceil_div, larger, smaller
from caffelite.ir.tensor import Operand, Shape, Tensor, canonical_axis
from caffelite.ir.window import Window

__all__ = [
    "Action", "Array", "Blob", "ChannelNorm", "Convolution", "Graph", "Operand", "Pass", "Pool", "Role", "Shape",
    "Softmax", "StepTime", "Tensor", "Traced", "TransposedConvolution", "Window", "Workspace", "affine",
    "callback", "canonical_axis", "ceil_div", "concatenate", "constant", "current_graph", "equal", "exp", "fma", "full",
    "gather", "gradients", "larger", "linear", "log", "maximum", "minimum", "pad", "positions", "rearrange", "schedule",
    "sigmoid", "sign", "slide", "smaller", "sqrt", "tanh", "truncate", "uniform", "where", "with_gradient",
    "without_gradient",
]  # fmt: skip
