import gc
import weakref
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.engine import cpu
from caffelite.engine.replay import Replay
from caffelite.errors import CaffeError
from caffelite.proto import read_net, read_solver
from caffelite.testing import NORMALIZATION, Tolerance, assert_close, check_gradients
from tests.layers.harness import Case, Differentiable
from tests.layers.test_detection import greedy

RECORDED = Path(__file__).parents[1] / "ssd" / "multibox_loss.npz"
IMAGES, PRIORS = 3, 40


def bottoms(classes=3, locations=1, *, refined=False, truth=None, seed=0):
    """Objects lie near some of the priors, of which a few reach beyond the image. The last image has no object."""
    random = np.random.default_rng(seed)
    starts = random.uniform(-0.05, 0.6, (PRIORS, 2))
    corners = np.hstack([starts, starts + random.uniform(0.3, 0.5, (PRIORS, 2))])
    priors = np.stack([corners, random.uniform(0.1, 0.3, (PRIORS, 4))]).reshape(1, 2, -1)
    if truth is None:
        near = (corners[[0, 0, 1, 2, 3]] + random.normal(0, 0.02, (5, 4))).clip(0, 1)
        truth = np.column_stack([[0, 0, 1, 0, 1], [1, 2, 2, 1, 1], [0] * 5, near, [0, 0, 0, 1, 0]])
    given = [random.normal(size=(IMAGES, PRIORS * width)) for width in (4 * locations, classes)]
    stage = [random.uniform(size=(IMAGES, PRIORS * 2)), random.normal(0, 0.5, (IMAGES, PRIORS * 4))]
    return [*given, priors, np.array(truth, float).reshape(1, 1, -1, 8), *stage * refined]


def iou(a, b):
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared and shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def decode(param, prior, variance, offset):
    d, size = offset if param.encode_variance_in_target else offset * variance, prior[2:] - prior[:2]
    centre, half = (prior[:2] + prior[2:]) / 2 + d[:2] * size, np.exp(d[2:]) * size / 2
    return (prior + d, np.hstack([centre - half, centre + half]), prior + d * np.tile(size, 2))[param.code_type - 1]


def encode(param, prior, box):
    size = prior[2:] - prior[:2]
    centred = np.hstack([(box[:2] + box[2:] - prior[:2] - prior[2:]) / 2 / size, np.log((box[2:] - box[:2]) / size)])
    return (box - prior, centred, (box - prior) / np.tile(size, 2))[param.code_type - 1]


def pair(param, boxes, objects):
    """The object of each matched box, each box's best overlap, and the boxes that are left out."""
    left_out = {p for p, box in enumerate(boxes) if param.ignore_cross_boundary_bbox and (abs(box - 0.5) > 0.5).any()}
    ious = {(p, n): iou(boxes[p], objects[n][3:7]) for p in range(len(boxes)) for n in range(len(objects))}
    ious = {(p, n): value for (p, n), value in ious.items() if value > 1e-6 and p not in left_out}
    ranked, pairs, best = sorted(ious, key=lambda key: -ious[key]), {}, {}
    for p, n in ranked:
        if p not in pairs and n not in pairs.values():
            pairs[p] = n
    for p, n in ranked:
        best.setdefault(p, ious[p, n])
        if param.match_type == param.PER_PREDICTION and ious[p, n] >= param.overlap_threshold:
            pairs.setdefault(p, n)
    return {p: objects[n] for p, n in pairs.items()}, best, left_out


def class_loss(param, logits, labels):
    if param.conf_loss_type == param.SOFTMAX:
        return np.log(np.exp(logits).sum()) - logits[max(labels)]
    return sum(np.log1p(np.exp(-x if label in labels else x)) for label, x in enumerate(logits))


