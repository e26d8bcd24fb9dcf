import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import caffelite
from caffelite import dnn
from caffelite.errors import DefinitionError, FormatError, ShapeError, WeightsError
from caffelite.testing import EXACT, WHOLE_NET, assert_close

INPUT = 'input: "x" input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }\n'
X = np.random.default_rng(0).normal(size=(2, 3, 9, 11)).astype(np.float32)


def layer(name, kind, bottoms, tops, fields=""):
    ends = [f'{side}: "{blob}"' for side, blobs in (("bottom", bottoms), ("top", tops)) for blob in blobs.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(ends)} {fields} }}\n'


def convolution(name, bottom, top, outputs):
    fillers = 'weight_filler { type: "gaussian" std: 0.2 } bias_filler { type: "gaussian" }'
    fields = f"convolution_param {{ num_output: {outputs} kernel_size: 3 {fillers} }}"
    return layer(name, "Convolution", bottom, top, fields)


def head(name, outputs):
    permute = layer(f"{name}_p", "Permute", f"{name}_c", f"{name}_p", "permute_param { order: [0, 2, 3, 1] }")
    return convolution(f"{name}_c", "x", f"{name}_c", outputs) + permute + layer(name, "Flatten", f"{name}_p", name)


BRANCHES = (
    convolution("conv", "x", "a", 4)
    + layer("twice", "ReLU", "a", "a")
    + layer("twice", "TanH", "a", "z")
    + layer("fork", "Split", "a", "a1")
    + layer("slice", "Slice", "a1", "b c", "slice_param { slice_point: 2 }")
    + layer("sum", "Eltwise", "b c", "d")
    + layer("halves", "Slice", "a1", "e f", "slice_param { slice_point: 2 }")
    + layer("hush", "Silence", "f", "")
)
SSD = (
    head("loc", 4)
    + head("conf", 3)
    + layer("priors", "PriorBox", "loc_c x", "priors", "prior_box_param { min_size: 4.5 variance: 0.1 }")
    + layer(
        "out", "DetectionOutput", "loc conf priors", "out",
        "detection_output_param { num_classes: 3 background_label_id: 0 share_location: true keep_top_k: 150 "
        "code_type: CENTER_SIZE nms_param { nms_threshold: 0.4 top_k: 50 } }",
    )
)  # fmt: skip


@pytest.fixture
def saved(tmp_path):
    """Writes a net with random weights, and gives the two paths."""

    def save(layers):
        files = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
        files[0].write_text(INPUT + layers)
        caffelite.Net(files[0]).save(files[1])
        return tuple(map(str, files))

    return save


def read(layers):
    return dnn.readNetFromCaffe((INPUT + layers).encode())


def run(net, *names, x=X):
    net.setInput(x)
    return net.forward(*names)


@pytest.mark.parametrize("layers", [BRANCHES, SSD], ids=["branches", "ssd"])
def test_names_and_outputs_are_opencvs(layers, saved, cv2):
    files = saved(layers)
    ours, theirs = dnn.readNetFromCaffe(*files), cv2.dnn.readNetFromCaffe(*files)
    for method in "getLayerNames", "getLayerTypes", "getUnconnectedOutLayersNames", "getUnconnectedOutLayers", "empty":
        np.testing.assert_array_equal(getattr(ours, method)(), getattr(theirs, method)(), strict=True)
    for name in "", *theirs.getLayerNames():
        assert ours.getLayerId(name) == theirs.getLayerId(name)
        assert_close(run(ours, name), run(cv2.dnn.readNetFromCaffe(*files), name), WHOLE_NET, name)


def test_shapes_are_opencvs(saved, cv2):
    files = saved(SSD)
    ours, theirs = (module.readNetFromCaffe(*files).getLayersShapes([2, 3, 9, 11]) for module in (dnn, cv2.dnn))
    np.testing.assert_equal(ours, theirs)


def test_the_other_spellings_of_opencvs_samples(saved):
    net = dnn.readNetFromCaffe(*saved(BRANCHES))
    assert [net.getLayer(0).outputNameToIndex(name) for name in ("x", "im_info")] == [0, -1]
    assert_close(run(net, None), run(net), EXACT)
    assert_close(net.forward(outBlobNames=["sum"]), [run(net, "sum")], EXACT)


def test_a_net_that_has_run_can_be_pickled(saved):
    run(net := dnn.readNetFromCaffe(*saved(BRANCHES)))
    assert_close(run(pickle.loads(pickle.dumps(net)), x=-X), run(net, x=-X), EXACT)


def test_weights_that_match_no_layer_are_named(saved):
    content = Path(saved(BRANCHES)[1]).read_bytes()
    net = dnn.readNetFromCaffe((INPUT + convolution("other", "x", "y", 1)).encode(), content)
    with pytest.raises(WeightsError, match="it has weights for 'conv', and the net needs 'other'"):
        run(net)


