import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from caffelite.data import decode_image, images, read_image, resize
from caffelite.errors import DataError, ShapeError

cv2 = pytest.importorskip("cv2")

NOISE = np.random.default_rng(0).integers(256, size=(61, 83, 4), dtype=np.uint8)
DEEP = np.random.default_rng(0).integers(65536, size=(61, 83, 3), dtype=np.uint16)


def planes(array):
    return np.atleast_3d(array).transpose(2, 0, 1)


def saved(mode, file_format, turn=0, **options):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = turn
    image = Image.fromarray(NOISE if "A" in mode else NOISE[..., :3])
    image = Image.frombytes(mode, image.size, NOISE.tobytes()) if mode == "CMYK" else image.convert(mode)
    image.save(file, file_format, **options, **{"exif": exif} if turn else {})
    return file.getvalue()


MODES = {"PNG": "1 L LA P RGB RGBA", "JPEG": "L RGB CMYK", "BMP": "1 L P RGB", "TIFF": "L P RGB", "PPM": "L RGB"}
FILES = {
    **{f"{mode} {kind}": saved(mode, kind) for kind, modes in MODES.items() for mode in modes.split()},
    **{f"JPEG turn {turn}": saved("RGB", "JPEG", turn) for turn in range(2, 9)},
    **{f"16-bit gray {kind}": cv2.imencode(kind, DEEP[..., 0])[1].tobytes() for kind in (".png", ".tif", ".pgm")},
    "turned PNG": saved("RGB", "PNG", 6),
    "transparent palette": saved("P", "PNG", transparency=bytes(range(200))),
    "progressive": saved("RGB", "JPEG", progressive=True),
    "WebP": saved("RGB", "WEBP"),
}


@pytest.mark.parametrize("color", [True, False], ids=["color", "gray"])
@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_files_decode_as_in_opencv(content, color):
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), int(color))
    assert_array_equal(decode_image(content, color), planes(expected), strict=True)


def test_16_bit_color_keeps_its_high_bytes(tmp_path):
    cv2.imwrite(path := str(tmp_path / "a.png"), DEEP)
    assert_array_equal(read_image(path), planes(cv2.imread(path)))


def test_too_many_pixels_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MOST_PIXELS", 5000)
    (tmp_path / "a.png").write_bytes(FILES["L PNG"])
    with pytest.raises(DataError, match=r"a\.png: The image has 61 x 83 pixels, and the limit is 5,000"):
        read_image(tmp_path / "a.png")


def test_a_tiff_whose_offset_is_a_fraction():
    with pytest.raises(DataError, match="Could not decode"):
        decode_image(FILES["L TIFF"].replace(b"\x11\x01\x04\0", b"\x11\x01\x05\0"))


@pytest.mark.parametrize("kind", ["TGA", "PCX", "SGI", "DIB"])
def test_formats_that_opencv_lacks(kind):
    np.testing.assert_array_equal(decode_image(saved("RGB", kind)), decode_image(saved("RGB", "PNG")))


def test_postscript_is_not_run():
    with pytest.raises(DataError, match="EPS format"):
        decode_image(saved("RGB", "EPS"))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_resizing_gives_the_pixels_of_opencv(channels, cpu_target):
    sizes = [(1, 1), (2, 3), (16, 32), (30, 41), (32, 64), (60, 82), (7, 83)]
    for height, width in sizes:
        image = NOISE[:height, :width, :channels].copy()
        for size in [*sizes, (227, 227)]:
            expected = planes(cv2.resize(image, size[::-1]))
            assert_array_equal(resize(planes(image), *size), expected)
            assert_array_equal(resize(planes(image).copy(), *size), expected)


def test_threads_resize_at_once():
    with ThreadPoolExecutor(4) as pool:
        for size, image in enumerate(pool.map(lambda size: resize(planes(NOISE), size, size), range(200, 240)), 200):
            assert_array_equal(image, planes(cv2.resize(NOISE, (size, size))))


@pytest.mark.parametrize(("image", "height"), [(DEEP, 2), (NOISE[0], 2), (NOISE[:0], 2), (NOISE, 0), (NOISE, 2**30)])
def test_what_cannot_be_resized(image, height):
    with pytest.raises(ShapeError, match="resize"):
        resize(image, height, 2)
