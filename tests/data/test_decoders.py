import logging
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ImageFile, features

from caffelite import datasets, io
from caffelite.data import Dataset, decode_image, read_image, writing
from caffelite.data.decoders import planes
from caffelite.errors import DataError
from caffelite.proto.caffe_pb2 import Datum
from tests.data.image_files import DEEP, NOISE, XMP, bmp, chunk, exif, jpeg, netpbm, png, saved, tiff, turn

MODES = {
    "PNG": "1 L LA P RGB RGBA",
    "JPEG": "L RGB CMYK",
    "BMP": "1 L P RGB",
    "TIFF": "1 L LA P RGB RGBA CMYK",
    "PPM": "1 L RGB",
    "WEBP": "RGB RGBA",
    "GIF": "P RGBA",
    "JPEG2000": "L RGB RGBA",
} | ({"AVIF": "L RGB RGBA"} if "avif" in features.get_supported_modules() else {})
PNG_DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
PROGRESSIVE = saved("RGB", "JPEG", progressive=True)

ODD_EXIF = {
    "junk": b"Exif\0\0junk and more junk",
    "cut": exif(turn(6))[:-9],
    "a resolution as text": exif(turn(6), (0x11A, 2, 2, 65), (0x128, 3, 1, 2)),
    "a resolution beyond the end": exif(turn(6), (0x11A, 5, 1, 9999)),
    "a make beyond the end": exif((0x10F, 2, 100, 9999), turn(6)),
    "a turn of 32 bits": exif((0x112, 4, 1, 6), order=">"),
    "two turns": exif(turn(6), turn(3)),
}
ODD_CHUNKS = {
    "bad checksum": chunk(b"tEXt", b"a\0b")[:-1] + b"x",
    "bad profile": chunk(b"iCCP", b"a\0\1junk"),
    "short pHYs": chunk(b"pHYs", b"a"),
    "short gAMA": chunk(b"gAMA", b"a"),
    "short tRNS": chunk(b"tRNS", b"a"),
    "text about transparency": chunk(b"tEXt", b"transparency\0none"),
    "XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
}
# Each of these files has the pixels of the plain one beside it.
ODD = {
    **{
        f"PNG, {name}, {at}": (png(**{at: odd}), png())
        for name, odd in ODD_CHUNKS.items()
        for at in ("before", "after")
    },
    "PNG, junk for EXIF": (png(before=chunk(b"eXIf", b"junk and more")), png()),
    "JPEG, XMP": (jpeg((0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP)), jpeg()),
    "JPEG, short JFIF": (jpeg((0xE0, b"JFIF\0")), jpeg()),
    "JPEG, short profile": (jpeg((0xE2, b"ICC_PROFILE\0")), jpeg()),
    "JPEG, short Adobe": (jpeg((0xEE, b"Adobe")), jpeg()),
    "JPEG, no end marker": (jpeg()[:-2], jpeg()),
    "JPEG, half an end marker": (jpeg()[:-1], jpeg()),
    "JPEG, another file for the end marker": (jpeg()[:-2] + jpeg(), jpeg()),
    "JPEG, a trailer": (jpeg() + b"trailer", jpeg()),
    "progressive JPEG, no end marker": (PROGRESSIVE[:-2], PROGRESSIVE),
    "TIFF, XMP": (saved("RGB", "TIFF", tiffinfo={700: XMP}), saved("RGB", "TIFF")),
    "TIFF, text beyond the end": (tiff(NOISE[..., :3], 2, (270, 2, 50, 99999)), saved("RGB", "TIFF")),
    "TIFF, a resolution as text": (tiff(NOISE[..., :3], 2, (282, 2, 2, 65), (296, 3, 1, 3)), saved("RGB", "TIFF")),
    "WebP, a chunk beyond the end": (
        saved("RGB", "WEBP", xmp=b"abcd").replace(b"XMP \4", b"XMP \77"),
        saved("RGB", "WEBP"),
    ),
    "WebP, XMP": (saved("RGB", "WEBP", xmp=XMP), saved("RGB", "WEBP")),
}
TIFFS = {
    "gray": (1, 1),
    "negative": (1, 0),
    "signed": (1, 1, (339, 3, 1, 2)),
    "RGB": (3, 2),
    **{f"alpha of kind {kind}": (4, 2, (338, 3, 1, kind)) for kind in range(3)},
}
FILES = {
    **{f"{kind}, {mode}": saved(mode, kind) for kind, modes in MODES.items() for mode in modes.split()},
    **{name: odd for name, (odd, _) in ODD.items()},
    **{
        f"{kind}, turn {number}": saved("RGB", kind, exif=exif(turn(number)))
        for kind, number in product(["JPEG", "PNG", "TIFF", "WEBP", "AVIF"], range(1, 9))
        if kind in MODES
    },
    **{f"{kind}, {name}": saved("RGB", kind, exif=odd) for kind in ("JPEG", "WEBP") for name, odd in ODD_EXIF.items()},
    **{f"PNG, type {kind}, {bits} bits": png(kind, bits) for kind, depths in PNG_DEPTHS.items() for bits in depths},
    **{f"PNG, type {kind}, sRGB": png(kind, before=chunk(b"sRGB", b"\0")) for kind in PNG_DEPTHS},
    **{f"PNG, gamma {gamma}": png(before=chunk(b"gAMA", gamma.to_bytes(4))) for gamma in (0, 55556, 97000, 220000)},
    "PNG, transparent palette": saved("P", "PNG", transparency=bytes(range(200))),
    "PNG, transparent color": saved("RGB", "PNG", transparency=tuple(NOISE[1, 1, :3].tolist())),
    **{f"JPEG, {lost} bytes short": jpeg()[:-lost] for lost in (3, 20, 300)},
    "progressive JPEG, cut": PROGRESSIVE[:-300],
    "progressive JPEG, cut in a table": PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4") + 24],
    **{f"P{kind} up to {most}": netpbm(kind, most) for kind, most in product((2, 3, 5, 6), (1, 20, 255, 1000, 65535))},
    **{
        f"TIFF, {name}, {values.dtype}, {order}, {deflated=}": tiff(
            values[..., :channels], *rest, order=order, deflated=deflated
        )
        for name, (channels, *rest) in TIFFS.items()
        for values, order, deflated in product((NOISE, DEEP), "<>", (False, True))
    },
    **{f"BMP, {bits} bits": bmp(bits) for bits in (4, 16, 32)},
    "BMP, six bits of green": bmp(16, 0xF800, 0x7E0, 0x1F),
    "BMP, alpha": bmp(32, 0xFF0000, 0xFF00, 0xFF, 0xFF000000),
}