class TestModels:
    IMAGE = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)

    @pytest.mark.parametrize(
        ("kind", "use"),
        [
            ("", lambda model, image: model.predict(image)),
            ("", lambda model, image: model.setInputScale((0.1, 0.2, 0.3)).setInputSwapRB(True).predict(image)),
            ("", lambda model, image: model.setInputSize(12, 10).setOutputNames(["a"]).predict(image)),
            ("Classification", lambda model, image: model.classify(image)),
            ("Classification", lambda model, image: model.setEnableSoftmaxPostProcessing(True).classify(image)),
            ("Segmentation", lambda model, image: model.segment(image)),
            ("Keypoints", lambda model, image: model.estimate(image, -99)),
            ("Keypoints", lambda model, image: model.estimate(image, 99)),
        ],
    )
    def test_the_answer_is_opencvs(self, kind, use, saved, cv2):
        files = saved(convolution("first", "x", "a", 4) + convolution("second", "a", "b", 5))
        models = [getattr(module, f"{kind}Model")(*files) for module in (dnn, cv2.dnn)]
        for model in models:
            model.setInputScale(1 / 128)
            model.setInputMean((120, 125, 130))
        ours, theirs = (np.array(use(model, self.IMAGE)) for model in models)
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, WHOLE_NET)

    def test_a_classifier_needs_one_output(self):
        with pytest.raises(DefinitionError, match="call setOutputNames"):
            dnn.ClassificationModel(read(BRANCHES)).classify(self.IMAGE)


class TestDetectionModel:
    IMAGE = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)

    @pytest.fixture(params=["ssd", "yolo]\nmask=0", "region]\nsoftmax=1\ncoords=4"], ids=["ssd", "yolo", "region"])
    def files(self, request, saved, tmp_path):
        if request.param == "ssd":
            return saved(SSD)
        cfg, weights = tmp_path / "net.cfg", tmp_path / "net.weights"
        cfg.write_text(
            "[net]\nwidth=8\nheight=8\nchannels=3\n[convolutional]\nfilters=7\nsize=1\nstride=1\npad=1\n"
            f"activation=linear\n[{request.param}\nanchors=3,4\nclasses=2\nnum=1\n"
        )
        weights.write_bytes(np.int32([0, 2, 0, 0, 0]).tobytes() + X.ravel()[: 7 + 7 * 3].tobytes())
        return str(cfg), str(weights)

    @pytest.mark.parametrize(("least", "overlap", "across"), [(0.3, 0, 0), (0.3, 0.4, 0), (0.3, 0.4, 1), (99, 0.4, 0)])
    def test_it_finds_what_opencvs_finds(self, files, least, overlap, across, cv2):
        models = [module.DetectionModel(*files) for module in (dnn, cv2.dnn)]
        for model in models:
            model.setInputParams(size=(11, 9), scale=1 / 32, swapRB=True)
            model.setNmsAcrossClasses(bool(across))
            model.setInputMean((120, 125, 130))
        ours, theirs = (model.detect(self.IMAGE, least, overlap) for model in models)
        assert bool(len(theirs[0])) == (least < 1)
        for actual, expected, tolerance in zip(ours, theirs, (EXACT, WHOLE_NET, EXACT), strict=True):
            assert_close(actual, expected, tolerance)

    def test_a_faster_rcnn_is_told_the_size_of_its_input(self, saved, cv2):
        _, weights = saved(SSD)
        text = INPUT + 'input: "im_info" input_shape { dim: [1, 3] }' + layer("size", "Power", "im_info", "size") + SSD
        Path(definition := weights.replace("caffemodel", "prototxt")).write_text(text)
        ours, theirs = (module.Model(weights, definition).setOutputNames(["size"]) for module in (dnn, cv2.dnn))
        assert_close(*(model.setInputSize(11, 9).predict(self.IMAGE) for model in (ours, theirs)), EXACT)

    def test_a_net_that_detects_nothing_is_refused(self):
        with pytest.raises(DefinitionError, match="ends in DetectionOutput or Region"):
            dnn.DetectionModel(read(BRANCHES))


def test_a_darknet_net_is_opencvs(cv2):
    cfg = b"""[net]\nwidth=11\nheight=9\nchannels=3
[convolutional]\nfilters=7\nsize=1\nstride=1\npad=1\nactivation=leaky
[yolo]\nmask=0\nanchors=3,4\nclasses=2\nnum=1\n"""
    weights = np.int32([0, 2, 0, 0, 0]).tobytes() + X.ravel()[: 7 + 7 * 3].tobytes()
    buffers = [np.frombuffer(content, np.uint8) for content in (cfg, weights)]
    ours, theirs = dnn.readNetFromDarknet(*buffers), cv2.dnn.readNetFromDarknet(*buffers)
    assert ours.getLayerNames() == theirs.getLayerNames()
    for x in X[:1], X:
        assert_close(run(ours, x=x), run(theirs, x=x), WHOLE_NET)


