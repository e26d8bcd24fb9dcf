import numpy as np
import pytest
from numpy.testing import assert_array_equal

from caffelite.errors import FormatError
from caffelite.proto import decode_blob, encode_blob
from caffelite.proto.caffe_pb2 import BlobProto


@pytest.mark.parametrize("shape", [(), (3,), (2, 0), (4, 50), (1, 2, 3, 2, 2)])
def test_round_trip(shape):
    data = np.asarray(np.random.default_rng(0).random(shape)).T
    proto = encode_blob(data, -data)
    assert proto.data == data.astype(np.float32).ravel().tolist()
    blob = decode_blob(proto)
    assert_array_equal(blob.data, data.astype(np.float32), strict=True)
    assert not data.size or np.array_equal(blob.diff, -blob.data)


def test_encoding_replaces_what_was_there():
    proto = BlobProto(num=2, data=[1, 2], diff=[3, 4])
    encode_blob([5], into=proto)
    assert proto == BlobProto(shape={"dim": [1]}, data=[5])


def test_legacy_axes_and_doubles_win():
    blob = decode_blob(
        BlobProto(num=1, channels=1, height=1, width=2, shape={"dim": [9]}, data=[0], double_data=[1, 2])
    )
    assert_array_equal(blob.data, np.float64([[[[1, 2]]]]), strict=True)
    assert blob.legacy and blob.diff is None


@pytest.mark.parametrize(
    ("shape", "as_legacy", "as_modern"),
    [((1, 1, 2, 3), True, True), ((2, 3), True, False), ((2, 3, 1, 1), False, False), ((1, 1, 1, 2, 3), False, False)],
)
def test_fits(shape, as_legacy, as_modern):
    assert decode_blob(BlobProto(num=1, channels=1, height=2, width=3, data=[0] * 6)).fits(shape) == as_legacy
    assert decode_blob(encode_blob(np.zeros((1, 1, 2, 3)))).fits(shape) == as_modern


@pytest.mark.parametrize(
    ("dims", "message"), [([2, 3], "holds 1 values instead of 6"), ([-1, -1], "impossible"), ([1] * 99, "impossible")]
)
def test_a_shape_that_does_not_match(dims, message):
    with pytest.raises(FormatError, match=message):
        decode_blob(BlobProto(shape={"dim": dims}, data=[1]))
