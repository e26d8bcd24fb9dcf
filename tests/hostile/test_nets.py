"""Kernels check no bounds, so a layer must run or refuse whatever it is given. Each case spoils a net that works."""

import random
import sys
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

from caffelite import TEST, TRAIN, Net
from caffelite.data import array_to_datum
from caffelite.data.flows import write_flow
from caffelite.db import open_db
from caffelite.errors import CaffeError
from caffelite.layers import base, layer_type_list
from caffelite.net.precision import PRECISIONS, Scales
from caffelite.proto import NetDefinition, read_layer
from caffelite.proto.caffe_pb2 import AnnotatedDatum, NetParameter
from caffelite.testing.fixtures import on_torch
from tests.hostile.guards import FLOATS, ROUNDS
from tests.net.definitions import FORCED, given, layer

pytestmark = pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning", "ignore::RuntimeWarning")

INTEGERS = -(2**31), -5, -2, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 33, 65537, 2**31 - 1, 2**32 - 1, 2**62
SIZES = 0, 0, 1, 1, 1, 2, 3, 5, 17, 65537, 2**31 - 1
RANGES = (0, 1), (0, 6), (-1, 1), (-3, 7), (0, 0), (-3e38, 3e38)
MOST_RUN = 100_000
"""A net with a blob of more elements is only built."""


class Sound(NamedTuple):
    """A layer that works."""

    bottoms: list[tuple[int, ...]]
    settings: str = ""
    tops: int = 1


