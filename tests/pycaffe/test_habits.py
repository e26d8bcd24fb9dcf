"""What scripts pass to pycaffe's objects, and what they call on its forks and early versions."""

import io
import logging

import lmdb
import numpy as np
import pytest
from PIL import Image

import caffelite as caffe
from caffelite.errors import DefinitionError, FileError, FormatError, ShapeError
from caffelite.log import logger
from caffelite.net_spec import layers
from tests.net.definitions import fc, given, layer, two_layers

PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)


def test_load_image_reads_a_stream_that_was_just_written():
    Image.fromarray(PIXELS).save(stream := io.BytesIO(), "PNG")
    np.testing.assert_allclose(caffe.io.load_image(stream) * 255, PIXELS, atol=1e-4)
    assert not stream.closed


def test_load_image_reads_a_stream_that_cannot_seek():
    Image.fromarray(PIXELS).save(stream := io.BytesIO(), "PNG")
    download = type("Download", (), {"read": lambda self: stream.getvalue()})()
    assert caffe.io.load_image(download, color=False).shape == (3, 4, 1)


def test_load_image_says_what_is_wrong_with_a_stream():
    with pytest.raises(FileError, match="binary mode"):
        caffe.io.load_image(io.StringIO("text"))
    with pytest.raises(caffe.CaffeError, match="<file object>"):
        caffe.io.load_image(io.BytesIO(b"no image"))


def test_fractional_sizes_are_rounded_as_scikit_image_does():
    assert caffe.io.resize_image(PIXELS, (2.6, np.float32(3.4))).shape == (3, 3, 3)
    np.testing.assert_array_equal(caffe.io.resize(PIXELS, (3, 4), preserve_range=True), PIXELS)


def test_a_transformers_setting_of_none_is_no_setting():
    transformer = caffe.io.Transformer({"x": (1, 3, 3, 4)})
    transformer.set_transpose("x", (-1, 0, 1))
    transformer.set_raw_scale("x", None)
    transformer.set_input_scale("x", None)
    transformer.mean["x"] = transformer.channel_swap["x"] = None
    prepared = transformer.preprocess("x", PIXELS)
    np.testing.assert_array_equal(prepared, PIXELS.transpose(2, 0, 1))
    np.testing.assert_array_equal(transformer.deprocess("x", prepared), PIXELS)


def test_deprocess_takes_a_batch_unless_it_has_to_reorder():
    transformer = caffe.io.Transformer({"x": (2, 3, 4, 4)})
    transformer.set_mean("x", [1, 2, 3])
    assert transformer.deprocess("x", np.zeros((2, 3, 4, 4)))[:, :, 0, 0].tolist() == [[1, 2, 3]] * 2
    transformer.set_channel_swap("x", (2, 1, 0))
    with pytest.raises(ShapeError, match="one image"):
        transformer.deprocess("x", np.zeros((2, 3, 4, 4)))


def test_sizes_may_be_floats_if_they_are_whole():
    blob = caffe.Blob(8 / 2, np.float32(3))
    assert repr(blob) == "Blob(4, 3)"
    with pytest.raises(TypeError):
        blob.reshape(7 / 2)
    assert layers.InnerProduct(num_output=8 / 2).to_proto().layer[0].inner_product_param.num_output == 4
    with pytest.raises(DefinitionError, match=r"num_output cannot be 3\.5"):
        layers.InnerProduct(num_output=7 / 2).to_proto()


def test_a_seed_may_be_numpys():
    drawn = []
    for seed in 3, np.int64(3), np.uint32(3):
        caffe.set_random_seed(seed)
        net = caffe.Net(given("x", 1, 2) + fc("y", "x", "y", 2, filler='type: "gaussian"'))
        drawn.append(net.params["y"][0].data.tolist())
    assert drawn[0] == drawn[1] == drawn[2]


class Probe(caffe.Layer):
    def setup(self, bottom, top):
        top[0].note = {"TRAIN": "learning", "TEST": "testing"}[str(self.phase)], self.phase == caffe.TEST


@pytest.mark.parametrize(("phase", "note"), [(caffe.TRAIN, ("learning", False)), (caffe.TEST, ("testing", True))])
def test_a_python_layer_has_a_phase_with_a_name_and_may_note_things_on_a_blob(phase, note):
    net = caffe.Net(layer("y", "Python", more=f'python_param {{ module: "{__name__}" layer: "Probe" }}'), phase)
    assert net.blobs["y"].note == note


def test_batches_are_padded():
    net = two_layers()
    net.blobs["x"].reshape(2, 2)
    assert [batch["x"].tolist() for batch in net._batch({"x": np.ones((3, 2))})] == [[[1, 1], [1, 1]], [[1, 1], [0, 0]]]


def test_bytes_that_are_no_path_are_still_taken_for_weights():
    with pytest.raises(FormatError, match="is empty"):
        two_layers().copy_from(b"")


def test_a_script_of_2014():
    definition = given("data", 1, 3, 3, 4) + layer("y", "Flatten", "data")
    net = caffe.Classifier(definition, caffe.Net(definition).to_proto().SerializeToString(), gpu=False)
    caffe.set_phase_test()
    net.set_phase_test()
    net.set_mode_cpu()
    net.set_mean("data", np.array([1, 2, 3]))
    net.set_raw_scale("data", 2)
    net.set_input_scale("data", 4)
    net.set_channel_swap("data", (2, 1, 0))
    expected = ((PIXELS[..., ::-1] * 2.0 - [1, 2, 3]) * 4).transpose(2, 0, 1)
    np.testing.assert_array_equal(net.predict([PIXELS], oversample=False)[0], expected.ravel())
    np.testing.assert_array_equal(net.preprocess("data", PIXELS), expected)
    np.testing.assert_array_equal(net.deprocess("data", expected), PIXELS)
    with pytest.raises(DefinitionError, match=r"Pass caffe\.TRAIN"):
        net.set_phase_train()


def test_logging_can_be_disabled(request):
    request.addfinalizer(lambda level=logger.level: logger.setLevel(level))
    caffe.set_logging_disabled()
    assert not logger.isEnabledFor(logging.WARNING)


@pytest.mark.parametrize("backend", ["LMDB", "LEVELDB"])
def test_a_net_reads_a_database_that_the_script_keeps_open(tmp_path, backend):
    record = caffe.io.array_to_datum(arr=np.uint8([[[5, 6]]])).SerializeToString()
    if backend == "LMDB":
        handle = lmdb.open(str(tmp_path))
        with handle.begin(write=True) as transaction:
            transaction.put(b"0", record)
    else:
        handle = pytest.importorskip(caffe.db.leveldb_store._PLYVEL).DB(str(tmp_path), create_if_missing=True)
        handle.put(b"0", record)
    source = f'data_param {{ source: "{tmp_path.as_posix()}" backend: {backend} batch_size: 1 }}'
    assert caffe.Net(layer("x", "Data", more=source)).forward()["x"].ravel().tolist() == [5, 6]
    handle.close()
