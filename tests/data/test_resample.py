import colorsys

import numpy as np
import pytest
from google.protobuf.text_format import Parse
from numpy.testing import assert_allclose, assert_array_equal

from caffelite.data import resize
from caffelite.data.filters import filtered
from caffelite.data.fitting import fit
from caffelite.data.resizer import Resizer
from caffelite.jit import available_targets, using
from caffelite.kernels import taps
from caffelite.kernels.resample import Window, resample
from caffelite.proto.caffe_pb2 import NoiseParameter, ResizeParameter, TransformationParameter

METHODS = {
    "LINEAR": taps.linear,
    "NEAREST": taps.nearest,
    "AREA": taps.area,
    "CUBIC": taps.cubic,
    "LANCZOS4": taps.lanczos,
}
FILL = bytes([9, 120, 250])


@pytest.fixture
def cv2():
    return pytest.importorskip("cv2")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def by_opencv(function, planes, *arguments, **named):
    return np.atleast_3d(function(planes.transpose(1, 2, 0).copy(), *arguments, **named)).transpose(2, 0, 1)


def whole(image):
    return Window(0, 0, *image.shape[1:])


@pytest.mark.parametrize("method", METHODS)
def test_interpolations_are_opencvs(cv2, method):
    random = np.random.default_rng(0)
    sizes = [(375, 500, 300, 300), (64, 64, 32, 32), (90, 60, 30, 20), (1, 1, 5, 5), (200, 3, 1, 40), (9, 9, 9, 9)]
    for number, (rows, columns, height, width) in enumerate(sizes + random.integers(1, 80, (60, 4)).tolist()):
        image = noise((3, 1, 4)[number % 3], rows, columns)
        expected = by_opencv(cv2.resize, image, (width, height), interpolation=getattr(cv2, f"INTER_{method}"))
        actual = resample(image, whole(image), (height, width), METHODS[method])
        assert_allclose(actual.astype(int), expected, rtol=0, atol=int(method not in ("LINEAR", "NEAREST")))


@pytest.mark.parametrize("target", available_targets(), ids=str)
def test_each_width_of_vectors_gives_the_bilinear_resize(target):
    image, unchanged = noise(3, 23, 37), np.float32([0, 1, 1, 0, 1, 0, 1, 2]).tobytes()
    expected = resize(image, 31, 19)
    with using(target):
        assert_array_equal(resample(image, whole(image), (31, 19), taps.linear, colours=unchanged), expected)


@pytest.mark.parametrize("method", METHODS)
def test_a_window_is_a_crop_of_the_filled_canvas(method):
    random, image = np.random.default_rng(1), noise(3, 20, 30)
    canvas = np.empty((3, 160, 160), np.uint8)
    canvas.T[...] = list(FILL)
    canvas[:, 40:60, 40:70] = image
    for top, left, height, width, *size in random.integers(1, [72, 72, 80, 80, 40, 40], (300, 6)).tolist():
        crop = canvas[:, top : top + height, left : left + width]
        actual = resample(image, Window(top - 40, left - 40, height, width), size, METHODS[method], FILL)
        expected = resample(crop, whole(crop), size, METHODS[method])
        # OpenCV's weights for these two add up to a little more or less than 1, which shows in the fill
        assert_allclose(actual.astype(int), expected, rtol=0, atol=int(method in ("CUBIC", "LANCZOS4")))


@pytest.mark.parametrize(
    "settings",
    [(20.3, 1, 1, 0, 1), (-31, 1.4, 1, 0, 1), (0, 1, 1.5, 0, 1), (0, 1, 0.5, 0.9, 1), (12, 1, 1.2, 0.1, 0.6)],
    ids=str,
)
def test_colours_change_as_in_hsv(settings):
    brightness, early, saturation, turns, late = settings
    image = noise(3, 9, 21)
    image[:, 0, :3] = [0, 77, 255]  # grays have no hue

    def reference(pixel):
        blue, green, red = np.rint(np.rint(pixel + brightness).clip(0, 255) * np.float32(early)).clip(0, 255)
        h, s, v = colorsys.rgb_to_hsv(red, green, blue)
        return (np.array(colorsys.hsv_to_rgb((h + turns) % 1, min(s * saturation, 1), v)[::-1]) * late).clip(0, 255)

    colours = np.float32([*settings, 0, 1, 2]).tobytes()
    actual = resample(image, whole(image), (9, 21), taps.nearest, colours=colours)
    assert_allclose(actual, np.apply_along_axis(reference, 0, image.astype(float)), rtol=0, atol=1)


