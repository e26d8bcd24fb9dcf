import inspect
import itertools

import numpy as np
import pytest

import caffelite
from caffelite import engine
from caffelite.cli import main
from caffelite.engine import Window
from caffelite.errors import CaffeError, DefinitionError, FileError
from caffelite.formats import export_onnx
from caffelite.ir.ops.assembly import Range, embed
from caffelite.ir.ops.pointwise import FUNCTIONS, apply
from caffelite.ir.ops.rows import ScatterAdd
from caffelite.layers import Layer, OpLayer
from caffelite.testing.comparison import DOT_PRODUCT, assert_close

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
        export_onnx(net, path, dynamic=False, check=False)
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
    "padded pointwise": ([conv("kernel_size: 1 pad: 1")], "Pad Conv"),
    "kernel larger than the image": ([conv("kernel_size: 9 stride: 2")], "Conv"),
    "inner channel axis": ([conv("kernel_size: 3 axis: 2")], "Reshape Conv Reshape"),
    "batch norm is folded": ([conv(), *NORMALIZE, layer("ReLU")], "Conv Relu"),
    "batch norm after a ReLU": ([conv(), layer("ReLU"), *NORMALIZE], "Conv Relu Mul Add"),
    "shared: not folded": ([conv(), layer("BatchNorm", top="z"), layer("TanH", top="t")], "Conv Add Tanh Mul Add"),
    "inner product": ([fc(), *NORMALIZE, layer("Dropout"), layer("Softmax")], "Flatten Gemm Softmax"),
    "transposed weights": ([fc("transpose: true"), *NORMALIZE], "Flatten Gemm"),
    "inner axis": ([fc("axis: 2")], "Reshape Gemm Reshape Add"),
    "unit weights": ([fc("normalize: true")], "Flatten Gemm"),
    "flip": ([layer("Flip", "flip_param { flip_height: true }", "x")], "Slice"),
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
    "interleaving": lambda x: embed(x, (2, 4, 9, 16), (Range(0, 2), Range(0, 4), Range(0, 9), Range(1, 8, 2))),
    "decomposed": lambda x: engine.ChannelNorm(3, 0.5, -0.5, 1)(x),
    "deconvolution": deconvolution,
    "gather": lambda x: engine.gather(x.reshape(8, 72), x.reshape(x.count)[:9] + 2),
    "scatter": lambda x: ScatterAdd(4)(x.reshape(8, 72), x.reshape(x.count)[:8] + 2),
    "binade": lambda x: apply("binade", x),
    "constant": lambda x: engine.constant([1, 2]) * 3,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_users_layer_of_ops_needs_no_export_code(exported, name):
    assert [port.name for port in exported(build(layer("ExportedFormula", "", "x", name))).output] == [name]


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if not name.startswith("to ")])  # export is in f32
def test_every_pointwise_function_is_exported(exported, monkeypatch, function):
    gradient = FUNCTIONS[function].gradient
    arity = len(inspect.signature(gradient).parameters) - 2 if gradient else 1
    monkeypatch.setitem(FORMULAS, "f", lambda x: apply(function, *[abs(x) + 0.5, 1.5, x][:arity]))
    exported(build(layer("ExportedFormula", "", "x", "f")))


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


@pytest.mark.parametrize(("kind", "cause"), [("ExportedNumPy", "runs in NumPy"), ("Dropout", "random numbers")])
def test_what_cannot_be_exported_is_named(tmp_path, kind, cause):
    with pytest.raises(DefinitionError, match=f"layer '{kind}_y': .*{cause}"):
        export_onnx(build(layer(kind, "", "x"), phase=caffelite.TRAIN), tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())


def test_an_unwritable_path_is_named(tmp_path):
    with pytest.raises(FileError, match="missing"):
        export_onnx(build(conv()), tmp_path / "missing" / "net.onnx")


def inputs(**shapes):
    dims = {name: " ".join(f"dim: {size}" for size in shape) for name, shape in shapes.items()}
    return [layer("Input", f"input_param {{ shape {{ {text} }} }}", "", name) for name, text in dims.items()]


