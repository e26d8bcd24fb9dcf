"""Each engine at its best in one precision, by default true float32, as a function from NumPy arrays to NumPy arrays.

A loader takes the model's folder, the names of its outputs and a number of threads. It imports its own engine.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]

PROTOTXT, WEIGHTS, INPUTS = "net.prototxt", "net.caffemodel", "inputs.npz"
ONNX, NCNN, MNN, TFLITE = "net.onnx", "net.ncnn.param", "net.mnn", "net.tflite"
ONNX_DYNAMIC = "net.dynamic.onnx"
SCALES, ONNX_INT8 = "net.scales.toml", "net.int8.onnx"
PYCAFFE = {"caffelite": "caffelite", "bvlc": "caffe"}
"""The engines that have pycaffe's interface, and the module of each."""


def pycaffe(engine: str, **options: str) -> Callable[[Path, list[str], int], Run]:
    """Both caffelite and BVLC Caffe take their number of threads from the environment."""

    def load(folder: Path, outputs: list[str], threads: int) -> Run:
        caffe = __import__(PYCAFFE[engine])
        net = caffe.Net(str(folder / PROTOTXT), caffe.TEST, weights=str(folder / WEIGHTS), **options)

        def run(inputs):
            results = net.forward(**inputs)
            return [results[name] for name in outputs]

        return run

    return load


def onnxruntime(folder: Path, outputs: list[str], threads: int, file: str = ONNX) -> Run:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(folder / file, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(outputs, inputs)


def openvino(folder: Path, outputs: list[str], threads: int, file: str = ONNX, floats: str = "f32") -> Run:
    import openvino as ov

    settings = {"INFERENCE_PRECISION_HINT": floats, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    model = ov.Core().compile_model(folder / file, "CPU", settings)
    request, ports = model.create_infer_request(), [model.output(name) for name in outputs]

    def run(inputs):
        results = request.infer(inputs, share_inputs=True)
        return [results[port] for port in ports]

    return run


def ncnn(folder: Path, outputs: list[str], threads: int) -> Run:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in "vulkan_compute", "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage":
        setattr(net.opt, f"use_{option}", False)
    if net.load_param(str(folder / NCNN)) or net.load_model(str((folder / NCNN).with_suffix(".bin"))):
        raise RuntimeError("ncnn cannot load the converted model")

    def run_one(samples):
        with net.create_extractor() as extractor:
            for number, sample in enumerate(samples):
                extractor.input(f"in{number}", ncnn.Mat(sample))
            return [np.array(extractor.extract(f"out{number}")[1]) for number in range(len(outputs))]

    # ncnn's users run a batch one sample at a time.
    return lambda inputs: [np.stack(rows) for rows in zip(*map(run_one, zip(*inputs.values())))]  # noqa: B905


def mnn(folder: Path, outputs: list[str], threads: int) -> Run:
    import MNN as library

    interpreter = library.Interpreter(str(folder / MNN))
    session = interpreter.createSession({"backend": "CPU", "precision": "high", "numThread": threads})
    results = [interpreter.getSessionOutput(session, name) for name in outputs]
    floats, nchw = library.Halide_Type_Float, library.Tensor_DimensionType_Caffe
    hosts = [library.Tensor(y.getShape(), floats, np.zeros(y.getShape(), np.float32), nchw) for y in results]

    def run(inputs):
        for name, x in inputs.items():
            interpreter.getSessionInput(session, name).copyFrom(library.Tensor(x.shape, floats, x, nchw))
        interpreter.runSession(session)
        for result, host in zip(results, hosts):  # noqa: B905
            result.copyToHostTensor(host)
        return [host.getNumpyData() for host in hosts]

    return run


def xnnpack(folder: Path, outputs: list[str], threads: int) -> Run:
    """It is LiteRT's default delegate."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(folder / TFLITE), num_threads=threads)
    interpreter.allocate_tensors()
    sources = [tensor["index"] for tensor in interpreter.get_input_details()]
    results = [tensor["index"] for tensor in interpreter.get_output_details()]

    def run(inputs):
        for source, x in zip(sources, inputs.values()):  # noqa: B905
            interpreter.set_tensor(source, x)
        interpreter.invoke()
        return [interpreter.get_tensor(result) for result in results]

    return run


def opencv(folder: Path, outputs: list[str], threads: int) -> Run:
    import cv2

    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromCaffe(str(folder / PROTOTXT), str(folder / WEIGHTS))
    layers = net.getUnconnectedOutLayersNames()  # it knows layers' names and not blobs', but keeps their order

    def run(inputs):
        for name, x in inputs.items():
            net.setInput(x, name)
        return net.forward(layers)

    return run


class Engine(NamedTuple):
    title: str
    modules: tuple[str, ...]
    """What must be installed."""
    model: str
    """The file that it runs."""
    load: Callable[[Path, list[str], int], Run]
    channel_axis: int = 1
    """Where its inputs and outputs have their channels. They are moved off the clock."""


ENGINES = {
    "caffelite": Engine("caffelite", ("caffelite",), WEIGHTS, pycaffe("caffelite")),
    "onnxruntime": Engine("ONNX Runtime", ("onnx", "onnxruntime"), ONNX, onnxruntime),
    "openvino": Engine("OpenVINO", ("onnx", "openvino"), ONNX, openvino),
    "ncnn": Engine("ncnn", ("onnx", "ncnn", "pnnx"), NCNN, ncnn),
    "mnn": Engine("MNN", ("onnx", "MNN"), MNN, mnn),
    "xnnpack": Engine("XNNPACK", ("ai_edge_litert",), TFLITE, xnnpack, channel_axis=-1),
    "opencv": Engine("OpenCV", ("cv2",), WEIGHTS, opencv),
    "bvlc": Engine("BVLC Caffe", (), WEIGHTS, pycaffe("bvlc")),
}

LINEUPS = {
    "f32": ENGINES,
    "bf16": {
        "caffelite": ENGINES["caffelite"]._replace(load=pycaffe("caffelite", precision="bf16")),
        "openvino": ENGINES["openvino"]._replace(load=partial(openvino, floats="bf16")),
    },
    "int8": {
        "caffelite": ENGINES["caffelite"]._replace(model=SCALES, load=pycaffe("caffelite", precision="int8")),
        "onnxruntime": ENGINES["onnxruntime"]._replace(model=ONNX_INT8, load=partial(onnxruntime, file=ONNX_INT8)),
        "openvino": ENGINES["openvino"]._replace(model=ONNX_INT8, load=partial(openvino, file=ONNX_INT8)),
    },
}
"""The engines that have each precision."""