def test_the_fill_keeps_its_colour_and_order():
    image, colours = np.uint8([1, 2, 3]).reshape(3, 1, 1), np.float32([10, 1, 1, 0, 1, 1, 2, 0]).tobytes()
    actual = resample(image, Window(0, -1, 1, 2), (1, 2), taps.linear, FILL, colours)
    assert actual[:, 0].T.tolist() == [list(FILL), [13, 11, 12]]


@pytest.mark.parametrize(
    ("mode", "size", "expected"),
    [
        ("WARP", (375, 500), (0, 0, 30, 40, 30, 40)),
        ("FIT_SMALL_SIZE", (100, 70), (0, 0, 57, 40, 57, 40)),
        ("FIT_SMALL_SIZE", (10, 25), (0, 0, 30, 75, 30, 75)),
        ("FIT_LARGE_SIZE_AND_PAD", (100, 50), (0, 12, 30, 15, 30, 40)),
        ("FIT_LARGE_SIZE_AND_PAD", (1, 900), (14, 0, 1, 40, 30, 40)),
    ],
)
def test_where_an_image_is_put(mode, size, expected):
    assert fit(ResizeParameter(resize_mode=mode, height=30, width=40), *size) == expected


@pytest.mark.parametrize(
    ("pad", "border"), [("CONSTANT", "CONSTANT"), ("MIRRORED", "REFLECT_101"), ("REPEAT_NEAREST", "REPLICATE")]
)
def test_padding_is_opencvs(cv2, pad, border):
    text = f"resize_mode: FIT_LARGE_SIZE_AND_PAD height: 30 width: 40 pad_mode: {pad} pad_value: [1, 2, 3]"
    resizer, image = Resizer(Parse(f"resize_param {{ {text} }}", TransformationParameter())), noise(3, 60, 15)
    (actual,) = resizer.whole([image], np.random.default_rng(0), str)
    kind = getattr(cv2, f"BORDER_{border}")
    assert_array_equal(actual, by_opencv(cv2.copyMakeBorder, resize(image, 30, 7), 0, 0, 16, 17, kind, value=(1, 2, 3)))


def in_luma(cv2, change, image):
    if image.shape[2] == 1:
        return change(image)
    luma, *chroma = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2YCrCb))
    return cv2.cvtColor(cv2.merge([change(luma), *chroma]), cv2.COLOR_YCrCb2BGR)


FILTERS = {
    "decolorize: true": lambda cv2, x: cv2.cvtColor(cv2.cvtColor(x, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR),
    "gauss_blur: true": lambda cv2, x: cv2.GaussianBlur(x, (7, 7), 1.5),
    "hist_eq: true": lambda cv2, x: in_luma(cv2, cv2.equalizeHist, x),
    "clahe: true": lambda cv2, x: in_luma(cv2, cv2.createCLAHE(4).apply, x),
    "jpeg: 40": lambda cv2, x: cv2.imdecode(cv2.imencode(".jpg", x, [cv2.IMWRITE_JPEG_QUALITY, 40])[1], -1),
    "erode: true": lambda cv2, x: cv2.erode(x, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (3, 3))),
    "posterize: true inverse: true": lambda cv2, x: 255 - (x // 64 * 64 + 32),
    "convert_to_hsv: true": lambda cv2, x: cv2.cvtColor(x, cv2.COLOR_BGR2HSV),
    "convert_to_lab: true": lambda cv2, x: cv2.cvtColor(x, cv2.COLOR_BGR2Lab),
}


@pytest.mark.parametrize("shape", [(3, 96, 128), (3, 45, 32), (3, 2, 3), (1, 150, 171)], ids=str)
@pytest.mark.parametrize("text", FILTERS)
def test_filters_are_opencvs(cv2, text, shape):
    image = resize(noise(shape[0], 20, 20), *shape[1:])
    if shape[0] == 1 and text.startswith(("convert", "decolorize")):
        image = image.repeat(3, axis=0)
    expected = by_opencv(lambda x: FILTERS[text](cv2, x), image)
    actual = filtered(image, Parse(text, NoiseParameter()), None)
    assert actual.dtype == np.uint8
    assert_allclose(
        actual.astype(int), expected, rtol=0, atol=2 * ("lab" in text)
    )  # OpenCV's Lab is from coarse tables


def test_salt_and_pepper_sets_random_pixels():
    param = Parse("saltpepper: true saltpepper_param { fraction: 0.01 value: [1, 2, 3] }", NoiseParameter())
    pixels = filtered(np.zeros((3, 100, 100), np.uint8), param, np.random.default_rng(0)).reshape(3, -1).T
    colours, counts = np.unique(pixels, axis=0, return_counts=True)
    assert colours.tolist() == [[0, 0, 0], [1, 2, 3]]
    assert 95 <= counts[1] <= 100  # a pixel may be drawn twice
