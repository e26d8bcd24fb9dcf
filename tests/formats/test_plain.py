"""Each rewrite to BVLC's layers: in caffelite, and in BVLC Caffe itself where there is one."""

import json
import subprocess
from functools import cache

import numpy as np
import pytest

from caffelite import Net
from caffelite.cli import main
from caffelite.errors import CaffeError
from caffelite.formats import read_darknet
from caffelite.formats.plain import NotPlainError, to_plain
from caffelite.formats.plain import bvlc as release
from caffelite.formats.plain.rules import RULES
from caffelite.proto import caffe_pb2, parse_text, write_binary, write_text
from caffelite.testing.comparison import DOT_PRODUCT, assert_close

IMAGE = (2, 4, 6, 8)


def layer(kind, settings="", bottoms="x", tops="y", name=None):
    wires = [f'bottom: "{b}"' for b in bottoms.split()] + [f'top: "{t}"' for t in tops.split()]
    return f'layer {{ name: "{name or tops.split()[0]}" type: "{kind}" {" ".join(wires)} {settings} }}\n'


def pool(settings, tops="y"):
    return layer("Pooling", f"pooling_param {{ {settings} }}", tops=tops)


def conv(settings, kind="Convolution", **wires):
    return layer(kind, f"convolution_param {{ num_output: 4 {settings} }}", **wires)


def pad(settings):
    return layer("Pad", f"pad_param {{ {settings} }}")


def interp(settings):
    return layer("Interp", f"interp_param {{ {settings} }}")


def permute(*order):
    return layer("Permute", f"permute_param {{ order: {list(order)} }}")


def reorg(order):
    return layer("Reorg", f"reorg_param {{ stride: 2 {order} }}")


def case(text, types, x=IMAGE, **shapes):
    """The layers, the types that they are to become (if that matters), and the inputs' shapes."""
    return text, types.split(), {"x": x, **shapes}