def test_the_constants_are_opencvs(cv2):
    names = [name for name in dir(cv2.dnn) if name.startswith(("DNN_BACKEND", "DNN_TARGET"))]
    assert [getattr(dnn, name) for name in names] == [getattr(cv2.dnn, name) for name in names]


def test_a_layer_gives_its_own_values_and_they_last(saved):
    net = dnn.readNet(*saved(BRANCHES))
    before, after = run(net, ["a", "twice"])
    kept = before.copy()
    run(net, ["a", "twice"], x=-X)
    assert before.min() < 0
    assert_close(after, np.maximum(kept, 0), EXACT)
    assert_close(before, kept, EXACT)
    assert [len(tops) for tops in net.forwardAndRetrieve(["slice", "sum"])] == [2, 1]
    total, by_layer = net.getPerfProfile()
    assert (total, len(by_layer)) == (by_layer.sum(), len(net.getLayerNames()))


def test_every_way_to_name_the_files_gives_the_same_net(saved):
    text, weights = saved(BRANCHES)
    buffers = [np.fromfile(path, np.uint8) for path in (text, weights)]
    expected = run(dnn.readNetFromCaffe(prototxt=Path(text), caffeModel=Path(weights)))
    for net in (
        dnn.readNet(weights, text),
        dnn.readNet(text, weights),
        dnn.readNet(model=weights, config=text, framework="Caffe"),
        dnn.readNet("caffe", buffers[1], buffers[0]),
        dnn.readNet(framework="caffe", bufferModel=buffers[1], bufferConfig=buffers[0]),
        dnn.readNetFromCaffe(*buffers),
        dnn.readNetFromCaffe(bufferProto=b"\xef\xbb\xbf" + bytes(buffers[0]), bufferModel=buffers[1]),
    ):
        assert_close(run(net), expected, EXACT)


def test_an_input_is_copied_centred_and_scaled():
    net, x = read(layer("same", "Power", "x", "y")), np.full((1, 3, 1, 1), 3, np.uint8)
    net.setInput(x, "x", 2, (1, 5))
    x[...] = 0
    assert net.forward().ravel().tolist() == [4, -4, 6]


def test_a_program_can_supply_and_change_weights():
    net = read(layer("scale", "Scale", "x", "y"))
    with pytest.raises(WeightsError, match=r"no weights file was given.*'scale'"):
        run(net)
    net.getLayer(net.getLayerId("scale")).blobs = [np.full((1, 3), 2)]
    assert_close(run(net), 2 * X, EXACT)
    net.setParam("scale", 0, np.full(3, 4))
    assert_close(run(net), 4 * X, EXACT)
    net.getParam("scale")[...] = 8
    assert_close(run(net), 8 * X, EXACT)
    with pytest.raises(WeightsError, match=r"needs blobs of shapes \[\(1, 3\)\], not \[\(4,\)\]"):
        net.setParam("scale", 0, np.ones(4))


def test_an_input_needs_no_shape():
    net = dnn.readNetFromCaffe(('input: "x"' + layer("relu", "ReLU", "x", "x")).encode())
    assert_close(run(net), np.maximum(X, 0), EXACT)


def test_training_layers_are_left_out():
    net = read(layer("same", "Power", "x", "y") + layer("loss", "MultiBoxLoss", "y", "z", "include { phase: TRAIN }"))
    assert_close(run(net), X, EXACT)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net: net.forward(), r"Call setInput.*\['x'\]"),
        (lambda net: net.setInput(X, "data"), r"no input 'data'. Its inputs are \['x'\]"),
        (lambda net: net.setInput(None), "must be an array"),
        (lambda net: run(net, "d"), "It is a blob of layer 'sum'"),
        (lambda net: run(net, "slise"), "Did you mean 'slice'"),
        (lambda net: net.getLayer(9), "the last is 8"),
        (lambda net: run(net, x=X[:, :2]), r"take 3 channel\(s\), not 2.*given \(2, 2, 9, 11\).*has \(1, 3, 8, 8\)"),
        (lambda net: (run(net), run(net, x=X[:, :2])), r"net.prototxt:2: layer 'conv'"),
    ],
)
def test_mistakes_are_explained(mistake, message, saved):
    with pytest.raises(dnn.error, match=message):
        mistake(dnn.readNet(*saved(BRANCHES)))


def test_other_formats_are_refused():
    with pytest.raises(FormatError, match=r"not '\.onnx'"):
        dnn.readNet("model.onnx")


