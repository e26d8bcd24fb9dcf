"""Quantise a model statically, as ONNX Runtime advises: `python -m harness.quantize_onnx MODEL INPUTS OUT`.

BatchNorm is folded first. The result is in QDQ form, with unsigned activations and signed weights by channel, which is
what VNNI takes. Softmax stays in float: steps of 1/256 would hide the error of all that comes before it.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import (
    CalibrationDataReader,
    CalibrationMethod,
    QuantFormat,
    QuantType,
    quant_pre_process,
    quantize_static,
)
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry


class Batches(CalibrationDataReader):
    def __init__(self, batches: Iterable[dict[str, np.ndarray]]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def quantize(model: Path, batches: Iterable[dict[str, np.ndarray]], out: Path, method: str = "MinMax") -> None:
    """`method` is MinMax, Entropy or Percentile."""
    onnxruntime.disable_telemetry_events()
    folded = out.with_name("folded.onnx")
    quant_pre_process(model, folded, skip_symbolic_shape=True)
    quantize_static(
        folded,
        out,
        Batches(batches),
        QuantFormat.QDQ,
        op_types_to_quantize=sorted({*QDQRegistry, *QLinearOpsRegistry} - {"Softmax"}),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        calibrate_method=CalibrationMethod[method],
    )


def main(model: str, inputs: str, out: str) -> None:
    quantize(Path(model), [dict(np.load(inputs))], Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
