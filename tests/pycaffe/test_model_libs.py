"""The builders give the published architectures, under the names that the published weights have."""

from collections import Counter

import numpy as np
import pytest

import caffelite as caffe
from caffelite import model_libs as libs
from caffelite.errors import DefinitionError
from caffelite.model_libs import L, P


def start(side=8):
    spec = caffe.NetSpec()
    spec.data = L.Input(shape={"dim": [1, 3, side, side]})
    return spec


def by_name(spec):
    return {layer.name: layer for layer in spec.to_proto().layer}


def load(spec):
    """Without the fillers, which take long on nets of this size."""
    definition = spec.to_proto()
    for layer in definition.layer:
        if layer.type == "Convolution":
            layer.convolution_param.ClearField("weight_filler")
    return caffe.Net(str(definition), caffe.TEST)


def test_a_star_import_brings_what_scripts_count_on():
    scope = {}
    exec("from caffe.model_libs import *", scope)
    script = "P.Resize.WARP, P.MultiBoxLoss.SMOOTH_L1, P.Solver.GPU, caffe_pb2.EmitConstraint.CENTER, os.curdir"
    assert eval(script, scope) == (1, 1, 1, 0, ".")
    assert scope["caffe"].NetSpec is caffe.NetSpec
    assert scope["VGGNetBody"] is caffe.model_libs.VGGNetBody


def test_folders(tmp_path):
    folder = tmp_path / "a/b"
    assert not libs.check_if_exist(folder)
    for _ in range(2):
        libs.make_if_not_exist(folder)
    assert libs.check_if_exist(str(folder))


def test_ssd300_has_the_priors_and_weights_of_the_paper():
    spec = libs.VGGNetBody(start(300), "data", fully_conv=True, reduced=True, dilated=True, dropout=False)
    for number, channels, pad, stride in (6, 256, 1, 2), (7, 128, 1, 2), (8, 128, 0, 1), (9, 128, 0, 1):
        libs.ConvBNLayer(spec, spec.keys()[-1], f"conv{number}_1", False, True, channels, 1, 0, 1)
        libs.ConvBNLayer(spec, spec.keys()[-1], f"conv{number}_2", False, True, 2 * channels, 3, pad, stride)
    heads = libs.CreateMultiBoxHead(
        spec,
        num_classes=21,
        from_layers=["conv4_3", "fc7", "conv6_2", "conv7_2", "conv8_2", "conv9_2"],
        normalizations=[20, -1, -1, -1, -1, -1],
        min_sizes=[30, 60, 111, 162, 213, 264],
        max_sizes=[60, 111, 162, 213, 264, 315],
        aspect_ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        use_batchnorm=False,
        kernel_size=3,
        pad=1,
    )
    assert heads == [spec.mbox_loc, spec.mbox_conf, spec.mbox_priorbox]
    net = load(spec)
    shapes = [net.blobs[f"mbox_{kind}"].shape for kind in ("loc", "conf", "priorbox")]
    assert shapes == [(1, 8732 * 4), (1, 8732 * 21), (1, 2, 8732 * 4)]
    assert sum(blob.count for blobs in net.params.values() for blob in blobs) == 26_285_486
    assert "conv4_3_norm_mbox_conf" in net.params


BODIES = [  # builder, options, the image's side, convolutions, a blob near the end and its shape
    (libs.VGGNetBody, {"need_fc": False}, 64, 13, "conv5_3", (512, 4, 4)),
    (libs.VGGNetBody, {"need_fc": False, "dilate_pool4": True}, 64, 13, "conv5_3", (512, 8, 8)),
    (libs.VGGNetBody, {"nopool": True, "fully_conv": True, "reduced": True}, 64, 20, "fc7", (1024, 2, 2)),
    (libs.VGGNetBody, {}, 32, 13, "fc7", (4096,)),
    (libs.ZFNetBody, {"fully_conv": True, "reduced": True, "dilated": True}, 300, 7, "fc7", (1024, 20, 20)),
    (libs.ZFNetBody, {"need_fc8": True}, 32, 5, "prob", (1000,)),
    (libs.ResNet101Body, {"use_dilation_conv5": True}, 224, 104, "res5c", (2048, 14, 14)),
    (libs.ResNet152Body, {}, 224, 155, "res4b35", (1024, 14, 14)),
    (libs.InceptionV3Body, {"output_pred": True}, 299, 94, "mixed_10/tower_1/mixed", (768, 8, 8)),
]