class Corner:
    """Keeps the top left of its input."""

    seen = []

    def __init__(self, params, blobs):
        self.seen.append((params, [blob.shape for blob in blobs]))

    def getMemoryShapes(self, inputs):
        return [[*inputs[0][:2], 2, 2]]

    def forward(self, inputs):
        return [inputs[0][..., :2, :2]]


@pytest.fixture
def register():
    names = []
    Corner.seen.clear()
    yield lambda name, kind=Corner: (names.append(name), dnn.registerLayer(name, kind))
    for name in names:
        dnn.unregisterLayer(name)


class TestCustomLayers:
    PYTHON = layer("mine", "Python", "x", "y", 'python_param { module: "planted" layer: "Mine" }')

    @pytest.mark.parametrize(
        ("kind", "fields", "params"),
        [
            ("Crop", "crop_param { axis: 2 offset: [1, 2] }", {"axis": 2, "offset": (1, 2)}),
            ("Pooling", "pooling_param { pool: AVE global_pooling: true }", {"pool": "AVE", "global_pooling": 1}),
            ("Novel", "novel_param { zoom: 2 inner { mode: FAST } }", {"zoom": "2", "mode": "FAST"}),
            ("Novel", "param { lr_mult: 1 } reshape_param { shape { dim: 4 } }", {"dim": 4}),
        ],
    )
    def test_a_class_replaces_a_type(self, kind, fields, params, register):
        net = read(layer("mine", kind, "x", "x", fields + " blobs { shape { dim: 2 } data: [1, 2] }"))
        register(kind)
        assert_close(run(net), X[..., :2, :2], EXACT)
        assert Corner.seen == [(params, [(2,)])]

    def test_a_python_layer_is_refused_and_nothing_is_imported(self, tmp_path, monkeypatch):
        (tmp_path / "planted.py").write_text("")
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(DefinitionError, match=r"layer 'mine'.*registerLayer\('Mine'"):
            run(read(self.PYTHON))
        assert "planted" not in sys.modules

    @pytest.mark.parametrize("name", ["Mine", "Python"])
    def test_a_registered_python_layer_runs(self, name, register):
        register(name)
        assert_close(run(read(self.PYTHON)), X[..., :2, :2], EXACT)

    def test_a_broken_promise_is_explained(self, register):
        register("Mine", type("Liar", (Corner,), {"forward": lambda self, inputs: inputs}))
        with pytest.raises(ShapeError, match=r"layer 'mine'.*getMemoryShapes gave \[\(2, 3, 2, 2\)\]"):
            run(read(self.PYTHON))


class TestInstall:
    @pytest.fixture
    def opencv5(self, monkeypatch):
        """The part of OpenCV 5 that matters here."""
        models = [f"{kind}Model" for kind in ("", "Classification", "Detection", "Keypoints", "Segmentation")]
        theirs = dict.fromkeys(["readNet", *models], lambda *arguments, **named: "OpenCV's")
        module = SimpleNamespace(dnn=SimpleNamespace(**theirs), registered={})
        module.dnn_registerLayer, module.dnn_unregisterLayer = module.registered.__setitem__, module.registered.pop
        monkeypatch.setitem(sys.modules, "cv2", module)
        return module

    def test_only_the_dropped_formats_come_to_us(self, opencv5, saved):
        dnn.install()
        assert opencv5.dnn.readNetFromDarknet is dnn.readNetFromDarknet
        assert isinstance(opencv5.dnn.readNet(*saved(BRANCHES)), dnn.Net)
        assert opencv5.dnn.readNet("a.onnx", engine=1) == opencv5.dnn.readNet("onnx", b"content") == "OpenCV's"
        assert opencv5.dnn_DetectionModel("a.onnx") == opencv5.dnn_DetectionModel(object()) == "OpenCV's"
        for arguments in saved(SSD), [read(SSD)]:
            assert isinstance(opencv5.dnn_DetectionModel(*arguments), dnn.DetectionModel)
        assert isinstance(opencv5.dnn.ClassificationModel(network=read(SSD)), dnn.ClassificationModel)

    def test_layers_are_registered_with_both(self, opencv5):
        dnn.install()
        dnn.install(replace=True)
        opencv5.dnn_registerLayer("Novel", Corner)
        assert opencv5.registered == {"Novel": Corner}
        assert run(read(layer("mine", "Novel", "x", "y"))).shape == (2, 3, 2, 2)
        opencv5.dnn_unregisterLayer("Novel")
        with pytest.raises(DefinitionError, match="Unknown layer type: Novel"):
            run(read(layer("mine", "Novel", "x", "y")))

    def test_readers_that_exist_are_replaced_only_on_request(self, opencv5):
        opencv5.dnn.readNetFromCaffe = print
        dnn.install()
        assert opencv5.dnn.readNetFromCaffe is print
        dnn.install(replace=True)
        assert opencv5.dnn.readNetFromCaffe is dnn.readNetFromCaffe
