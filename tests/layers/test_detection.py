from itertools import product
from math import ceil, floor

import numpy as np
import pytest

from caffelite.errors import CaffeError
from caffelite.layers.detection.nms import suppress
from caffelite.testing import ELEMENTWISE, EXACT, NORMALIZATION, assert_close, check_gradients
from tests.layers.harness import Alone


def random_boxes(random, count):
    corners = random.uniform(0, 0.7, (count, 2))
    return np.hstack([corners, corners + random.uniform(0.1, 0.4, (count, 2))]).astype(np.float32)


def greedy(boxes, scores, overlap, above=-np.inf, top_k=None, eta=1, extra=0):
    def iou(a, b):
        shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + extra, 0).prod()
        return shared / ((a[2:] - a[:2] + extra).prod() + (b[2:] - b[:2] + extra).prod() - shared)

    kept = []
    for n in [n for n in np.argsort(-scores, kind="stable") if scores[n] > above][:top_k]:
        if not any(iou(boxes[n], boxes[k]) > overlap for k in kept):
            kept.append(n)
            overlap *= eta if overlap > 0.5 else 1
    return kept


class TestSuppression:
    @pytest.mark.parametrize("options", [{}, {"above": 0.0}, {"top_k": 30}, {"top_k": 0}, {"eta": 0.97}], ids=str)
    def test_each_class_matches_the_reference(self, options, target):
        random = np.random.default_rng(0)
        boxes, scores = random_boxes(random, 60), random.integers(-9, 9, (2, 60)) / 8  # with ties
        kept = [(c, n) for c in range(2) for n in greedy(boxes, scores[c], 0.6, **options)]
        kept.sort(key=lambda pair: -scores[pair])
        assert list(zip(*suppress(boxes, scores, 0.6, **options), strict=True)) == kept
        assert list(zip(*suppress(boxes, scores, 0.6, limit=17, **options), strict=True)) == kept[:17]

    def test_edges(self):
        halves = [[0, 0, 2, 1], [0, 0, 1, 1]]
        assert suppress(halves, [1, 2], 0.5)[1].tolist() == [1, 0]
        assert suppress(halves, [1, 2], 0.5, inclusive=True)[1].tolist() == [1]
        assert suppress(halves, [1, np.nan], 0.5)[1].tolist() == [0]
        assert suppress(np.zeros((0, 4)), [], 0.5)[1].tolist() == []


def prior_box(settings):
    """Priors for 2 x 3 cells of a 40 x 90 image."""
    (top,) = Alone(f'type: "PriorBox" prior_box_param {{ {settings} }}', [(2, 1, 2, 3), (2, 3, 40, 90)]).forward()
    return top.reshape(2, -1, 4)


class TestPriorBox:
    @pytest.mark.parametrize(
        ("settings", "sizes", "step", "offsets"),
        [
            ("min_size: 8.5", [(8, 8)], (30, 20), [(0.5, 0.5)]),
            ("min_size: 8.5 fractional_sizes: true step: 7 offset: 0", [(8.5, 8.5)], (7, 7), [(0, 0)]),
            (
                "min_size: [8, 2] max_size: [18, 8] aspect_ratio: [4, 1, 0.25]",
                [(8, 8), (12, 12), (16, 4), (4, 16), (2, 2), (4, 4), (4, 1), (1, 4)],
                (30, 20),
                [(0.5, 0.5)],
            ),
            ("min_size: 8 aspect_ratio: 4 flip: false step_w: 5 step_h: 6", [(8, 8), (16, 4)], (5, 6), [(0.5, 0.5)]),
            (
                "width: [3, 50] height: [5, 7] offset_w: [0, 1] offset_h: [0.5, 1]",
                [(3, 5), (50, 7)],
                (30, 20),
                [(0, 0.5), (1, 1)],
            ),
        ],
    )
    def test_boxes(self, settings, sizes, step, offsets):
        expected = [
            [((cell + offset) * np.array(step) + sign * size / 2) / (90, 40) for sign in (-1, 1)]
            for cell, size, offset in product(np.array([*np.ndindex(2, 3)])[:, ::-1], np.array(sizes), offsets)
        ]
        corners, variances = prior_box(settings)
        assert_close(corners, np.reshape(expected, (-1, 4)), ELEMENTWISE)
        assert (variances == np.float32(0.1)).all()

    def test_clip_image_size_and_variances(self):
        corners, variances = prior_box("min_size: 8 img_w: 12 img_h: 4 clip: true variance: [1, 2, 3, 4]")
        assert corners[0].tolist() == [0, 0, 0.5, 1]
        assert (variances == [1, 2, 3, 4]).all()

    @pytest.mark.parametrize(
        ("settings", "complaint"),
        [
            ("", "give a min_size"),
            ("min_size: [1, 2] max_size: 3", "one for each min_size"),
            ("min_size: 1 variance: [1, 2]", "one variance or four"),
            ("min_size: 1 step_h: 2", "step_h and step_w"),
            ("min_size: 1 aspect_ratio: 0", "must be positive"),
            ("min_size: 1 width: 1 height: 1", "no min_size"),
        ],
    )
    def test_a_mistake_is_explained(self, settings, complaint):
        with pytest.raises(CaffeError, match=complaint):
            prior_box(settings)