@pytest.mark.parametrize(("builder", "options", "side", "convolutions", "blob", "shape"), BODIES)
def test_bodies(builder, options, side, convolutions, blob, shape):
    spec = builder(start(side), "data", **options)
    assert Counter(layer.type for layer in spec.to_proto().layer)["Convolution"] == convolutions
    assert load(spec).blobs[blob].shape[1:] == shape


def test_frozen_layers_do_not_learn():
    layers = by_name(libs.VGGNetBody(start(), "data", need_fc=False, freeze_layers=["conv1_1", "fc6"]))
    assert [(part.lr_mult, part.decay_mult) for part in layers["conv1_1"].param] == [(0, 0), (0, 0)]
    assert [(part.lr_mult, part.decay_mult) for part in layers["conv1_2"].param] == [(1, 1), (2, 0)]


def test_a_residual_block_has_the_names_of_the_published_weights():
    libs.ResBody(spec := start(), "data", "2a", 2, 2, 4, 1, True, use_global_stats=True)
    layers = by_name(spec)
    assert list(layers)[1:4] == ["res2a_branch1", "bn2a_branch1", "scale2a_branch1"]
    assert layers["res2a"].bottom == ["res2a_branch1", "res2a_branch2c"]
    assert layers["bn2a_branch2b"].batch_norm_param.use_global_stats
    assert [part.lr_mult for part in layers["scale2a_branch2b"].param] == [0, 0]


def test_a_square_kernel_may_have_a_stride_for_each_axis():
    libs.ConvBNLayer(spec := start(), "data", "conv", True, True, 2, 3, 1, [1, 2], use_scale=False)
    assert spec.keys() == ["data", "conv", "conv_bn", "conv_bias", "conv_relu"]
    assert load(spec).blobs["conv"].shape == (1, 2, 8, 4)


def test_a_tower_leaves_its_description_as_it_was():
    layers = [{"name": "pool", "pool": P.Pooling.AVE, "kernel_size": 2}]
    spec = start()
    assert [libs.InceptionTower(spec, "data", name, layers) for name in "ab"] == [spec["a/pool"], spec["b/pool"]]


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("ratios", [[], [2], [1, 2, 0.5], [3, 1 / 3]])
@pytest.mark.parametrize("max_sizes", [[], [[4, 6]]])
def test_the_head_predicts_for_each_prior(flip, ratios, max_sizes):
    libs.CreateMultiBoxHead(
        spec := start(2), num_classes=3, from_layers=["data"], min_sizes=[[2, 3]], max_sizes=max_sizes, flip=flip,
        aspect_ratios=[ratios], use_objectness=True, share_location=False, inter_layer_depth=[2],
    )  # fmt: skip
    widths = [load(spec).blobs[f"mbox_{kind}"].shape[-1] for kind in ("priorbox", "loc", "conf", "objectness")]
    np.testing.assert_array_equal(widths, widths[0] // 4 * np.array([4, 12, 3, 2]))


def test_the_data_layer():
    spec = caffe.NetSpec()
    spec.data, spec.label = libs.CreateAnnotatedDataLayer("db", 4, train=False, transform_param={"mirror": True})
    (layer,) = spec.to_proto().layer
    assert (layer.type, layer.top, layer.include[0].phase) == ("AnnotatedData", ["data", "label"], caffe.TEST)
    assert (layer.data_param.source, layer.data_param.batch_size, layer.transform_param.mirror) == ("db", 4, True)
    assert len(layer.annotated_data_param.batch_sampler) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 0}, "num_classes must be positive"),
        ({"from_layers": ["conv9"]}, "no top 'conv9'; it has data"),
        ({"from_layers": []}, "from_layers names no map"),
        ({"min_sizes": []}, "min_sizes has 0 entries, but from_layers has 1"),
        ({"steps": [8, 16]}, "steps has 2 entries"),
        ({"max_sizes": [[3, 4]]}, "'data' has 1 min_sizes, but 2 max_sizes"),
        ({"aspect_ratios": [0]}, "'data' has an aspect ratio of 0"),
        ({"kernel_size": [1, 2, 3]}, "expected one value or 2"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(DefinitionError, match=message):
        libs.CreateMultiBoxHead(start(), **{"num_classes": 2, "from_layers": ["data"], "min_sizes": [2]} | options)