FLOOR = "round_mode: FLOOR kernel_size: 3 stride: 2"
CROP = "Pooling Crop"
AT_MOST = "Power ReLU Eltwise"
MIX = "Reshape Convolution Reshape"
RAMP = "Power ReLU Power ReLU Power"
ROW_NORM = "Reduction Bias Reduction Power Scale"
UNPOOL = "Bias AbsVal Power ReLU Eltwise"
CASES = {
    "relu6": case(layer("ReLU6"), f"ReLU {AT_MOST}"),
    "leaky relu6": case(layer("ReLU6", "relu6_param { negative_slope: 0.1 }"), f"ReLU {AT_MOST}"),
    "clip": case(layer("Clip", "clip_param { min: -1 max: 2 }"), f"{AT_MOST} {AT_MOST}"),
    "clip from below": case(layer("Clip", "clip_param { min: 0 max: inf }"), "ReLU"),
    "clip from above": case(layer("Clip", "clip_param { min: -3.4028235e38 max: 1e6 }"), AT_MOST),
    "swish": case(layer("Swish"), "Sigmoid Eltwise"),
    "swish with beta": case(layer("Swish", "swish_param { beta: 1.7 }"), "Power Sigmoid Eltwise"),
    "hard sigmoid": case(layer("HardSigmoid", "hard_sigmoid_param { alpha: 0.2 }"), RAMP),
    "hard swish": case(layer("HardSwish"), f"{RAMP} Eltwise"),
    "gelu": case(layer("GELU"), f"AbsVal {'Power ' * 6} Exp Eltwise Eltwise ReLU Eltwise"),
    "gelu by tanh": case(layer("GELU", "gelu_param { approximate: true }"), "Power Eltwise Sigmoid Eltwise"),
    "mish": case(layer("Mish"), "BNLL TanH Eltwise"),
    "dropout that scales": case(layer("Dropout", "dropout_param { scale_train: false }"), "Power"),
    "dropout": case(layer("Dropout", "dropout_param { scale_train: true }"), "Dropout"),
    "gradient scaler": case(layer("GradientScaler"), "Power"),
    "floor pooling": case(pool(f"{FLOOR} pad: 1"), f"Pooling {CROP}"),
    "floor pooling that fits": case(pool(FLOOR), "Pooling", (1, 2, 7, 9)),
    "floor average": case(pool(f"pool: AVE {FLOOR} pad: 1"), f"Pooling {CROP}"),
    "floor pooling with a mask": case(pool(FLOOR, "y mask"), f"Pooling {CROP} {CROP}"),
    "gradient switch": case(layer("GradientSilent", "", "x z"), "Power Silence", z=(1,)),
    "pad_h alone": case(pool("kernel_size: 3 pad_h: 1 engine: MKLDNN"), "Pooling"),
    "engine": case(layer("TanH", "tanh_param { engine: MKLDNN }"), "TanH"),
    "pooling that skips": case(pool("pool: AVE kernel_size: 1 stride: 2 ceil_mode: false"), f"{CROP} Pooling"),
    "same pooling": case(pool(f"{FLOOR} pad_b: 1 pad_r: 1"), "Pooling"),
    "darknet's last pooling": case(pool("kernel_size: 2 pad_b: 1 pad_r: 1"), f"Pooling {CROP}"),
    "uneven average": case(pool(f"pool: AVE {FLOOR} pad_b: 1 pad_r: 1"), "Pooling Scale"),
    "pooling of a line": case(pool(f"{FLOOR} pad: 1"), f"Reshape Pooling {CROP} Reshape", (2, 3, 8)),
    "pooling of a volume": case(
        pool("pool: AVE kernel_size: 2 stride: 2"), "Reshape Pooling " * 3 + "Reshape", (2, 3, 4, 5, 6)
    ),
    "global pooling of a volume": case(pool("global_pooling: true"), "Reshape Pooling Reshape", (2, 3, 4, 5, 6)),
    "depthwise": case(conv("kernel_size: 3 group: 4 pad_h: 1", "DepthwiseConvolution"), "Convolution"),
    "implied depthwise": case(conv("kernel_size: 3 stride: 2", "ConvolutionDepthwise"), "Convolution"),
    "kernel_shape": case(conv("kernel_shape { dim: [1, 2, 3] }"), "Convolution", (1, 2, 3, 4, 5)),
    "output_pad": case(conv("kernel_size: 3 stride: 2 pad: 1 output_pad: 1", "Deconvolution"), "Deconvolution"),
    "dilated output_pad": case(
        conv("kernel_size: 2 stride: 2 dilation: 2 output_pad: 1", "Deconvolution"), f"Deconvolution {CROP}"
    ),
    "padding": case(layer("Padding", "padding_param { pad_beg: 1 pad_end: 3 }"), "Convolution"),
    "padding that cuts": case(layer("Padding", "padding_param { pad_beg: -1 pad_end: 2 }"), "Convolution"),
    "zeros": case(pad("before: [0, 2] after: [1, 0]"), "Convolution"),
    "a constant": case(pad("before: [1, 0, 2] after: [2, 1, 0] value: 3"), "Convolution Convolution Bias"),
    "reflection": case(pad("before: [3, 2] after: [5, 0] mode: REFLECT"), "Slice Concat Slice Concat"),
    "edges": case(pad("before: [2] after: [3] mode: EDGE"), "Slice Concat"),
    "wrapping": case(pad("before: [2, 0] after: [3, 8] mode: WRAP"), "Slice Concat Concat"),
    "upsample": case(layer("Upsample", "upsample_param { scale: 3 }"), "Deconvolution"),
    "unpooling": case(
        pool("kernel_size: 2 stride: 2", "p m") + layer("Upsample", "upsample_param { pad_out_h: true }", "p m"),
        f"Pooling Deconvolution Convolution Deconvolution Convolution {UNPOOL}",
        (2, 3, 5, 8),
    ),
    "unpooling of a floor": case(
        pool("kernel_size: 2 stride: 2 round_mode: FLOOR", "p m")
        + layer("Upsample", "upsample_param { upsample_h: 5 upsample_w: 8 }", "p m"),
        f"Pooling {CROP} {CROP} Deconvolution Convolution Deconvolution Convolution {UNPOOL}",
        (2, 3, 5, 8),
    ),
    "nearest": case(interp("method: NEAREST height: 12 width: 24"), "Deconvolution"),
    "nearest down": case(interp("method: NEAREST height: 3 width: 2"), "Convolution"),
    "half pixel": case(interp("method: HALF_PIXEL height: 12 width: 24"), "Slice Concat Slice Concat Deconvolution"),
    "half pixel of a row": case(
        interp("method: HALF_PIXEL height: 4 width: 8"), "Slice Concat Deconvolution", (1, 2, 1, 2)
    ),
    "zoom": case(interp("zoom_factor: 4"), "Deconvolution"),
    "shrink": case(interp("shrink_factor: 2 pad_end: -1"), f"{CROP} Convolution"),
    "any size": case(interp("height: 12 width: 5"), f"{MIX} {MIX}"),
    "size of a blob": case(layer("Interp", "", "x z"), "Deconvolution Silence", z=(1, 1, 11, 15)),
    "cubic": case(layer("Resample", "resample_param { type: CUBIC height: 6 width: 11 }"), MIX),
    "accum": case(layer("Accum", "", "x z"), "Deconvolution Concat", z=(2, 1, 11, 15)),
    "shuffle": case(layer("ShuffleChannel", "shuffle_channel_param { group: 2 }"), "Convolution", (2, 6, 3, 3)),
    "flip": case(layer("Flip"), MIX),
    "subarray": case(
        layer("Subarray", "subarray_param { axis: 1 start: [1, 2] stop: [3, -1] }"), f"Slice {CROP} Silence"
    ),
    "crop center": case(layer("CropCenter", "crop_center_param { crop_size: [0, 0, 1, 2] }"), CROP),
    "permute of nothing": case(permute(0, 2, 3, 1), "Reshape", (2, 4, 1, 1)),
    "channels last": case(permute(0, 2, 3, 1), f"Reshape Convolution {MIX}", (2, 3, 14, 15)),
    "channels first": case(permute(0, 3, 1, 2), MIX),
    "inner swap": case(permute(0, 2, 1), "Reshape Convolution"),
    "reversal": case(permute(3, 2, 1, 0), "Reshape Convolution Reshape Convolution Reshape Convolution Reshape"),
    "reorg": case(reorg(""), MIX),
    "pixel shuffle": case(reorg("order: PIXEL_SHUFFLE"), "Deconvolution", (2, 12, 3, 5)),
    "pixel unshuffle": case(reorg("order: PIXEL_UNSHUFFLE"), "Convolution"),
    "depth to space": case(reorg("order: DEPTH_TO_SPACE"), "Deconvolution", (2, 12, 3, 5)),
    "space to depth": case(reorg("order: SPACE_TO_DEPTH"), "Convolution"),
    "prior box": case(
        layer("PriorBox", "prior_box_param { min_size: 2 }", "x z"), "Parameter Silence", z=(2, 3, 12, 16)
    ),
    "continuation": case(
        layer("ContinuationIndicator", "continuation_indicator_param { time_step: 3 batch_size: 2 }", "")
        + layer("TanH", tops="z"),
        "Parameter TanH",
    ),
    "eltwise of one": case(layer("Eltwise", "eltwise_param { coeff: 3 }"), "Power"),
    "axpy": case(layer("Axpy", "", "a x z"), "Flatten Scale Eltwise", a=(2, 4, 1, 1), z=IMAGE),
    "gate of channels": case(layer("ScaleChannels", "", "x z"), "Flatten Scale", z=(2, 4, 1, 1)),
    "gate of rows": case(layer("ScaleChannels", "", "x z"), "Reshape Tile Scale", z=(2, 1, 6, 1)),
    "gate of pixels": case(layer("ChannelScale", "", "x z"), "Tile Eltwise", z=(2, 1, 6, 8)),
    "shortcut down": case(layer("Shortcut", "", "x z"), "Convolution Convolution Eltwise", z=(2, 2, 12, 16)),
    "shortcut up": case(
        layer("Shortcut", "eltwise_param { coeff: [2, 3] }", "x z"),
        "Deconvolution Convolution Slice Eltwise Silence",
        z=(2, 6, 3, 4),
    ),
    "unit weights": case(
        layer("InnerProduct", "inner_product_param { num_output: 3 normalize: true }"), "InnerProduct"
    ),
    "batch norm with a scale": case(layer("BatchNorm", "batch_norm_param { scale_bias: true }"), "BatchNorm Scale"),
    "pspnet's bn": case(layer("BN", "bn_param { frozen: true }"), "BatchNorm Scale"),
    "segnet's bn": case(layer("BN"), "BatchNorm Scale"),
    "segnet's bn for inference": case(layer("BN", "bn_param { bn_mode: INFERENCE }"), "Scale"),
    "ssd's normalize": case(
        layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
        "Power Convolution Power Tile Eltwise Scale",
    ),
    "normalize an item": case(layer("Normalize", "norm_param { }"), "Power Reduction Power Scale Scale"),
    "normalize features": case(layer("Normalize"), "Power Reduction Power Scale", (3, 5)),
    "normalize by l1": case(
        layer("Normalize", 'normalize_param { normalize_type: "L1" }', tops="y norm"),
        "AbsVal Convolution Power Tile Eltwise Power",
    ),
    "group norm": case(
        layer("GroupNorm", "group_norm_param { group: 2 eps: 0.5 }"), f"Reshape {ROW_NORM} Reshape Scale"
    ),
    "layer norm of rows": case(
        layer("LayerNorm", "layer_norm_param { axis: -2 num_axes: 2 eps: 0.5 }"), f"{ROW_NORM} Scale"
    ),
    "layer norm of pixels": case(
        layer("LayerNorm"), "Convolution Tile Eltwise Power Convolution Power Tile Eltwise Scale"
    ),
    "channel norm": case(layer("ChannelNorm"), "Power Convolution Power"),
    "in place": case(
        conv("kernel_size: 1")
        + layer("Swish", "", "y", "y", "a")
        + layer("ReLU", "", "y", "y", "b")
        + layer("AbsVal", "", "y", "y", "c"),
        "Convolution Sigmoid Eltwise ReLU AbsVal",
    ),
    "in place on the input": case(layer("ReLU6", "", "x", "x", "a") + layer("TanH"), f"ReLU {AT_MOST} TanH"),
    "in place on a view": case(
        layer("TanH", tops="a") + layer("Flatten", "", "a") + layer("ReLU", "", "y", "y", "b"), "TanH Flatten ReLU"
    ),
    "eltwise in place": case(layer("TanH") + layer("Eltwise", "", "y x", "y", "sum"), "TanH Eltwise"),
    "settings of other forks": case(
        conv('kernel_size: 1 weight_filler { type: "diagonal" } } forward_type: FLOAT16 swish_param {'), "Convolution"
    ),
}


