"""Quantise a model statically, as ONNX Runtime advises: `python -m harness.quantize_onnx MODEL INPUTS OUT`.

BatchNorm is folded first. The result is in QDQ form, with unsigned activations and signed weights by channel, which is
what VNNI takes. Softmax stays in float: steps of 1/256 would hide the error of all that comes before it.
"""

import sys

import numpy as np
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quant_pre_process, quantize_static
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry


class OneBatch(CalibrationDataReader):
    def __init__(self, path: str) -> None:
        self._batches = iter([dict(np.load(path))])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def main(model: str, inputs: str, out: str) -> None:
    onnxruntime.disable_telemetry_events()
    quant_pre_process(model, "folded.onnx", skip_symbolic_shape=True)
    quantize_static(
        "folded.onnx",
        out,
        OneBatch(inputs),
        QuantFormat.QDQ,
        op_types_to_quantize=sorted({*QDQRegistry, *QLinearOpsRegistry} - {"Softmax"}),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