def head(top, channels):
    """A convolution's results for each cell, in one row for each image."""
    fields = f"convolution_param {{ num_output: {channels} kernel_size: 3 stride: 2 }}"
    return [
        layer("Convolution", fields, "x", top + "1"),
        layer("Permute", "permute_param { order: [0, 2, 3, 1] }", top + "1", top + "2"),
        layer("Flatten", "", top + "2", top),
    ]


def ssd(fields, priors="", offsets=12):
    return [
        *head("a", offsets),
        *head("b", 9),
        layer("Power", "power_param { scale: 0.01 }", "a", "offsets"),
        layer("PriorBox", f"prior_box_param {{ min_size: 5 aspect_ratio: 2 {priors} }}", "a1 x", "priors"),
        layer("DetectionOutput", f"detection_output_param {{ num_classes: 3 {fields} }}", "offsets b priors x"),
    ]


def refinedet(fields):
    *first, _ = ssd("")
    output = f"detection_output_param {{ num_classes: 3 objectness_score: 0.1 {fields} }}"
    return [*first, *head("c", 6), layer("DetectionOutput", output, "offsets b priors c offsets")]


def yolo(bottoms):
    region = "region_param { classes: 2 anchor: [3, 2, 2, 3] nms_threshold: 0.1 }"
    scale = layer("Power", "power_param { scale: 0.1 }", "a2", "cells")
    return [*head("a", 14)[:2], scale, layer("Region", region, bottoms, "rows"), layer("RegionNMS", region, "rows")]


def mobilenet_yolo(threshold):
    anchors = "num_box: 2 biases: [3, 2, 2, 3, 5, 4] mask: [0, 1, 1, 2] anchors_scale: [2, 1] mask_group_num: 2"
    output = f"yolov3_detection_output_param {{ num_classes: 2 confidence_threshold: {threshold} {anchors} }}"
    return [
        layer("Power", "power_param { scale: 0.1 }", "x", "dim"),
        layer("Convolution", "convolution_param { num_output: 14 kernel_size: 3 stride: 2 }", "dim", "coarse"),
        layer("Convolution", "convolution_param { num_output: 14 kernel_size: 3 }", "dim", "fine"),
        layer("Yolov3DetectionOutput", output, "coarse fine"),
    ]


