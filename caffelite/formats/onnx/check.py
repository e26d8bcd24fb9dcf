"""Running an exported model in ONNX Runtime against the net."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from caffelite.engine import Array, Shape, Tensor
from caffelite.errors import CaffeError
from caffelite.extras import require
from caffelite.formats.onnx.axes import other_shapes
from caffelite.formats.onnx.model import Model
from caffelite.formats.onnx.quantization import rounding_of
from caffelite.net import Net
from caffelite.testing.comparison import WHOLE_NET, Tolerance, assert_close

_BEHIND_INTEGERS = Tolerance(of_peak=1 / 127)
"""A float that comes of an integer product may be off by what would be a step, had it been rounded."""


class MismatchError(CaffeError):
    """ONNX Runtime does not give the net's results."""


def compare(model: Model, original: Net) -> list[tuple[dict[str, Shape], float]]:
    """The input shapes of each run, and its largest difference as a share of the blob's largest value."""
    values = {name: blob.peek() for name, blob in original.wiring.fed.items()}
    trace, session, runs = model.trace, _session(model), []
    for shapes in [trace.shapes, other_shapes(trace)] if trace.symbols else [trace.shapes]:
        net = deepcopy(original)
        for name, blob in net.wiring.fed.items():
            blob.reshape(shapes[name])
            blob.assign(_sample(values[name], shapes[name]))
        try:
            runs.append((shapes, _run(model, session, net)))
        except AssertionError as error:
            raise MismatchError(f"ONNX Runtime disagrees with caffelite on inputs {shapes}: {error}") from error
    return runs


def _sample(present: Array, shape: Shape) -> Array:
    """What the input holds, repeated to fill the shape. If it holds nothing, noise that is also valid as indices."""
    if not present.any():
        return np.asarray(np.random.default_rng(0).random(shape, np.float32))
    return np.asarray(present[np.ix_(*(np.arange(new) % old for new, old in zip(shape, present.shape, strict=True)))])


def _session(model: Model) -> Any:
    runtime, outputs = require("onnxruntime", "onnx"), model.proto.graph.output
    runtime.disable_telemetry_events()
    options, count = runtime.SessionOptions(), len(outputs)
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums saturate on a CPU without VNNI
    options.log_severity_level = 4  # failures come as exceptions
    for name in {name for names in model.handovers.values() for name in names.values()} - {y.name for y in outputs}:
        outputs.add(name=name)
    try:
        return runtime.InferenceSession(model.proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no base of their own
        raise MismatchError(f"ONNX Runtime cannot load the model: {error}") from error
    finally:
        del outputs[count:]


def _run(model: Model, session: Any, net: Net) -> float:
    """A rounding can change what a layer such as ArgMax picks. So once its bottoms agree, it gets the runtime's.

    The same goes for every layer that reads integers, since one that is off by a step soon changes many others.
    """
    feed = {name: blob.peek() for name, blob in net.wiring.fed.items()}
    try:
        results = dict(zip([y.name for y in session.get_outputs()], session.run(None, feed), strict=True))
    except Exception as error:
        raise AssertionError(error) from error

    sites, differences, first = net.wiring.sites, [0.0], 0
    traced = list(model.trace.bottoms.values())
    for number, site in enumerate(sites):
        if site.is_source or number in model.handovers:
            if first < number:
                net.runner.forward(first, number - 1)
            first = number + site.is_source
        for bottom, name in model.handovers.get(number, {}).items():
            tolerance = _tolerance(model, traced[number][bottom])
            differences.append(_difference(results[name], site.bottom[bottom].peek(), name, tolerance))
            site.bottom[bottom].assign(results[name].reshape(site.bottom[bottom].shape))
    if first < len(sites):
        net.runner.forward(first, None)
    for port, (name, y) in zip(model.proto.graph.output, model.trace.outputs.items(), strict=True):
        differences.append(_difference(results[port.name], net.blobs[name].peek(), name, _tolerance(model, y)))
    return max(differences)


def _tolerance(model: Model, x: Tensor) -> Tolerance:
    """QDQ's biases are integers, where the engine's are floats. That can tip a rounding by one step."""
    if not model.rounded:
        return WHOLE_NET
    return replace(WHOLE_NET, absolute=rounding.step) if (rounding := rounding_of(x)) else _BEHIND_INTEGERS


def _difference(actual: Array, expected: Array, name: str, tolerance: Tolerance) -> float:
    if actual.shape == (1, *expected.shape):  # Region drops the axis of a single image, but a model's rank is fixed
        actual = actual[0]
    assert_close(actual, expected, tolerance, f"'{name}'", infinities=True)
    finite = np.isfinite(expected)
    return float(abs(actual[finite] - expected[finite]).max(initial=0) / (abs(expected[finite]).max(initial=0) or 1))
