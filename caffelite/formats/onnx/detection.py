"""The layers of SSD, Faster R-CNN and YOLO that run in NumPy, in standard operators."""

from math import inf, prod

import numpy as np

from caffelite.engine import (
    Array,
    Blob,
    Tensor,
    concatenate,
    constant,
    exp,
    full,
    maximum,
    minimum,
    positions,
    sigmoid,
    sign,
    truncate,
    where,
)
from caffelite.errors import DefinitionError
from caffelite.formats.onnx.operator import floats, length, ops, shaped
from caffelite.formats.onnx.rules import Setting, express
from caffelite.ir.sizes import hint
from caffelite.layers import Layer
from caffelite.layers.darknet.region import RegionNMS, pair
from caffelite.layers.detection import proposal
from caffelite.layers.detection.detection_output import DetectionOutput
from caffelite.layers.detection.predictions import first_stage_among
from caffelite.layers.detection.roi_pooling import PSROIPooling, ROIPooling
from caffelite.layers.detection.yolo_output import Yolov3DetectionOutput
from caffelite.proto.caffe_pb2 import DetectionOutputParameter, PriorBoxParameter


@express.register(DetectionOutput)
def _detection_output(layer: DetectionOutput, setting: Setting, *bottoms: Tensor) -> list[Tensor]:
    param, nms, scores = layer.param, layer.param.nms_param, bottoms[1]
    if nms.eta < 1 and nms.nms_threshold > 0.5:
        raise DefinitionError("ONNX's suppression has a fixed threshold, so eta must be 1")
    _check_shapes(layer, *bottoms)
    boxes, classes = _decoded(param, *bottoms), param.num_classes
    batch, groups, count, _ = boxes.shape
    scores = scores.reshape(batch, count, classes).transpose(0, 2, 1)
    if stage := first_stage_among(bottoms[3:]):
        unlikely = stage[0].reshape(batch, 1, count, 2)[..., 1] < param.objectness_score
        scores = where(unlikely, constant(np.arange(classes) == 0).aligned(1, 3), scores)
    scores = where(constant(np.arange(classes) == param.background_label_id).aligned(1, 3), -inf, scores)
    survivors = _suppressed(
        boxes.reshape(batch * groups, count, 4),
        scores.reshape(batch * groups, classes // groups, count),
        nms.nms_threshold,
        above=param.confidence_threshold if param.HasField("confidence_threshold") else -inf,
        top_k=nms.top_k if nms.HasField("top_k") else -1,
        extra=not param.normalized_bbox,
    ).reshape(batch, classes * count)

    best, is_ssd = _best(survivors, param.keep_top_k), param.layout == DetectionOutputParameter.SSD
    if is_ssd:
        best = ops.GatherElements(best, _stable_order(ops.Div(best, [count])), axis=1)
    score, label = ops.GatherElements(survivors, best, axis=1), floats(ops.Div(best, [count]))
    images = positions((batch, 1), 0)
    facts = [ops.Unsqueeze(x, [2]) for x in (ops.Expand(images, ops.Shape(best)), label, score)]
    numbers = ops.Unsqueeze(ops.Mod(best, [groups * count]), [2])
    rows = ops.Concat(*facts, ops.GatherND(boxes.reshape(batch, groups * count, 4), numbers, batch_dims=1), axis=2)
    rows = _found(rows, score)

    padded = not is_ssd and param.keep_top_k > 0
    count = batch * param.keep_top_k if padded else setting.rows
    if padded:
        rows = ops.Pad(rows, ops.Mul(ops.Sub([count], length(rows, 0)), [0, 0, 1, 0]))
    else:
        rows = _or_else(rows, _no_detections(batch) if is_ssd else full((batch, 7), 0))
    return [shaped(ops.Unsqueeze(rows, [0, 1]), 1, 1, count, 7)]


@express.register(Yolov3DetectionOutput)
def _yolov3_detection_output(layer: Yolov3DetectionOutput, setting: Setting, *maps: Tensor) -> list[Tensor]:
    _check_shapes(layer, *maps)
    cells = concatenate([_yolo_cells(x, anchors) for x, anchors in zip(maps, layer.anchors, strict=True)], axis=1)
    (batch, count, _), boxes, chances = cells.shape, cells[..., :4], cells[..., 4:]
    scores = chances.max([2]).reshape(batch, 1, count)
    survivors = _suppressed(boxes, scores, layer.param.nms_threshold, above=layer.param.confidence_threshold)
    survivors = survivors.reshape(batch, count, 1)
    labels = shaped(floats(ops.ArgMax(chances, axis=2, keepdims=1)), batch, count, 1) + 1
    images = positions((batch, 1, 1), 0).broadcast((batch, count, 1))
    rows = concatenate([images, labels, survivors, boxes], axis=2)
    best = ops.Unsqueeze(_best(survivors.reshape(batch, count), -1), [2])
    rows = _found(ops.GatherND(rows, best, batch_dims=1), ops.GatherND(survivors, best, batch_dims=1))
    return [shaped(ops.Unsqueeze(_or_else(rows, _no_detections(batch)), [0, 1]), 1, 1, setting.rows, 7)]


def _yolo_cells(x: Tensor, anchors: Array) -> Tensor:
    """(batch, cells * anchors, 4 + classes): corners as fractions of the image, and a score for each class."""
    batch, channels, height, width = x.shape
    depth = channels // len(anchors)
    x = x.transpose(0, 2, 3, 1).reshape(batch, height * width, len(anchors), depth)
    cells = pair(*(positions((height, width, 1), axis) for axis in (1, 0))).reshape(height * width, 1, 2)
    centre, half = cells + sigmoid(x[..., :2]), exp(x[..., 2:4]) * constant(anchors / 2)
    corners = concatenate([centre - half, centre + half], axis=3) / _twice(pair(constant(width), constant(height)))
    rows = concatenate([corners, sigmoid(x[..., 4:5]) * sigmoid(x[..., 5:])], axis=3)
    return rows.reshape(batch, height * width * len(anchors), depth - 1)


def _found(rows: Tensor, scores: Tensor) -> Tensor:
    """The detections of all images in one list, without those whose score is -inf."""
    return ops.Compress(ops.Reshape(rows, [-1, 7]), ops.Reshape(ops.Greater(scores, -inf), [-1]), axis=0)


def _no_detections(batch: int) -> Tensor:
    """A row for each image: its number, and -1 for all else."""
    return concatenate([positions((batch, 1), 0), full((batch, 6), -1)], axis=1)


def _or_else(rows: Tensor, stand_ins: Tensor) -> Tensor:
    """The rows, or the stand-ins if there are none."""
    wanted = ops.Expand(ops.Equal(length(rows, 0), 0), stand_ins.shape[:1])
    return ops.Concat(rows, ops.Compress(stand_ins, wanted, axis=0), axis=0)


def _decoded(param: DetectionOutputParameter, offsets: Tensor, _: Tensor, priors: Tensor, *others: Tensor) -> Tensor:
    """(batch, 1 or classes, boxes, 4)"""
    count, extra = priors.shape[2] // 4, not param.normalized_bbox
    boxes = priors[:1, :1].reshape(count, 4)
    stages = [(first, 1) for first in others[1:]] + [(offsets, 1 if param.share_location else param.num_classes)]
    for stage, locations in stages:
        deltas = stage.reshape(offsets.shape[0], count, locations, 4).transpose(0, 2, 1, 3)
        if not param.variance_encoded_in_target:
            deltas = deltas * priors[:1, 1:].reshape(count, 4)
        if param.code_type == PriorBoxParameter.CENTER_SIZE:
            boxes = _moved(boxes, deltas, extra)
        elif param.code_type == PriorBoxParameter.CORNER_SIZE:
            boxes = boxes + deltas * _twice(boxes[..., 2:] - boxes[..., :2] + extra)
        else:
            boxes = boxes + deltas
    if not param.clip:
        return boxes
    limits = concatenate([constant(others[0].shape[axis] - 1).reshape(1) for axis in (3, 2, 3, 2)], 0) if extra else 1
    return minimum(maximum(boxes, 0), limits)


@express.register(proposal.Proposal)
def _proposal(layer: proposal.Proposal, setting: Setting, scores: Tensor, deltas: Tensor, info: Tensor) -> list[Tensor]:
    _check_shapes(layer, scores, deltas, info)
    param, anchors, (height, width) = layer.param, proposal.first_anchors(layer.param).T, scores.shape[2:]
    count, facts = height * width * len(anchors), info.reshape(info.count)[:4]
    cells = where(constant([0, 1, 0, 1]), *(positions((height, width, 1, 1), axis) for axis in (0, 1)))
    corners = constant(anchors) + cells * param.feat_stride
    boxes = _moved(corners.reshape(count, 4), deltas.transpose(0, 2, 3, 1).reshape(count, 4), 1)
    boxes = minimum(maximum(boxes, 0), _twice(facts[1::-1]) - 1)
    least = param.min_size * concatenate([facts[-1:], facts[2:3]], axis=0)
    large = (boxes[..., 2:] - boxes[..., :2] + 1 >= least).min([1]).reshape(1, 1, count)
    scores = scores[:, len(anchors) :].transpose(0, 2, 3, 1).reshape(1, 1, count) * large
    survivors = _suppressed(boxes.aligned(1, 3), scores, param.nms_thresh, top_k=param.pre_nms_topn, extra=1)
    survivors = survivors.reshape(count)
    best = _best(survivors, param.post_nms_topn)
    best = ops.Compress(best, ops.Greater(ops.Gather(survivors, best), -inf), axis=0)
    regions = ops.Pad(ops.Gather(boxes, best), [0, 1, 0, 0])
    return [shaped(regions, setting.rows, 5), shaped(ops.Gather(survivors, best), setting.rows)]


@express.register(ROIPooling)
def _roi_pooling(layer: ROIPooling, setting: Setting, x: Tensor, regions: Tensor) -> list[Tensor]:
    count, shape = regions.shape[0], layer.item_shape(x.shape[1])
    y = ops.MaxRoiPool(x, regions.reshape(count, 5), pooled_shape=shape[1:], spatial_scale=layer.param.spatial_scale)
    return [shaped(y, count, *shape)]


@express.register(PSROIPooling)
def _psroi_pooling(layer: PSROIPooling, setting: Setting, x: Tensor, regions: Tensor) -> list[Tensor]:
    """A bin's average is a product with one vector of weights for the rows of all images, and one for the columns."""
    (batch, channels, height, width), count, scale = x.shape, regions.shape[0], layer.param.spatial_scale
    outputs, bins, _ = layer.item_shape(channels)
    regions = regions.reshape(count, 5, 1, 1)
    corners = truncate(regions[:, 1:] + 0.5 * sign(regions[:, 1:]))
    start = corners[:, :2] * scale
    step = maximum((corners[:, 2:] + 1) * scale - start, 0.1) / bins
    low, high = ((constant(np.arange(bins) + n).aligned(2, 4) * step + start) for n in (0, 1))

    def weights(axis: int, size: int) -> Tensor:
        cells = positions((size,), 0)
        inside = (cells + 1 > low.along(1, axis, axis + 1)) * (cells < high.along(1, axis, axis + 1))
        return inside / maximum(inside.sum([3]), 1)

    in_image = abs(positions((batch,), 0).aligned(1, 4) - truncate(regions[:, :1])) < 0.5
    rows = (weights(1, height) * in_image).transpose(2, 0, 1, 3).reshape(bins, count, batch * height)
    maps = x.reshape(batch, outputs, bins, bins, height, width).transpose(2, 0, 4, 1, 3, 5)
    sums = ops.MatMul(rows, maps.reshape(bins, batch * height, outputs * bins * width))
    sums = shaped(sums, bins, count, outputs * bins * width).reshape(bins, count, outputs, bins, width)
    return [(sums * weights(0, width)).sum([4]).reshape(bins, count, outputs, bins).transpose(1, 2, 0, 3)]


@express.register(RegionNMS)
def _region_nms(layer: RegionNMS, setting: Setting, x: Tensor) -> list[Tensor]:
    rows = x.reshape(prod(x.shape[:-2]), *x.shape[-2:])
    centres, halves, scores = rows[..., :2], rows[..., 2:4] / 2, rows[..., 5:].transpose(0, 2, 1)
    boxes = concatenate([centres - halves, centres + halves], axis=2)
    scores = maximum(_suppressed(boxes, scores, layer.param.nms_threshold, above=0), 0)
    return [concatenate([rows[..., :5], scores.transpose(0, 2, 1)], axis=2).reshape(*x.shape)]


def _check_shapes(layer: Layer, *bottoms: Tensor) -> None:
    layer.reshape([Blob(tuple(map(hint, x.shape))) for x in bottoms], [])


def _suppressed(
    boxes: Tensor, scores: Tensor, overlap: float, *, above: float = -inf, top_k: int = -1, extra: float = 0
) -> Tensor:
    """The scores (images, classes, boxes), with -inf for each that `nms.suppress` would drop."""
    starts, nothing = boxes[..., :2], ops.Expand(-inf, ops.Shape(scores))
    boxes = concatenate([starts, maximum(boxes[..., 2:] + extra, starts)], axis=2)  # an inverted box is empty
    candidates = scores
    if top_k >= 0:
        best = _best(scores, top_k)
        candidates = ops.ScatterElements(nothing, best, ops.GatherElements(scores, best, axis=2), axis=2)
    kept = ops.NonMaxSuppression(boxes, candidates, length(boxes, 1), min(float(overlap), 1.0), float(above))
    return shaped(ops.ScatterND(nothing, kept, ops.GatherND(scores, kept)), *scores.shape)


def _best(scores: Tensor, limit: int) -> Tensor:
    """The places of the highest scores on the last axis. The earlier one wins a tie. A negative limit is none."""
    count = ops.Shape(scores, start=-1)
    return ops.TopK(scores, count if limit < 0 else ops.Min(count, [limit]))


def _stable_order(keys: Tensor) -> Tensor:
    """The places of each row's integers, from the least up. They are made distinct, as OpenVINO shuffles ties."""
    count = length(keys, 1)
    distinct = ops.Add(ops.Mul(keys, count), ops.Range(0, ops.Squeeze(count), 1))
    return ops.TopK(distinct, count, axis=1, largest=0)


def _moved(corners: Tensor, deltas: Tensor, extra: float) -> Tensor:
    """`boxes.moved`, with the coordinates on the last axis."""
    size = corners[..., 2:] - corners[..., :2] + extra
    centre, half = corners[..., :2] + (deltas[..., :2] + 0.5) * size, exp(deltas[..., 2:]) * size / 2
    return concatenate([centre - half, centre + half], axis=-1)


def _twice(x: Tensor) -> Tensor:
    return concatenate([x, x], axis=-1)
