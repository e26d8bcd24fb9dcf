"""The loss that trains an SSD."""

from collections.abc import Iterable
from math import inf

from caffelite.engine import (
    Shape,
    Softmax,
    Tensor,
    callback,
    constant,
    current_graph,
    equal,
    full,
    maximum,
    positions,
    sigmoid,
    where,
    with_gradient,
)
from caffelite.errors import DefinitionError, ShapeError
from caffelite.layers.detection.matching import Matcher
from caffelite.layers.detection.predictions import check_first_stage, sizes_of
from caffelite.layers.keeping import ALL, Keeps
from caffelite.layers.losses.entropy import sigmoid_cross_entropy
from caffelite.layers.losses.labels import normalization_of, normalizer
from caffelite.layers.losses.regression import smooth_l1
from caffelite.layers.losses.softmax_loss import cross_entropy
from caffelite.layers.op_layer import Learned, OpLayer
from caffelite.proto.caffe_pb2 import LossParameter, MultiBoxLossParameter


class MultiBoxLoss(OpLayer, type="MultiBoxLoss", bottoms=(4, 6), tops=1):
    """SSD's loss: `loc_weight` times that of the matched priors' boxes, plus that of their classes and the negatives'.

    The bottoms are offsets, logits, priors, and true boxes as AnnotatedData gives them. By default the sum is divided
    by the number of matches. A `propagate_down` that is false for one of the first two removes its term.

    RefineDet adds its first stage's scores and offsets, which move the priors and rule out easy negatives. Its own
    first stage has 2 classes and an `objectness_score`, and takes all objects for class 1.
    """

    param: MultiBoxLossParameter
    also_reads = ("loss_param",)
    is_loss = True
    labels = (2, 3, 4, 5)
    keeps = Keeps(bottoms=ALL)

    def parameters(self, *shapes: Shape) -> Iterable[Learned]:
        param = self.param
        _check_settings(param)
        if len(shapes) == 5:
            raise DefinitionError("RefineDet's first stage is two bottoms, its scores and its offsets, not one")
        is_refinedet = param.HasField("objectness_score") or len(shapes) == 6
        merges = is_refinedet and param.num_classes == 2 and param.background_label_id == 0
        self._matcher = Matcher(param, one_class=param.map_object_to_agnostic or merges)
        return ()

    def value(self, offsets: Tensor, logits: Tensor, priors: Tensor, truth: Tensor, *first_stage: Tensor) -> Tensor:
        param, matcher = self.param, self._matcher
        locations = 1 if param.share_location else param.num_classes
        images, count = grid = sizes_of(offsets, logits, priors, param.num_classes, locations)
        if truth.shape[-1:] != (8,):
            raise ShapeError("each true box must be 8 numbers: item, class, instance, four corners and difficult")
        check_first_stage(first_stage, images, count)
        offsets, logits = offsets.reshape(*grid, locations, 4), logits.reshape(*grid, param.num_classes)
        priors, truth = priors[:1].reshape(2, count, 4), truth.reshape(truth.count // 8, 8)
        geometry = offsets, priors, *(x.reshape(*grid, size) for x, size in zip(first_stage, (2, 4), strict=False))

        current_graph().check(truth, matcher.check_truth, images)
        each, each_offset = (*grid, 1), (*grid, locations * 4)
        shapes = each, (*grid, locations), each_offset, each_offset, each, each
        classes, positive, targets, fitted, candidates, ignored = callback(matcher.match, shapes, truth, *geometry)
        box_losses = self._box_losses(offsets, priors[1], targets, fitted)
        class_losses = self._class_losses(logits, classes, positive)

        if param.mining_type == param.MAX_NEGATIVE:
            negative = self._hardest(class_losses, candidates, positive, geometry)
            class_losses = where(positive + negative, class_losses, 0)
        elif param.mining_type == param.HARD_EXAMPLE:
            chosen = self._hardest(class_losses + box_losses.sum([2]), candidates, positive, geometry) * (1 - ignored)
            positive, box_losses, class_losses = (where(chosen, x, 0) for x in (positive, box_losses, class_losses))

        terms = param.loc_weight * box_losses.sum().reshape(), class_losses.sum().reshape()
        wanted = self.layer_param.propagate_down or (True, True)
        total = sum((term for term, counts in zip(terms, wanted, strict=False) if counts), constant(0))
        return total / self._normalizer(positive)

    def _box_losses(self, offsets: Tensor, variances: Tensor, targets: Tensor, fitted: Tensor) -> Tensor:
        if self.param.encode_variance_in_target:  # as in SSD, the gradient is not divided
            scaled = offsets / variances.reshape(1, offsets.shape[1], 1, 4)
            offsets = with_gradient(scaled, [offsets], lambda _, dy: [dy])
        errors = where(fitted, offsets.reshape(*targets.shape) - targets, 0)
        return smooth_l1(errors) if self.param.loc_loss_type == self.param.SMOOTH_L1 else errors * errors / 2

    def _class_losses(self, logits: Tensor, classes: Tensor, positive: Tensor) -> Tensor:
        """(images, priors, 1). A prior whose loss is left out gets a gradient of 0, even from logits that are NaN."""
        param, wanted = self.param, equal(positions(logits.shape, 2), classes)
        if param.conf_loss_type == param.SOFTMAX:
            probabilities = Softmax(2)(logits)
            losses = cross_entropy(probabilities, wanted, 2)
        else:
            wanted = wanted if param.share_location else maximum(wanted, positive)  # several classes may match
            probabilities, losses = sigmoid(logits), sigmoid_cross_entropy(logits, wanted).sum([2])
        return with_gradient(losses, [logits], lambda _, dy: [where(dy, (probabilities - wanted) * dy, 0)])

    def _hardest(self, losses: Tensor, candidates: Tensor, positive: Tensor, geometry: tuple[Tensor, ...]) -> Tensor:
        """1 for each prior that mining chooses."""
        images, count, _ = losses.shape
        thinned = self.param.HasField("nms_param") and self.param.nms_param.nms_threshold > 0
        facts = losses.reshape(images, count), candidates.reshape(images, count), positive.sum([1, 2]).reshape(images)
        return callback(self._matcher.mine, [losses.shape], *facts, *geometry * thinned)[0]

    def _normalizer(self, positive: Tensor) -> Tensor:
        param, (images, count, _) = self.layer_param.loss_param, positive.shape
        if normalization_of(param) == LossParameter.VALID:
            return maximum(positive.sum().reshape(), 1)
        return normalizer(param, full((images, count), 1), batch=images)


def _check_settings(param: MultiBoxLossParameter) -> None:
    mines = param.mining_type != param.NONE
    if not param.num_classes:
        raise DefinitionError("num_classes is missing")
    if param.conf_loss_type == param.SOFTMAX and param.background_label_id >= param.num_classes:
        raise DefinitionError(f"background_label_id must be one of the {param.num_classes} classes")
    if param.map_object_to_agnostic and param.background_label_id + 1 >= param.num_classes:
        raise DefinitionError("map_object_to_agnostic needs a class after background_label_id")
    if param.HasField("do_neg_mining") and param.do_neg_mining != mines:
        raise DefinitionError("do_neg_mining must be false if mining_type is NONE, and otherwise true. Leave it out.")
    if mines and not param.share_location:
        raise DefinitionError("without share_location, mining_type must be NONE")
    if param.mining_type == param.MAX_NEGATIVE and not 0 <= param.neg_pos_ratio < inf:
        raise DefinitionError("neg_pos_ratio must be finite and not negative")
    if param.mining_type == param.HARD_EXAMPLE and param.sample_size < 1:
        raise DefinitionError("sample_size must be positive")