class TestDetectionOutput:
    def build(self, settings, locations=1):
        random = np.random.default_rng(0)
        priors = np.stack([random_boxes(random, 20), random.uniform(0.05, 0.2, (20, 4))]).reshape(1, 2, 80)
        bottoms = [random.normal(0, 0.5, (2, 80 * locations)), random.uniform(size=(2, 60)), priors]
        return Alone(f'type: "DetectionOutput" detection_output_param {{ num_classes: 3 {settings} }}', bottoms)

    def reference(self, param, offsets, scores, priors):
        (priors, variances), rows, extra = priors.reshape(2, -1, 4), [], not param.normalized_bbox
        size, nms = priors[:, 2:] - priors[:, :2] + extra, param.nms_param
        for image in range(2):
            found = []
            for label in sorted({0, 1, 2} - {param.background_label_id}):
                d = offsets[image].reshape(20, -1, 4)[:, 0 if param.share_location else label]
                d = d if param.variance_encoded_in_target else d * variances
                centre, half = priors[:, :2] + size / 2 + d[:, :2] * size, np.exp(d[:, 2:]) * size / 2
                codings = priors + d, np.hstack([centre - half, centre + half]), priors + d * np.tile(size, 2)
                boxes, own = codings[param.code_type - 1], scores[image, label::3]
                boxes = boxes.clip(0, 1) if param.clip else boxes
                kept = greedy(
                    boxes, own, nms.nms_threshold, param.confidence_threshold, nms.top_k or None, nms.eta, extra
                )
                found += [[image, label, own[n], *boxes[n]] for n in kept]
            best = sorted(found, key=lambda row: -row[2])[: param.keep_top_k if param.keep_top_k > 0 else None]
            rows += best if param.layout == param.OPENCV else [row for row in found if row in best]
        return rows + [[0] * 7] * (2 * param.keep_top_k - len(rows) if param.layout == param.OPENCV else 0)

    @pytest.mark.parametrize(
        "settings",
        [
            "",
            "code_type: CENTER_SIZE keep_top_k: 5 confidence_threshold: 0.2 nms_param { top_k: 9 nms_threshold: 0.2 }",
            "code_type: CORNER_SIZE variance_encoded_in_target: true background_label_id: -1",
            "code_type: CENTER_SIZE normalized_bbox: false nms_param { nms_threshold: 0.7 eta: 0.9 }",
            "share_location: false background_label_id: 1 clip: true visualize: true",
            "layout: OPENCV keep_top_k: 30 confidence_threshold: 0.5",
            "layout: OPENCV keep_top_k: 3 confidence_threshold: 1",
        ],
    )
    def test_matches_the_reference(self, settings):
        run = self.build(settings, 3 if "share_location" in settings else 1)
        assert_close(run.forward()[0], [[self.reference(run.layer.param, *run.inputs())]], ELEMENTWISE)

    def test_it_may_work_in_place(self):
        self.build("").check_in_place_in_a_net()

    def test_without_detections_each_image_has_a_row(self):
        assert self.build("confidence_threshold: 1").forward()[0].tolist() == [[[[n] + [-1] * 6 for n in range(2)]]]

    @pytest.mark.parametrize("stages", [1, 2])
    def test_refinedet_moves_the_priors_and_drops_unlikely_ones(self, stages):
        settings = "code_type: CENTER_SIZE objectness_score: 0.5 confidence_threshold: 0.01"
        plain, random = self.build(settings), np.random.default_rng(1)
        (offsets, scores, priors), objectness, first = plain.inputs(), random.random((2, 40)), random.random(80)
        corners, d = priors[0, 0].reshape(20, 4), (first * priors[0, 1]).reshape(20, 4) * (stages - 1)
        size = corners[:, 2:] - corners[:, :2]
        centre, half = corners[:, :2] + size / 2 + d[:, :2] * size, np.exp(d[:, 2:]) * size / 2
        moved = np.stack([np.hstack([centre - half, centre + half]).ravel(), priors[0, 1]])
        expected = self.reference(plain.layer.param, offsets, scores * (objectness[:, 1::2] >= 0.5).repeat(3, 1), moved)
        run = Alone(
            plain.layer.layer_param, [offsets, scores, priors, objectness, np.tile(first, (2, 1))][: 3 + stages]
        )
        assert_close(run.forward()[0], [[expected]], ELEMENTWISE)

    def test_a_fourth_bottom_is_an_image_or_a_first_stage(self):
        plain = self.build("")
        assert_close(Alone(plain.layer.layer_param, [*plain.inputs(), (2, 1, 5, 8)]).forward(), plain.forward(), EXACT)
        with pytest.raises(CaffeError, match="first stage needs 40 scores and 80 offsets"):
            Alone(plain.layer.layer_param, [*plain.inputs(), (2, 20)])

    def test_bottoms_that_disagree_are_explained(self):
        with pytest.raises(CaffeError, match="20 priors and 3 classes need 240 offsets"):
            self.build("share_location: false")


