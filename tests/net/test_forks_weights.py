"""Layers that forks spell alike, and whose weights tell them apart: BatchNorm and Normalize."""

import copy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite import TEST, TRAIN, Net, dnn
from caffelite.errors import WeightsError
from caffelite.proto import StoredBlob, StoredLayer, encode_blob, hdf5, read_net
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.testing import NORMALIZATION, assert_close

X = np.random.default_rng(0).normal(size=(4, 2, 3, 3)).astype(np.float32)
MEAN, VARIANCE, SCALE, BIAS = np.array([[1.5, 2], [4, 9], [2, 3], [0.5, 0.25]]).reshape(4, 1, 2, 1, 1)
NORMALIZED = (X - MEAN) / np.sqrt(VARIANCE + 1e-5) * SCALE + BIAS
FILLERS = "batch_norm_param { scale_filler { value: 1 } bias_filler { value: 0 } }"


def flat(*blobs):
    return list(map(np.ravel, blobs))


def specs(*rates):
    return " ".join(f"param {{ lr_mult: {rate} }}" for rate in rates)


LAYOUTS = {
    "NVCaffe": flat(MEAN, VARIANCE, 1, SCALE, BIAS),
    "early NVCaffe 0.16": flat(MEAN, VARIANCE, 0, SCALE, BIAS),
    "sums": flat(MEAN * 8, VARIANCE * 8, 8, SCALE, BIAS),
    "DIGITS": flat(SCALE, BIAS, MEAN, VARIANCE, 0),
    "Vitis AI": [SCALE, BIAS, MEAN, VARIANCE, np.zeros(1)],
}
SPELLINGS = {
    "bare": "",
    "scale_bias": "batch_norm_param { scale_bias: true }",
    "fillers": FILLERS,
    "four params": specs(1, 1, 0, 0),
}
layouts = pytest.mark.parametrize("blobs", LAYOUTS.values(), ids=LAYOUTS)
spellings = pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def deploy(kind, settings="", channels=2):
    return f"""input: "x" input_shape {{ dim: [4, {channels}, 3, 3] }}
        layer {{ name: "it" type: "{kind}" bottom: "x" top: "y" {settings} }}"""


def caffemodel(blobs):
    model = NetParameter()
    model.layer.add(name="it", blobs=map(encode_blob, blobs))
    return model.SerializeToString()


def solver_for(settings, fields="", **options):
    net = f"""
        layer {{ name: "d" type: "DummyData" top: "x" top: "t"
                 dummy_data_param {{ shape {{ dim: [4, 2, 3, 3] }} data_filler {{ type: "gaussian" mean: 3 }} }} }}
        layer {{ name: "it" type: "BatchNorm" bottom: "x" top: "y" {settings} }}
        layer {{ name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "t" top: "loss" }}"""
    rates = 'base_lr: 0.01 momentum: 0.5 lr_policy: "fixed" test_iter: 1 test_interval: 99 random_seed: 1'
    return caffelite.get_solver(f"{rates} {fields} net_param {{ {net} }}", **options)


def values(net):
    return np.concatenate([blob.data for blob in net.params["it"]])


