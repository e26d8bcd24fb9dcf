"""Forks' spellings, against naive references, and the names that mean two things."""

import warnings
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from caffelite import TEST, Layer, Net
from caffelite.errors import CaffeError, CaffeWarning
from caffelite.layers import base
from caffelite.proto import encode_blob, read_net, read_solver
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.proto.spellings import users_types

X = np.random.default_rng(0).standard_normal((2, 8, 4, 6), np.float32)
CLIP = np.random.default_rng(1).standard_normal((2, 3, 4, 5, 6), np.float32)
C3D = "kernel_size: 3 kernel_depth: 2 stride: 2 temporal_stride: 1"
ND = "kernel_shape { dim: [2, 3, 3] } stride_shape { dim: [1, 2, 2] }"


@pytest.fixture(autouse=True)
def no_named_fork(monkeypatch):
    monkeypatch.delenv("CAFFELITE_FORK", raising=False)


def source(name, shape):
    return f'layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ shape {{ dim: {list(shape)} }} }} }}\n'


def layer(kind, settings="", bottoms="x", top="y"):
    return f'layer {{ name: "{top}" type: "{kind}" bottom: {bottoms.split()} top: "{top}" {settings} }}\n'


def run(kind, settings="", x=X):
    definition = read_net(source("x", x.shape) + layer(kind, settings))
    assert read_net(definition.param).param == definition.param
    return Net(definition, TEST).forward(x=x)["y"]


def weights(**layers):
    net = NetParameter()
    for name, arrays in layers.items():
        net.layer.add(name=name).blobs.extend(encode_blob(np.float32(array)) for array in arrays)
    return net.SerializeToString()