def test_proposal_matches_the_reference():
    settings = (
        "ratio: [0.5, 2] scale: [1, 2] feat_stride: 8 min_size: 9 pre_nms_topn: 30 post_nms_topn: 12 nms_thresh: 0.5"
    )
    random = np.random.default_rng(0)
    bottoms = [random.uniform(size=(1, 8, 3, 4)), random.normal(0, 0.3, (1, 16, 3, 4)), np.array([[30, 40, 1.5]])]
    run = Alone(f'type: "Proposal" proposal_param {{ {settings} }}', bottoms, tops=2)
    boxes, scores = [], []
    for y, x, (n, size) in product(range(3), range(4), enumerate(np.array([(23, 12), (46, 24), (11, 22), (22, 44)]))):
        d = bottoms[1][0, 4 * n : 4 * n + 4, y, x]
        centre, half = 8 + 8 * np.array([x, y]) + d[:2] * size, np.exp(d[2:]) * size / 2
        boxes.append(np.hstack([centre - half, centre + half]).clip(0, [39, 29] * 2))
        scores.append(bottoms[0][0, 4 + n, y, x] * (min(boxes[-1][2:] - boxes[-1][:2] + 1) >= 13.5))
    kept = greedy(boxes, np.array(scores), 0.5, top_k=30, extra=1)[:12]
    regions, confidences = run.forward()
    assert_close(regions, [[0, *boxes[n]] for n in kept], NORMALIZATION)
    assert_close(confidences, [scores[n] for n in kept], ELEMENTWISE)
    run.check_in_place_in_a_net()


REGIONS = np.array([[0, 0, 0, 13, 9], [1, 3, 5, 9, 7], [1, -5, -3, 4, 30], [0, 40, 40, 50, 50], [1, 6, 6, 2, 2]])
ROI_POOLING = 'type: "ROIPooling" roi_pooling_param { pooled_h: 2 pooled_w: 4 spatial_scale: 0.5 }'