ALL = "batch height width"
SELECTOR = [layer("Reduction", "reduction_param { axis: 1 }", "x"), layer("ReLU")]
WITH_MIRROR_IMAGES = [
    layer("Flip", "", "x", "mirrored"),
    layer("Concat", "concat_param { axis: 0 }", "x mirrored", "both"),
    layer("Slice", 'top: "b" slice_param { axis: 0 }', "both", "a"),
    layer("Eltwise", "", "a b"),
]
DYNAMIC = {
    "convolution": ([conv(), layer("Softmax")], ALL),
    "padded pointwise": ([conv("kernel_size: 1 pad: 1 stride: 2")], ALL),
    "inner product": ([fc()], "batch"),
    "with mirror images": (WITH_MIRROR_IMAGES, ALL),
    "inner channel axis": ([conv("kernel_size: 3 axis: 2")], "batch width"),
    "kernel larger than the image": ([conv("kernel_size: 9 stride: 2")], "batch height"),
    "max pooling": ([pool("kernel_size: 2 stride: 2")], ALL),
    "pooling rounds down": ([pool("kernel_size: 2 stride: 2 round_mode: FLOOR")], ALL),
    "pooling drops a window": ([pool("kernel_size: 2 stride: 2 pad: 1")], ALL),
    "average hangs over": ([pool("pool: AVE kernel_size: 3 stride: 2 pad: 1")], ALL),
    "average drops a window": ([pool("pool: AVE kernel_size: 2 stride: 2 pad: 1")], "batch"),
    "pyramid": ([layer("SPP", "spp_param { pyramid_height: 2 }", "x")], "batch"),
    "mean and variance": ([layer("MVN", "", "x")], ALL),
    "crop": ([conv(top="a"), layer("Crop", "crop_param { offset: 1 }", "x a")], ALL),
    "flatten an input": ([layer("Flatten", "flatten_param { axis: 2 }", "x")], ALL),
    "upsample": ([layer("Upsample", "upsample_param { scale: 3 }", "x")], ALL),
    "zoom": ([layer("Interp", "interp_param { zoom_factor: 2 pad_beg: -1 pad_end: -1 }", "x")], ALL),
    "nearest": ([layer("Interp", "interp_param { scale_h: 3 scale_w: 2 method: NEAREST }", "x")], ALL),
    "half pixels": ([layer("Interp", "interp_param { scale_h: 1.5 scale_w: 2 method: HALF_PIXEL }", "x")], ALL),
    "padding": ([layer("Padding", "padding_param { pad_beg: 2 pad_end: -1 }", "x")], "batch"),
    "reverse": ([layer("Reverse", "reverse_param { axis: 1 }", "x")], ALL),
    "depth to space": ([conv(top="a"), layer("GSTiling", "gs_tiling_param { stride: 1 reverse: true }", "a")], ALL),
    "shrink": ([layer("Interp", "interp_param { shrink_factor: 2 }", "x")], ALL),
    "argmax": ([layer("ArgMax", "argmax_param { top_k: 3 out_max_val: true }", "x")], ALL),
    "argmax with ties": ([layer("ReLU", "", "x"), layer("ArgMax", "argmax_param { axis: 1 top_k: 2 }", top="z")], ALL),
    "filter": ([*SELECTOR, layer("Filter", "", "x y", "z")], ALL),
    "SSD": (ssd("code_type: CENTER_SIZE nms_param { top_k: 20 } keep_top_k: 9", "variance: [1, 1, 2, 2]"), ALL),
    "RefineDet": (refinedet("code_type: CENTER_SIZE confidence_threshold: 0.5"), ALL),
    "SSD, all kept": (ssd("code_type: CORNER_SIZE clip: true background_label_id: 1", "step: 2 clip: true"), ALL),
    "SSD, boxes by class": (ssd("share_location: false confidence_threshold: 5", offsets=36), ALL),
    "SSD, in pixels": (ssd("normalized_bbox: false clip: true nms_param { nms_threshold: 0.7 }"), ALL),
    "SSD, nothing found": (ssd("confidence_threshold: 1000"), ALL),
    "SSD as in OpenCV": (ssd("layout: OPENCV keep_top_k: 50 confidence_threshold: 10"), ALL),
    "YOLO v2": (yolo("cells"), ALL),
    "YOLO v3": (yolo("cells x"), ALL),
    "MobileNet-YOLO": (mobilenet_yolo(0.3), ALL),
    "MobileNet-YOLO, nothing found": (mobilenet_yolo(1), ALL),
}


def agree(net, path, **arrays):
    for name, array in arrays.items():
        net.blobs[name].reshape(*array.shape)
    values = onnxruntime.InferenceSession(path).run(net.outputs, {k: np.float32(v) for k, v in arrays.items()})
    for value, expected in zip(values, net.forward(**arrays).values(), strict=True):
        assert_close(value, expected, DOT_PRODUCT)


@pytest.mark.parametrize(("layers", "dynamic"), DYNAMIC.values(), ids=DYNAMIC)
def test_axes_are_dynamic_where_the_net_allows(tmp_path, layers, dynamic):
    net, path, rng = build(*layers), tmp_path / "net.onnx", np.random.default_rng(2)
    export = export_onnx(net, path, check=False)
    onnx.checker.check_model(path, full_check=True)
    assert [size for size in export.inputs["x"] if isinstance(size, str)] == dynamic.split()
    assert set(export.static) == set(ALL.split()) - set(dynamic.split())
    for sizes in {}, {"batch": 4, "height": 12, "width": 15}:
        shape = [sizes.get(name, size) for name, size in zip(export.inputs["x"], SHAPE, strict=True)]
        agree(net, path, x=rng.normal(0, 3, shape))


@pytest.mark.parametrize("name", [name for name in DYNAMIC if name != "kernel larger than the image"])
def test_a_net_for_one_image_takes_any_batch(tmp_path, name):
    net, path, rng = build(*DYNAMIC[name][0], shape=(1, *SHAPE[1:])), tmp_path / "net.onnx", np.random.default_rng(6)
    assert export_onnx(net, path, check=False).inputs["x"][0] == "batch"
    for batch in 1, 2:
        agree(net, path, x=rng.normal(0, 3, (batch, *SHAPE[1:])))