def image_losses(param, offsets, logits, priors, variances, objects, objectness):
    """The loss of the boxes, that of the classes, and the number of matches."""
    everyone, box_losses, labels = range(len(priors)), {}, {}
    predicted = [[decode(param, priors[p], variances[p], x[p]) for p in everyone] for x in offsets.swapaxes(0, 1)]
    for group, boxes in enumerate([priors] if param.use_prior_for_matching else predicted):
        by_class = not (param.use_prior_for_matching or param.share_location)
        pairs, best, left_out = pair(param, boxes, [row for row in objects if not by_class or row[1] == group])
        for p, row in pairs.items():
            offset, target = offsets[p, 0 if param.share_location else int(row[1])], encode(param, priors[p], row[3:7])
            d = abs((offset / variances[p] if param.encode_variance_in_target else offset) - target / variances[p])
            d = d * (abs(boxes[p] - 0.5) <= 0.5) if param.bp_inside else d
            box_losses[p, group] = np.where((d < 1) | (param.loc_loss_type == param.L2), d * d / 2, d - 0.5).sum()
            labels.setdefault(p, []).append(int(row[1]))
    losses = np.array([class_loss(param, logits[p], labels.get(p, [param.background_label_id])) for p in everyone])
    if param.mining_type == param.NONE:
        return sum(box_losses.values()), losses.sum(), len(box_losses)

    candidates = {p for p in everyone if objects and (p in labels or objectness[p] >= param.objectness_score)}
    if param.mining_type == param.MAX_NEGATIVE:
        candidates = {p for p in candidates - left_out - set(labels) if best.get(p, 0) < param.neg_overlap}
        quota, certain = int(len(labels) * param.neg_pos_ratio), set(labels)
    else:
        quota, certain = param.sample_size, set()
    hardness = np.array([losses[p] + box_losses.get((p, 0), 0) if p in candidates else -np.inf for p in everyone])
    threshold = param.nms_param.nms_threshold if param.HasField("nms_param") else 1
    boxes = priors if param.use_prior_for_nms else predicted[0]
    chosen = certain | set(greedy(boxes, hardness, threshold, top_k=param.nms_param.top_k or None)[:quota]) - left_out
    return sum(box_losses.get((p, 0), 0) for p in chosen), losses[list(chosen)].sum(), len(chosen & set(labels))


def case(settings="", classes=3, *, more="", smooth=True, **options):
    unshared = "share_location: false" in settings
    given = bottoms(classes, classes if unshared else 1, **options)
    return Case(given, f"num_classes: {classes} {settings}", more=more, smooth=smooth)


def one_box(*, item=0, label=1, corners=(0.1, 0.1, 0.5, 0.5)):
    return case(truth=[item, label, 0, *corners, 0])


