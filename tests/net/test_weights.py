import subprocess
from pathlib import Path

import numpy as np
import pytest

from caffelite import TEST, TRAIN, Net
from caffelite.errors import CaffeError, CaffeWarning, FileError, WeightsError
from caffelite.testing import EXACT, WHOLE_NET, assert_close
from tests.net.definitions import TWO_LAYERS, fc, given, layer, two_layers

RENAMED = TWO_LAYERS.replace('name: "b"', 'name: "b2"')
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n"


def stored(net):
    return net.to_proto().SerializeToString()


@pytest.fixture
def weights(tmp_path):
    two_layers().save(tmp_path / "w.caffemodel")
    return tmp_path / "w.caffemodel"


class TestLoading:
    def test_a_net_that_has_run_sees_new_weights(self, weights):
        net = Net(TWO_LAYERS, TEST)
        view = net.params["b"][0].data
        assert net.forward(x=[[1, 1]])["y"] == 0
        net.copy_from(weights)
        assert net.forward()["y"] == 10
        assert view.tolist() == [[1, 1]]

    @pytest.mark.parametrize("phase", [TRAIN, TEST])
    def test_a_layer_that_gets_no_weights_is_a_warning(self, weights, phase):
        with pytest.warns(CaffeWarning, match=r"no weights for 'b2'\..* of 'b' went unused") as warnings:
            net = Net(RENAMED, phase, weights=weights)
        assert len(warnings) == 1
        assert net.forward(x=[[1, 1]], end="a")["h"].tolist() == [[3, 7]]

    def test_or_an_error_when_strict(self, weights):
        with pytest.raises(WeightsError, match="no weights for 'b2'"):
            Net(RENAMED, TEST, weights=weights, strict=True)

    def test_a_layer_that_is_fixed_by_design_needs_none(self, weights):
        net = Net(TWO_LAYERS + fc("c", "y", "z", 1, "param { lr_mult: 0 }", "value: 2"), weights, TEST, strict=True)
        assert net.forward(x=[[1, 1]])["z"] == 20

    def test_a_net_may_use_only_part_of_a_file(self, weights):
        net = Net(given("x", 1, 2) + fc("a", "x", "h", 2), weights, TEST, strict=True)
        assert net.forward(x=[[1, 1]])["h"].tolist() == [[3, 7]]

    def test_a_net_without_weights_takes_any(self, weights):
        assert Net(given("x", 1) + layer("y", "ReLU", "x"), weights, TEST, strict=True).forward(x=[2])["y"] == 2

    def test_later_files_win(self, weights):
        net = Net(TWO_LAYERS, TEST)
        net.copy_from(weights, stored(Net(given("h", 1, 2) + fc("b", "h", "y", 1, filler="value: 2"), TEST)))
        assert net.forward(x=[[1, 1]])["y"] == 20

    @pytest.mark.parametrize(
        ("spoil", "complaint"),
        [
            (lambda good: b"", "empty"),
            (lambda good: b"<html>404</html>", "HTML"),
            (lambda good: LFS_POINTER, "Git LFS pointer.*git lfs"),
            (lambda good: good[:-9], r"truncated or corrupt.*\d+ bytes|\d+ bytes.*truncated or corrupt"),
            (lambda good: stored(Net(given("x", 1, 2) + fc("q", "x", "y", 1), TEST)), "in common.*'q'.*'a', 'b'"),
        ],
        ids=["empty", "web page", "LFS pointer", "truncated", "another net"],
    )
    def test_a_useless_file_is_explained(self, weights, spoil, complaint):
        weights.write_bytes(spoil(weights.read_bytes()))
        with pytest.raises(CaffeError, match=complaint) as caught:
            Net(TWO_LAYERS, TEST, weights=weights)
        caught.match(r"w\.caffemodel")

    def test_a_missing_file(self, tmp_path):
        with pytest.raises(FileError, match=r"nope\.caffemodel"):
            Net(TWO_LAYERS, TEST, weights=tmp_path / "nope.caffemodel")

    @pytest.mark.parametrize(
        ("definition", "complaint"),
        [
            (TWO_LAYERS.replace("num_output: 2", "num_output: 3"), "'a' is stored as 2x2, but the net needs 3x2"),
            (TWO_LAYERS.replace("num_output: 1", "num_output: 3"), "'b' is stored as 1x2, but the net needs 3x2"),
            (TWO_LAYERS.replace("bias_term: false", ""), "'a' has 2 blobs, but 1 are stored"),
        ],
        ids=["first layer", "last layer", "bias"],
    )
    def test_weights_that_do_not_fit_change_nothing(self, weights, definition, complaint):
        net = Net(definition, TEST)
        with pytest.raises(WeightsError, match=f"{complaint}.*rename"):
            net.copy_from(weights)
        assert not any(blob.data.any() for blobs in net.params.values() for blob in blobs)