def test_a_map_of_one_cell_stays_dynamic(tmp_path):
    net, path, rng = build(*ssd("keep_top_k: 9"), shape=(1, 4, 3, 3)), tmp_path / "net.onnx", np.random.default_rng(7)
    assert not export_onnx(net, path).static
    for size in (3, 3), (4, 9), (11, 3):
        agree(net, path, x=rng.normal(0, 3, (1, 4, *size)))


def test_sizes_that_the_net_refuses_fix_no_axis(tmp_path):
    up = layer("Deconvolution", "convolution_param { num_output: 4 kernel_size: 4 stride: 2 pad: 1 }", "y", "up")
    net = build(conv("kernel_size: 3 stride: 2 pad: 1"), up, layer("Eltwise", "", "x up", "z"), shape=(1, 4, 8, 8))
    assert export_onnx(net, tmp_path / "net.onnx").outputs == {"z": ("batch", 4, "height", "width")}
    agree(net, tmp_path / "net.onnx", x=np.random.default_rng(8).normal(size=(2, 4, 2, 14)))


OF_THE_HEIGHT = {
    "rounds down": (lambda x: x + engine.constant((x.shape[2] - 6) // 4), True),
    "remainder": (lambda x: x * engine.constant((3 - x.shape[2]) % 5 + 1), True),
    "positions": (lambda x: x + engine.positions(x.shape, 2), True),
    "halves": (lambda x: x[:, :, x.shape[2] // 2 :], True),
    "backwards": (lambda x: x[:, :, ::-2], True),
    "filled": (lambda x: engine.full(x.shape, 3), True),
    "branches": (lambda x: x if x.shape[2] > 5 else -x, False),
    "branches late": (lambda x: x if x.shape[2] < 700 else -x, False),
    "branches if odd": (lambda x: x if x.shape[2] % 2 else -x, False),
    "clamped slice": (lambda x: x[:, :, :600], False),
    "needs an int": (lambda x: x * float(x.shape[2]), False),
}


@pytest.mark.parametrize(("formula", "dynamic"), OF_THE_HEIGHT.values(), ids=OF_THE_HEIGHT)
def test_a_size_is_computed_in_the_model_unless_the_graph_depends_on_it(tmp_path, monkeypatch, formula, dynamic):
    monkeypatch.setitem(FORMULAS, "f", formula)
    net, path = build(layer("ExportedFormula", "", "x", "f")), tmp_path / "net.onnx"
    export = export_onnx(net, path)
    assert export.inputs["x"] == ("batch", 4, "height" if dynamic else 9, "width")
    assert dynamic or "layer 'ExportedFormula_f'" in export.static["height"]
    for height in range(1, 9) if dynamic else ():
        agree(net, path, x=np.random.default_rng(height).normal(size=(1, 4, height, 1)))


@pytest.mark.parametrize(
    "pooling",
    [
        layer("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }", "x regions"),
        layer("PSROIPooling", "psroi_pooling_param { output_dim: 1 group_size: 2 spatial_scale: 0.5 }", "x regions"),
    ],
    ids=["ROIPooling", "PSROIPooling"],
)
def test_regions_are_counted_apart_from_images(tmp_path, pooling):
    net, rng = build(*inputs(regions=(2, 5)), pooling), np.random.default_rng(3)
    export = export_onnx(net, tmp_path / "net.onnx")
    assert export.inputs == {"x": ("batch", 4, "height", "width"), "regions": ("regions_batch", 5)}
    regions = np.hstack([rng.integers(0, 3, (40, 1)), rng.uniform(-4, 30, (40, 4))])
    agree(net, tmp_path / "net.onnx", x=rng.normal(size=(3, 4, 10, 12)), regions=regions)


def test_the_layers_after_a_proposal_take_any_number_of_regions(tmp_path):
    anchors = "proposal_param { feat_stride: 4 base_size: 4 min_size: 3 ratio: [0.5, 1] scale: 2 pre_nms_topn: 60 }"
    net = build(
        *inputs(info=(1, 3)),
        layer("Tile", "tile_param { tiles: 2 }", "x", "deltas"),
        layer("Proposal", anchors, "x deltas info", "regions"),
        layer("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.25 }", "x regions", "bins"),
        layer("InnerProduct", "inner_product_param { num_output: 5 }", "bins"),
        shape=(1, 4, 9, 8),
    )
    export = export_onnx(net, tmp_path / "net.onnx")
    assert (export.inputs["x"], export.outputs["y"]) == ((1, 4, "height", "width"), ("y_0", 5))
    x = np.random.default_rng(4).normal(0, 0.3, (1, 4, 7, 11))
    agree(net, tmp_path / "net.onnx", x=x, info=np.array([[28, 44, 1]]))


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_a_recurrent_layer_is_unrolled_from_zeros(tmp_path, kind):
    net = build(*inputs(cont=(3, 2)), layer(kind, "recurrent_param { num_output: 5 }", "x cont"), shape=(3, 2, 4))
    assert export_onnx(net, tmp_path / "net.onnx").inputs == {"x": (3, 2, 4), "cont": (3, 2)}
    agree(net, tmp_path / "net.onnx", x=np.random.default_rng(5).normal(size=(3, 2, 4)), cont=np.ones((3, 2)))


@pytest.mark.parametrize("fields", ["", "blank_index: 0 ctc_merge_repeated: false"])
def test_a_line_of_text_is_decoded_at_any_length(tmp_path, fields):
    net = build(layer("CTCGreedyDecoder", f"ctc_decoder_param {{ {fields} }}", "x"), shape=(6, 2, 3))
    export_onnx(net, tmp_path / "net.onnx")
    for steps in 1, 20:
        agree(net, tmp_path / "net.onnx", x=np.random.default_rng(steps).normal(size=(steps, 2, 3)))


def test_the_check_runs_at_two_sizes_and_leaves_the_net_alone(tmp_path):
    net = build(*ssd("keep_top_k: 9"))
    (own, _), (other, _) = export_onnx(net, tmp_path / "net.onnx").checks
    assert [a == b for a, b in zip(own["x"], other["x"], strict=True)] == [False, True, False, False]
    assert net.blobs["x"].shape == own["x"] == SHAPE
    assert not net.blobs["x"].data.any()


class TimesBatch(Layer, type="ExportedWrongly", bottoms=1, tops=1):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * bottom[0].shape[0]


def test_a_mismatch_at_another_size_is_an_error_and_writes_nothing(tmp_path):
    from caffelite.formats.onnx.rules import express

    express.register(TimesBatch, lambda layer, setting, x: [2 * x])
    net = build(layer("ExportedWrongly", "", "x"))
    with pytest.raises(CaffeError, match=r"disagrees .*\(3, 4, .*'y' differs"):
        export_onnx(net, tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())
    assert len(export_onnx(net, tmp_path / "net.onnx", dynamic=False).checks) == 1


def test_the_command_says_what_is_dynamic_and_what_was_checked(tmp_path, capsys):
    model, weights, out = (tmp_path / name for name in ("net.prototxt", "net.caffemodel", "net.onnx"))
    model.write_text("\n".join([*inputs(x=SHAPE), fc()]))
    build(fc()).save(weights)
    command = ["export", "-model", str(model), "-weights", str(weights)]
    assert main([*command, str(out)]) == 0
    printed = capsys.readouterr().out
    assert "Inputs: x [batch, 4, 9, 8]" in printed
    assert "The height is fixed" in printed
    assert printed.count("ONNX Runtime agrees") == 2
    assert main([*command, str(weights)]) == 1
    agree(caffelite.Net(model, weights=weights), out, x=np.ones((5, 4, 9, 8)))


UNPOOLING = layer("Pooling", 'top: "mask" pooling_param { kernel_size: 2 stride: 2 }', "x", "pooled")
UPSAMPLES = {
    "repeating": [layer("Upsample", "upsample_param { scale: 2 }", "x")],
    "unpooling": [UNPOOLING, layer("Upsample", "upsample_param { scale: 2 }", "pooled mask")],
}


@pytest.mark.parametrize("case", UPSAMPLES)
def test_opencv_runs_an_upsample(case, tmp_path):
    cv2 = pytest.importorskip("cv2")
    net, x = build(*UPSAMPLES[case], shape=(1, 2, 6, 8)), np.random.default_rng(1).random((1, 2, 6, 8), np.float32)
    export_onnx(net, tmp_path / "net.onnx", dynamic=False)
    loaded = cv2.dnn.readNetFromONNX(str(tmp_path / "net.onnx"))
    loaded.setInput(x)
    assert np.array_equal(loaded.forward(), net.forward(x=x)["y"])
