"""The layers of FlowNet and its successors."""

import os
import sys
from itertools import product

import numpy as np
import pytest

import caffelite
from caffelite import dnn
from caffelite.data.flows import write_flow
from caffelite.errors import CaffeError, DefinitionError, ShapeError
from caffelite.layers.fillers import fill
from caffelite.proto import encode_blob, parse_text, write_binary
from caffelite.proto.caffe_pb2 import BlobProto, FillerParameter, NetParameter
from caffelite.proto.spellings import rewrite_spellings
from caffelite.testing import DOT_PRODUCT, EXACT, assert_close
from tests.layers.harness import Alone, Case, Differentiable, Suite

IMAGE = 2, 3, 5, 7
RANDOM = np.random.default_rng(0)
FLOW = RANDOM.integers(-3, 3, (2, 2, 5, 7)) + RANDOM.uniform(0.2, 0.8, (2, 2, 5, 7))  # away from the kinks
WHOLE_FLOW = np.floor(FLOW)
WILD_FLOW = np.resize([np.nan, np.inf, -np.inf, 1e30, 0.5], FLOW.shape)


def triangle(d):
    return np.maximum(1 - abs(d), 0)


def cubic(d):
    d = abs(d)
    return np.select([d <= 1, d < 2], [1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2])


def mixed(x, down, across):
    return np.einsum("ih,nchw,jw->ncij", down, x, across)


def with_aligned_corners(old, new, width=1):
    return triangle((np.linspace(0, old - 1, new)[:, None] - np.arange(old)) / width)


class TestResample(Differentiable):
    type, field, tolerance = "Resample", "resample_param", DOT_PRODUCT
    cases = {
        "larger": Case(IMAGE, "height: 9 width: 16"),
        "smaller": Case(IMAGE, "height: 2 width: 3"),
        "aliased": Case(IMAGE, "height: 2 width: 3 antialias: false"),
        "cubic": Case(IMAGE, "height: 8 width: 2 type: CUBIC"),
        "nearest": Case(IMAGE, "factor: 2 type: NEAREST"),
        "a fraction": Case(IMAGE, "factor: 0.6"),
        "like another": Case([IMAGE, (2, 1, 5, 4)], "factor: 3"),
        "from the corner": Case(IMAGE, "height: 9 width: 4 half_pixel: false antialias: false"),
    }
    mistakes = {
        "give a second bottom": Case(IMAGE, "width: 3"),
        "leaves nothing": Case(IMAGE, "factor: 0.01"),
        "no pixels": Case((1, 1, 0, 2), "factor: 2"),
    }

    def reference(self, layer, x, like=None):
        param, half = layer.param, layer.param.half_pixel / 2
        size = (param.height, param.width) if param.height else [int(n * param.factor) for n in x.shape[2:]]

        def weights(old, new):
            centres = (np.arange(new) + half) * old / new
            if param.type == param.NEAREST:
                return np.eye(old)[centres.astype(int)]
            distances = (centres[:, None] - half - np.arange(old)) / (max(old / new, 1) if param.antialias else 1)
            taps = (cubic if param.type == param.CUBIC else triangle)(distances)
            return taps / taps.sum(1, keepdims=True)

        return mixed(x, *map(weights, x.shape[2:], size if like is None else like.shape[2:]))


class TestDownsample(Suite):
    type, field, tolerance = "Downsample", "downsample_param", DOT_PRODUCT
    cases = {
        "by size": Case(IMAGE, "top_height: 2 top_width: 3"),
        "like another": Case([(2, 2, 17, 9), IMAGE]),
        "unchanged": Case([IMAGE, IMAGE]),
    }
    mistakes = {"give a second bottom": Case(IMAGE)}

    def reference(self, layer, x, like=None):
        size = (layer.param.top_height, layer.param.top_width) if like is None else like.shape[2:]
        weights = [with_aligned_corners(a, b, (a - 1) / (b - 1)) for a, b in zip(x.shape[2:], size, strict=True)]
        return mixed(x, *weights) / mixed(np.ones_like(x), *weights)

    def test_unknown_flow_is_skipped_unless_it_prevails(self):
        row = np.array([[[[3, 3, 3, 9, 9, np.nan, np.nan]]]])
        (y,) = self.build(Case(row, "top_height: 1 top_width: 3")).forward()
        np.testing.assert_allclose(y.ravel(), [3, (3 * 3 + 9 * 5) / 8, np.nan], rtol=1e-6)