def to_space(x, channel):
    """Blocks of 2 x 2, whose pixel (i, j) in channel c comes from `channel(c, i, j)`."""
    y = np.empty((len(x), x.shape[1] // 4, x.shape[2] * 2, x.shape[3] * 2), x.dtype)
    for c, i, j in product(range(y.shape[1]), range(2), range(2)):
        y[:, c, i::2, j::2] = x[:, channel(c, i, j)]
    return y


def resized(x, height, width, place):
    """Linear interpolation at `place(i, old, new)`, along rows and then along columns."""
    for axis, new in (2, height), (3, width):
        old = x.shape[axis]
        places = [place(i, old, new) for i in range(new)]
        x = np.apply_along_axis(lambda line, at: np.interp(at, range(len(line)), line), axis, x, places)
    return x


def nearest(i, old, new):
    return i * old // new


def corners(i, old, new):
    return i * (old - 1) / (new - 1)


def centres(i, old, new):
    return (i + 0.5) * old / new - 0.5


SPREAD = to_space(X, lambda c, i, j: (2 * i + j) * 2 + c)
GATHERED = np.concatenate([X[..., i::2, j::2] for i in range(2) for j in range(2)], axis=1)
UNIT = X / np.linalg.norm(X.reshape(2, -1), axis=1).reshape(2, 1, 1, 1)
RESULTS = [
    ("Transpose", "transpose_param { dim: [2, 0, 3, 1] }", X.transpose(2, 0, 3, 1)),
    ("Reverse", "", X[::-1]),
    ("Reverse", "reverse_param { axis: 2 }", X[:, :, ::-1]),
    *(
        (name, "normalize_param { across_spatial: true }", UNIT)
        for name in ("L2Norm", "L2Normalization", "Normalization", "NormL2")
    ),
    ("Tiling", "tiling_param { tile_dim: 2 }", to_space(X, lambda c, i, j: 4 * c + 2 * i + j)),
    ("GSTiling", "gs_tiling_param { stride: 2 reverse: true }", SPREAD),
    ("GSTiling", "gs_tiling_param { stride: 2 }", GATHERED),
    ("Reorg", "reorg_param { stride: 2 reverse: true }", SPREAD),
    ("PassThrough", "pass_through_param { num_output: 32 block_height: 2 block_width: 2 }", GATHERED),
    ("Upsample", "upsample_param { height_scale: 2 width_scale: 2 mode: NEAREST }", resized(X, 8, 12, nearest)),
    ("Upsample", "upsample_param { height_scale: 3 width_scale: 2 mode: NEAREST }", resized(X, 12, 12, nearest)),
    ("Upsample", "upsample_param { height: 7 width: 4 mode: NEAREST }", resized(X, 7, 4, nearest)),
    ("Upsample", "upsample_param { height_scale: 2 width_scale: 3 }", resized(X, 8, 18, corners)),
    ("DeephiResize", "deephi_resize_param { scale_h: 2 scale_w: 2 resize_type: NEAREST }", resized(X, 8, 12, nearest)),
    ("DeephiResize", "deephi_resize_param { scale_h: 1.5 scale_w: .5 resize_type: 0 }", resized(X, 6, 3, centres)),
    ("DeephiResize", "deephi_resize_param { new_height: 9 new_width: 7 resize_type: 0 }", resized(X, 9, 7, centres)),
    ("Padding", "padding_param { pad_beg: 1 pad_end: 2 }", np.pad(X, [(0, 0), (0, 0), (1, 2), (1, 2)])),
    ("Padding", "padding_param { pad_beg: -1 pad_end: -2 }", X[..., 1:-2, 1:-2]),
    ("ContinuationIndicator", "continuation_indicator_param { time_step: 3 batch_size: 2 }", [[0, 0], [1, 1], [1, 1]]),
]


@pytest.mark.parametrize(("kind", "settings", "expected"), RESULTS, ids=[row[0] for row in RESULTS])
def test_results(kind, settings, expected):
    assert_allclose(run(kind, settings), np.float32(expected), atol=2e-6, strict=True)


LINEAR = [row[:2] for row in RESULTS if row[2] is not UNIT and row[0] != "ContinuationIndicator"]


@pytest.mark.parametrize(("kind", "settings"), LINEAR)
def test_a_linear_layers_gradient_is_its_transpose(kind, settings):
    net = Net("force_backward: true\n" + source("x", X.shape) + layer(kind, settings), TEST)
    y = net.forward(x=X)["y"]
    dy = y + np.random.default_rng(2).standard_normal(y.shape, np.float32)
    assert_allclose(np.vdot(net.backward(y=dy)["x"], X), np.vdot(dy, y), rtol=1e-5)


def test_a_norm_of_whole_items_is_a_guess_only_where_there_are_pixels():
    with pytest.warns(CaffeWarning, match="L2Norm layer .* each whole item"):
        assert_allclose(run("L2Norm", ""), UNIT, atol=2e-6)
    with warnings.catch_warnings(action="error"):
        Net(source("x", (2, 8, 1, 1)) + layer("L2Norm", ""), TEST)
        by_pixel = run("L2Norm", "normalize_param { across_spatial: false }")
    assert_allclose(by_pixel, X / np.linalg.norm(X, axis=1, keepdims=True), atol=2e-6)


def test_regions_of_a_placeholders_shape_are_refused_only_by_a_pass():
    pooling = layer("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 2 }", "x rois")
    net = Net(source("x", X.shape) + source("rois", (1, 4)) + pooling, TEST)
    with pytest.raises(CaffeError, match="five numbers"):
        net.forward()
    net.blobs["rois"].reshape(3, 5)
    assert net.forward()["y"].shape == (3, 8, 2, 2)


@pytest.mark.parametrize(("kind", "settings"), [("Interp", ""), ("Upsample", "upsample_param { mode: BILINEAR }")])
def test_a_second_bottom_gives_the_size(kind, settings):
    net = Net(source("x", X.shape) + source("like", (1, 1, 7, 9)) + layer(kind, settings, "x like"), TEST)
    net.blobs["x"].data[...] = X
    assert_allclose(net.forward()["y"], resized(X, 7, 9, corners), atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Pooling3D", f"pooling3d_param {{ {C3D} }}"),
        ("Pooling3D", f"pooling_param {{ {C3D} }}"),
        ("NdPooling", f"pooling_param {{ {ND} }}"),
        ("Pooling", "pooling_param { kernel_size: [2, 3, 3] # stride: [9]\n stride: [1,\n 2, 2] }"),
        ("Pooling", "pooling_param { kernel_size: 2 stride: 1 kernel_size: 3 kernel_size: 3 stride: 2 stride: 2 }"),
    ],
)
def test_pooling_of_clips(kind, settings):
    expected = np.empty((2, 3, 3, 2, 3), np.float32)
    for t, i, j in np.ndindex(expected.shape[2:]):
        expected[:, :, t, i, j] = CLIP[:, :, t : t + 2, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3].max((2, 3, 4))
    assert_array_equal(run(kind, settings, CLIP), expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Convolution3D", f"convolution3d_param {{ num_output: 4 {C3D} temporal_pad: 1 filter_group: 2 }}"),
        ("NdConvolution", f"convolution_param {{ num_output: 4 {ND} pad_shape {{ dim: [1, 0, 0] }} }}"),
    ],
)
def test_convolution_of_clips(kind, settings):
    plain = "convolution_param { num_output: 4 kernel_size: [2, 3, 3] stride: [1, 2, 2] pad: [1, 0, 0] }"
    (ours,), (theirs,) = read_net(layer("Convolution", plain)).param.layer, read_net(layer(kind, settings)).param.layer
    assert (theirs.type, theirs.convolution_param) == (ours.type, ours.convolution_param)


