import gc

import numpy as np
import pytest

from caffelite import Blob
from caffelite.engine.memory import Memory, Value
from caffelite.errors import ShapeError
from caffelite.ir.dtypes import F32
from caffelite.proto.caffe_pb2 import BlobProto


def counting(*shape):
    blob = Blob(*shape)
    blob.data.flat = np.arange(blob.count)
    return blob


def test_a_new_blob_is_empty_and_a_scalar_is_not():
    blob = Blob()
    assert (blob.shape, blob.count, blob.data.size) == ((), 0, 0)
    blob.reshape()
    assert (blob.shape, blob.count, blob.data.shape) == ((), 1, ())


@pytest.mark.parametrize("dims", [(2, 3), ((2, 3),), ([2, 3],), (np.array([2, 3]),), (np.int32(2), 3)], ids=repr)
def test_sizes_come_one_by_one_or_together(dims):
    blob = Blob(2, 3)
    blob.reshape(*dims)
    assert blob.shape == Blob(*dims).shape == blob.data.shape == blob.diff.shape == (2, 3)
    assert blob.shape_string() == "2 3 (6)"
    assert not blob.data.any()


def test_legacy_accessors_give_one_for_missing_axes():
    blob = Blob(7)
    assert (blob.num, blob.channels, blob.height, blob.width) == (7, 1, 1, 1)
    with pytest.raises(ShapeError, match="at most 4 axes"):
        _ = Blob(1, 1, 1, 1, 1).num


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [((2, -1), "negative"), ((2**16, 2**15), "too large"), ((0, 2**40), "too large"), ((1,) * 33, "32 axes")],
)
def test_impossible_shapes_are_refused(shape, complaint):
    with pytest.raises(ShapeError, match=complaint):
        Blob(*shape)


def test_shrinking_keeps_the_content_and_outgrowing_it_gives_zeros():
    blob = counting(2, 3)
    blob.reshape(2)
    assert blob.data.tolist() == [0, 1]
    blob.reshape(6)
    assert blob.data.tolist() == [0, 1, 2, 3, 4, 5]
    blob.reshape(7)
    assert not blob.data.any()


def test_a_held_array_outlives_growth_and_the_blob():
    blob = counting(1, 4)
    held = blob.data[0, 1:]
    blob.reshape(1, 4)
    held[0] = 9
    assert blob.data[0, 1] == 9
    blob.reshape(1000, 4)
    blob.data[...] = 5
    del blob
    gc.collect()
    counting(1, 4).assign(-1)
    assert held.tolist() == [9, 2, 3]


def test_a_held_array_follows_assignment_and_adoption():
    blob = Blob(3)
    held = blob.data
    blob.assign([1, 2, 3])
    assert held.tolist() == [1, 2, 3]
    blob.adopt(np.float32([4, 5, 6]))
    assert held.tolist() == [4, 5, 6]


def test_sharing_needs_only_equal_counts_and_leaves_the_diff_alone():
    a, b = counting(2, 3), Blob(6)
    b.share_data(a)
    b.data[5], b.diff[5] = -1, 1
    assert (a.data[1, 2], a.diff[1, 2]) == (-1, 0)
    with pytest.raises(ShapeError, match="cannot share"):
        Blob(5).share_diff(a)


def test_a_copy_is_independent():
    a, b = counting(3), Blob()
    b.copy_from(a)
    a.data[0], b.data[1] = 7, 8
    assert (a.data.tolist(), b.data.tolist()) == ([7, 1, 2], [0, 8, 2])


def test_round_trip_through_a_proto():
    a, b = counting(2, 1, 3), Blob()
    a.diff[...] = -a.data
    b.from_proto(a.to_proto(write_diff=True))
    np.testing.assert_array_equal(b.data, a.data)
    np.testing.assert_array_equal(b.diff, a.diff)


def test_a_legacy_shape_fits_when_padded_on_the_left():
    legacy = BlobProto(num=1, channels=1, height=1, width=2, data=[3, 4])
    blob = Blob(2)
    blob.from_proto(legacy, reshape=False)
    assert blob.data.tolist() == [3, 4]
    with pytest.raises(ShapeError, match="does not fit"):
        Blob(2, 1).from_proto(legacy, reshape=False)


def test_each_array_has_its_own_shape_and_flags():
    blob = Blob(2, 3)
    first = blob.data
    first.resize(6)
    first.flags.writeable = False
    blob.data[1, 0] = 7
    assert blob.data.shape == (2, 3)
    assert first[3] == 7


def test_a_change_of_layout_keeps_the_elements_beyond_the_shape():
    value = Value(Memory.of(np.arange(20), F32))
    assert value.converted((1, 2, 2, 3)).converted(None).memory.array.view(np.float32).tolist() == list(range(20))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 2, 1, 3), (3, 17, 5, 7), (2, 64, 3, 40, 11), (0, 3, 2, 2)])
def test_a_value_goes_to_channels_last_and_back(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    moved = Value(Memory.of(x, F32)).converted(shape)
    back = moved.converted(None)
    assert np.array_equal(moved.memory.shaped((x.size,), F32), np.moveaxis(x, 1, -1).ravel())
    assert np.array_equal(back.memory.shaped(shape, F32), x)
