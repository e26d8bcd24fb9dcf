import h5py
import numpy as np
import pytest

from caffelite import Net
from caffelite.errors import DefinitionError, FileError, FormatError, WeightsError
from tests.net.definitions import TWO_LAYERS, fc, given, layer, two_layers


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


def chain(*names):
    layers = (fc(name, f"h{n}", f"h{n + 1}", 2, filler='type: "gaussian"') for n, name in enumerate(names))
    return Net(given("h0", 1, 2) + "".join(layers))


@pytest.mark.parametrize("names", [("a", "b"), ("conv/1x1", "conv", "block/0/é 1")])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_weights_come_back_whatever_the_file_is_called(path, names, as_bytes):
    saved, loaded = chain(*names), chain(*names)
    saved.save_hdf5(path)
    loaded.copy_from(path.read_bytes() if as_bytes else path)
    for name in names:
        np.testing.assert_array_equal(loaded.params[name][0].data, saved.params[name][0].data)


@pytest.mark.parametrize("names", [("a", "a"), ("a", "a/0"), ("a//b",), ("",)])
def test_names_that_hdf5_cannot_hold_are_refused(path, names):
    with pytest.raises(DefinitionError, match="HDF5 cannot hold layer"):
        chain(*names).save_hdf5(path)
    assert not path.exists()


def test_only_a_shared_blob_may_be_left_out(path):
    def net(spec):
        more = f"param {{ {spec} }} inner_product_param {{ num_output: 1 }}"
        return Net(
            given("x", 1, 1) + layer("a", "InnerProduct", "x", more=more) + layer("b", "InnerProduct", "a", more=more)
        )

    with h5py.File(path, "w") as file:
        file["data/a/0"], file["data/a/1"], file["data/b/1"] = [[2.0]], [1.0], [5.0]
    sharing = net('name: "w"')
    sharing.load_hdf5(path)
    assert sharing.forward(x=[[1]])["b"].item() == 11
    with pytest.raises(WeightsError, match="layer 'b' has 2 blobs, but 1 are stored"):
        net("").load_hdf5(path)


def test_bad_files_are_explained(path):
    with pytest.raises(FileError, match="Could not write"):
        two_layers().save_hdf5(path / "nowhere")
    two_layers().save_hdf5(path)
    with pytest.raises(FormatError, match="truncated or corrupt HDF5"):
        Net(TWO_LAYERS, weights=path.read_bytes()[:-9])
    with h5py.File(path, "w") as file:
        file["data"] = np.zeros(3)
    with pytest.raises(FormatError, match=r"not a Caffe snapshot: it holds \['data'\]"):
        Net(TWO_LAYERS, weights=path)