def test_c3ds_old_syntax_has_five_input_dims():
    text = f"""input: "x" input_dim: {list(CLIP.shape)}
        layers {{ name: "c" type: CONVOLUTION3D bottom: "x" top: "c" convolution_param {{ num_output: 4 {C3D} }} }}"""
    net = Net(text, TEST, weights=weights(c=[np.zeros((4, 3, 2, 3, 3)), np.ones((1, 1, 1, 1, 4))]))
    assert_array_equal(net.forward(x=CLIP)["c"], np.ones((2, 4, 3, 2, 2)))


def test_deeplabs_leftovers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loadmat = pytest.importorskip("scipy.io").loadmat
    (tmp_path / "ids.txt").write_text("first.png 1\n")
    text = f"""input: "x" input_dim: {list(X.shape)}
        layers {{ name: "c" type: CONVOLUTION bottom: "x" top: "c" strict_dim: false
                  convolution_param {{ num_output: 1 kernel_size: 2 hole_h: 1 hole_w: 2 bias_term: false }} }}
        layers {{ type: PADDING bottom: "c" top: "p" padding_param {{ pad_beg: -1 }} }}
        layers {{ type: MAT_WRITE bottom: "p" mat_write_param {{ prefix: "./" source: "ids.txt" strip: 4 }} }}"""
    net = Net(text, TEST, weights=weights(c=[np.eye(1, 32)]))
    net.forward(x=X)
    assert_array_equal(loadmat(tmp_path / "first_blob_0.mat")["data"].T, X[:, :1, 1:3, 1:4], strict=True)
    with pytest.raises(CaffeError, match=r"ids.txt has 1 name.*pass 2"):
        net.forward()


@pytest.mark.parametrize(("written", "meant"), [("true", "PIXEL"), ("false", "NONE")])
def test_has_label(written, meant):
    old, new = (f"image_data_param {{ {field} }}" for field in (f"has_label: {written}", f"label_type: {meant}"))
    assert read_net(layer("ImageSegData", old)).param == read_net(layer("ImageSegData", new)).param


def test_settings_that_change_no_result():
    net = 'richness: 9 mem_param { exclude_blob: "x" } engine: "MKLDNN" multinode {} global_grad_scale: 8\n'
    settings = 'engine: "CAFFE" forward_type: FLOAT16 cudnn_math_override: 1 relu_param { engine: MKL2017 }'
    assert_array_equal(Net(net + source("x", X.shape) + layer("ReLU", settings)).forward(x=X)["y"], X.clip(0))


@pytest.mark.parametrize("devices", ["device_id: [2, 3]", "device_id: 2\ndevice_id: 3"])
def test_a_device_for_each_rank(devices):
    assert read_solver(f"richness: 200 group_id: [0, 0] {devices}").rank_device_id == [2, 3]


