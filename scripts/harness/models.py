"""A net at one input shape, in the files that each engine reads. They are made on demand and kept between runs."""

import argparse
import getpass
import hashlib
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import caffelite
from caffelite import formats, io
from caffelite.cli.flags import positive
from caffelite.errors import DefinitionError
from caffelite.files import read_bytes, replacing
from caffelite.net.calibration import calibrate
from caffelite.net.scales_file import write_scales
from caffelite.proto import read_net, write_text
from caffelite.proto.caffe_pb2 import NetParameter
from harness import processes, weights
from harness.engines import INPUTS, MNN, NCNN, ONNX, ONNX_DYNAMIC, ONNX_INT8, PROTOTXT, SCALES, TFLITE, WEIGHTS

CACHE = Path(tempfile.gettempdir(), f"caffelite-models-{getpass.getuser()}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `Model` reads."""
    parser.add_argument("nets", nargs="+", type=Path, metavar="PROTOTXT")
    parser.add_argument("--weights", type=Path, help="a caffemodel (default: the one beside each net, or random ones)")
    parser.add_argument("--size", type=positive, nargs=2, metavar=("H", "W"), help="the input's (default: the net's)")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where converted models stay (default: %(default)s)")


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected value. It is infinite for a NaN or another shape."""
    if actual.shape != expected.shape:
        return np.inf
    error = float(np.abs(actual - expected).max(initial=0)) / (float(np.abs(expected).max(initial=0)) or 1)
    return np.inf if np.isnan(error) else error


def check(results: Path, expected: list[np.ndarray], tolerance: float) -> float:
    """Engines differ in the order of the outputs and in their axes of length 1, so neither counts."""
    with np.load(results) as saved:
        actual = [value.squeeze() for value in saved.values()]
    error = max(min(relative_error(value, wanted.squeeze()) for value in actual) for wanted in expected)
    if error > tolerance:
        raise processes.EngineError(f"its output differs from caffelite's by {error:.1e} of the largest value")
    return error


class Model:
    def __init__(self, prototxt: Path, batch: int, options: argparse.Namespace) -> None:
        self._prototxt, self._batch, self._options = prototxt, batch, options
        beside = prototxt.with_suffix(".caffemodel")
        self._trained = options.weights or (beside if beside.exists() else None)

        # Another net, other weights or another exporter give another folder.
        sources = [prototxt, self._trained or Path(weights.__file__)]
        home = options.cache.absolute() / f"{prototxt.stem}-{_digest(sources, options.size)}"
        self._weights = home / WEIGHTS
        exporters = [*_format_sources(), Path(__file__).with_name("tflite.py")]
        self.folder = home / f"batch{batch}-{_digest(exporters)}"
        definition = self._definition(batch)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / PROTOTXT, definition)
        self.net = caffelite.Net(definition, caffelite.TEST, weights=self.file(WEIGHTS))
        if not self.net.outputs:
            raise DefinitionError(f"{prototxt} has no output to compute: remove its Silence layers")
        self.feed(weights.random_inputs(self.net))

    def feed(self, inputs: dict[str, np.ndarray]) -> None:
        self.inputs = inputs
        with replacing(self.folder / INPUTS) as draft, draft.open("wb") as file:
            np.savez(file, **inputs)

    def feed_photo(self, photo: Path, mean: list[float], scale: float) -> None:
        """Stretch it over every image of each input, in BGR or gray, as (pixel - mean) * scale."""
        for name, x in self.inputs.items():
            if x.ndim != 4 or x.shape[1] not in (1, 3):
                raise DefinitionError(f"{self._prototxt} cannot take a photo: its input '{name}' has shape {x.shape}")
            color = x.shape[1] == 3
            pixels = 255 * io.resize_image(io.load_image(photo, color), x.shape[2:])[..., ::-1]
            x[...] = np.moveaxis(pixels - (mean if color else np.mean(mean)), -1, 0) * scale
        self.feed(self.inputs)

    def file(self, name: str) -> Path:
        path = self.folder / name
        makers = {WEIGHTS: self._link_weights, ONNX: self._export, NCNN: self._to_ncnn, MNN: self._to_mnn}
        makers |= {ONNX_DYNAMIC: self._export, SCALES: self._calibrate, ONNX_INT8: self._quantize_onnx}
        makers |= {TFLITE: self._to_tflite}
        if name == SCALES or not path.exists():  # scales take no longer than a pass
            makers[name](path)
        return path

    def _definition(self, batch: int) -> NetParameter:
        net = read_net(self._prototxt).param
        shapes = [shape.dim for layer in net.layer if layer.type == "Input" for shape in layer.input_param.shape]
        if not shapes or not all(shapes):
            raise DefinitionError(f"{self._prototxt} has no input with a shape: use the net's deploy prototxt")
        for dims in shapes:
            dims[0] = batch
            if self._options.size and len(dims) == 4:
                dims[2:] = self._options.size
        return net

    def _link_weights(self, path: Path) -> None:
        if not self._weights.exists():
            net = caffelite.Net(self._definition(1), caffelite.TEST, weights=self._trained)
            if not self._trained:
                weights.randomize(net)
            net.save(self._weights)
        path.hardlink_to(self._weights)

    def _export(self, path: Path) -> None:
        dynamic = path.name == ONNX_DYNAMIC
        formats.export_onnx(self.net, path, dynamic=dynamic, check=False)  # the benchmark checks each engine

    def _calibrate(self, path: Path) -> None:
        write_scales(path, calibrate(self.folder / PROTOTXT, self.file(WEIGHTS), [self.inputs]))

    def _quantize_onnx(self, path: Path) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            arguments = self.file(ONNX), self.folder / INPUTS, path.name
            processes.run(sys.executable, "-m", "harness.quantize_onnx", *arguments, folder=Path(scratch))
            _collect(Path(scratch), path)

    def _to_ncnn(self, path: Path) -> None:
        single = self if self._batch == 1 else Model(self._prototxt, 1, self._options)
        pnnx = Path(find_spec("pnnx").origin).with_name("pnnx")
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:  # pnnx writes many files beside its input
            Path(scratch, ONNX).hardlink_to(single.file(ONNX))
            processes.run(pnnx, ONNX, "fp16=0", folder=Path(scratch))
            _collect(Path(scratch), path.with_suffix(".bin"), path)

    def _to_tflite(self, path: Path) -> None:
        from harness import tflite

        tflite.export(self.net, path)

    def _to_mnn(self, path: Path) -> None:
        convert = "import sys, _tools; _tools.mnnconvert(sys.argv)"  # the mnnconvert command would report its use
        flags = "-f", "ONNX", "--modelFile", self.file(ONNX), "--MNNModel", MNN
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            processes.run(sys.executable, "-c", convert, *flags, folder=Path(scratch))
            _collect(Path(scratch), path)


class ImportedModel(Model):
    """An ONNX model at its own input shape. Engines that read ONNX get it as it is, and the others get its import."""

    def __init__(self, source: Path, options: argparse.Namespace) -> None:
        from caffelite.formats.onnx_import.reading import read_model

        if options.batch != 1 or options.size or options.weights:
            raise DefinitionError(f"{source} runs as it was exported: --batch, --size and --weights are for prototxts")
        self._onnx, data_files = read_model(source)
        folder = options.cache.absolute() / f"imported-{_digest([source, *sorted(data_files), *_format_sources()])}"
        prototxt = folder / f"{source.stem}.prototxt"
        if not prototxt.exists():
            folder.mkdir(parents=True, exist_ok=True)
            formats.import_onnx(source, prototxt, prototxt.with_suffix(".caffemodel"), check=False)
        super().__init__(prototxt, 1, options)

    def _export(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_bytes(self._onnx.SerializeToString())


def _format_sources() -> list[Path]:
    return sorted(Path(formats.__file__).parent.rglob("*.py"))


def _collect(scratch: Path, *paths: Path) -> None:
    for path in paths:
        if not (scratch / path.name).exists():
            raise processes.EngineError(f"its converter wrote no {path.name}")
        (scratch / path.name).replace(path)


def _digest(files: list[Path], *settings: object) -> str:
    return hashlib.sha256(b"".join([repr(settings).encode(), *map(read_bytes, files)])).hexdigest()[:12]
