"""One trace of a layer serves a stream of sizes, and gives the bits of a trace for one size."""

import numpy as np
import pytest

import caffelite
from caffelite.jit.compiler import loaded_functions
from caffelite.layers import OpLayer, base, layer_type_list
from tests.layers.harness import Alone

X, LABELS, ROWS = "n 4 h w", "n h w", "n 3"
FILLER = "weight_filler { type: 'xavier' }"
CASES = [
    # The type, the settings, the bottoms' shapes in terms of n, h and w, and the number of tops.
    ("Accuracy", "top_k: 2", [X, LABELS], 2),
    ("Accum", "have_reference: true", [X, "n 1 h+w w+2"], 1),
    ("ChannelScale", "", [X, "n 1 h w"], 1),
    ("Correlation", "pad: 2 kernel_size: 1 max_displacement: 2 stride_2: 2", [X, X], 1),
    ("DataAugmentation", "mean_per_pixel: false mean: 1", [X], 1),
    ("Downsample", "", ["n 4 h+h-1 w+w-1", X], 1),
    ("FlowWarp", "", [X, "n 2 h w"], 1),
    ("GradientSilent", "", [X, "n"], 1),
    ("LargeMarginInnerProduct", f"num_output: 2 type: DOUBLE {FILLER}", ["h 3", "h"], 2),
    ("LiftedStructSimilaritySoftmaxLoss", "", ["h 3", "h"], 1),
    ("Mean", "operation: ADD value: 1", [X], 1),
    ("Resample", "factor: 2", [X], 1),
    ("Warp", "coordinates: ABSOLUTE", [X, "n 2 h w"], 1),
    ("Axpy", "", ["n 4", X, X], 1),
    ("BatchNorm", "use_global_stats: false", [X], 1),
    ("BatchNorm", "use_global_stats: true", [X], 1),
    ("BatchReindex", "", [X, "w"], 1),
    ("BoxAnnotatorOHEM", "roi_per_img: 9", ["h 5", "h", "h", "h 8"], 2),
    ("CenterLoss", "num_output: 2", ["h 3", "h"], 1),
    ("Clip", "min: 0 max: 1", [X], 1),
    ("Concat", "axis: 2", [X, "n 4 w w"], 1),
    ("ContrastiveLoss", "", [ROWS, ROWS, "n"], 1),
    ("Convolution", f"num_output: 4 kernel_size: 3 stride: 2 {FILLER}", [X], 1),
    ("Convolution", f"num_output: 4 kernel_size: 3 dilation: 6 pad: 6 {FILLER}", [X], 1),
    ("Convolution", f"num_output: 4 kernel_size: 3 group: 2 {FILLER}", [X], 1),
    ("ConvolutionDepthwise", f"num_output: 4 kernel_size: 3 {FILLER}", [X], 1),
    ("Crop", "offset: 1", ["n 4 h+w w+2", X], 1),
    ("CropCenter", "crop_size: [0, 0, 1, 2]", [X], 1),
    ("Deconvolution", f"num_output: 4 kernel_size: 4 stride: 2 {FILLER}", [X], 1),
    ("DepthwiseConvolution", f"num_output: 4 kernel_size: 3 stride: 2 {FILLER}", [X], 1),
    ("Eltwise", "operation: MAX", [X, X], 1),
    ("Embed", f"num_output: 3 input_dim: 2 {FILLER}", [LABELS], 1),
    ("EuclideanLoss", "", [X, X], 1),
    ("Flip", "flip_height: true", [X], 1),
    ("ContinuationIndicator", "time_step: 3 batch_size: 2", [X], 1),
    ("Flip", "axis: [0, 2]", [X], 1),
    ("HingeLoss", "", [ROWS, "n"], 1),
    ("Im2col", "kernel_size: 3 stride: 2", [X], 1),
    ("Interp", "scale_h: 1.5 scale_w: 2 method: NEAREST", [X], 1),
    ("Interp", "scale_h: 2 scale_w: 1.5 method: HALF_PIXEL", [X], 1),
    ("GroupNorm", "group: 2", [X], 1),
    ("Pad", "before: [1, 0] after: [2, 3] value: 1", [X], 1),
    ("Pad", "before: [1, 0] after: [2, 3] mode: REFLECT", [X], 1),
    ("Pad", "before: [1, 0] after: [2, 3] mode: EDGE", [X], 1),
    ("Padding", "pad_beg: 2 pad_end: -1", [X], 1),
    ("InfogainLoss", "", [X, LABELS, "4 4"], 1),
    ("InnerProduct", f"num_output: 5 axis: 3 {FILLER}", ["n h w 3"], 1),
    ("Interp", "zoom_factor: 2 pad_end: -1", [X], 1),
    ("Interp", "shrink_factor: 2", [X], 1),
    ("Interp", "height: 5 width: 40", [X], 1),
    ("L1Loss", "", [X, X], 1),
    ("L1Loss", "l2_per_location: true normalize_by_num_entries: true", [X, X], 1),
    ("LabelSpecificAdd", "bias: -0.35", [ROWS, "n"], 2),
    ("LRN", "norm_region: WITHIN_CHANNEL", [X], 1),
    ("LRN", "", [X], 1),
    ("LSTM", f"num_output: 2 {FILLER}", ["2 h 3", "2 h", "h 2"], 1),
    ("LSTMUnit", "", ["1 h 3", "1 h 12", "1 h"], 2),
    ("MarginInnerProduct", f"num_output: 2 type: QUADRUPLE gamma: 0.1 {FILLER}", ["h 3", "h"], 2),
    ("MultiBoxLoss", "num_classes: 2", ["n 4*h", "n 2*h", "1 2 4*h", "1 1 w 8"], 1),
    ("MultinomialLogisticLoss", "", [ROWS, "n"], 1),
    ("Permute", "order: [0, 2, 3, 1]", [X], 1),
    ("Pooling", "kernel_size: 3 stride: 2", [X], 2),
    ("Pooling", "kernel_size: 3 stride: 2 pad: 1 pool: AVE", [X], 1),
    ("Pooling", "kernel_size: 3 stride: 2 pool: STOCHASTIC", [X], 1),
    ("Pooling", "global_pooling: true", [X], 2),
    ("PriorBox", "min_size: 2 aspect_ratio: 2 clip: true", [X, "n 3 w+h 2*w"], 1),
    ("Region", "classes: 1 anchor: [1, 2]", ["n h w 6", X], 1),
    ("Reorg", "stride: 2", ["n 4 2*h 2*w"], 1),
    ("Reorg", "stride: 2 order: PIXEL_SHUFFLE", [X], 1),
    ("Reorg", "stride: 2 order: PIXEL_UNSHUFFLE", ["n 4 2*h 2*w"], 1),
    ("Reshape", "shape { dim: [0, -1, 2] }", [X], 1),
    ("RNN", f"num_output: 2 expose_hidden: true {FILLER}", ["2 h 3", "2 h", "1 h 2"], 2),
    ("Scale", "axis: 2", [X, "h w"], 1),
    ("ScaleChannels", "", [X, "n 4"], 1),
    ("SegAccuracy", "ignore_label: 1", [X, "n 1 h w"], 1),
    ("Shortcut", "", [X, "n 2 h w"], 1),
    ("Shortcut", "", [X, "n 2 2*h 2*w"], 1),
    ("ShuffleChannel", "group: 2", [X], 1),
    ("SigmoidCrossEntropyLoss", "", [X, X], 1),
    ("SigmoidCrossEntropyLoss", "balance_classes: true", [X, X], 1),
    ("Silence", "", [X], 0),
    ("Slice", "axis: 3 slice_point: 2", [X], 2),
    ("SmoothL1Loss", "", [X, X], 1),
    ("SmoothL1LossOHEM", "", [X, X, X], 2),
    ("SoftmaxWithLoss", "", [X, LABELS], 2),
    ("SoftmaxWithLossOHEM", "normalization: PRE_FIXED", [X, LABELS], 3),
    ("SPP", "pyramid_height: 3", [X], 1),
    ("SPP", "pyramid_height: 2 pool: AVE", [X], 1),
    ("SPP", "pyramid_height: 2", ["n 3 h w"], 1),
    ("SPP", "pyramid_height: 2 pool: AVE", ["n 3 h w"], 1),
    ("Subarray", "axis: 2 start: 1 stop: -1", [X], 1),
    ("Tile", "tiles: 2 axis: 2", [X], 1),
    ("Upsample", "scale: 2", [X], 1),
    ("Upsample", "scale: 2 pad_out_w: true", [X, X], 1),
]
OURS = [type for type in layer_type_list() if base._registry[type].__module__.startswith("caffelite.")]
CASES += [
    (type, "", [X], 1)
    for type in OURS
    if issubclass(base._registry[type], OpLayer) and type not in ("Lstm", "Parameter", *(case[0] for case in CASES))
]
WARM_UP = (2, 23, 27), (3, 28, 24), (4, 25, 30)
STREAM = (5, 31, 23), (2, 26, 26), (3, 24, 33), (6, 32, 29)