class TestMultiBoxLoss(Differentiable):
    type, field, tolerance = "MultiBoxLoss", "multibox_loss_param", NORMALIZATION
    UNSHARED = "share_location: false mining_type: NONE"
    cases = {
        "as usual": case("code_type: CENTER_SIZE neg_pos_ratio: 0.2"),
        "more negatives than there are": case("neg_pos_ratio: 1000 loc_weight: 2 use_difficult_gt: false"),
        "bipartite": case("match_type: BIPARTITE code_type: CORNER_SIZE loc_loss_type: L2 neg_overlap: 0.3"),
        "logistic": case("conf_loss_type: LOGISTIC mining_type: NONE", more="loss_param { normalization: FULL }"),
        "logistic without a background": case("conf_loss_type: LOGISTIC background_label_id: 3"),
        "the background last": case("background_label_id: 3", 4, more="loss_param { normalize: false }"),
        "a fixed divisor": case("", more="loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 7 }"),
        "hard examples": case("mining_type: HARD_EXAMPLE sample_size: 5", more="loss_param { normalization: NONE }"),
        "hard examples inside": case("mining_type: HARD_EXAMPLE sample_size: 30 ignore_cross_boundary_bbox: true"),
        "suppressing priors": case("nms_param { nms_threshold: 0.4 top_k: 12 } use_prior_for_nms: true", smooth=False),
        "suppressing predictions": case("nms_param { nms_threshold: 0.2 } mining_type: HARD_EXAMPLE", smooth=False),
        "matching predictions": case("use_prior_for_matching: false bp_inside: true", smooth=False),
        "only inside": case("ignore_cross_boundary_bbox: true"),
        "only coordinates inside": case("bp_inside: true overlap_threshold: 0.2"),
        "variance in the target": case("encode_variance_in_target: true use_prior_for_matching: false", smooth=False),
        "unshared": case(UNSHARED),
        "unshared predictions": case(f"{UNSHARED} use_prior_for_matching: false overlap_threshold: 0.1", smooth=False),
        "several classes at once": case(
            f"{UNSHARED} use_prior_for_matching: false overlap_threshold: 0.1 conf_loss_type: LOGISTIC", smooth=False
        ),
        "agnostic": case("map_object_to_agnostic: true", 2),
        "RefineDet's first stage": case("objectness_score: 0.01", 2),
        "RefineDet": case("code_type: CENTER_SIZE objectness_score: 0.6", refined=True),
        "RefineDet with hard examples": case("mining_type: HARD_EXAMPLE objectness_score: 0.6", refined=True),
        "only classes": case(more="propagate_down: [false, true, false, false]"),
        "only boxes": case(more="propagate_down: [true, false, false, false]"),
        "no objects": case(truth=[-1] * 8),
        "no objects, unmined": case("mining_type: NONE", truth=[]),
        "rivals for one prior": case(
            "match_type: BIPARTITE", truth=[[0, n, 0, 0.2, 0.2, 0.6, 0.6, 0] for n in (2, 1, 1)]
        ),
    }
    mistakes = {
        r"box \(0.1, 0.1, 0.5, 0.5\) of class 3 in item 0 is beyond the 3 classes": one_box(label=3),
        "raise num_classes, or set map_object_to_agnostic": case(classes=2),
        "is of the background class": one_box(label=0),
        "has a negative class": one_box(label=-1),
        "is empty": one_box(corners=(0.1, 0.5, 0.4, 0.5)),
        "not finite": one_box(corners=(0.1, np.nan, 0.4, 0.5)),
        "is not in the batch of 3": one_box(item=3),
        "must be 8 numbers": Case([*bottoms()[:3], (IMAGES,)], "num_classes: 3"),
        "40 priors and 4 classes need 160 offsets and 160 scores": Case(bottoms(), "num_classes: 4"),
        "num_classes is missing": Case(bottoms()),
        "background_label_id must be one of": case("background_label_id: 3"),
        "needs a class after": case("background_label_id: 2 map_object_to_agnostic: true"),
        "do_neg_mining must be": case("do_neg_mining: false"),
        "mining_type must be NONE": case("share_location: false"),
        "neg_pos_ratio must be": case("neg_pos_ratio: -1"),
        "sample_size must be": case("mining_type: HARD_EXAMPLE sample_size: 0"),
        "two bottoms": Case(bottoms(refined=True)[:5], "num_classes: 3"),
        "first stage needs 80 scores": Case([*bottoms(), (3, 80), (3, 80)], "num_classes: 3"),
    }

    def reference(self, layer, offsets, logits, priors, truth, scores=None, first_offsets=None):
        param, images, (corners, variances) = layer.param, len(offsets), priors.reshape(2, -1, 4)
        rows = [row.copy() for row in truth.reshape(-1, 8) if param.use_difficult_gt or not row[7]]
        for row in rows:
            row[1] = 1 if param.num_classes == 2 else row[1]
        totals = np.zeros(3)
        for n in range(images):
            own, objectness = corners, np.ones(PRIORS) if scores is None else scores[n, 1::2]
            if scores is not None:
                own = [decode(param, *x) for x in zip(corners, variances, first_offsets[n].reshape(-1, 4), strict=True)]
            predictions = offsets[n].reshape(PRIORS, -1, 4), logits[n].reshape(PRIORS, -1)
            totals += image_losses(param, *predictions, own, variances, [x for x in rows if x[0] == n], objectness)
        loss = layer.layer_param.loss_param
        mode = loss.BATCH_SIZE if loss.HasField("normalize") else loss.normalization
        terms = totals[:2] * [param.loc_weight, 1] * (layer.layer_param.propagate_down[:2] or 1)
        return terms.sum() / max((images * PRIORS, totals[2], images, 1, loss.pre_fixed_normalizer)[mode], 1)

    def test_the_batch_may_change_and_be_empty(self):
        run = self.build(self.typical)
        for images, objects in (1, 2), (0, 0), (3, 5), (2, 4), (2, 1):
            offsets, logits, priors, truth = bottoms(seed=objects)
            for blob, x in zip(
                run.bottom, [offsets[:images], logits[:images], priors, truth[:, :, :objects]], strict=True
            ):
                blob.adopt(x.astype(np.float32))
            self.check_forward(run)

    test_a_batch_of_one_adds_to_the_parameters_too = None  # it has none, and its labels have no batch axis

    @pytest.mark.parametrize("name", [name for name in cases if name != "variance in the target"])
    def test_the_gradient_is_exact_over_steps_that_change_no_choice(self, name):
        run = self.build(self.cases[name])
        check_gradients(run.layer, run.bottom, run.top, precision="f64")

    def test_an_empty_batch_adds_nothing_to_the_parameters(self):
        offsets, logits, priors, _ = bottoms()
        run = self.build(Case([offsets[:0], logits[:0], priors, np.full((1, 1, 1, 8), -1)], "num_classes: 3"))
        assert run.forward() == [0]
        assert [diff.size for diff in run.backward(1)[:2]] == [0, 0]

    def test_equal_losses_go_to_the_first_priors(self):
        run = self.build(case("match_type: BIPARTITE neg_overlap: 2", truth=[0, 1, 0, *bottoms()[2][0, 0, -4:], 0]))
        run.bottom[1].data[...] = 0
        run.forward()
        assert np.flatnonzero(run.backward(1)[1][:, ::3]).tolist() == [0, 1, 2, PRIORS - 1]

    def test_variance_in_the_target_is_left_out_of_the_gradient(self):
        plain, scaled = (self.build(case(f"encode_variance_in_target: {flag}")) for flag in ("false", "true"))
        scaled.bottom[0].data[...] *= scaled.bottom[2].data[0, 1]
        assert_close(scaled.forward()[0], plain.forward()[0], NORMALIZATION)
        assert_close(scaled.backward(1)[0], plain.backward(1)[0], NORMALIZATION)