class TestBatchNorm:
    @layouts
    @spellings
    def test_every_layout_goes_with_every_spelling(self, blobs, spelling):
        net = Net(deploy("BatchNorm", spelling), TEST)
        net.forward(x=X)
        net.copy_from(caffemodel(blobs), strict=True)
        net.save("again")
        for each in net, copy.deepcopy(net), Net(net.to_proto()), Net(deploy("BatchNorm", spelling), weights="again"):
            assert_close(each.forward(x=X)["y"], NORMALIZED, NORMALIZATION)

    @layouts
    def test_every_layout_comes_by_every_way(self, blobs):
        hdf5.write_weights("w.h5", [StoredLayer("it", [StoredBlob(np.float32(blob)) for blob in blobs])])
        inline = read_net(deploy("BatchNorm")).param
        inline.layer[-1].blobs.extend(map(encode_blob, blobs))
        for net in Net(deploy("BatchNorm"), weights="w.h5"), Net(inline):
            assert_close(net.forward(x=X)["y"], NORMALIZED, NORMALIZATION)
        net = dnn.readNetFromCaffe(deploy("BatchNorm").encode(), caffemodel(blobs))
        net.setInput(X)
        assert_close(net.forward(), NORMALIZED, NORMALIZATION)

    @layouts
    def test_one_channel(self, blobs):
        first = caffemodel([blob[:, :1] if blob.ndim > 1 else blob[:1] for blob in blobs])
        net = Net(deploy("BatchNorm", FILLERS, channels=1), weights=first)
        assert_close(net.forward(x=X[:, :1])["y"], NORMALIZED[:, :1], NORMALIZATION)

    @layouts
    def test_training_goes_on_from_loaded_statistics(self, blobs):
        net = Net(deploy("BatchNorm", "batch_norm_param { moving_average_fraction: 0.875 }"), TRAIN)
        net.copy_from(caffemodel(blobs))
        net.forward(x=X)
        assert_close(net.params["it"][0].data, 0.875 * MEAN.ravel() + 0.125 * X.mean((0, 2, 3)), NORMALIZATION)

    @pytest.mark.parametrize(
        ("rates", "expected"),
        [
            ((), (1, 1)),
            ((0, 0, 0), (1, 1)),
            ((0, 0, 0, 2, 3), (2, 3)),
            ((0, 0, 0, 0, 3), (0, 3)),
            ((2, 3), (2, 3)),
            ((2, 3, 0, 0), (2, 3)),
            ((2, 3, 0, 0, 0), (2, 3)),
            ((0, 3, 0, 0), (0, 3)),
            ((0, 0, 0, 0), (0, 0)),
        ],
    )
    def test_the_scale_and_the_bias_get_their_own_rates(self, rates, expected):
        net = Net(deploy("BatchNorm", specs(*rates) + FILLERS), TRAIN)
        for each in net, Net(net.to_proto(), TRAIN):
            assert [parameter.spec.lr_mult for parameter in each.wiring.parameters] == [0, 0, 0, *expected]

    def test_opencv_reads_what_we_trained(self):
        cv2 = pytest.importorskip("cv2", minversion="4")
        if not hasattr(cv2.dnn, "readNetFromCaffe"):
            pytest.skip("this OpenCV does not read Caffe's files")
        (solver := solver_for(SPELLINGS["scale_bias"])).step(5)
        solver.net.save("w")
        text = deploy("BatchNorm", SPELLINGS["scale_bias"])
        Path("deploy").write_text(text)
        (theirs := cv2.dnn.readNetFromCaffe("deploy", "w")).setInput(X)
        assert_close(theirs.forward(), Net(text, weights="w").forward(x=X)["y"], NORMALIZATION)

    @pytest.mark.parametrize("precision", ["f32", "f64"])
    @pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
    def test_a_resumed_run_keeps_the_same_averages(self, kind, precision):
        whole, resumed = (solver_for(FILLERS, f"snapshot_format: {kind}", precision=precision) for _ in range(2))
        whole.step(3)
        resumed.restore(whole.snapshot().replace("caffemodel", "solverstate"))
        for solver in whole, resumed:
            solver.step(2)
        assert_array_equal(values(resumed.net), values(whole.net))

    @pytest.mark.parametrize("precision", ["f32", "f64"])
    @pytest.mark.parametrize("loader", [lambda s: s.net, lambda s: s.test_nets[0]], ids=["train net", "test net"])
    def test_a_solver_trains_and_tests_blobs_that_weights_bring_later(self, loader, precision):
        spelled, bare = (solver_for(settings, precision=precision) for settings in (FILLERS, ""))
        for solver in spelled, bare:
            loader(solver).forward()
            loader(solver).backward()
            loader(solver).copy_from(caffemodel(LAYOUTS["DIGITS"]))
            solver.step(3)
        assert not np.isin(bare.net.params["it"][3].data, SCALE).any()
        assert_array_equal(values(bare.net), values(spelled.net), strict=True)
        assert_array_equal(values(bare.test_nets[0]), values(bare.net))

    def test_an_iteration_that_fails_does_not_count_in_the_averages(self):
        def fail(number):
            raise TimeoutError

        (solver := solver_for(FILLERS)).step(1)
        solver.net.after_backward(fail)
        before = solver.net.layer_dict["it"].save_state()
        with pytest.raises(TimeoutError):
            solver.step(1)
        assert solver.net.layer_dict["it"].save_state() == before

    def test_weights_that_do_not_fit_leave_the_layer_as_it_was(self):
        net = Net(deploy("BatchNorm"))
        with pytest.raises(WeightsError, match="stored as 3, but the net needs 2"):
            net.copy_from(caffemodel([np.ones(3)] * 4 + [np.zeros(1)]))
        assert len(net.params["it"]) == 3


class TestNormalize:
    def test_without_weights_each_pixel_gets_unit_length(self):
        net = Net(deploy("Normalize"), weights=caffemodel([]), strict=True)
        assert not net.params
        assert_close(net.forward(x=X)["y"], X / np.sqrt((X * X).sum(1, keepdims=True) + 1e-6), NORMALIZATION)

    @pytest.mark.parametrize("scale", [np.float32(3), np.full(1, 3), np.array([2, 3])], ids=["()", "(1,)", "channels"])
    def test_a_stored_scale_makes_it_ssds(self, scale):
        net, sharer = Net(deploy("Normalize")), Net(deploy("Normalize"))
        net.forward(x=X)
        net.copy_from(caffemodel([scale]))
        sharer.share_with(net)
        expected = X / np.sqrt((X * X).sum((1, 2, 3), keepdims=True)) * scale.reshape(-1, 1, 1)
        for each in net, sharer, copy.deepcopy(net), Net(net.to_proto()):
            assert list(each.params) == ["it"]
            assert_close(each.forward(x=X)["y"], expected, NORMALIZATION)
        (opencv := dnn.readNetFromCaffe(deploy("Normalize").encode(), caffemodel([scale]))).setInput(X)
        assert_close(opencv.forward(), expected, NORMALIZATION)

    def test_a_pickle_that_lists_no_shapes_has_ssds(self):
        net = Net(deploy("Normalize"), weights=caffemodel([np.float32(3)]))
        pickled, added = net.__getstate__()
        (restored := Net.__new__(Net)).__setstate__((pickled._replace(blob_shapes=()), added))
        assert_array_equal(restored.forward(x=X)["y"], net.forward(x=X)["y"])

    @pytest.mark.parametrize(("settings", "scale"), [("", np.ones(5)), ("normalize_param {}", np.ones(1))])
    def test_a_scale_that_it_cannot_take_is_an_error(self, settings, scale):
        with pytest.raises(WeightsError, match="has 0 blobs, but 1 are stored"):
            Net(deploy("Normalize", settings), weights=caffemodel([scale]))