def values(type, number, shape):
    """Bottoms after the first may be labels, and so are 0 or 1."""
    if type == "Upsample" and number == 1:  # the first cell of each window
        rows, columns = np.indices(shape[2:])
        return np.broadcast_to(2 * rows * (2 * shape[3] - 1) + 2 * columns, shape)
    random = np.random.default_rng([number, *shape])
    if type == "MultiBoxLoss" and number > 1:  # priors and true boxes, whose far corners lie beyond the near ones
        offset = [0, 0, 0.5, 0.5] * (shape[2] // 4) if number == 2 else [0, 1, 0, 0, 0, 0.5, 0.5, 0]
        return random.uniform(0.1, 0.5, shape) + offset
    return random.integers(2, size=shape) if number or type == "Embed" else random.uniform(0.1, 1, shape)


def bottoms_at(sizes, type, formulas):
    names = dict(zip("nhw", sizes, strict=True))
    shapes = [tuple(eval(size, names) for size in formula.split()) for formula in formulas]
    return [values(type, number, shape) for number, shape in enumerate(shapes)]


def both_ways(run, bottoms):
    """The bits of the tops and the bottoms' diffs. Like a net, it leaves the shapes to the forward pass."""
    for blob, array in zip(run.bottom, bottoms, strict=True):
        blob.reshape(*array.shape)
        blob.data[...] = array
    run.layer.forward(run.bottom, run.top)
    tops = [blob.data.copy() for blob in run.top]
    return [(array.shape, array.tobytes()) for array in (*tops, *run.backward(*tops))]


def watch_traces(layer):
    """A list that grows whenever the layer is traced."""
    traced, value = [], layer.value
    layer.value = lambda *inputs: traced.append(inputs) or value(*inputs)
    return traced


@pytest.mark.parametrize(("type", "settings", "formulas", "tops"), CASES, ids=[f"{t} {s}"[:50] for t, s, *_ in CASES])
def test_new_sizes_are_neither_traced_nor_compiled(type, settings, formulas, tops):
    block = f"{base._registry[type]._field} {{ {settings} }}" if settings else ""

    def build(sizes):
        caffelite.set_random_seed(0)
        return Alone(f'type: "{type}" phase: TRAIN {block}', bottoms_at(sizes, type, formulas), tops)

    run = build(WARM_UP[0])
    for sizes in WARM_UP:
        both_ways(run, bottoms_at(sizes, type, formulas))
    traced, loaded = watch_traces(run.layer), loaded_functions()
    for sizes in STREAM:
        both_ways(run, bottoms_at(sizes, type, formulas))
    assert (traced, loaded_functions()) == ([], loaded)

    fresh, bottoms = build(WARM_UP[0]), bottoms_at(WARM_UP[0], type, formulas)
    fresh.layer.load_state(run.layer.save_state())
    for blob, changed in zip(fresh.layer.blobs, run.layer.blobs, strict=True):
        blob.copy_from(changed)
    assert both_ways(run, bottoms) == both_ways(fresh, bottoms)


@pytest.mark.parametrize("type", ["LSTM", "Lstm", "RNN"])
def test_sequences_of_similar_lengths_share_a_trace(type):
    def build():
        caffelite.set_random_seed(0)
        return Alone(f'type: "{type}" {base._registry[type]._field} {{ num_output: 2 {FILLER} }}', sequence(3))

    def sequence(length):
        return bottoms_at((2, length, 3), type, ["h n w", "h n"])

    run = build()
    for length in 3, 18:
        both_ways(run, sequence(length))
    traced = watch_traces(run.layer)
    for length in 17, 20, 19:
        fresh = build()
        fresh.layer.load_state(run.layer.save_state())
        assert both_ways(run, sequence(length)) == both_ways(fresh, sequence(length))
        assert run.layer.save_state() == fresh.layer.save_state()
    assert traced == []
