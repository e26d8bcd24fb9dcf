import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from caffelite import io
from caffelite.errors import CaffeWarning, DataError, DefinitionError, FileError, ShapeError

CUBE = np.arange(24, dtype=np.float32).reshape(2, 4, 3)


def test_arrays_go_through_messages_and_come_back_writable():
    blob = io.array_to_blobproto(CUBE, -CUBE)
    arrays = [
        io.blobproto_to_array(blob),
        -io.blobproto_to_array(blob, return_diff=True),
        io.datum_to_array(io.array_to_datum(CUBE.astype(np.uint8))),
        *io.blobprotovector_str_to_arraylist(io.arraylist_to_blobprotovector_str([CUBE, CUBE])),
    ]
    for array in arrays:
        assert_array_equal(array, CUBE)
        assert array.flags.writeable


def test_a_blob_without_a_shape_is_a_value_error_as_in_pycaffe():
    with pytest.raises(ValueError):
        io.blobproto_to_array(io.caffe_pb2.BlobProto(data=[1, 2]))


@pytest.mark.parametrize(
    ("mode", "stored", "color", "pixel"),
    [
        ("RGB", (255, 0, 51), True, [1, 0, 0.2]),
        ("RGBA", (255, 0, 51, 7), True, [1, 0, 0.2]),
        ("L", 51, True, [0.2] * 3),
        ("L", 51, False, [0.2]),
        ("RGB", (255, 0, 0), False, [0.2125]),
    ],
)
def test_load_image(tmp_path, mode, stored, color, pixel):
    Image.new(mode, (3, 2), stored).save(tmp_path / "a.png")
    assert_allclose(io.load_image(tmp_path / "a.png", color), np.tile(np.float32(pixel), (2, 3, 1)), strict=True)


def test_a_file_that_is_no_image_is_named(tmp_path):
    (tmp_path / "a.png").write_text("cat")
    with pytest.raises(DataError, match=r"a\.png: .* not an image"):
        io.load_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("channels", "order", "row"),
    [(1, 1, [0, 3, 9, 12]), (3, 0, [0, 0, 12, 12]), (2, 1, [0, 4, 8, 12]), (1, 3, [0, 2.4375, 9.5625, 12])],
)
def test_resize_image(channels, order, row):
    resized = io.resize_image(np.tile([[[0], [12]]], channels), (3, 4), order)
    assert_allclose(resized, np.tile(np.array(row)[:, None], (3, 1, channels)), atol=1e-5)


def test_resize_aligns_edges_and_scales_bytes_as_scikit_image_does():
    assert_allclose(io.resize(np.uint8([[0, 204]]), (1, 4)), [[0, 0.2, 0.6, 0.8]], atol=1e-6)


@pytest.mark.parametrize(("setter", "value"), [("set_mean", np.ones(3)), ("set_channel_swap", (2, 1, 0))])
def test_a_gray_image_for_a_colour_net_is_explained(setter, value):
    transformer = io.Transformer({"x": (1, 3, 2, 4)})
    transformer.set_transpose("x", (2, 0, 1))
    getattr(transformer, setter)("x", value)
    with pytest.raises(ShapeError, match=r"has 3 channels, but the image has shape \(2, 4, 1\)"):
        transformer.preprocess("x", CUBE[..., :1])


def test_oversample_takes_corners_center_and_mirrors():
    crops = io.oversample([np.arange(12).reshape(3, 4, 1)], (1, 2))
    five = [[0, 1], [2, 3], [8, 9], [10, 11], [5, 6]]
    assert crops.squeeze().tolist() == five + [crop[::-1] for crop in five]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_transformer_follows_its_order_and_undoes_it(channels):
    image, swap, mean = CUBE[..., :channels].copy(), np.roll(range(channels), 1), np.arange(channels) + 1.0
    transformer = io.Transformer({"x": (5, channels, 2, 4)})
    transformer.set_transpose("x", (2, 0, 1))
    transformer.set_channel_swap("x", swap)
    transformer.set_raw_scale("x", 10)
    transformer.set_mean("x", mean)
    transformer.set_input_scale("x", 0.5)
    prepared = transformer.preprocess("x", image)
    assert_allclose(prepared, ((CUBE[..., swap] * 10 - mean) * 0.5).transpose(2, 0, 1))
    assert_array_equal(image, CUBE[..., :channels])
    assert_allclose(transformer.deprocess("x", prepared[None]), image)


def test_a_mean_of_another_size_is_resized_with_a_warning():
    transformer = io.Transformer({"x": (1, 1, 2, 2)})
    with pytest.warns(CaffeWarning, match=r"\(1, 4, 4\).*\(1, 2, 2\)"):
        transformer.set_mean("x", np.full((1, 4, 4), 100.0))
    assert_array_equal(transformer.mean["x"], np.full((1, 2, 2), 100))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.set_mean("x", np.ones((3, 2, 2))), ShapeError, r"\(3, 2, 2\).*\(1, 2, 2\)"),
        (lambda t: t.set_channel_swap("x", (2, 1, 0)), ShapeError, "1 channel"),
        (lambda t: t.set_transpose("x", (1, 0)), ShapeError, "does not fit"),
        (lambda t: t.set_raw_scale("y", 1), DefinitionError, "y is not one of the net inputs"),
        (lambda t: io.oversample([CUBE], (3, 3)), ShapeError, "Cannot crop 3x3 out of an image of 2x4"),
    ],
)
def test_misfits_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(io.Transformer({"x": (1, 1, 2, 2)}))


def test_an_images_content_is_not_quoted_as_a_path():
    with pytest.raises(FileError, match=r"^load_image takes bytes for a path.*BytesIO"):
        io.load_image(b"\xff\xd8\xff\xe0\0\x10JFIF")
