"""Running an imported net against its model in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from caffelite.engine import Array
from caffelite.errors import CaffeError
from caffelite.extras import require
from caffelite.formats.onnx.check import MismatchError
from caffelite.formats.onnx_import.reading import first_line, true_inputs
from caffelite.net import Net
from caffelite.testing.comparison import WHOLE_NET, Tolerance, difference

_HALF_PRECISION = Tolerance(of_peak=1e-2)
"""For a model in float16, which the runtime rounds at every node and the net does not."""
_FLIPS = 0.01
"""The share of an output of indices or truth values that may differ, since a rounding can change such a choice."""


def compare(model: onnx.ModelProto, net: Net) -> float:
    """The largest difference of an output, as a share of its largest value."""
    feed, names = _noise(model, net), [port.name for port in model.graph.output]
    is_half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    is_half |= any(x.dtype == np.float16 for x in feed.values())
    tolerance = _HALF_PRECISION if is_half else WHOLE_NET
    expected, actual = _run(model, feed, names), net.forward(names, None, None, **feed)
    for name in names:
        if complaint := _complaint(actual[name], expected[name], tolerance):
            origin = _first_to_differ(model, net, feed, tolerance)
            raise MismatchError(f"the net disagrees with ONNX Runtime, from blob '{origin}' on: '{name}' {complaint}")
    return max((_share(actual[name], y) for name, y in expected.items() if y.dtype.kind == "f"), default=0)


def takes_any_batch(model: onnx.ModelProto, net: Net) -> bool:
    """Whether a batch twice as large gives the same results for its first half. It leaves the net at that size."""
    names = [port.name for port in model.graph.output]
    feed, others = _noise(model, net), _noise(model, net, seed=1)
    if not all(x.ndim for x in feed.values()):
        return False
    alone = {name: y.copy() for name, y in net.forward(names, None, None, **feed).items()}
    try:
        for name, x in feed.items():
            net.blobs[name].reshape(2 * len(x), *x.shape[1:])
        both = net.forward(names, None, None, **{name: np.concatenate([x, others[name]]) for name, x in feed.items()})
    except CaffeError:
        return False
    kinds = {port.name: _dtype(port) for port in model.graph.output}
    return all(
        y.ndim and not _complaint(both[name][: len(both[name]) // 2], y.astype(kinds[name]), _HALF_PRECISION)
        for name, y in alone.items()
        if name in kinds
    )


def _dtype(port: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type or onnx.TensorProto.FLOAT)


def _noise(model: onnx.ModelProto, net: Net, seed: int = 0) -> dict[str, Any]:
    """In [0, 1), where roots and logarithms are real. Bytes take any value, and other integers are valid indices."""
    rng, feed = np.random.default_rng(seed), {}
    for port in true_inputs(model):
        dtype = _dtype(port)
        noise = np.asarray(rng.random(net.blobs[port.name].shape, np.float32))
        feed[port.name] = np.asarray(
            noise if dtype.kind == "f" else noise * (256 if dtype == np.uint8 else 2) // 1, dtype
        )
    return feed


def _run(model: onnx.ModelProto, feed: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    runtime, outputs = require("onnxruntime", "onnx"), model.graph.output
    runtime.disable_telemetry_events()
    options, count = runtime.SessionOptions(), len(outputs)
    options.log_severity_level = 4  # failures come as exceptions
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL  # it runs once
    for name in set(names) - {port.name for port in outputs}:
        outputs.add(name=name)
    try:
        session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:  # its exceptions have no base of their own
        raise MismatchError(
            f"ONNX Runtime cannot run it: {first_line(error)}. -nocheck imports it unchecked"
        ) from error
    finally:
        del outputs[count:]


def _complaint(actual: Array, expected: Any, tolerance: Tolerance) -> str:
    if actual.shape != expected.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    if expected.dtype.kind != "f":
        share = np.mean(actual != expected)
        return f"differs in {share:.0%} of its elements" if share > _FLIPS else ""
    valid = ~np.isnan(expected)
    if valid.size and not valid.any():
        return "is all NaN in ONNX Runtime, so nothing can be compared"
    return difference(actual[valid], expected[valid].astype(np.float32), tolerance, infinities=True).complaint or ""


def _first_to_differ(model: onnx.ModelProto, net: Net, feed: Mapping[str, Any], tolerance: Tolerance) -> str:
    names = [name for node in model.graph.node for name in node.output if name in net.blobs]
    expected, actual = _run(model, feed, names), net.forward(names, None, None, **feed)
    return next((name for name in names if _complaint(actual[name], expected[name], tolerance)), names[-1])


def _share(actual: Array, expected: Any) -> float:
    finite = np.isfinite(expected)
    return float(abs(actual[finite] - expected[finite]).max(initial=0) / (abs(expected[finite]).max(initial=0) or 1))