class TestAccum(Differentiable):
    type, field, tolerance = "Accum", "accum_param", DOT_PRODUCT
    cases = {
        "the largest": Case([IMAGE, (2, 1, 6, 3)]),
        "a reference": Case([IMAGE, (2, 1, 4, 9)], "have_reference: true"),
        "a multiple": Case(IMAGE, "size_divisible_by: 4"),
        "a size": Case(IMAGE, "top_height: 8 top_width: 8"),
    }
    mistakes = {"after it the reference": Case(IMAGE, "have_reference: true")}

    def reference(self, layer, *xs):
        size = np.max([x.shape[2:] for x in xs], 0) if len(xs) > 1 else (8, 8)
        if layer.param.have_reference:
            xs, size = xs[:-1], xs[-1].shape[2:]
        return np.concatenate([mixed(x, *map(with_aligned_corners, x.shape[2:], size)) for x in xs], 1)


class TestCorrelation(Differentiable):
    type, field, tolerance = "Correlation", "correlation_param", DOT_PRODUCT
    cases = {
        "as in FlowNetC": Case([IMAGE, IMAGE], "pad: 4 kernel_size: 1 max_displacement: 4 stride_2: 2"),
        "patches": Case([IMAGE, IMAGE], "pad: 2 kernel_size: 3 max_displacement: 1 stride_1: 2"),
        "no padding": Case([(1, 19, 8, 9)] * 2, "kernel_size: 1 max_displacement: 3 stride_2: 2"),
        "in place": Case([IMAGE, IMAGE], "kernel_size: 1 max_displacement: 0"),
    }
    mistakes = {
        "odd kernel_size": Case([IMAGE, IMAGE], "kernel_size: 2 max_displacement: 1"),
        "must not be 0": Case([IMAGE, IMAGE], "kernel_size: 1 max_displacement: 1 stride_2: 0"),
        "same shape": Case([IMAGE, (2, 3, 5, 6)], "kernel_size: 1 max_displacement: 1"),
        "too small": Case([IMAGE, IMAGE], "kernel_size: 1 max_displacement: 3"),
    }

    def reference(self, layer, a, b):
        param = layer.param
        k, most, radius = param.kernel_size, param.max_displacement, param.max_displacement // param.stride_2
        a, b = (np.pad(x, [(0, 0), (0, 0), *[(param.pad, param.pad)] * 2]) for x in (a, b))
        rows, columns = (range(most, n - most - k + 1, param.stride_1) for n in a.shape[2:])
        moves = list(product(np.arange(-radius, radius + 1) * param.stride_2, repeat=2))
        y = np.zeros((len(a), len(moves), len(rows), len(columns)))
        for (c, (dy, dx)), (i, row), (j, column) in product(*map(enumerate, (moves, rows, columns))):
            moved = b[..., row + dy :, column + dx :]
            y[:, c, i, j] = (a[..., row : row + k, column : column + k] * moved[..., :k, :k]).mean((1, 2, 3))
        return y


def warped(image, field, relative, keeps, fill=0.0, repeating=False):
    """`keeps` says of a coordinate and its axis's length whether the point is sampled."""
    y, (height, width) = np.full(image.shape, fill), image.shape[2:]
    for n, i, j in np.ndindex(len(image), height, width):
        point = field[n, 1, i, j] + i * relative, field[n, 0, i, j] + j * relative
        if all(map(keeps, point, (height, width))):
            point = np.minimum(point, [height - 1, width - 1]) if repeating else point
            y[n, :, i, j] = triangle(point[0] - np.arange(height)) @ image[n] @ triangle(point[1] - np.arange(width))
    return y


class TestFlowWarp(Differentiable):
    type, field, tolerance = "FlowWarp", "flow_warp_param", DOT_PRODUCT
    cases = {
        "typical": Case([IMAGE, FLOW]),
        "whole pixels": Case([IMAGE, WHOLE_FLOW], smooth=False),
        "no numbers": Case([IMAGE, WILD_FLOW], smooth=False),
    }
    mistakes = {"an x and a y for each pixel": Case([IMAGE, IMAGE])}

    def reference(self, layer, image, flow):
        return warped(image, flow, True, lambda at, size: 0 <= at < size, repeating=True)

    def test_the_outside_may_be_marked(self):
        (y,) = self.build(Case([IMAGE, FLOW], "fill_value: NOT_A_NUMBER")).forward()
        assert np.array_equal(np.isnan(y), self.reference(None, np.ones(IMAGE), FLOW) == 0)


