import numpy as np
import pytest

from caffelite import dnn
from caffelite.errors import DataError, ShapeError
from caffelite.testing import EXACT, Tolerance, assert_close

INTERPOLATED = Tolerance(of_peak=1e-5)
"""Positions are float32, and OpenCV's builds round them in different ways."""

CASES = {
    "as it is": ((9, 13, 3), {}),
    "SSD's": ((48, 64, 3), {"scalefactor": 0.007843, "size": (30, 30), "mean": (104, 177, 123)}),
    "swapped": ((20, 31, 3), {"scalefactor": 1 / 255, "size": (41, 37), "mean": (1, 2, 3), "swapRB": True}),
    "a lone mean": ((7, 9, 3), {"mean": 127.5, "swapRB": True}),
    "gray": ((21, 17), {"size": (8, 33), "mean": 3}),
    "alpha": ((21, 17, 4), {"size": (9, 9), "mean": (1, 2, 3, 4), "swapRB": True}),
    "one pixel": ((1, 1, 3), {"mean": (1, 2, 3)}),
    "several bands": ((90, 70, 3), {"size": (151, 133)}),
    "fewer rows than bands": ((3, 50), {"size": (9000, 2)}),
    "halved": ((20, 36, 3), {"size": (18, 10)}),
    "cropped across": ((47, 101, 3), {"size": (22, 22), "crop": True}),
    "cropped down": ((53, 19, 3), {"size": (40, 31), "crop": True}),
}


def noise(shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(256, size=shape).astype(dtype)


@pytest.mark.parametrize(("shape", "options"), CASES.values(), ids=CASES)
class TestBlobFromImage:
    def test_bytes_give_opencvs_very_bits(self, shape, options, cv2, cpu_target):
        image = noise(shape)
        assert_close(dnn.blobFromImage(image, **options), cv2.dnn.blobFromImage(image, **options), EXACT)

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_floats_match_opencv(self, shape, options, dtype, cv2):
        image = noise(shape, dtype)
        assert_close(dnn.blobFromImage(image, **options), cv2.dnn.blobFromImage(image, **options), INTERPOLATED)


def test_a_view_is_swapped_centred_and_scaled(cpu_target):
    image = noise((30, 40, 3))[3:20, ::-2]
    expected = (image[..., ::-1] - np.float32([1, 2, 3])) * 0.5
    blob = dnn.blobFromImage(image, 0.5, mean=(1, 2, 3), swapRB=True)
    assert_close(dnn.imagesFromBlob(blob)[0], expected, EXACT)


def test_a_batch_takes_its_first_images_size_and_can_stay_bytes(cv2):
    images = [noise((8, 9, 3)), noise((20, 5, 3))]
    ours = dnn.blobFromImages(images, ddepth=dnn.CV_8U)
    np.testing.assert_array_equal(ours, cv2.dnn.blobFromImages(images, ddepth=cv2.CV_8U), strict=True)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([None], {}, "cv2.imread"),
        ([], {}, "one or more images"),
        ([noise((0, 4, 3))], {}, r"shape \(0, 4, 3\)"),
        ([noise((4, 4, 3)), noise((4, 4))], {}, r"channels, not \[1, 3\]"),
        ([noise((4, 4))], {"size": (-1, 4)}, "-1 x 4"),
        ([noise((4, 4, 3))], {"mean": noise((3, 4, 4))}, "48 numbers for 3"),
        ([noise((4, 4))], {"ddepth": dnn.CV_8U, "mean": 1}, "no mean"),
    ],
)
def test_bad_images_are_explained(images, options, message):
    with pytest.raises((DataError, ShapeError), match=message):
        dnn.blobFromImages(images, **options)
