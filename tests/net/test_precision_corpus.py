"""Trained face detectors find the same faces in int8, on a photo that they were not calibrated on."""

from collections import defaultdict

import numpy as np
import pytest

from caffelite import Net, io
from caffelite.layers.detection.nms import suppress
from caffelite.net.calibration import calibrate, fill

ULTRA = "Linzaer+Ultra-Light-Fast-Generic-Face-Detector-1MB"
PHOTOS = f"{ULTRA}/imgs/1.jpg", f"{ULTRA}/imgs/2.jpg", "arrybn+opencv_extra/testdata/dnn/grace_hopper_227.png"
MTCNN = "kpzhang93+MTCNN_face_detection_alignment/code/codes/MTCNNv1/model"


def best(boxes, scores, above, overlap):
    return boxes[suppress(boxes, scores, overlap, above=above)[1]]


def ultra_light(run, image):
    outputs = run(0, (io.resize_image(image, (240, 320)).transpose(2, 0, 1)[None] * 255 - 127) / 128)
    priors = np.array(
        [
            ((x + 0.5) / across, (y + 0.5) / down, size / 320, size / 240)
            for down, across, sizes in [
                (30, 40, (10, 16, 24)),
                (15, 20, (32, 48)),
                (8, 10, (64, 96)),
                (4, 5, (128, 192, 256)),
            ]
            for y, x in np.ndindex(down, across)
            for size in sizes
        ]
    ).clip(0, 1)
    shifts, logs = np.hsplit(outputs["boxes"][0], 2)
    centres, halves = priors[:, :2] + 0.1 * shifts * priors[:, 2:], priors[:, 2:] * np.exp(0.2 * logs) / 2
    return best(np.hstack([centres - halves, centres + halves]), outputs["scores"][0, :, 1], 0.7, 0.3)


def mtcnn(run, image):
    """Its nets were trained in MATLAB, and take images transposed."""
    image = io.resize_image(image, np.array(image.shape[:2]) * 480 // max(image.shape)).transpose(1, 0, 2) * 2 - 1
    size, found = np.array(image.shape[:2]), []
    for zoom in 0.6 * 0.709 ** np.arange(8):
        outputs = run(0, io.resize_image(image, size * zoom).transpose(2, 0, 1)[None])
        scores, shifts = outputs["prob1"][0, 1], outputs["conv4-2"][0].reshape(4, -1).T
        corners = 2 * np.indices(scores.shape).reshape(2, -1).T
        found.append(np.column_stack([(np.hstack([corners, corners + 12]) + 12 * shifts) / zoom, scores.ravel()]))
    found = np.concatenate(found)
    boxes = best(found[:, :4], found[:, 4], 0.6, 0.7)
    for stage, side, shifts, overlap in (1, 24, "conv5-2", 0.7), (2, 48, "conv6-2", 0.3):
        centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True) / 2
        boxes = np.hstack([centres - halves, centres + halves]).clip(0, [*size, *size]).round().astype(int)
        crops = [io.resize_image(image[a:c, b:d], (side, side)).transpose(2, 0, 1) for a, b, c, d in boxes]
        outputs = run(stage, np.stack(crops))
        boxes = boxes + outputs[shifts] * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        boxes = best(boxes, outputs["prob1"][:, 1], 0.7, overlap)
    return boxes


def overlaps(a, b):
    common = (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0).prod(-1)
    return common / ((a[:, None, 2:] - a[:, None, :2]).prod(-1) + (b[:, 2:] - b[:, :2]).prod(-1) - common)


@pytest.mark.parametrize(
    ("detect", "models"),
    [
        (ultra_light, [f"{ULTRA}/caffe/model/RFB-320/RFB-320"]),
        (ultra_light, [f"{ULTRA}/caffe/model/Slim-320/slim-320"]),
        (mtcnn, [f"{MTCNN}/det{stage}" for stage in (1, 2, 3)]),
    ],
    ids=["RFB", "slim", "MTCNN"],
)
def test_int8_finds_the_same_faces(corpus, detect, models):
    files = [(corpus / f"{model}.prototxt", corpus / f"{model}.caffemodel") for model in models]

    def faces(nets, photo):
        batches = defaultdict(list)

        def run(stage, x):
            batches[stage].append({nets[stage].inputs[0]: x})
            fill(nets[stage], batches[stage][-1])
            return nets[stage].forward()

        return detect(run, io.load_image(corpus / photo)), batches

    exact = [Net(*pair) for pair in files]
    seen = {photo: faces(exact, photo) for photo in PHOTOS}
    for photo, (expected, _) in seen.items():
        others = [batches for other, (_, batches) in seen.items() if other != photo]
        scales = [calibrate(*pair, [b for each in others for b in each[n]]) for n, pair in enumerate(files)]
        actual, _ = faces(
            [Net(*pair, precision="int8", scales=s) for pair, s in zip(files, scales, strict=True)], photo
        )
        assert len(actual) == len(expected) > 0
        assert overlaps(actual, expected).max(axis=0).min() > 0.75
