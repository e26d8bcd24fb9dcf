from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from caffelite.data import resize
from caffelite.errors import ShapeError

cv2 = pytest.importorskip("cv2")

NOISE = np.random.default_rng(0).integers(256, size=(61, 83, 4), dtype=np.uint8)
DEEP = np.random.default_rng(0).integers(65536, size=(61, 83, 3), dtype=np.uint16)


def planes(array):
    return np.atleast_3d(array).transpose(2, 0, 1)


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
