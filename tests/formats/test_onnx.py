import itertools

import numpy as np
import pytest

import caffelite
from caffelite import engine
from caffelite.engine import Window
from caffelite.engine.ops.views import embed
from caffelite.errors import DefinitionError, FileError
from caffelite.formats import export_onnx
from caffelite.layers import Layer, OpLayer

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

SHAPE = (2, 4, 9, 8)


def layer(kind, fields="", bottoms="y", top="y"):
    wires = " ".join(f'bottom: "{name}"' for name in bottoms.split())
    return f'layer {{ name: "{kind}_{top}" type: "{kind}" {wires} top: "{top}" {fields} }}'


def conv(fields="kernel_size: 3", top="y"):
    return layer("Convolution", f"convolution_param {{ num_output: 6 {fields} }}", "x", top)


def fc(fields=""):
    return layer("InnerProduct", f"inner_product_param {{ num_output: 5 {fields} }}", "x")


def pool(fields):
    return layer("Pooling", f"pooling_param {{ {fields} }}", "x")


def build(*layers, shape=SHAPE, phase=caffelite.TEST):
    dims = " ".join(f"dim: {size}" for size in shape)
    source = layer("Input", f"input_param {{ shape {{ {dims} }} }}", "", "x")
    net, rng = caffelite.Net("\n".join([source, *layers]), phase), np.random.default_rng(0)
    for each in net.layers:
        for blob in each.blobs:
            blob.assign(rng.uniform(0.5 if each.type == "BatchNorm" else -1, 1, blob.shape))
    return net


@pytest.fixture
def exported(tmp_path):
    """Exports a net, checks that the file is valid and that ONNX Runtime agrees with the net, and gives the graph."""

    def check(net):
        path = tmp_path / "net.onnx"
        export_onnx(net, path)
        onnx.checker.check_model(path, full_check=True)
        x = np.random.default_rng(1).normal(0, 3, net.blobs["x"].shape).astype(np.float32)
        values = onnxruntime.InferenceSession(path).run(net.outputs, {"x": x})
        for value, expected in zip(values, net.forward(x=x).values(), strict=True):
            scale = np.abs(expected[expected > -1e38]).max()
            np.testing.assert_allclose(value, expected, rtol=0, atol=1e-5 * scale, strict=True)
        return onnx.load(path).graph

    return check


NORMALIZE = [layer("BatchNorm"), layer("Scale", "scale_param { bias_term: true }")]
BRANCHES = [conv(top="a"), conv(top="b")]
CASES = {
    "convolution": ([conv("kernel_h: 3 kernel_w: 2 stride: 2 pad: 1 group: 2 dilation: 2")], "Conv"),
    "no bias": ([conv("kernel_size: 1 bias_term: false")], "Conv"),
    "kernel larger than the image": ([conv("kernel_size: 9 stride: 2")], "Conv"),
    "inner channel axis": ([conv("kernel_size: 3 axis: 2")], "Reshape Conv Reshape"),
    "batch norm is folded": ([conv(), *NORMALIZE, layer("ReLU")], "Conv Relu"),
    "batch norm after a ReLU": ([conv(), layer("ReLU"), *NORMALIZE], "Conv Relu Mul Add"),
    "shared: not folded": ([conv(), layer("BatchNorm", top="z"), layer("TanH", top="t")], "Conv Add Tanh Mul Add"),
    "inner product": ([fc(), *NORMALIZE, layer("Dropout"), layer("Softmax")], "Flatten Gemm Softmax"),
    "transposed weights": ([fc("transpose: true"), *NORMALIZE], "Flatten Gemm"),
    "inner axis": ([fc("axis: 2")], "Reshape Gemm Reshape Add"),
    "leaky": ([layer("ReLU", "relu_param { negative_slope: 0.1 }", "x")], "LeakyRelu"),
    "ReLU6": ([layer("ReLU6", "", "x"), layer("Sigmoid")], "Clip Sigmoid"),
    "max rounds up": ([pool("kernel_size: 3 stride: 2")], "MaxPool"),
    "average with padding": ([pool("pool: AVE kernel_size: 3 pad: 1")], "AveragePool"),
    "average hangs over": ([pool("pool: AVE kernel_size: 3 stride: 2 pad: 1")], "Pad AveragePool"),
    "global average": ([pool("pool: AVE global_pooling: true")], "GlobalAveragePool"),
    "LRN": ([layer("LRN", "lrn_param { local_size: 3 alpha: 0.3 k: 2 }", "x")], "LRN"),
    "LRN within": ([layer("LRN", "lrn_param { norm_region: WITHIN_CHANNEL }", "x")], "Mul AveragePool Add Pow Mul"),
    "concat": ([*BRANCHES, layer("Concat", "concat_param { axis: 2 }", "a b")], "Conv Conv Concat"),
    "sum": ([*BRANCHES, layer("Eltwise", "", "a b")], "Conv Conv Add"),
    "output that is the input": ([layer("Dropout", "", "x")], "Identity"),
}  # fmt: skip