X, SCORES = (2, 4, 6, 6), [(2, 3), (2,)]
FLOW = 2, 2, 6, 6
CONVOLUTION = Sound([X], "convolution_param { num_output: 4 kernel_size: 3 weight_filler { value: 1 } }")
RECURRENT = Sound([(2, 2, 3), (2, 2)], "recurrent_param { num_output: 2 }")
REGION = "region_param { classes: 1 anchor: [1, 2] }"
SOUND = {
    **dict.fromkeys(["Convolution", "ConvolutionDepthwise", "Deconvolution", "DepthwiseConvolution"], CONVOLUTION),
    **dict.fromkeys(["LSTM", "RNN"], RECURRENT),
    **dict.fromkeys(["EuclideanLoss", "ScaleChannels"], Sound([X, X])),
    **dict.fromkeys(["Eltwise", "Shortcut"], Sound([X, X], "eltwise_param {}")),
    "Accuracy": Sound(SCORES, "accuracy_param {}", 2),
    "AnnotatedData": Sound(
        [],
        'data_param { source: "boxes" batch_size: 2 } '
        "transform_param { resize_param { height: 4 width: 4 } distort_param {} expand_param { max_expand_ratio: 2 } } "
        "annotated_data_param { batch_sampler { sampler { min_scale: 0.5 } sample_constraint {} } }",
        2,
    ),
    "Accum": Sound([X, (2, 1, 3, 3)], "accum_param {}"),
    "ChannelScale": Sound([X, (2, 1, 6, 6)]),
    "Correlation": Sound([X, X], "correlation_param { pad: 2 kernel_size: 1 max_displacement: 2 }"),
    "DataAugmentation": Sound([X], "augmentation_param { mean_per_pixel: false mean: 1 crop_height: 3 crop_width: 4 }"),
    "Downsample": Sound([X], "downsample_param { top_height: 3 top_width: 2 }"),
    "FloData": Sound([], 'image_data_param { source: "flows.txt" }'),
    "FLOWriter": Sound([FLOW], 'writer_param { folder: "flows" }', 0),
    "FlowWarp": Sound([X, FLOW], "flow_warp_param {}"),
    "GradientSilent": Sound([X, (1,)]),
    "LargeMarginInnerProduct": Sound(SCORES, "largemargin_inner_product_param { num_output: 3 type: TRIPLE }", 2),
    "LiftedStructSimilaritySoftmaxLoss": Sound(SCORES, "lifted_struct_sim_softmax_loss_param {}"),
    "Lstm": Sound([(2, 2, 3), (2, 2)], "lstm_param { num_output: 2 }"),
    "Mean": Sound([X], "mean_param { operation: ADD value: 1 }"),
    "Resample": Sound([X], "resample_param { height: 3 width: 8 }"),
    "Warp": Sound([X, FLOW], "warp_param { coordinates: ABSOLUTE }"),
    "Axpy": Sound([(2, 4), X, X]),
    "BatchReindex": Sound([X, (3,)]),
    "BoxAnnotatorOHEM": Sound([(3, 5), (3,), (3,), (3, 4)], "box_annotator_ohem_param { roi_per_img: 2 }", 2),
    "CenterLoss": Sound(SCORES, "center_loss_param { num_output: 3 }"),
    "Clip": Sound([X], "clip_param { min: 0 max: 1 }"),
    "Concat": Sound([X, X], "concat_param {}"),
    "ContinuationIndicator": Sound([], "continuation_indicator_param { time_step: 3 batch_size: 2 }"),
    "ContrastiveLoss": Sound([(2, 3), *SCORES], "contrastive_loss_param {}"),
    "Crop": Sound([X, (2, 4, 3, 3)], "crop_param { offset: 1 }"),
    "CropCenter": Sound([X], "crop_center_param { crop_size: [0, 0, 1, 1] }"),
    "CTCGreedyDecoder": Sound([(4, 2, 3), (2, 2)], "ctc_decoder_param {}"),
    **dict.fromkeys(["CtcLoss", "WarpCTCLoss"], Sound([(4, 2, 3), (2, 2)], "ctc_loss_param {}")),
    "Data": Sound([], 'data_param { source: "db" batch_size: 2 } transform_param {}', 2),
    "DenseImageData": Sound([], 'dense_image_data_param { source: "pairs.txt" batch_size: 2 } transform_param {}', 2),
    "DetectionEvaluate": Sound([(1, 1, 3, 7), (1, 1, 2, 8)], "detection_evaluate_param { num_classes: 2 }"),
    "DetectionOutput": Sound([(2, 8), (2, 4), (1, 2, 8)], "detection_output_param { num_classes: 2 nms_param {} }"),
    "DummyData": Sound([], 'dummy_data_param { shape { dim: [2, 3] } data_filler { type: "gaussian" } }'),
    "Embed": Sound([(2, 3)], "embed_param { num_output: 3 input_dim: 2 }"),
    "Filter": Sound([X, (2,)]),
    "HDF5Data": Sound([], 'hdf5_data_param { source: "hdf5.txt" batch_size: 2 }'),
    "HDF5Output": Sound(SCORES, 'hdf5_output_param { file_name: "out.h5" }', 0),
    "HingeLoss": Sound(SCORES, "hinge_loss_param {}"),
    "Im2col": CONVOLUTION,
    "ImageData": Sound([], 'image_data_param { source: "images.txt" } transform_param {}', 2),
    "ImageLabelmapData": Sound([], 'image_data_param { source: "pairs.txt" } transform_param {}', 2),
    "ImageSegData": Sound([], 'image_data_param { source: "pairs.txt" label_type: PIXEL } transform_param {}', 3),
    "InfogainLoss": Sound([*SCORES, (3, 3)], "infogain_loss_param {} loss_param {}"),
    "InnerProduct": Sound([X], 'inner_product_param { num_output: 3 weight_filler { type: "xavier" } }'),
    "Input": Sound([], "input_param { shape { dim: [2, 3] } }"),
    "Interp": Sound([X], "interp_param { zoom_factor: 2 }"),
    "L1Loss": Sound([X, X], "l1_loss_param {}"),
    "LabelsequenceAccuracy": Sound([(2, 4, 3), (2, 2)], "labelsequence_accuracy_param {}"),
    "LabelSpecificAdd": Sound(SCORES, "label_specific_add_param { bias_base: 0 }", 2),
    "LSTMUnit": Sound([(1, 2, 3), (1, 2, 12), (1, 2)], tops=2),
    "MarginInnerProduct": Sound(SCORES, "margin_inner_product_param { num_output: 3 type: TRIPLE }", 2),
    "MatWrite": Sound([X], "mat_write_param {}", 0),
    "MemoryData": Sound([], "memory_data_param { batch_size: 2 channels: 4 height: 6 width: 6 }", 2),
    "MultiBoxLoss": Sound(
        [(2, 8), (2, 4), (1, 2, 8), (1, 1, 0, 8)], "multibox_loss_param { num_classes: 2 } loss_param {}"
    ),
    "MultinomialLogisticLoss": Sound(SCORES),
    "GroupNorm": Sound([X], "group_norm_param { group: 1 }"),
    "Pad": Sound([X], "pad_param { before: [1, 0] after: [0, 1] mode: REFLECT }"),
    "Padding": Sound([X], "padding_param { pad_beg: 1 pad_end: -1 }"),
    "Parameter": Sound([], "parameter_param { shape { dim: [2, 3] } }"),
    "Permute": Sound([X], "permute_param { order: [0, 2] }"),
    "Pooling": Sound([X], "pooling_param { kernel_size: 3 }"),
    "PriorBox": Sound([X, X], "prior_box_param { min_size: 2 }"),
    "Proposal": Sound([(1, 2, 3, 3), (1, 4, 3, 3), (1, 3)], "proposal_param { ratio: 1 scale: 1 }", 2),
    "PSROIPooling": Sound([X, (3, 5)], "psroi_pooling_param { output_dim: 1 group_size: 2 spatial_scale: 1 }"),
    "Region": Sound([X, X], REGION),
    "RegionNMS": Sound([X[1:]], REGION),
    "Reorg": Sound([X], "reorg_param { stride: 2 }"),
    "Reshape": Sound([X], "reshape_param { shape { dim: [0, -1] } }"),
    "ROIPooling": Sound([X, (3, 5)], "roi_pooling_param { pooled_h: 2 pooled_w: 2 }"),
    "SegAccuracy": Sound([X, (2, 1, 6, 6)], "seg_accuracy_param {}"),
    "ShuffleChannel": Sound([X], "shuffle_channel_param { group: 2 }"),
    "SigmoidCrossEntropyLoss": Sound([X, X], "loss_param {}"),
    "Silence": Sound([X], tops=0),
    "Slice": Sound([X], "slice_param {}", 2),
    "SmoothL1Loss": Sound([X, X], "smooth_l1_loss_param {}"),
    "SmoothL1LossOHEM": Sound([X, X, X], "loss_param {}", 2),
    "SoftmaxWithLoss": Sound(SCORES, "softmax_param {} loss_param {}"),
    "SoftmaxWithLossOHEM": Sound(SCORES, "softmax_param {} loss_param {}", 3),
    "SPP": Sound([X], "spp_param { pyramid_height: 2 }"),
    "Subarray": Sound([X], "subarray_param { start: 1 }"),
    "Tile": Sound([X], "tile_param { tiles: 2 }"),
    "Upsample": Sound([X], "upsample_param { scale: 2 }"),
    "WindowData": Sound(
        [], 'window_data_param { source: "windows.txt" batch_size: 4 } transform_param { crop_size: 3 }', 2
    ),
    "Yolov3DetectionOutput": Sound(
        [(2, 6, 3, 3)],
        "yolov3_detection_output_param { num_classes: 1 num_box: 1 biases: [1, 2] mask: 0 anchors_scale: 8 "
        "mask_group_num: 1 }",
    ),
}
"""Any other type starts from one bottom and its default settings."""
OURS = [type for type in layer_type_list() if base._registry[type].__module__.startswith("caffelite.")]
TYPES = [type for type in OURS if type != "Python"]