class TestWarp(Differentiable):
    type, field, tolerance = "Warp", "warp_param", DOT_PRODUCT
    cases = {
        "PWC-Net": Case([IMAGE, FLOW], "coordinates: RELATIVE"),
        "LiteFlowNet": Case([IMAGE, 2 * np.floor(FLOW) + 2 + FLOW % 1], "coordinates: ABSOLUTE"),
        "whole pixels": Case([IMAGE, WHOLE_FLOW], "coordinates: RELATIVE", smooth=False),
        "no numbers": Case([IMAGE, WILD_FLOW], "coordinates: ABSOLUTE", smooth=False),
    }
    mistakes = {"two forks": Case([IMAGE, FLOW])}

    def reference(self, layer, image, field):
        if layer.param.coordinates == layer.param.RELATIVE:
            return warped(image, field, True, lambda at, size: 0 <= at <= size - 1)
        return warped(image, field, False, lambda at, size: np.isfinite(at))


class TestGrid(Suite):
    type, tolerance = "Grid", EXACT
    cases = {"typical": Case(IMAGE)}
    mistakes = {"is not \\(batch": Case((2, 3))}

    def reference(self, layer, x):
        return np.broadcast_to(np.indices(x.shape[2:])[::-1], (len(x), 2, *x.shape[2:]))


class TestChannelNorm(Differentiable):
    type, tolerance = "ChannelNorm", DOT_PRODUCT
    cases = {"typical": Case(IMAGE)}
    mistakes = {"is not \\(batch": Case((2, 3))}

    def reference(self, layer, x):
        return np.linalg.norm(x, axis=1, keepdims=True)

    def test_zeros_have_no_gradient(self):
        run = self.build(Case(np.zeros(IMAGE)))
        run.forward()
        assert not run.backward(1)[0].any()


class TestNegSquare(Differentiable):
    type = "NegSquare"
    cases = {"typical": Case(IMAGE)}
    mistakes = {"takes 1 bottom": Case([IMAGE, IMAGE])}

    def reference(self, layer, x):
        return -(x**2)


class TestExpMax(Suite):
    type = "ExpMax"
    cases = {"typical": Case(IMAGE), "large": Case(np.full(IMAGE, 1e4))}
    mistakes = {"is not \\(batch": Case((2, 3))}

    def reference(self, layer, x):
        return np.exp(x - x.max(1, keepdims=True))

    def test_the_gradient_is_that_of_exp(self):
        run = self.build(self.typical)
        (y,) = run.forward()
        assert_close(run.backward(2)[0], 2 * y, EXACT)


class TestMean(Differentiable):
    type, field, tolerance = "Mean", "mean_param", DOT_PRODUCT
    cases = {
        "typical": Case(IMAGE, "operation: SUBTRACT input_scale: 0.5 value: [1, 2, 3]"),
        "repeated": Case([IMAGE, (2, 4, 1, 2)], "operation: ADD value: [1, 2] mean_scale: 3 output_scale: 2", tops=2),
    }
    mistakes = {
        "needs an operation": Case(IMAGE, "value: 1"),
        "one top for each": Case([IMAGE, IMAGE], "operation: ADD value: 1"),
    }

    def reference(self, layer, *xs):
        param = layer.param
        mean = np.array(param.value) * param.mean_scale * (1 if param.operation == param.ADD else -1)
        return [param.output_scale * (param.input_scale * x + np.resize(mean, (x.shape[1], 1, 1))) for x in xs]

    def test_a_file(self, tmp_path):
        mean, proto = np.arange(35, dtype=np.float32).reshape(1, 1, 5, 7), BlobProto()
        proto.shape.dim[:], proto.data[:] = mean.shape, mean.ravel()
        write_binary(tmp_path / "mean", proto)
        settings = f'operation: ADD file: "{(tmp_path / "mean").as_posix()}"'
        assert_close(self.build(Case(np.zeros(IMAGE), settings)).forward()[0], np.broadcast_to(mean, IMAGE), EXACT)
        with pytest.raises(ShapeError, match="the mean in"):
            self.build(Case((1, 1, 2, 2), settings))