@pytest.mark.parametrize(("layers", "operators"), CASES.values(), ids=CASES)
def test_layers_become_the_usual_operators(exported, layers, operators):
    assert sorted(node.op_type for node in exported(build(*layers)).node) == sorted(operators.split())


@pytest.mark.filterwarnings("ignore:The last window")
@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize("rounding", ["CEIL", "FLOOR"])
def test_pooling_keeps_caffes_sizes_and_divisors(exported, method, rounding):
    for size, stride, pad in itertools.product([1, 2, 3], [1, 2, 3], [0, 1, 2]):
        if pad < size:
            fields = f"pool: {method} round_mode: {rounding} kernel_size: {size} stride: {stride} pad: {pad}"
            exported(build(pool(fields), shape=(1, 2, 6, 5)))


class Formula(OpLayer, type="ExportedFormula", bottoms=1, tops=1):
    def value(self, x):
        return FORMULAS[self.layer_param.top[0]](x)


def deconvolution(x):
    weights = engine.constant(np.sin(np.arange(72)).reshape(4, 3, 3, 2))
    y = engine.TransposedConvolution((Window(3, 2, pad=1), Window(2, 2)), (17, 17), 2)(x, weights)
    return engine.affine(y, engine.positions(y.shape, 1), 1)


FORMULAS = {
    "arithmetic": lambda x: engine.log(engine.sqrt(abs(-x)) + 1) - engine.exp(x / 9),
    "comparisons": lambda x: engine.where(engine.equal(engine.truncate(x), -1), x <= -1.5, engine.sign(x)),
    "reductions": lambda x: x.mean([0, 2]) + x.max([1]) * x.min(),
    "views": lambda x: x[:1, ::-1, 1::3].transpose(0, 3, 1, 2).broadcast((3, 8, 4, 3)),
    "slide": lambda x: engine.slide(x, [Window(2, 2, 2, 1), Window(3)], (4, 6), fill=7),
    "interleaving": lambda x: embed(x, (2, 4, 9, 16), (range(2), range(4), range(9), range(1, 16, 2))),
    "decomposed": lambda x: engine.ChannelNorm(3, 0.5, -0.5, 1)(x),
    "deconvolution": deconvolution,
    "constant": lambda x: engine.constant([1, 2]) * 3,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_users_layer_of_ops_needs_no_export_code(exported, name):
    assert [port.name for port in exported(build(layer("ExportedFormula", "", "x", name))).output] == [name]


def test_a_blobs_name_goes_to_its_last_version(exported):
    graph = exported(build(conv(), layer("ReLU"), layer("TanH", top="t"), layer("Sigmoid", top="s")))
    assert {node.op_type: node.output[0] for node in graph.node} == {
        "Conv": "y/Convolution_y", "Relu": "y", "Tanh": "t", "Sigmoid": "s",
    }  # fmt: skip


def test_the_present_shapes_and_weights_are_exported(exported):
    net = build(conv())
    net.forward()
    net.blobs["x"].reshape(3, 4, 5, 5)
    net.params["Convolution_y"][0].data[0] = 2
    assert [dim.dim_value for dim in exported(net).output[0].type.tensor_type.shape.dim] == [3, 6, 3, 3]


class InNumPy(Layer, type="ExportedNumPy", bottoms=1, tops=1):
    def reshape(self, bottom, top):
        top[0].reshape(1)


@pytest.mark.parametrize(("kind", "cause"), [("ExportedNumPy", "runs in NumPy"), ("Dropout", "no equivalent")])
def test_what_cannot_be_exported_is_named(tmp_path, kind, cause):
    with pytest.raises(DefinitionError, match=f"layer '{kind}_y': .*{cause}"):
        export_onnx(build(layer(kind, "", "x"), phase=caffelite.TRAIN), tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())


def test_an_unwritable_path_is_named(tmp_path):
    with pytest.raises(FileError, match="missing"):
        export_onnx(build(conv()), tmp_path / "missing" / "net.onnx")
