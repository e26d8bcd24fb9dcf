import numpy as np
import pytest
from google.protobuf import text_format
from numpy.testing import assert_array_equal

from caffelite.data import DataTransformer
from caffelite.errors import DefinitionError, FileError, ShapeError
from caffelite.proto import encode_blob, write_binary
from caffelite.proto.caffe_pb2 import TEST, TRAIN, TransformationParameter

IMAGE = np.arange(40, dtype=np.uint8).reshape(2, 4, 5)
X = IMAGE.astype(np.float32)
MEAN = X**2 / 8


@pytest.fixture(autouse=True)
def mean_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_binary("mean", encode_blob(MEAN[np.newaxis]))


def transform(text, images, phase=TEST):
    return DataTransformer(text_format.Parse(text, TransformationParameter()), phase)(images, np.random.default_rng(0))


def crops(image):
    return [image[:, top : top + 3, left : left + 3] for top in range(2) for left in range(3)]


def mirrored(images):
    return [*images, *(image[..., ::-1] for image in images)]


CASES = {  # the parameters, the phase, and every result that may come
    "nothing": ("", TRAIN, [X]),
    "scale": ("scale: 0.5", TRAIN, [X / 2]),
    "one mean value": ("mean_value: 3 scale: 2", TRAIN, [(X - 3) * 2]),
    "a mean per channel": ("mean_value: [3, 50]", TRAIN, [X - [[[3]], [[50]]]]),
    "mean file": ("mean_file: 'mean' scale: 2", TRAIN, [(X - MEAN) * 2]),
    "centre crop": ("crop_size: 3", TEST, [X[:, :3, 1:4]]),
    "random crop": ("crop_size: 3", TRAIN, crops(X)),
    "mirror in TEST too": ("mirror: true mean_value: 1", TEST, mirrored([X - 1])),
    "the mean moves with the image": ("crop_size: 3 mirror: true mean_file: 'mean'", TRAIN, mirrored(crops(X - MEAN))),
}


@pytest.mark.parametrize("image", [IMAGE, X], ids=["bytes", "floats"])
@pytest.mark.parametrize(("text", "phase", "expected"), CASES.values(), ids=CASES)
def test_every_allowed_result_comes_and_no_other(text, phase, expected, image):
    batch = transform(text, [image] * 200, phase)
    assert batch.dtype == np.float32 and batch.flags.c_contiguous
    assert_array_equal(np.unique(batch, axis=0), np.unique(expected, axis=0))


def test_a_crop_evens_out_sizes():
    assert_array_equal(transform("crop_size: 2", [IMAGE, IMAGE[:, :2, :2]]), [X[:, 1:3, 1:3], X[:, :2, :2]])


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("crop_size: 5", ShapeError, r"crop_size is 5, but the image has shape \(2, 4, 4\)"),
        ("mean_value: [1, 2, 3]", ShapeError, "given 3 times"),
        ("mean_file: 'mean' crop_size: 2", ShapeError, r"mean has shape \(2, 4, 5\), but the image \(2, 4, 4\)"),
        ("mean_file: 'nope'", FileError, "nope"),
        ("mean_file: 'mean' mean_value: 1", DefinitionError, "both mean_file and mean_value"),
        ("force_color: true force_gray: true", DefinitionError, "both force_color and force_gray"),
    ],
)
def test_what_cannot_work_is_explained(text, error, message):
    with pytest.raises(error, match=message):
        transform(text, [IMAGE[..., :4]])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("size", [1, 4, 7, 16, 17, 35])
def test_rows_of_any_width(size, dtype, cpu_target):
    image = np.random.default_rng(0).integers(256, size=(2, 36, 37)).astype(dtype)
    write_binary("mean", encode_blob(mean := image[::-1].astype(np.float32) / 4))
    top, left = (36 - size) // 2, (37 - size) // 2
    expected = ((image - mean) * 2)[:, top : top + size, left : left + size]
    batch = transform(f"crop_size: {size} mirror: true mean_file: 'mean' scale: 2", [image] * 20)
    assert_array_equal(np.unique(batch, axis=0), np.unique(mirrored([expected]), axis=0))


def test_a_batch_is_not_reused_while_a_view_of_it_lives():
    view = transform("", [IMAGE])[0]
    transform("scale: 0", [IMAGE])
    assert_array_equal(view, X)
