import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from caffelite.data import array_to_datum, datum_to_array, decode_datum, decode_image, parse_datum
from caffelite.errors import DataError, ShapeError
from caffelite.proto.caffe_pb2 import Datum

RGBA = np.random.default_rng(0).integers(256, size=(6, 9, 4), dtype=np.uint8)
PLANES = RGBA.transpose(2, 0, 1)


def encode(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


@pytest.mark.parametrize(("dtype", "stored"), [(np.uint8, np.uint8), (np.float64, np.float32), (np.int16, np.float32)])
def test_an_array_survives_a_round_trip(dtype, stored):
    datum = parse_datum(array_to_datum(PLANES.astype(dtype), np.int64(-7)).SerializeToString())
    assert (datum.channels, datum.height, datum.width, datum.label) == (4, 6, 9, -7)
    assert_array_equal(decode_datum(datum), PLANES.astype(stored), strict=True)


def test_bytes_win_over_floats():
    assert datum_to_array(Datum(channels=1, height=1, width=1, data=b"\xff", float_data=[2])) == 255


def test_what_a_datum_cannot_hold():
    with pytest.raises(ShapeError, match=r"has shape \(6, 9\)"):
        array_to_datum(PLANES[0])
    for label in 3.7, 2**31, float("nan"):
        with pytest.raises(DataError, match=f"integer, not {label}"):
            array_to_datum(PLANES, label)


BROKEN = {
    "short": (Datum(channels=1, height=2, width=3, data=bytes(5)), r"\(1, 2, 3\) and 5 bytes, not 6"),
    "floats as bytes": (Datum(channels=1, height=2, width=3, data=bytes(24)), "belong in `float_data`"),
    "few floats": (Datum(channels=1, height=2, width=3, float_data=[1]), "1 floats, not 6"),
    "empty": (Datum(), "must all be positive"),
    "negative": (Datum(channels=1, height=-1, width=-1, data=b"1"), "must all be positive"),
    "no image": (Datum(encoded=True, data=b"<html>"), "6 bytes are not an image"),
    "half an image": (Datum(encoded=True, data=encode(Image.fromarray(RGBA))[:150]), "Could not decode"),
    "16 bits": (Datum(encoded=True, data=encode(Image.new("I;16", (2, 2)))), "more than 8 bits"),
}


@pytest.mark.parametrize(("datum", "message"), BROKEN.values(), ids=BROKEN)
def test_a_broken_datum_is_explained(datum, message):
    with pytest.raises(DataError, match=message):
        decode_datum(datum)


IMAGES = {  # the planes that are stored, `color`, and the planes that come out
    "color": (np.s_[:3], None, [2, 1, 0]),
    "gray": (0, None, [0]),
    "alpha": (np.s_[:], None, [2, 1, 0, 3]),
    "gray with alpha": (np.s_[:2], None, [0, 0, 0, 1]),
    "gray as color": (0, True, [0, 0, 0]),
    "alpha as color": (np.s_[:], True, [2, 1, 0]),
    "gray with alpha as gray": (np.s_[:2], False, [0]),
}


@pytest.mark.parametrize(("stored", "color", "planes"), IMAGES.values(), ids=IMAGES)
def test_an_image_decodes_to_bgr_planes(stored, color, planes):
    datum = Datum(encoded=True, data=encode(Image.fromarray(RGBA[..., stored])))
    assert_array_equal(decode_datum(datum, color), PLANES[planes], strict=True)


def test_a_palette_is_looked_up():
    image = Image.frombytes("P", (2, 1), bytes([1, 0]))
    image.putpalette([1, 2, 3, 4, 5, 6])
    assert decode_image(encode(image)).tolist() == [[[6, 3]], [[5, 2]], [[4, 1]]]


def test_forced_gray_is_8_bit_luminance():
    assert decode_image(encode(Image.new("RGB", (1, 1), (255, 0, 0))), color=False) == 76
    assert decode_image(encode(Image.new("I;16", (1, 1), 0x1234)), color=False) == 0x12


@pytest.mark.parametrize(("color", "flag"), [(None, -1), (False, 0), (True, 1)])
def test_a_rotated_jpeg_decodes_as_in_opencv(color, flag):
    cv2 = pytest.importorskip("cv2")
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode(Image.fromarray(RGBA[..., :3]), "JPEG", exif=exif)
    expected = np.atleast_3d(cv2.imdecode(np.frombuffer(content, np.uint8), flag))
    assert_array_equal(decode_image(content, color), expected.transpose(2, 0, 1))
