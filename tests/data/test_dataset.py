import pickle
from itertools import chain, islice

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from caffelite.data import Dataset, DataTransformer, array_to_datum, decode_datum, writing
from caffelite.data.order import numbered_batches
from caffelite.data.raw import locate_in_records
from caffelite.db.store import Pieces
from caffelite.errors import DataError, FileError
from caffelite.proto.caffe_pb2 import TEST, Datum, TransformationParameter

IMAGES = np.random.default_rng(0).integers(256, size=(12, 3, 4, 5), dtype=np.uint8)


@pytest.fixture
def dataset(tmp_path, backend):
    with writing(tmp_path / "db", backend) as db:
        for label, image in enumerate(IMAGES):
            db.append(image, label)
    return Dataset(tmp_path / "db")


def test_it_is_a_sequence(dataset):
    assert len(dataset) == 12
    assert_array_equal([image for image, _ in dataset], IMAGES, strict=True)
    assert [label for _, label in [dataset[-1], dataset[np.int64(2)], *dataset[3:8:2]]] == [11, 2, 3, 5, 7]
    assert pickle.loads(pickle.dumps(dataset))[10][1] == 10
    for index in 12, -13:
        with pytest.raises(IndexError):
            dataset[index]


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize(("backend", "method"), [("lmdb", "fork"), ("leveldb", "fork"), ("leveldb", "spawn")])
def test_pytorch_loads_it_with_workers(dataset, method):
    data = pytest.importorskip("torch.utils.data")
    batches = list(data.DataLoader(dataset, 5, shuffle=True, num_workers=2, multiprocessing_context=method))
    images, labels = (np.concatenate([part.numpy() for part in parts]) for parts in zip(*batches, strict=True))
    assert sorted(labels) == list(range(12))
    assert_array_equal(images, IMAGES[labels])


def test_a_failed_write_leaves_nothing(tmp_path, backend):
    with pytest.raises(DataError, match="integer"), writing(tmp_path / "db", backend) as db:
        db.append(IMAGES[0], 1)
        db.commit()
        assert not (tmp_path / "db").exists()
        db.append(IMAGES[0], 0.5)
    assert not list(tmp_path.iterdir())


def test_a_database_is_never_replaced(dataset):
    with pytest.raises(FileError, match="already exists"), writing(dataset.path):
        pass
    assert len(Dataset(dataset.path)) == 12


def test_a_damaged_record_is_named(tmp_path):
    with writing(tmp_path / "db") as db:
        db.put("bad", b"\xff")
    with pytest.raises(DataError, match="key 'bad': The 1 bytes are not a Datum"):
        Dataset(tmp_path / "db")[0]


@pytest.mark.parametrize("length", [1, 7, 16385, 65536, 70001])
def test_each_epoch_is_a_new_permutation_that_can_be_joined_anywhere(length):
    def stream(position, count):
        return list(islice(chain.from_iterable(numbered_batches(length, 999, position, key=5)), count))

    both = stream(0, 2 * length)
    assert sorted(both[:length]) == sorted(both[length:]) == list(range(length))
    assert stream(length // 2, length) == both[length // 2 :][:length]
    if length > 1000:
        assert abs(np.corrcoef([both[:length], both[length:], both[1 : length + 1], range(length)])[0, 1:]).max() < 0.03


def read_in_place(*values):
    if (located := locate_in_records(Pieces.of(list(values)))) is None:
        return None
    return DataTransformer(TransformationParameter(), TEST)(located[0], None), located[1].tolist()


@pytest.mark.parametrize("image", [IMAGES[0], IMAGES[0] / np.float32(3)], ids=["bytes", "floats"])
def test_only_plain_records_of_one_shape_are_read_in_place(image):
    plain, negative = (array_to_datum(image, label).SerializeToString() for label in (300, -1))
    pixels, labels = read_in_place(plain, negative, plain + Datum(encoded=False).SerializeToString())
    assert (pixels.tolist(), labels) == ([image.tolist()] * 3, [300, -1, 300])
    turned = array_to_datum(image.T, 300).SerializeToString()
    tails = Datum(encoded=True), Datum(data=b"1"), Datum(data=b""), Datum(width=1), Datum(float_data=[1])
    for other in turned, plain[:-1], plain[:-9], b"", *(plain + tail.SerializeToString() for tail in tails):
        assert read_in_place(plain, other) is None


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_damaged_record_is_read_in_place_only_as_protobuf_reads_it(dtype):
    sound = array_to_datum(np.array([[[1, 2]]], dtype), -5).SerializeToString()
    damaged = [sound[:at] + bytes([byte]) + sound[at + 1 :] for at in range(len(sound)) for byte in range(256)]
    for record in *damaged, *(sound[:length] for length in range(len(sound))):
        if found := read_in_place(record):
            datum = Datum.FromString(record)
            assert np.array_equal(found[0][0], decode_datum(datum), equal_nan=True)
            assert found[1] == [datum.label]
