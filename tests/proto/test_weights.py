import csv

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from caffelite.errors import FormatError
from caffelite.proto import decode_blob, encode_blob, read_binary, read_weights, upgrade_net, write_binary
from caffelite.proto.caffe_pb2 import BlobProto, NetParameter, SolverState
from caffelite.proto.wire import sized_field

VALUES = np.float32([[1, 2], [3, 4]])
BLOB = encode_blob(VALUES)
MODEL = NetParameter(name="n", layer=[{"name": "a", "blobs": [BLOB]}])
STATE = SolverState(iter=5, learned_net="a.caffemodel", history=[BLOB])
SHAPE = BlobProto(shape=BLOB.shape).SerializeToString()


def field(number, payload):
    return sized_field(number, memoryview(payload))


def model(blob, extra=b""):
    return field(100, field(1, b"a") + field(7, blob) + extra)


MODELS = {
    "modern": MODEL.SerializeToString(),
    "V1": NetParameter(layers=[{"name": "a", "blobs": [BLOB]}]).SerializeToString(),
    "V0": NetParameter(layers=[{"layer": {"name": "a", "blobs": [BLOB]}}]).SerializeToString(),
    "doubles": model(SHAPE + field(8, VALUES.astype("<f8").tobytes())),
    "unpacked": model(SHAPE + b"".join(b"\x2d" + value.tobytes() for value in VALUES.flat)),
    "in two runs": model(SHAPE + field(5, VALUES[0].tobytes()) + field(5, VALUES[1].tobytes())),
    "NVCaffe half": model(SHAPE + b"\x50\x02" + field(12, VALUES.astype("<f2").tobytes())),
    "a fork's field under input_param's number": model(BLOB.SerializeToString(), field(143, b"\x0a\x01\xff")),
}


@pytest.mark.parametrize("kind", MODELS)
def test_names_and_blobs(kind):
    (layer,) = read_weights(MODELS[kind])
    assert layer.name == "a"
    assert_array_equal(layer.blobs[0].data, VALUES.astype("f8" if kind == "doubles" else "f4"), strict=True)


def test_order_duplicates_and_diffs_are_kept(tmp_path):
    layers = [{"name": "b"}, {"name": "a"}, {"name": "b", "blobs": [encode_blob(VALUES, -VALUES)]}]
    write_binary(tmp_path / "w", NetParameter(layer=layers))
    stored = read_weights(tmp_path / "w")
    assert [(layer.name, len(layer.blobs)) for layer in stored] == [("b", 0), ("a", 0), ("b", 1)]
    assert_array_equal(stored[2].blobs[0].diff, -VALUES)


@pytest.mark.parametrize("name", ["a", "ab", "abc", "abcd"])
def test_values_from_a_file_are_aligned_wherever_they_lie(tmp_path, name):
    arrays = [VALUES + number for number in range(5)]
    blobs = [BlobProto(data=[7]), *map(encode_blob, arrays)]
    write_binary(tmp_path / "w", NetParameter(layer=[{"name": name, "blobs": blobs}] * 2))
    for layer in read_weights(tmp_path / "w"):
        assert layer.name == name
        for blob, array in zip(layer.blobs, [7, *arrays], strict=True):
            assert blob.data.flags.aligned
            assert_array_equal(blob.data, array)


def test_values_are_not_copied():
    content = MODELS["modern"]
    assert np.shares_memory(read_weights(content)[0].blobs[0].data, np.frombuffer(content, np.uint8))


WRONG = {
    "is empty": b"",
    "is an HTML page": b"<html>404</html>",
    "is a Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    rf"is truncated or corrupt \({MODEL.ByteSize() - 9} bytes\)": MODEL.SerializeToString()[:-9],
    "is truncated or corrupt": bytes(100),
    "is a text file": str(MODEL).encode(),
    "is a solverstate.*-snapshot": STATE.SerializeToString(),
    "is a binaryproto blob": BLOB.SerializeToString(),
    "is .*HDF5 file": b"\x89HDF\r\n\x1a\n",
}


@pytest.mark.parametrize(
    "read", [read_weights, lambda path: read_binary(path, NetParameter)], ids=["weights", "binary"]
)
@pytest.mark.parametrize(("message", "content"), WRONG.items(), ids=WRONG)
def test_a_wrong_file_is_diagnosed(tmp_path, read, message, content):
    (tmp_path / "w.caffemodel").write_bytes(content)
    with pytest.raises(FormatError, match=rf"w\.caffemodel {message}"):
        read(tmp_path / "w.caffemodel")


def test_a_caffemodel_is_no_solverstate(tmp_path):
    write_binary(tmp_path / "s", MODEL)
    with pytest.raises(FormatError, match=r"is a caffemodel, not a solverstate.*-weights"):
        read_binary(tmp_path / "s", SolverState)


@pytest.mark.parametrize(
    "message", [MODEL, STATE, encode_blob(np.full((3, 64, 64), 0.1))], ids=["net", "state", "blob that looks like text"]
)
def test_binary_round_trip(tmp_path, message):
    write_binary(tmp_path / "file", message)
    assert read_binary(tmp_path / "file", type(message)) == message


def test_a_broken_blob_names_its_layer():
    with pytest.raises(FormatError, match="<weights>: layer 'a': a blob of shape"):
        read_weights(model(SHAPE + field(5, bytes(4))))


def test_the_corpus_weights_agree_with_protobuf(corpus):
    with (corpus / "manifest.tsv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if row["loads_in_bvlc"] == "yes"]
    paths = [corpus / row["path"] for row in rows if row["kind"] == "weights" and not row["path"].endswith(".h5")]
    assert paths
    for path in paths:
        net = upgrade_net(read_binary(path, NetParameter))
        expected = [(layer.name, decode_blob(blob).data) for layer in net.layer for blob in layer.blobs]
        found = [(layer.name, blob.data) for layer in read_weights(path) for blob in layer.blobs]
        np.testing.assert_equal(found, expected)
