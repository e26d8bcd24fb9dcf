"""The scripts that hand caffelite's nets to other engines."""

import importlib
import os
import sys
from pathlib import Path

import pytest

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

    def run(name, flags):
        arguments = [name, str(tmp_path / "small.prototxt"), "--cache", str(tmp_path), *flags.split()]
        monkeypatch.setattr(sys, "argv", arguments)
        return importlib.import_module(name).main()

    return run


def test_the_benchmark_times_a_rival_only_while_its_output_is_right(script, tmp_path, capsys):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    flags = "--engines onnxruntime --rounds 1 --seconds 0 --batch 2 --size 6 5"
    assert script("benchmark", flags) == 0
    assert "Geometric mean" in capsys.readouterr().out

    (path,) = tmp_path.rglob("*.onnx")
    model = onnx.load(path)
    model.graph.initializer[0].raw_data = bytes(len(model.graph.initializer[0].raw_data))
    onnx.save(model, path)
    script("benchmark", flags)
    table, errors = capsys.readouterr()
    assert "| failed | - |" in table
    assert "ONNX Runtime failed: its output differs" in errors


@pytest.mark.skipif(not os.environ.get("CAFFELITE_BVLC"), reason="CAFFELITE_BVLC does not name a BVLC Caffe")
def test_the_comparison_fails_when_a_blob_is_off(script, monkeypatch, capsys):
    assert script("compare_with_bvlc", "--batch 2") == 0
    monkeypatch.setattr("caffelite.layers.normalization.batch_norm.sqrt", lambda x: 1.01 * x**0.5)
    assert script("compare_with_bvlc", "--batch 2") == 1
    assert "FAILED small, batch 2" in capsys.readouterr().out