def any_pooling(rng):
    size, stride, method = rng.integers(1, 5), rng.integers(1, 4), rng.choice(["MAX", "AVE"])
    pads = " ".join(f"pad_{side}: {rng.integers(size)}" for side in "tlbr")
    text = pool(f"pool: {method} kernel_size: {size} stride: {stride} {pads} round_mode: FLOOR")
    return case(text, "", (1, 2, *rng.integers(4, 9, 2).tolist()))


CASES |= {f"random pooling {seed}": any_pooling(np.random.default_rng(seed)) for seed in range(30)}


def with_weights(text, shapes):
    """A net with random weights inside it."""
    inputs = [layer("Input", f"input_param {{ shape {{ dim: {list(s)} }} }}", "", name) for name, s in shapes.items()]
    net, rng = Net("".join(inputs) + text), np.random.default_rng(1)
    definition = caffe_pb2.NetParameter()
    definition.CopyFrom(net.wiring.definition.param)
    for written in definition.layer:
        for blob in net.params.get(written.name, []):
            blob.data[...] = rng.uniform(0.2, 1, blob.shape)
            blob.to_proto(False, into=written.blobs.add())
    return definition


@cache
def rewritten(name):
    """The plain net of a case, its inputs, and the original's outputs."""
    text, _, shapes = CASES[name]
    rng, definition = np.random.default_rng(2), with_weights(text, shapes)
    inputs = {blob: rng.normal(0, 4, shape).astype(np.float32) for blob, shape in shapes.items()}
    return to_plain(definition, check=False), inputs, Net(definition).forward(**inputs)