@pytest.mark.parametrize(
    ("mark", "text"),
    [
        ("quantize", "quantize: true\n" + layer("Power")),
        ("quantization_param", layer("Power", "quantization_param { bw_layer_in: 8 scale_in: 0.8 }")),
        ("FixedNeuron", layer("FixedNeuron", "fixed_param { fixed_method: OVER_FLOW bit_width: 8 }")),
    ],
)
def test_eight_bits_give_way_to_float_with_one_warning(mark, text):
    with pytest.warns(CaffeWarning, match=f"8-bit arithmetic .*{mark}") as caught:
        net = Net(source("x", X.shape) + text, TEST)
    assert len(caught) == 1
    assert_array_equal(net.forward(x=X)["y"], X)


@pytest.mark.parametrize(
    ("kind", "settings", "complaint"),
    [
        ("ReLU", "no_such_setting: 1", "unknown field"),
        ("Transpose", "", "needs a dim"),
        ("Reverse", "reverse_param { axis: 4 }", "axis 4"),
        ("Tiling", "", "tile_dim is missing"),
        ("PassThrough", "pass_through_param { block_height: 2 block_width: 1 }", "must be equal"),
        ("Upsample", "upsample_param { scale: 2 mode: NEAREST }", "different forks"),
        ("Upsample", "upsample_param { height_scale: 2 }", "height_scale and width_scale"),
        ("DeephiResize", "deephi_resize_param { scale_h: 2 resize_type: NEAREST }", "scale_h and scale_w"),
        ("DeephiResize", "deephi_resize_param { scale_h: 2 scale_w: nan resize_type: NEAREST }", "positive and finite"),
        ("Convolution3D", "convolution3d_param { kernel_size: 3 }", "kernel_depth is missing"),
        ("NdConvolution", "convolution_param { kernel_shape { dim: -1 } }", "out of range"),
        ("NdConvolution", "convolution_param { kernel_shape { dim: 1 } kernel_size: 1 }", "its other name"),
        ("NdPooling", f"pooling_param {{ {ND} }}", "2 spatial axes"),
        ("Pooling", "pooling_param { kernel_size: 2 kernel_size: 3 }", "kernel_size"),
        ("Padding", "padding_param { pad_beg: -4 }", "nothing is left"),
        ("ContinuationIndicator", "", "time_step"),
        ("AutoCrop", "", "takes 2 bottom"),
    ],
)
def test_mistakes_name_their_line_and_layer(kind, settings, complaint):
    with pytest.raises(CaffeError, match=f"<text>:2: layer 'y'.*{complaint}"):
        run(kind, settings)


def test_lines_survive_a_respelled_list():
    with pytest.raises(CaffeError, match=":4: layer 'z'"):
        read_net(layer("Pooling", "pooling_param { pad: [1,\n1,\n1] }") + layer("ReLU", "slip: 1", top="z"))


def test_a_users_class_keeps_its_type():
    try:

        class Reverse(Layer, type="Reverse"):
            pass

        assert isinstance(Net(source("x", X.shape) + layer("Reverse"), TEST).layers[1], Reverse)
    finally:
        users_types.remove("Reverse")
        del base._registry["Reverse"]


def fcn(kind, pad=5, stride=2):
    """Its blob `up` starts `pad` pixels before `x`."""
    return (
        source("x", (1, 1, 12, 12))
        + layer("Convolution", f"convolution_param {{ num_output: 1 kernel_size: 3 pad: {pad} }}", top="c")
        + layer("ReLU", "", "c", "c")
        + layer("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }", "c", "p")
        + layer("Deconvolution", f"convolution_param {{ num_output: 1 kernel_size: 4 stride: {stride} }}", "p", "up")
        + layer(kind, "", "up x")
    )


def offsets(text):
    return list(read_net(text).param.layer[-1].crop_param.offset)


