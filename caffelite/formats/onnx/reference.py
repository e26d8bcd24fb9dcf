"""An ONNX model in ONNX Runtime, for `compare` to check a net against."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from caffelite.errors import DataError, FormatError
from caffelite.extras import require
from caffelite.files import StrPath
from caffelite.formats.onnx_import.reading import first_line, read_model
from caffelite.testing.matching import Recording, successors_in


class OnnxReference:
    def __init__(self, path: StrPath) -> None:
        self._path = path
        self._model, _ = read_model(path)
        graph = self._model.graph
        constants = {"", *(tensor.name for tensor in graph.initializer)}
        self._ports = {port.name: port for port in graph.input if port.name not in constants}
        self.inputs: Sequence[str] = list(self._ports)
        self._outputs = [port.name for port in graph.output]
        self._steps: list[tuple[list[str], list[str]]] = []
        for node in graph.node:
            if reads := [name for name in node.input if name not in constants]:
                self._steps.append((reads, list(filter(None, node.output))))
            else:
                constants.update(node.output)
        if not self._steps:
            raise FormatError(f"{path} is not an ONNX model that computes anything from an input")

    def record(self, inputs: Mapping[str, ArrayLike], names: Collection[str]) -> Recording:
        """Run it, and keep its outputs, the tensors of these names and their successors."""
        successors, wanted = successors_in(self._steps), {*names, *self._outputs}
        kept = []
        for name in (name for _, writes in self._steps for name in writes):
            if name in wanted:
                kept.append(name)
                wanted.add(successors.get(name, name))
        session = self._session(kept)
        try:
            results = session.run(kept, {name: self._typed(name, values) for name, values in inputs.items()})
        except Exception as error:  # its exceptions have no base of their own
            raise DataError(f"ONNX Runtime cannot run {self._path} on the net's inputs: {first_line(error)}") from error
        arrays = {name: array for name, array in zip(kept, results, strict=True) if isinstance(array, np.ndarray)}
        return Recording(arrays, [name for name in self._outputs if name in arrays], successors)

    def _typed(self, name: str, values: ArrayLike) -> ArrayLike:
        element = self._ports[name].type.tensor_type.elem_type
        return np.asarray(values, helper.tensor_dtype_to_np_dtype(element))

    def _session(self, names: list[str]) -> Any:
        runtime, outputs = require("onnxruntime", "onnx"), self._model.graph.output
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # failures come as exceptions
        for name in {*names} - {port.name for port in outputs}:
            outputs.add(name=name)
        try:
            return runtime.InferenceSession(self._model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise FormatError(f"ONNX Runtime cannot load {self._path}: {first_line(error)}") from error