class TestDataAugmentation(Suite):
    type, field, tolerance = "DataAugmentation", "augmentation_param", DOT_PRODUCT
    cases = {
        "stored means": Case(
            IMAGE, "recompute_mean: 9 mean_per_pixel: false augment_during_test: true", more="phase: TEST"
        ),
        "a stored image": Case(IMAGE, "recompute_mean: 9 crop_height: 3 crop_width: 7", more="phase: TEST"),
        "given means": Case(IMAGE, "mean: [1, 2, 3] mean_per_pixel: false crop_height: 4 crop_width: 3"),
    }
    mistakes = {
        "testing only": Case(IMAGE, "recompute_mean: 9", more="phase: TRAIN"),
        "larger than the images": Case(IMAGE, "crop_height: 6 crop_width: 7"),
        "means for 2 channels": Case(IMAGE, "mean: [1, 2] mean_per_pixel: false"),
    }

    def reference(self, layer, x, count=None, image=None, means=None):
        param = layer.param
        sizes = zip(x.shape[2:], (param.crop_height or 5, param.crop_width or 7), strict=True)
        x = mixed(x, *(triangle(np.arange(new)[:, None] + (old - new) / 2 - np.arange(old)) for old, new in sizes))
        return x - (np.reshape(param.mean, (3, 1, 1)) if param.mean else image if param.mean_per_pixel else means)

    @pytest.mark.parametrize(("settings", "mean"), [("recompute_mean: 9", 1.5), ("", 0)])
    def test_weights_from_images_of_another_size(self, settings, mean, tmp_path):
        def net(size, settings):
            text = f"""input: "x" input_shape {{ dim: [1, 1, {size}, {size}] }}
                layer {{ name: "y" type: "DataAugmentation" bottom: "x" top: "y"
                        augmentation_param {{ {settings} }} }}"""
            return caffelite.Net(parse_text(text, NetParameter), caffelite.TEST)

        trained, other = net(2, "recompute_mean: 9"), net(3, settings)
        trained.params["y"][1].data[...] = [[0, 1], [2, 3]]
        trained.save(tmp_path / "weights")
        other.copy_from(tmp_path / "weights")
        assert_close(other.forward()["y"], np.full((1, 1, 3, 3), -mean), EXACT)


def test_flows_are_written_by_pass_and_item(tmp_path):
    definition = f'type: "FLOWriter" writer_param {{ folder: "{tmp_path.as_posix()}/new" prefix: "a-" suffix: "-b" }}'
    single, batch = Alone(definition, FLOW[:1], 0), Alone(definition, FLOW, 0)
    for run in single, single, batch:
        run.forward()
    names = ["a-0000000(000)-b.flo", "a-0000000(001)-b.flo", "a-0000000-b.flo", "a-0000001-b.flo"]
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == names
    content = (tmp_path / "new" / names[1]).read_bytes()
    assert content == b"PIEH\7\0\0\0\5\0\0\0" + FLOW[1].transpose(1, 2, 0).astype("<f4").tobytes()


@pytest.mark.parametrize(
    ("settings", "bottom", "complaint"),
    [("", IMAGE, "a flow has shape"), ("scale: 2", FLOW, "as they are"), ('file: "a"', FLOW, "one file")],
)
def test_a_writer_explains_a_mistake(settings, bottom, complaint):
    with pytest.raises((DefinitionError, ShapeError), match=complaint):
        Alone(f'type: "FLOWriter" writer_param {{ {settings} }}', bottom, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_writers_folder_may_be_in_a_legacy_encoding(tmp_path):
    writer = f'layer {{ type: "FLOWriter" bottom: "x" writer_param {{ folder: "{tmp_path}/\\351" }} }}'
    caffelite.Net('input: "x" input_shape { dim: [1, 2, 3, 3] } ' + writer).forward()
    assert [os.fsencode(path.name) for path in tmp_path.iterdir()] == [b"\xe9"]


def listed_flows(folder, flows):
    for number, flow in enumerate(flows):
        write_flow(folder / f"flow {number}.flo", flow)
    (folder / "list").write_text("".join(f"flow {number}.flo\n" for number in range(len(flows))))
    root = folder.as_posix()
    return f'type: "FloData" image_data_param {{ source: "{root}/list" root_folder: "{root}/" batch_size: 3 }}'


def test_flows_are_read_round_and_round(tmp_path):
    run = Alone(listed_flows(tmp_path, FLOW), [])
    for order in [0, 1, 0], [1, 0, 1]:
        assert_close(run.forward()[0], FLOW[order].astype(np.float32), EXACT)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "not a Middlebury"),
        (b"PIEH\2\0\0\0\1\0\0\0" + bytes(15), "flow 1.flo.*has 15 bytes"),
        (b"PIEH" + b"\xff" * 8 + bytes(8), "has 8 bytes"),
        (b"PIEH\1\0\0\0\1\0\0\0" + bytes(8), "line 2.*same batch"),
    ],
)
def test_a_bad_flow_is_explained(content, complaint, tmp_path):
    definition = listed_flows(tmp_path, FLOW)
    (tmp_path / "flow 1.flo").write_bytes(content)
    with pytest.raises(CaffeError, match=complaint):
        Alone(definition, []).forward()