@pytest.mark.parametrize("name", FILES)
def test_files_decode_as_in_opencv(name, tmp_path):
    cv2 = pytest.importorskip("cv2")
    (path := tmp_path / "image").write_bytes(FILES[name])
    for color, flag in (True, cv2.IMREAD_COLOR), (False, cv2.IMREAD_GRAYSCALE), (None, cv2.IMREAD_UNCHANGED):
        expected = cv2.imread(str(path), flag)
        if expected is None and name.startswith("TIFF, turn"):  # imread 4.14 fails where a TIFF's sides swap
            expected = cv2.imdecode(np.frombuffer(FILES[name], np.uint8), flag)
        expected = np.atleast_3d(expected).transpose(2, 0, 1)
        if name == "TIFF, CMYK":
            expected = expected[:3]  # without a constant alpha
        if color is not None or expected.dtype == np.uint8:
            assert_array_equal(read_image(path, color), expected, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("color", [True, False, None])
@pytest.mark.parametrize("name", ODD)
def test_oddities_change_no_pixel(name, color):
    odd, plain = ODD[name]
    assert_array_equal(decode_image(odd, color), decode_image(plain, color), strict=True)
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_pgm_keeps_its_labels_but_for_pycaffe(tmp_path):
    (path := tmp_path / "mask.pgm").write_bytes(b"P5 3 1 20 " + bytes([0, 4, 20]))
    assert read_image(path, color=False).tolist() == [[[0, 4, 20]]]
    assert io.load_image(path)[0, :, 0] == pytest.approx([0, 0.2, 1])


def test_a_tiffs_colors_are_multiplied_by_alpha_but_for_pycaffe(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(saved("RGBA", "TIFF"))
    assert_array_equal(read_image(path)[::-1].transpose(1, 2, 0), np.rint(NOISE[..., :3] / 255 * NOISE[..., 3:]))
    assert_array_equal(np.rint(io.load_image(path) * 255), NOISE[..., :3])


def test_a_jpeg_that_lacks_pixels_is_read_and_reported(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("caffelite"), "warning", warnings.append)
    with writing(tmp_path / "db") as db:
        for key, content in {"cut": jpeg()[:-300], "trailer": jpeg() + b"\n", "unmarked": jpeg()[:-2]}.items():
            db.put(key, Datum(data=content, encoded=True))
            (tmp_path / key).write_bytes(content)
            read_image(tmp_path / key)
    assert (Dataset(tmp_path / "db")[:][0][0][:, -1, -1] == 128).all()
    assert len(reports := warnings + datasets.survey(tmp_path / "db").problems) == 3
    assert all("cut" in report and "ends early" in report for report in reports)


def test_too_many_pixels_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(planes, "MOST_PIXELS", 500)
    for content in png(), netpbm(5, 255):
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(DataError, match="a: The image has 21 x 35 pixels, and the limit is 500"):
            read_image(tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved("L", "TIFF").replace(b"\x11\x01\x04\0", b"\x11\x01\x05\0"), "Could not decode"),
        (saved("RGB", "EPS"), "EPS format"),  # which must not be run
        (png()[:-400], "truncated"),
        (netpbm(2, 255)[:-40], "ends after"),
        (netpbm(5, 255)[:-1], "ends after 734 of its 735 values"),
        (b"P5 3 1", "lacks its width"),
        (b"P5 1 1 0 a", "from 1 to 65535"),
        (png(0, 16), "more than 8 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_decoded(content, message):
    with pytest.raises(DataError, match=message):
        decode_image(content)


@pytest.mark.parametrize("kind", ["TGA", "PCX", "SGI", "DIB"])
def test_formats_that_opencv_lacks(kind):
    assert_array_equal(decode_image(saved("RGB", kind)), decode_image(saved("RGB", "PNG")))


@pytest.mark.parametrize("color_type", [0, 2, 6])
@pytest.mark.parametrize("filters", [(0,), (1,), (2,), (3,), (4,), (4, 3, 2, 1, 0)])
def test_png_filters_are_undone_as_pillow_undoes_them(color_type, filters):
    content = png(color_type, filters=filters)
    assert_array_equal(decode_image(content), planes.planes_of(planes.open_image(content), None))


def test_an_unknown_png_filter_is_an_error():
    with pytest.raises(DataError, match="Could not decode"):
        decode_image(png(filters=(0, 5)))