class TestSaving:
    @pytest.fixture
    def trained(self):
        """A net with every kind of parameter, and its definition."""
        definition = Path(__file__).parent.parent / "golden" / "residual.prototxt"
        net, random = Net(definition, TEST), np.random.default_rng(0)
        for blob in [net.blobs["data"], *(blob for blobs in net.params.values() for blob in blobs)]:
            blob.data[...] = random.uniform(0.1, 0.5, blob.shape)
        return net, definition

    def test_round_trip(self, trained, tmp_path):
        net, definition = trained
        expected = net.forward()["excite"]
        net.save(tmp_path / "w.caffemodel")
        loaded = Net(definition, tmp_path / "w.caffemodel", TEST, strict=True)
        assert_close(loaded.forward(data=net.blobs["data"].data)["excite"], expected, EXACT)

    def test_a_saved_net_is_a_definition_with_its_weights(self):
        assert Net(two_layers().to_proto(), TEST).forward(x=[[1, 1]])["y"] == 10

    def test_a_missing_folder(self, tmp_path):
        with pytest.raises(FileError, match="nowhere"):
            two_layers().save(tmp_path / "nowhere" / "w.caffemodel")

    def test_bvlc_caffe_reads_it(self, trained, tmp_path, bvlc):
        net, definition = trained
        net.save(tmp_path / "w.caffemodel")
        np.save(tmp_path / "x.npy", net.blobs["data"].data)
        script = (
            "import sys, caffe, numpy as np; net = caffe.Net(sys.argv[1], caffe.TEST, weights='w.caffemodel');"
            "np.save('y.npy', net.forward(data=np.load('x.npy'))['excite'])"
        )
        subprocess.run([bvlc / "python", "-I", "-c", script, definition], cwd=tmp_path, check=True)
        assert_close(net.forward()["excite"], np.load(tmp_path / "y.npy"), WHOLE_NET)


class TestSharing:
    def test_writes_through_either_net_are_seen_by_both(self):
        owner, net = two_layers(), Net(TWO_LAYERS, TEST)
        assert net.forward(x=[[1, 1]])["y"] == 0
        net.share_with(owner)
        assert net.forward()["y"] == owner.forward(x=[[1, 1]])["y"] == 10
        for writer, value in (owner, 2), (net, 3):
            writer.params["b"][0].data[...] = value
            assert net.forward()["y"] == owner.forward()["y"] == 10 * value

    def test_a_layer_without_a_namesake_is_a_warning(self):
        net = Net(TWO_LAYERS.replace('name: "b"', 'name: "b2"'), TEST)
        with pytest.warns(CaffeWarning, match="'b2' got no weights"):
            net.share_with(two_layers())
        assert net.forward(["h"], x=[[1, 1]])["h"].tolist() == [[3, 7]]

    def test_diffs_stay_apart(self):
        owner, net = two_layers(), Net(TWO_LAYERS, TEST)
        net.share_with(owner)
        net.params["a"][0].diff[...] = 1
        assert not owner.params["a"][0].diff.any()

    def test_other_shapes_share_nothing(self):
        net = Net(TWO_LAYERS.replace("num_output: 1", "num_output: 3"), TEST)
        with pytest.raises(WeightsError, match=r"'b'.*\(1, 2\).*\(3, 2\)"):
            net.share_with(two_layers())
        assert not net.params["a"][0].data.any()