class TestRegionPooling:
    def check(self, run, x, edges, fold, tolerance):
        """`edges(corners)` are those of the bins, across and down; `fold(cells, i, j)` gives the channels of one."""
        expected = np.zeros(run.top[0].shape)
        for r, i, j in np.ndindex(len(REGIONS), *expected.shape[2:]):
            across, down = edges(REGIONS[r, 1:])
            rows, columns = (slice(max(floor(e[n]), 0), max(ceil(e[n + 1]), 0)) for e, n in ((down, i), (across, j)))
            if (cells := x[REGIONS[r, 0], :, rows, columns]).size:
                expected[r, :, i, j] = fold(cells, i, j)
        assert_close(run.forward()[0], expected, tolerance)
        check_gradients(run.layer, run.bottom, run.top)
        run.check_in_place_in_a_net()

    def test_roi_pooling(self, target):
        def edges(corners):
            start, end = np.trunc(corners / 2 + np.sign(corners) / 2).reshape(2, 2)
            return map(np.linspace, start, np.maximum(end, start) + 1, (5, 3))

        x = np.random.default_rng(0).permutation(2 * 19 * 35).reshape(2, 19, 5, 7) / 8 - 80
        self.check(Alone(ROI_POOLING, [x, REGIONS]), x, edges, lambda cells, i, j: cells.max((1, 2)), EXACT)

    def test_position_sensitive_pooling(self, target):
        def edges(corners):
            start, end = corners[:2] / 2, (corners[2:] + 1) / 2
            return map(np.linspace, start, np.maximum(end, start + 0.1), (3, 3))

        settings = "spatial_scale: 0.5 output_dim: 5 group_size: 2"
        run = Alone(f'type: "PSROIPooling" psroi_pooling_param {{ {settings} }}', [(2, 20, 5, 7), REGIONS])
        self.check(run, run.inputs()[0], edges, lambda cells, i, j: cells[2 * i + j :: 4].mean((1, 2)), ELEMENTWISE)

    def test_there_may_be_no_regions(self):
        assert Alone(ROI_POOLING, [(1, 3, 4, 4), (0, 5)]).forward()[0].shape == (0, 3, 2, 4)

    @pytest.mark.parametrize("region", [[1, 0, 0, 1, 1], [-1, 0, 0, 1, 1], [0, 0, np.nan, 1, 1]])
    def test_a_bad_region_is_explained(self, region):
        with pytest.raises(CaffeError, match="finite corners, and the number of one of the 1 image"):
            Alone(ROI_POOLING, [(1, 3, 4, 4), np.array([region])]).forward()


class TestYolov3DetectionOutput:
    LAYER = """type: "Yolov3DetectionOutput" yolov3_detection_output_param {
        num_classes: 2 num_box: 2 biases: [8, 16, 32, 16, 64, 32] mask: [1, 2, 0, 1] anchors_scale: [32, 16] }"""

    def maps(self):
        """Two images of 64 x 128 pixels with nothing in them, as (image, anchor, field, row, column)."""
        return [np.full((2, 2, 7, 2 * n, 4 * n), -99.0) for n in (1, 2)]

    def detect(self, maps):
        return Alone(self.LAYER, [x.reshape(2, 14, *x.shape[3:]) for x in maps]).forward()[0][0, 0]

    def test_boxes_are_decoded_and_suppressed_across_classes(self):
        coarse, fine = self.maps()
        coarse[0, 1, :, 1, 2] = 0, 0, 0, 0, 0, -99, 99
        coarse[0, 0, :, 1, 2] = 0, 0, np.log(2), np.log(2), 0, 0, -99  # the same box, of another class
        fine[1, 0, :, 0, 7] = 0, 0, 0, 0, 99, 99, 0
        expected = [[0, 2, 0.5, 48 / 128, 32 / 64, 112 / 128, 1], [1, 1, 1, 116 / 128, 0, 124 / 128, 16 / 64]]
        assert_close(self.detect([coarse, fine]), np.array(expected), ELEMENTWISE)

    def test_nothing_found(self):
        assert self.detect(self.maps()).tolist() == [[0, *[-1] * 6], [1, *[-1] * 6]]