def sound(type):
    field = base._registry[type]._field
    return SOUND.get(type, Sound([X], f"{field} {{}}" if field else ""))


def write_sources(folder):
    with open_db(folder / "db", "new") as db, db.new_transaction() as transaction:
        transaction.put("0", array_to_datum(np.ones((3, 5, 5), np.uint8), 1).SerializeToString())
    with open_db(folder / "boxes", "new") as db, db.new_transaction() as transaction:
        record = AnnotatedDatum(datum=array_to_datum(np.ones((3, 5, 5), np.uint8)), type=AnnotatedDatum.BBOX)
        record.annotation_group.add(group_label=1).annotation.add(bbox={"xmax": 0.5, "ymax": 0.5})
        transaction.put("0", record.SerializeToString())
    with h5py.File(folder / "rows.h5", "w") as file:
        file["y0"] = np.ones((3, 2))
    Image.new("RGB", (5, 5)).save(folder / "a.png")
    (folder / "hdf5.txt").write_text("rows.h5")
    write_flow(folder / "a.flo", np.ones((2, 3, 4)))
    (folder / "flows.txt").write_text("a.flo")
    (folder / "images.txt").write_text("a.png 1")
    (folder / "pairs.txt").write_text("a.png a.png")
    (folder / "windows.txt").write_text("# 0\na.png\n3 5 5\n2\n1 0.9 0 0 3 3\n0 0.1 1 1 4 4\n")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_sources(folder)
    return folder