def test_the_diagonal_filler():
    values = fill((2, 3, 2, 2), FillerParameter(type="diagonal", diag_val=[8]), key=0)
    assert_close(values, np.broadcast_to(np.array([[2, 0, 0], [0, 0.25, 0]])[..., None, None], values.shape), EXACT)


@pytest.mark.parametrize(
    ("other", "coordinates"),
    [("Grid", "ABSOLUTE"), ("Correlation", "RELATIVE"), ("ReLU", "")],
)
def test_the_net_tells_whose_warp_it_has(other, coordinates):
    net = parse_text(f'layer {{ type: "Warp" }} layer {{ type: "{other}" }}', NetParameter)
    rewrite_spellings(net)
    assert str(net.layer[0].warp_param).strip().removeprefix("coordinates: ") == coordinates


@pytest.mark.parametrize(
    ("type", "block", "bottoms"),
    [
        ("Resample", "resample_param { type: LINEAR height: 3 width: 16 }", [IMAGE]),
        ("Resample", "resample_param { type: NEAREST height: 3 width: 16 }", [IMAGE]),
        ("Resample", "resample_param { type: NEAREST factor: 3 }", [IMAGE]),
        ("Resample", "resample_param { type: LINEAR }", [IMAGE, (2, 3, 8, 4)]),
        ("Accum", "accum_param { size_divisible_by: 4 }", [(1, 3, 5, 7), (1, 1, 6, 3)]),
        ("Accum", "accum_param { have_reference: true }", [(1, 3, 5, 7), (1, 1, 6, 9)]),
        ("DataAugmentation", "augmentation_param { recompute_mean: 9 mean_per_pixel: false }", [(1, 3, 5, 7)]),
        ("FlowWarp", "flow_warp_param { fill_value: NOT_A_NUMBER }", [IMAGE, FLOW.shape]),
        ("Correlation", "correlation_param { pad: 4 kernel_size: 3 max_displacement: 4 stride_2: 2 }", [IMAGE] * 2),
    ],
)
def test_dnn_agrees_with_opencv(type, block, bottoms):
    cv2 = pytest.importorskip("cv2")
    if not cv2.__version__.startswith("4."):
        pytest.skip("only OpenCV 4 reads Caffe's files")
    names = [f"x{n}" for n in range(len(bottoms))]
    text = f'input: {names} layer {{ name: "y" type: "{type}" bottom: {names} top: "y" {block} }}'
    shapes = [(1, 1, 1, 1), (1, 3, 2, 2), (1, 3, 1, 1)] if type == "DataAugmentation" else []
    weights = NetParameter(layer=[{"name": "y", "blobs": [encode_blob(np.full(s, 99, np.float32)) for s in shapes]}])
    files = [np.frombuffer(content, np.uint8) for content in (text.encode(), weights.SerializeToString())]
    ours, theirs = (module.readNetFromCaffe(*files) for module in (dnn, cv2.dnn))
    for net, (name, shape) in product((ours, theirs), zip(names, bottoms, strict=True)):
        net.setInput(np.random.default_rng(list(name.encode())).normal(size=shape).astype(np.float32), name)
    assert_close(ours.forward(), theirs.forward(), DOT_PRODUCT)