@pytest.mark.filterwarnings("ignore:.*ignores its")
@pytest.mark.parametrize("name", CASES)
def test_rewrite_gives_the_same_values_in_bvlcs_layers(name):
    plain, inputs, expected = rewritten(name)
    if types := CASES[name][1]:
        assert [new.type for new in plain.layer if new.type != "Input"] == types
    assert {new.type for new in plain.layer} <= release.TYPES
    assert not [field.name for new in plain.layer for _, field in release.foreign_fields(new)]
    actual = Net(plain).forward(**inputs)
    assert actual.keys() == expected.keys()
    for blob, values in expected.items():
        assert_close(actual[blob], values, DOT_PRODUCT, blob)


RUN_IN_BVLC = """
import json, sys, caffe, numpy as np
from caffe.proto import caffe_pb2
for n in range(int(sys.argv[1])):
    net = caffe.Net(f"{n}.prototxt", caffe.TEST, weights=f"{n}.caffemodel")
    np.savez(f"{n}.out.npz", **net.forward(**np.load(f"{n}.in.npz")))
messages = caffe_pb2.DESCRIPTOR.message_types_by_name
fields = {name: [field.name for field in message.fields] for name, message in messages.items()}
values = {e.full_name: list(e.values_by_name) for message in messages.values() for e in message.enum_types}
json.dump({"types": list(caffe.layer_type_list()), "fields": fields, "values": values}, open("schema.json", "w"))
"""


