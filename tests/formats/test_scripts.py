"""The scripts that hand caffelite's nets to other engines."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffelite import CaffeError

NET = """
input: "data" input_shape { dim: 7 dim: 3 dim: 8 dim: 8 }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" convolution_param { num_output: 4 kernel_size: 3 } }
layer { name: "norm" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "fc" type: "InnerProduct" bottom: "conv" top: "fc" inner_product_param { num_output: 5 } }
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a script on a small net, and gives its exit status."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    (tmp_path / "small.prototxt").write_text(NET)

    def run(name, flags, operands=None):
        operands = operands or [str(tmp_path / "small.prototxt")]
        arguments = [name, *operands, "--cache", str(tmp_path), *flags.split()]
        monkeypatch.setattr(sys, "argv", arguments)
        return importlib.import_module(name).main()

    return run


def spoil_onnx(folder):
    onnx = pytest.importorskip("onnx")
    (path,) = folder.rglob("*.onnx")
    model = onnx.load(path)
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = bytes(len(weights.raw_data))
    onnx.save(model, path)


def test_the_benchmark_times_a_rival_only_while_its_output_is_right(script, tmp_path, capsys):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    flags = "--engines onnxruntime --rounds 1 --seconds 0 --batch 2 --size 6 5"
    assert script("benchmark", flags) == 0
    assert "Geometric mean" in capsys.readouterr().out

    spoil_onnx(tmp_path)
    script("benchmark", flags)
    table, errors = capsys.readouterr()
    assert "| failed | - |" in table
    assert "ONNX Runtime failed: its output differs" in errors


def test_the_benchmark_imports_an_onnx_model_and_gives_rivals_the_original(script, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        gate (float[1, 3, 4, 4] x) => (float[1, 3, 4, 4] y) { s = Sigmoid(x)  y = Mul(x, s) }
    """)
    onnx.save(model, tmp_path / "gate.onnx")
    flags, operands = "--engines onnxruntime --rounds 1 --seconds 0", [str(tmp_path / "gate.onnx")]
    assert script("benchmark", flags, operands) == 0
    assert "Geometric mean" in capsys.readouterr().out
    assert [onnx.load(path) for path in tmp_path.rglob("net.onnx")] == [model]
    with pytest.raises(CaffeError, match="runs as it was exported"):
        script("benchmark", f"{flags} --batch 2", operands)


def test_xnnpack_gives_the_same_output_on_a_photo(script, tmp_path, capsys):
    pytest.importorskip("ai_edge_litert")
    Image.radial_gradient("L").save(tmp_path / "photo.png")
    assert script("benchmark", f"--engines xnnpack --rounds 1 --seconds 0 --photo {tmp_path / 'photo.png'}") == 0
    assert "Geometric mean" in capsys.readouterr().out


def test_a_photo_is_fed_in_bgr_less_its_mean(script, tmp_path):
    Image.new("RGB", (20, 10), (30, 20, 10)).save(tmp_path / "photo.png")
    flags = f"--engines caffelite --rounds 1 --seconds 0 --photo {tmp_path / 'photo.png'} --mean 1 2 3 --scale 2"
    assert script("benchmark", flags) == 0
    (inputs,) = tmp_path.rglob("inputs.npz")
    np.testing.assert_allclose(np.load(inputs)["data"][0, :, 4, 4], [18, 36, 54], rtol=1e-5)


def test_a_stream_of_sizes_times_a_rival_only_while_its_output_is_right(script, tmp_path, capsys):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    operands = ["stream", f"{tmp_path / 'small.prototxt'}:1-3x8x8"]
    assert script("benchmark_sizes", "--quick", operands) == 0
    assert "| small, 1-3x8x8 |" in capsys.readouterr().out

    spoil_onnx(tmp_path)
    assert script("benchmark_sizes", "--quick", operands) == 1
    assert "ONNX Runtime failed: its output differs" in capsys.readouterr().err


@pytest.mark.skipif(not os.environ.get("CAFFELITE_BVLC"), reason="CAFFELITE_BVLC does not name a BVLC Caffe")
def test_the_comparison_fails_when_a_blob_is_off(script, monkeypatch, capsys):
    assert script("compare_with_bvlc", "--batch 2") == 0
    monkeypatch.setattr("caffelite.layers.normalization.batch_norm.sqrt", lambda x: 1.01 * x**0.5)
    assert script("compare_with_bvlc", "--batch 2") == 1
    assert "FAILED small, batch 2" in capsys.readouterr().out
