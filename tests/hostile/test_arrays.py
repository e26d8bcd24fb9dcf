"""Some kernels work on plain NumPy arrays. Here each of those lies right against a guard page, on either side."""

import ctypes
import sys

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds
from numpy.testing import assert_array_equal

from caffelite import TRAIN, dnn
from caffelite.data import DataTransformer, resize
from caffelite.errors import DataError
from caffelite.jit import direct
from caffelite.kernels import crop as crop_kernel
from caffelite.kernels import resize as resize_kernel
from caffelite.layers.detection import nms, roi_pooling
from caffelite.proto.caffe_pb2 import TransformationParameter
from tests.hostile.guards import FLOATS, ROUNDS, between_guards
from tests.layers.harness import Alone

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="guard pages are set up only on Linux"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

SIDES = 1, 1, 2, 3, 4, 5, 15, 16, 17, 33, 70
LEAST_ADDRESS = 1 << 20


def moving_arrays(call, at_start):
    """`call`, but on guarded copies of those of its caller's arrays whose addresses are among the words."""

    def guarded(kernel, fixed, *words):
        values = [
            x for local in sys._getframe(1).f_locals.values() for x in (local if type(local) is tuple else [local])
        ]
        bounds = dict(sorted(byte_bounds(x) for x in values if isinstance(x, np.ndarray)))
        copies = {word: between_guards(bounds[word] - word, at_start) for word in words if word >= LEAST_ADDRESS}
        for address, copy in copies.items():
            ctypes.memmove(copy.ctypes.data, address, len(copy))
        call(kernel, fixed, *(copies[word].ctypes.data if word in copies else word for word in words))
        for address, copy in copies.items():
            ctypes.memmove(address, copy.ctypes.data, len(copy))

    return guarded


@pytest.fixture(params=[True, False], ids=["start", "end"])
def at_start(request, monkeypatch, cpu_target):
    for module in crop_kernel, nms, resize_kernel, roi_pooling:
        monkeypatch.setattr(module, "call_alone", moving_arrays(direct.call_alone, request.param))
    monkeypatch.setattr(resize_kernel, "call_together", moving_arrays(direct.call_together, request.param))
    return request.param


@pytest.fixture
def draws(at_start):
    return map(np.random.default_rng, range(3 * ROUNDS))


def awkward(draw, *shape):
    return np.where(
        draw.random(shape) < draw.choice([0, 0.05, 0.5]), draw.choice(FLOATS, shape), draw.normal(3, 9, shape)
    )


def test_suppression(draws):
    for draw in draws:
        classes, count = draw.integers(1, 4), draw.choice([0, *SIDES])
        boxes, scores = awkward(draw, *[classes] * draw.integers(2), count, 4), awkward(draw, classes, count)
        (top_k, limit), (overlap, eta) = draw.choice([-1, -1, 0, 2**40, *SIDES], 2).tolist(), draw.choice(FLOATS, 2)
        kept = nms.suppress(boxes, scores, overlap, top_k=top_k, limit=limit, eta=eta, inclusive=draw.random() < 0.5)
        assert_array_equal(scores[kept].astype(np.float32), np.sort(scores[kept].astype(np.float32))[::-1])


@pytest.mark.parametrize("kind", ["ROIPooling", "PSROIPooling"])
def test_pooling_regions(kind, draws):
    for draw in draws:
        (channels, height, width), bins = draw.choice(SIDES, 3), draw.integers(1, 4)
        regions, scale = awkward(draw, draw.integers(6), 5), draw.choice([1, draw.choice(FLOATS)])
        regions[:, 0] = draw.choice([0, 1, 1.999], len(regions))
        scaled = f"spatial_scale: {scale}"
        settings = {
            "ROIPooling": f"roi_pooling_param {{ pooled_h: {bins} pooled_w: 2 {scaled} }}",
            "PSROIPooling": f"psroi_pooling_param {{ output_dim: {channels} group_size: {bins} {scaled} }}",
        }[kind]
        x = awkward(draw, 2, channels * (bins**2 if kind == "PSROIPooling" else 1), height, width)
        run = Alone(f'type: "{kind}" {settings}', [x, regions])
        if np.isfinite(regions).all():
            assert run.forward()[0].shape[:2] == (len(regions), channels)
            run.layer.backward(run.top, [True, False], run.bottom)
        else:
            with pytest.raises(DataError, match="finite corners"):
                run.forward()


def test_cropping(draws, at_start):
    for draw in draws:
        shape, dtype = (draw.integers(1, 4), *draw.choice(SIDES, 2)), draw.choice(["u1", "f4"])
        image = between_guards(int(np.prod(shape)) * np.dtype(dtype).itemsize, at_start).view(dtype).reshape(shape)
        image[...] = 7
        param = TransformationParameter(crop_size=draw.choice([0, 1, min(shape[1:])]), mirror=True)
        transform = DataTransformer(param, TRAIN)
        transform.mean = np.full(shape if draw.integers(2) else (draw.choice([1, shape[0]]), 1, 1), 2, np.float32)
        assert_array_equal(transform([image] * 4, draw), 5)


def test_resizing(draws):
    for draw in draws:
        image, size = (
            np.full((*draw.choice(SIDES, 2), draw.integers(1, 6)), 7, np.uint8),
            draw.choice(SIDES, 2).tolist(),
        )
        planes = image.transpose(2, 0, 1)
        for y in resize(planes, *size), resize(planes.copy(), *size):
            assert_array_equal(y, 7)
        assert_array_equal(dnn.blobFromImage(image, size=size, swapRB=True, crop=draw.random() < 0.5), 7)