@pytest.mark.filterwarnings("ignore:.*ignores its")
def test_bvlc_gives_the_same_values_and_has_the_types_and_fields_that_we_expect(bvlc, tmp_path):
    for number, name in enumerate(CASES):
        plain, inputs, _ = rewritten(name)
        write_binary(tmp_path / f"{number}.caffemodel", plain)
        bare = caffe_pb2.NetParameter(layer=plain.layer)
        for new in bare.layer:
            new.ClearField("blobs")
        write_text(tmp_path / f"{number}.prototxt", bare)
        np.savez(tmp_path / f"{number}.in.npz", **inputs)
    command = [bvlc / "python", "-E", "-c", RUN_IN_BVLC, str(len(CASES))]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-2000:]
    for number, name in enumerate(CASES):
        with np.load(tmp_path / f"{number}.out.npz") as actual:
            for blob, values in rewritten(name)[2].items():
                assert_close(actual[blob], values, DOT_PRODUCT, f"{name}: {blob}")

    schema = json.loads((tmp_path / "schema.json").read_text())
    assert set(schema["types"]) == release.TYPES
    for name, fields in schema["fields"].items():
        if name not in ("NetParameter", "SolverParameter", "SolverState", "V1LayerParameter"):
            ours = caffe_pb2.DESCRIPTOR.message_types_by_name[name].fields
            assert {field.name for field in ours if release.has_field(field)} == set(fields), name
    for name, values in schema["values"].items():
        if not name.endswith("Engine") and name.split(".")[1] not in ("SolverParameter", "V1LayerParameter"):
            message, enum = name.split(".")[1:]
            ours = caffe_pb2.DESCRIPTOR.message_types_by_name[message].enum_types_by_name[enum]
            assert set(ours.values_by_name) - {"PRE_FIXED"} == set(values), name


