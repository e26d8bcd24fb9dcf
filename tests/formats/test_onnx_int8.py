"""An int8 net exports in QDQ form, which gives its results and which runtimes turn into integer kernels."""

from collections import Counter

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.formats import export_onnx
from caffelite.net.calibration import calibrate
from caffelite.net.scales_file import beside, read_scales, write_scales
from tests.formats.test_onnx import NORMALIZE, SHAPE, build, conv, fc, inputs, layer, onnx, onnxruntime, pool, ssd

X = np.random.default_rng(1).normal(size=SHAPE).astype(np.float32)
LEAKY = layer("ReLU", "relu_param { negative_slope: 0.1 }")


def product(kind, fields, bottom="y", top="z"):
    return layer(kind, f"convolution_param {{ {fields} }}", bottom, top)


POINTWISE = product("Convolution", "num_output: 6 kernel_size: 1")
CLASSIFIER = [
    conv(),
    *NORMALIZE,
    layer("ReLU"),
    layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", top="pooled"),
    layer("InnerProduct", "inner_product_param { num_output: 5 }", "pooled", "scores"),
]
RESIDUAL = [conv(), LEAKY, POINTWISE, layer("Eltwise", "", "y z", "sum"), layer("ReLU", "", "sum", "sum")]
NETS = {
    "classifier": CLASSIFIER,
    "residual": RESIDUAL,
    "no bias": [conv("kernel_size: 3 group: 2 bias_term: false")],
    "padded pointwise": [conv("kernel_size: 1 pad: 1")],
    "transposed weights": [fc("transpose: true"), *NORMALIZE],
    "inner axis": [fc("axis: 2")],
    "average": [pool("pool: AVE kernel_size: 3 stride: 2 pad: 1"), POINTWISE],
    "joined": [conv(), POINTWISE, layer("Concat", "", "y z", "both")],
    "softmax": [conv(), layer("Softmax", top="chances")],
    "upsample": [layer("Upsample", "upsample_param { scale: 2 }", "x"), POINTWISE],
    "float layer": [conv(), layer("MVN", top="m"), product("Convolution", "num_output: 2 kernel_size: 1", "m")],
    **{
        f"deconvolution in {group}": [conv(), product("Deconvolution", f"num_output: 6 kernel_size: 1 group: {group}")]
        for group in (1, 2, 6)
    },
}


def in_int8(net, folder, **options):
    net.save(weights := folder / "net.caffemodel")
    scales = calibrate(net.wiring.definition, weights, [{"x": X}], **options)
    return caffelite.Net(net.wiring.definition, caffelite.TEST, weights=weights, precision="int8", scales=scales)


def run_in_onnxruntime(net, folder):
    """The output, and the operators that are left once ONNX Runtime has fused what it can."""
    export_onnx(net, path := folder / "net.onnx")
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    (y,) = onnxruntime.InferenceSession(path, options).run(None, {"x": X})
    return y, Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


def assert_same_roundings(y, net, exact):
    """y is much nearer to the int8 net's result than that is to the exact one."""
    (ours,), (truth,) = net.forward(x=X).values(), exact.forward(x=X).values()
    assert np.linalg.norm(y - ours) < np.linalg.norm(ours - truth) / 3


@pytest.mark.parametrize("options", [{}, {"powers_of_two": True}], ids=["any steps", "powers of two"])
@pytest.mark.parametrize("name", NETS)
def test_onnxruntime_rounds_as_the_net_does(tmp_path, name, options):
    net = in_int8(exact := build(*NETS[name]), tmp_path, **options)
    assert_same_roundings(run_in_onnxruntime(net, tmp_path)[0], net, exact)


def test_onnxruntime_fuses_a_classifier_into_integer_kernels(tmp_path):
    _, operators = run_in_onnxruntime(in_int8(build(*CLASSIFIER), tmp_path), tmp_path)
    assert (operators["QLinearConv"], operators["QGemm"]) == (1, 1)


def test_onnxruntime_fuses_a_residual_block_whose_products_are_rounded(tmp_path):
    net = in_int8(exact := build(*RESIDUAL), tmp_path, round_products=True)
    y, operators = run_in_onnxruntime(net, tmp_path)
    assert_same_roundings(y, net, exact)
    assert (operators["QLinearConv"], operators["QLinearLeakyRelu"], operators["QLinearAdd"]) == (2, 1, 1)


def test_openvino_multiplies_integers(tmp_path):
    openvino = pytest.importorskip("openvino")
    net = in_int8(exact := build(*RESIDUAL), tmp_path)
    export_onnx(net, tmp_path / "net.onnx", dynamic=False)
    model = openvino.Core().compile_model(tmp_path / "net.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    facts = [node.get_rt_info() for node in model.get_runtime_model().get_ops()]
    types = [fact["runtimePrecision"].astype(str) for fact in facts if fact["layerType"].astype(str) == "Convolution"]
    assert types == ["u8", "u8"]
    assert_same_roundings(model({"x": X})[0], net, exact)


def test_a_layer_in_float_keeps_its_weights(tmp_path):
    exact = build(conv(), POINTWISE, product("Convolution", "num_output: 2 kernel_size: 1", "z", "out"))
    net = in_int8(exact, tmp_path, in_float=["Convolution_z"])
    y, operators = run_in_onnxruntime(net, tmp_path)
    assert_same_roundings(y, net, exact)
    assert operators["QLinearConv"] == 2


def test_a_channel_that_is_nothing_but_its_bias_keeps_it(tmp_path):
    exact = build(conv(), *NORMALIZE)
    exact.params["Scale_y"][0].data[:2] = 0, 1e-12
    net = in_int8(exact, tmp_path)
    assert_same_roundings(run_in_onnxruntime(net, tmp_path)[0], net, exact)


@pytest.mark.parametrize(
    "layers",
    [ssd("keep_top_k: 9"), [conv(), product("Deconvolution", "num_output: 6 kernel_size: 4 stride: 2")]],
    ids=["detector", "strided deconvolution"],
)
def test_all_axes_stay_dynamic(tmp_path, layers):
    export = export_onnx(in_int8(build(*layers), tmp_path), tmp_path / "net.onnx")
    assert (export.static, len(export.checks)) == ({}, 2)


def test_the_check_notices_a_wrong_rounding(tmp_path, monkeypatch):
    from caffelite.formats.onnx import quantization

    right = quantization._dequantized
    monkeypatch.setattr(quantization, "_dequantized", lambda dtype, x, steps: right(dtype, x, steps * 1.05))
    with pytest.raises(caffelite.errors.CaffeError, match="disagrees"):
        export_onnx(in_int8(build(conv()), tmp_path), tmp_path / "net.onnx")


def test_the_command_takes_the_scales_from_beside_the_weights(tmp_path, capsys):
    net, model, weights = build(*CLASSIFIER), tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    model.write_text("\n".join([*inputs(x=SHAPE), *CLASSIFIER]))
    scales = in_int8(net, tmp_path, round_products=True).scales
    command = ["export", "-model", str(model), "-weights", str(weights), "-precision", "int8"]
    assert main([*command, str(tmp_path / "net.onnx")]) == 1
    assert "caffelite quantize" in capsys.readouterr().err
    write_scales(beside(weights), scales)
    assert read_scales(beside(weights)).round_products
    assert main([*command, str(beside(weights))]) == 1
    assert main([*command, str(tmp_path / "net.onnx")]) == 0
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "net.onnx").graph.node}