class TestCrop:
    def test_an_aligned_crop_leaves_a_spot_where_it_was(self):
        net = Net(
            fcn("AutoCrop"), TEST, weights=weights(c=[np.ones((1, 1, 3, 3)), [0]], up=[np.ones((1, 1, 4, 4)), [0]])
        )
        x = np.zeros((1, 1, 12, 12), np.float32)
        x[..., 4:6, 6:8] = 1
        y = net.forward(x=x)["y"][0, 0]
        assert_allclose([np.average(places, weights=y) for places in np.indices(y.shape)], [4.5, 6.5])

    def test_a_plain_one_is_bvlcs_with_a_warning(self):
        with pytest.warns(CaffeWarning, match="row 5 and column 5.*CAFFELITE_FORK"):
            assert offsets(fcn("Crop")) == []

    @pytest.mark.parametrize(("fork", "expected"), [("hed", [5, 5]), ("BVLC", [])])
    def test_the_user_names_the_fork(self, fork, expected, monkeypatch):
        monkeypatch.setenv("CAFFELITE_FORK", fork)
        assert offsets(fcn("Crop")) == expected

    def test_an_unknown_fork(self, monkeypatch):
        monkeypatch.setenv("CAFFELITE_FORK", "head")
        with pytest.raises(CaffeError, match=r"'head', but must be one of .*hed"):
            offsets(fcn("Crop"))

    def test_heds_data_layer_names_it_too(self):
        assert offsets(fcn("Crop").replace('"Input"', '"ImageLabelmapData"')) == [5, 5]

    @pytest.mark.parametrize("text", [fcn("Crop", pad=0), fcn("Crop", stride=3)], ids=["at 0", "no alignment"])
    def test_no_warning_where_there_is_no_doubt(self, text):
        with warnings.catch_warnings(action="error"):
            assert offsets(text) == []

    def test_what_cannot_be_aligned(self):
        with pytest.raises(CaffeError, match=":6: layer 'y': its bottoms have different strides, 2/3 and 1"):
            offsets(fcn("AutoCrop", stride=3))

    def test_the_old_type_always_aligns(self):
        text = """
            layers { type: CONVOLUTION bottom: "x" top: "c" convolution_param { kernel_size: 3 pad_h: 4 pad_w: 2 } }
            layers { type: CROP bottom: ["c", "x"] top: "y" }"""
        assert offsets(text) == [3, 1]

    def test_heds_own_net(self, corpus, monkeypatch):
        monkeypatch.setenv("CAFFELITE_FORK", "hed")
        layers = read_net(corpus / "s9xie+hed/examples/hed/deploy.prototxt").param.layer
        assert [layer.crop_param.offset[0] for layer in layers if layer.type == "Crop"] == [34, 35, 36, 38, 42]


@pytest.mark.parametrize(("channels", "rows"), [(12, []), (24, [0.5, 1])])
def test_textboxes_is_known_by_its_predictions(channels, rows):
    text = (
        layer("Convolution", f"convolution_param {{ num_output: {channels} }}", top="c")
        + layer("Permute", "", "c", "p")
        + layer("Flatten", "", "p", "f")
        + layer("DetectionOutput", "", "f scores priors")
        + layer("PriorBox", "prior_box_param { min_size: 30 aspect_ratio: 2 }", top="priors")
    )
    assert read_net(text).param.layer[-1].prior_box_param.offset_h == rows


@pytest.mark.parametrize(("fork", "coordinates"), [("pwc-net", "RELATIVE"), ("liteflownet", "ABSOLUTE")])
def test_the_user_names_the_fork_of_a_warp(fork, coordinates, monkeypatch):
    written_out = read_net(layer("Warp", f"warp_param {{ coordinates: {coordinates} }}")).param
    monkeypatch.setenv("CAFFELITE_FORK", fork)
    assert read_net(layer("Warp")).param == written_out


def test_tiny_yolos_pooling(monkeypatch):
    text = source("x", X.shape) + layer("ReLU", "relu_param { negative_slope: 0.1 }", top="r")
    text += layer("Pooling", "pooling_param { kernel_size: 2 stride: 1 }", "r")
    with pytest.warns(CaffeWarning, match="CAFFELITE_FORK to darknet2caffe"):
        assert Net(text, TEST).blobs["y"].shape == (2, 8, 3, 5)
    monkeypatch.setenv("CAFFELITE_FORK", "darknet2caffe")
    assert Net(text, TEST).blobs["y"].shape == X.shape