def test_layers_without_a_rewrite_are_one_error_that_says_where_to_cut():
    text = (
        conv("kernel_size: 1", tops="a")
        + layer("Dropout", "dropout_param { sample_weights_test: true }", "a", "b")
        + layer("ReLU", "", "a", "c")
        + layer("Correlation", "correlation_param { kernel_size: 1 max_displacement: 1 }", "b c", "d")
        + layer("TanH", "", "x", "e")
    )
    with pytest.raises(NotPlainError) as caught:
        to_plain(with_weights(text, {"x": IMAGE}))
    assert "'b' (Dropout): sample_weights_test\n  'd' (Correlation)\n" in str(caught.value)
    assert "a,c,e" in str(caught.value)
    assert caught.value.cut == ["a", "c", "e"]


def test_blobs_keep_their_names_and_layers_stay_in_place_where_bvlc_allows_it():
    plain, *_ = rewritten("in place")
    wires = [(new.name, *new.bottom, *new.top) for new in plain.layer[1:]]
    assert wires == [
        ("y", "x", "y_2"),
        ("a_sigmoid", "y_2", "a_sigmoid"),
        ("a", "y_2", "a_sigmoid", "a_eltwise"),
        ("b", "a_eltwise", "a_eltwise"),
        ("c", "a_eltwise", "y"),
    ]


def test_old_syntax_and_results_that_are_not_numbers_pass_the_check():
    text = (
        'input: "x" input_shape { dim: [2, 8] }' + layer("Log", tops="a") + layer("Log", "", "a", "b") + layer("Mish")
    )
    plain = Net(to_plain(parse_text(text, caffe_pb2.NetParameter)))
    assert (plain.inputs, plain.outputs) == (["x"], ["b", "y"])


def test_every_rule_has_a_case():
    assert not [kind for kind in RULES if not any(f'type: "{kind}"' in text for text, *_ in CASES.values())]


def test_a_wrong_rewrite_is_caught(monkeypatch):
    definition = with_weights(layer("Swish") + layer("ArgMax", "", "y", "best"), {"x": IMAGE})
    to_plain(definition)
    monkeypatch.setitem(RULES, "Swish", lambda net, _, x: net.add("ReLU", x))
    with pytest.raises(CaffeError, match="disagrees with the original: 'y'"):
        to_plain(definition)


@pytest.mark.parametrize(
    ("text", "shape", "reason"),
    [
        (layer("LRN"), (1, 3, 4), "a bottom with 3 axes"),
        (layer("Flip"), (1, 1, 1, 5000), "5000 x 5000"),
        (pool("kernel_size: 3 stride: 2", "p m") + layer("Upsample", "", "p m"), IMAGE, "windows which tile"),
    ],
)
def test_a_refusal_gives_its_reason(text, shape, reason):
    with pytest.raises(NotPlainError, match=reason):
        to_plain(with_weights(text, {"x": shape}))


def test_import_cuts_a_yolo_where_its_error_says(tmp_path, capfd):
    paths = [str(tmp_path / f"net.{suffix}") for suffix in ("cfg", "weights", "prototxt", "caffemodel")]
    sections = (
        "[net] width=8 height=8 channels=3 [convolutional] filters=6 size=1 activation=mish "
        "[maxpool] size=2 stride=2 [maxpool] size=2 stride=1 [upsample] stride=2 [yolo] classes=1 num=1 anchors=2,3"
    )
    (tmp_path / "net.cfg").write_text(sections.replace(" ", "\n"))
    header = np.array([0, 2, 0, 0, 0], "<i4")
    (tmp_path / "net.weights").write_bytes(header.tobytes() + np.random.default_rng(4).random(24, "f").tobytes())
    assert main(["import", "-plain", *paths]) == 1
    assert "-outputs upsample_3 " in capfd.readouterr().err
    assert not (tmp_path / "net.prototxt").exists()

    assert main(["import", "-plain", "-outputs", "upsample_3", *paths]) == 0
    net, x = Net(paths[2], weights=paths[3], strict=True), np.random.default_rng(5).random((1, 3, 8, 8))
    assert {new.type for new in net.layers} <= release.TYPES
    expected = read_darknet(*paths[:2]).forward(["upsample_3"], data=x)
    assert_close(net.forward(data=x)["upsample_3"], expected["upsample_3"], DOT_PRODUCT)