@pytest.fixture(autouse=True)
def beside_the_sources(sources, monkeypatch):
    monkeypatch.chdir(sources)


def spoil_field(message, draw):
    """Give a field, at any depth, an awkward value. Names of files stay."""
    fields = [field for field in message.DESCRIPTOR.fields if field.type != field.TYPE_STRING]
    if not fields:
        return
    field = draw.choice(fields + [field for field, _ in message.ListFields() if field in fields] * 2)
    old = getattr(message, field.name)
    if field.message_type:
        spoil_field(old if not field.is_repeated else old[0] if old else old.add(), draw)
        return
    choices = {field.TYPE_BOOL: [False, True], field.TYPE_FLOAT: FLOATS}.get(field.type, INTEGERS)
    value = draw.choice(list(field.enum_type.values_by_number) if field.enum_type else choices)
    try:
        if field.is_repeated:
            at = draw.randrange(len(old) + 1)
            old[at : at + 1] = [value]
        else:
            setattr(message, field.name, value)
    except ValueError:  # too large for the field
        spoil_field(message, draw)


def spoil_shapes(shapes, draw):
    """Change, drop or add an axis in one bottom or, so that they may still fit each other, in all."""
    axis, sizes, replaced = draw.randrange(4), [draw.choice(SIZES)] * (draw.random() < 0.85), draw.random() < 0.85
    for shape in shapes if draw.random() < 0.6 else draw.sample(shapes, min(len(shapes), 1)):
        shape[axis : axis + replaced] = sizes
    if shapes and draw.random() < 0.1:
        shapes[-1:] = draw.choice([[], [shapes[-1], shapes[-1].copy()], [[]]])


def spoilt(type, draw, faults):
    shapes, settings, tops = sound(type)
    shapes, param = list(map(list, shapes)), read_layer(settings)
    for _ in range(faults):
        if settings and (not shapes or draw.random() < 0.6):
            spoil_field(draw.choice(param.ListFields())[1], draw)
        elif draw.random() < 0.9:
            spoil_shapes(shapes, draw)
        else:
            tops = draw.randrange(4)
    return definition(type, Sound(shapes, text_format.MessageToString(param, as_one_line=True), tops))


def definition(type, case):
    inputs = {f"x{n}": given(f"x{n}", *shape) for n, shape in enumerate(case.bottoms)}
    tops = " ".join(f"y{n}" for n in range(case.tops))
    return FORCED + "".join(inputs.values()) + layer("it", type, " ".join(inputs), tops, case.settings)


def run(text, draw, values=(0, 1), precision="f32"):
    ranges = {f"{side}{n}": draw.choice(RANGES) for side in "xy" for n in range(6)}
    net = Net(text, draw.choice([TRAIN, TEST]), precision=precision, scales=Scales(ranges, draw.random() < 0.3))
    if any(blob.count > MOST_RUN for blobs in [net.blobs.values(), *net.params.values()] for blob in blobs):
        return
    for name in net.inputs:
        net.blobs[name].data.flat = draw.choices(values, k=97)
    if "MemoryData" in text:
        net.set_input_arrays(np.ones(X), np.ones(2))
    net.forward()
    if not net.is_narrow:
        net.backward(**{name: np.ones(net.blobs[name].shape) for name in net.outputs})


def check_trial(type, number, precision="f32"):
    """Every other definition gets awkward data too."""
    draw = random.Random(f"{type} {number}")
    values = [0, 1, *draw.sample(FLOATS, 3 * (number % 2))]
    text = spoilt(type, draw, draw.randint(1 - number % 2, 3))
    print(text, values)
    try:
        run(text, draw, values, precision)
    except CaffeError as error:
        assert "layer '" in str(error)


@pytest.mark.parametrize("type", TYPES)
def test_a_spoilt_layer_runs_or_is_refused_by_name(type):
    if type in SOUND:
        Net(definition(type, SOUND[type]), TRAIN)
    for number in range(ROUNDS):
        check_trial(type, number)


def check_trials(precision, seed):
    """Half are of the layers that have kernels of their own in each precision."""
    draw = random.Random(seed)
    for number in range(3 * ROUNDS):
        types = draw.choice([TYPES, ["Convolution", "Deconvolution", "Eltwise", "InnerProduct", "Pooling"]])
        check_trial(draw.choice(types), number, precision)