@pytest.mark.parametrize("number", range(40))
def test_it_gives_what_the_fork_gave(number):
    with np.load(RECORDED) as file:
        recorded = {name.split("/")[1]: file[name] for name in file if name.startswith(f"{number}/")}
    net, tolerance = caffelite.Net(str(recorded["net"]), caffelite.TRAIN), Tolerance(absolute=1e-4)
    for name in net.inputs:
        net.blobs[name].data[...] = recorded[name]
    assert_close(net.forward()["loss"], recorded["loss"], Tolerance(absolute=1e-4 * max(1, recorded["loss"])))
    net.backward()
    for name in "loc", "conf":
        assert_close(net.blobs[name].diff, recorded[f"{name}_diff"], tolerance, name)


class TestTraining:
    NET = """
    layer { name: "in" type: "Input" top: ["x", "truth"] input_param { shape { dim: [2, 3, 4, 4] } shape { dim: 8 } } }
    layer { name: "conv" type: "Convolution" bottom: "x" top: "features"
            convolution_param { num_output: 8 kernel_size: 1 weight_filler { type: "xavier" } } }
    layer { name: "relu" type: "ReLU" bottom: "features" top: "features" }
    layer { name: "priors" type: "PriorBox" bottom: ["features", "x"] top: "priors" prior_box_param { min_size: 2 } }
    layer { name: "loc" type: "InnerProduct" bottom: "features" top: "loc" inner_product_param { num_output: 64 } }
    layer { name: "conf" type: "InnerProduct" bottom: "features" top: "conf" inner_product_param { num_output: 48 } }
    layer { name: "loss" type: "MultiBoxLoss" bottom: ["loc", "conf", "priors", "truth"] top: "loss"
            multibox_loss_param { num_classes: 3 } }
    """

    def solver(self):
        param = read_solver("base_lr: 0.05 lr_policy: 'fixed' max_iter: 1000 random_seed: 1")
        param.net_param.CopyFrom(read_net(self.NET).param)
        solver = caffelite.get_solver(param)
        solver.net.blobs["x"].assign(np.random.default_rng(0).normal(size=(2, 3, 4, 4)))
        return solver

    def step(self, solver, objects, label=1):
        rows = [[n % 2, label, 0, n / 20, 0.1, 0.5 + n / 20, 0.6, 0] for n in range(objects)]
        solver.net.blobs["truth"].adopt(np.array([[rows]], np.float32))
        solver.step(1)
        return solver.loss

    def test_a_step_is_one_pass_that_serves_any_number_of_boxes(self, monkeypatch):
        solver = self.solver()
        monkeypatch.delattr(Replay, "_compute")
        first, _ = self.step(solver, 2), self.step(solver, 3)
        monkeypatch.delattr(cpu, "Program")
        for _, objects in product(range(3), range(9, 1, -1)):
            last = self.step(solver, objects)
        assert last < first / 2

    def test_refinedets_two_stages_learn_from_one_label_blob(self):
        self.NET += """
        layer { name: "loc1" type: "InnerProduct" bottom: "features" top: "loc1"
                inner_product_param { num_output: 64 } }
        layer { name: "is" type: "InnerProduct" bottom: "features" top: "is" inner_product_param { num_output: 32 } }
        layer { name: "rows" type: "Reshape" bottom: "is" top: "rows" reshape_param { shape { dim: [0, -1, 2] } } }
        layer { name: "odds" type: "Softmax" bottom: "rows" top: "odds" softmax_param { axis: 2 } }
        layer { name: "first" type: "MultiBoxLoss" bottom: ["loc1", "is", "priors", "truth"] top: "first"
                multibox_loss_param { num_classes: 2 objectness_score: 0.01 } }
        layer { name: "second" type: "MultiBoxLoss" bottom: ["loc", "conf", "priors", "truth", "odds", "loc1"]
                top: "second" multibox_loss_param { num_classes: 3 } }
        """
        solver = self.solver()
        losses = [self.step(solver, 1 + n % 3, label=2) for n in range(31)]
        assert losses[-1] < losses[0] / 2
        assert not solver.net.blobs["odds"].diff.any()

    def test_a_bad_label_names_the_layer_and_changes_no_weight(self):
        solver = self.solver()
        with pytest.raises(CaffeError, match=r"layer 'loss'.* class 7 .* beyond the 3 classes"):
            self.step(solver, 2, label=7)
        assert not solver.net.params["conf"][0].data.any()

    def test_the_net_is_freed(self):
        solver = self.solver()
        self.step(solver, 2)
        layer = weakref.ref(solver.net.layers[-1])
        del solver
        gc.collect()
        assert layer() is None
