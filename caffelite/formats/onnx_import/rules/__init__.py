"""The layers for each operator. Importing this fills `builder.RULES`."""

from caffelite.formats.onnx_import.rules import (  # noqa: F401
    activations,
    arithmetic,
    linear,
    norms,
    pooling,
    reductions,
    resizing,
    shaping,
)