@pytest.mark.parametrize("precision", [name for name in PRECISIONS if name != "f32"])
def test_in_other_precisions(precision):
    check_trials(precision, seed=precision)


@pytest.fixture(scope="module")
def torch():
    """Imported before memory is capped."""
    return pytest.importorskip("torch", reason="the GPU back end needs PyTorch, from the gpu extra")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_on_the_gpu_back_end(torch, precision):
    with on_torch("torch-cpu"):
        check_trials(precision, seed=f"torch {precision}")


def convolution(settings):
    return f"convolution_param {{ num_output: 4 kernel_size: 3 {settings} }}"


@pytest.mark.parametrize(
    ("type", "changes", "complaint"),
    [
        ("Convolution", {"settings": convolution("stride: 65537")}, "stride or pad is too large"),
        ("Data", {"settings": 'data_param { source: "db" batch_size: 1 prefetch: 4294967295 }'}, "prefetch"),
        ("Deconvolution", {"bottoms": [(1, 1, 1, 1)], "settings": convolution("stride: 65537")}, "too large"),
        ("DetectionOutput", {"bottoms": [(2, 8), (2, 4), (1, 2, 8, 2)]}, "the priors have shape"),
        ("Im2col", {"settings": convolution("stride: 65537 pad: 65537")}, "too large"),
        ("Interp", {"settings": "interp_param { zoom_factor: 2147483647 }"}, "too large"),
        ("LRN", {"settings": "lrn_param { local_size: 4294967295 }"}, "too large"),
        ("LRN", {"settings": "lrn_param { local_size: 65537 norm_region: WITHIN_CHANNEL }"}, "too large"),
        ("LSTM", {"bottoms": [(2**30, 1, 1), (2**30, 1)]}, "at most 65,536 time steps"),
        ("MemoryData", {"settings": "memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 }"}, "rows of"),
        ("Pooling", {"settings": "pooling_param { kernel_size: 3 stride: 65537 }"}, "too large"),
        ("PriorBox", {"settings": "prior_box_param { min_size: inf }"}, "finite"),
        ("RegionNMS", {"bottoms": []}, "takes 1 bottom"),
        ("Upsample", {"bottoms": [X, X], "settings": "upsample_param { scale: 4294967295 }"}, "too large"),
        ("WindowData", {"settings": SOUND["WindowData"].settings.replace("3", "4294967295")}, "too large"),
    ],
)
def test_what_chance_seldom_finds(type, changes, complaint):
    with pytest.raises(CaffeError, match=f"layer 'it'.*{complaint}"):
        run(definition(type, sound(type)._replace(**changes)), random.Random(0))


@pytest.mark.parametrize(("type", "settings"), [("Convolution", "pad: 2"), ("Deconvolution", "")])
def test_an_empty_image_gives_the_bias(type, settings):
    net = Net(definition(type, Sound([(1, 4, 0, 1)], convolution(f"{settings} bias_filler {{ value: 7 }}"))), TRAIN)
    assert np.array_equal(net.forward()["y0"], np.full((1, 4, 2, 3), 7))
    net.backward(y0=np.ones((1, 4, 2, 3)))
    weights, bias = net.params["it"]
    assert (weights.diff.any(), bias.diff.tolist()) == (False, [6] * 4)


def test_no_rows_to_suppress():
    assert Net(definition("RegionNMS", Sound([(4, 0, 6)])), TEST).forward()["y0"].shape == (4, 0, 6)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is capped only on Linux")
@pytest.mark.parametrize(
    ("type", "bottoms", "precision"),
    [("HingeLoss", [(1, 2**31 - 1), (1,)], "f32"), ("InnerProduct", [(1, 2**29)], "f64")],
)
def test_a_layer_that_runs_out_of_memory_is_named(type, bottoms, precision):
    with pytest.raises(CaffeError, match="layer 'it': out of memory"):
        Net(definition(type, sound(type)._replace(bottoms=bottoms)), TRAIN, precision=precision)


def test_too_many_layers():
    with pytest.raises(CaffeError, match="at most 100,000 layers, not 100,001"):
        Net(NetDefinition(NetParameter(layer=[{}] * 100_001), "net"), TEST)
