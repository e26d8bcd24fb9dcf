"""One pass through the test data."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from math import prod

from caffelite.errors import WeightsError, blaming, warn
from caffelite.files import StrPath
from caffelite.layers.detection.detection_evaluate import Judge
from caffelite.net import Net
from caffelite.net.scales_file import default_scales
from caffelite.proto import NetDefinition, read_net
from caffelite.proto.caffe_pb2 import TEST, DetectionEvaluateParameter, NetParameter, NetState
from caffelite.tools.evaluation.classes import ClassificationScorer, SegmentationScorer, positions
from caffelite.tools.evaluation.definition import Task, find_task
from caffelite.tools.evaluation.detection import DetectionScorer
from caffelite.tools.evaluation.report import Evaluation
from caffelite.tools.evaluation.scorer import Batch, Scorer
from caffelite.tools.evaluation.source import Source, read_class_names
from caffelite.tools.work import tracked


def evaluate(
    model: StrPath | NetParameter | NetDefinition,
    *weights: StrPath,
    database: StrPath | None = None,
    labels: StrPath | None = None,
    layer: str | None = None,
    ap_version: str = "Integral",
    threshold: float = 0.5,
    mistakes: int = 40,
    level: int | None = None,
    stages: Sequence[str] = (),
    strict: bool = True,
    precision: str = "f32",
    scales: StrPath | None = None,
) -> Evaluation:
    """Score a net in TEST on each example of its data layer, in order and without augmentation.

    `database` replaces that layer's source, and `labels` is a file of class names. `layer` names the accuracy, loss or
    other layer whose predictions are scored. For a detector, `threshold` is the score from which a detection counts
    in all but the average precision. The worst `mistakes` are kept.
    """
    if not weights:
        raise WeightsError("there are no weights to score")
    definition = model if isinstance(model, NetDefinition) else read_net(model)
    state = NetState(phase=TEST, level=level or 0, stage=[*definition.param.state.stage, *stages])
    task = find_task(definition, state, layer, database)
    scales = scales or default_scales(precision, *weights)
    net = Net(task.definition, TEST, level, stages, precision=precision, scales=scales)
    net.copy_from(*weights, strict=strict)
    source = Source(net)
    names = source.class_names() if labels is None else read_class_names(labels)

    scorer: Scorer
    with blaming(task.place):
        shape = net._named([task.predictions, task.labels])[task.predictions].shape
        if task.detection:
            scorer = DetectionScorer(_judge(task.detection, source), ap_version, threshold, names, mistakes)
        elif prod(positions(shape, task.axis)) > 1:
            scorer = SegmentationScorer(task, shape, names, mistakes)
        else:
            scorer = ClassificationScorer(task, shape, names, mistakes)
    for batch in _batches(net, task, source):
        with blaming(task.place):
            scorer.add(batch)
    return Evaluation.of(scorer, source.examples)


def _judge(param: DetectionEvaluateParameter, source: Source) -> Judge:
    judge = Judge(param)
    if judge.sizes and len(judge.sizes) != source.examples:
        warn(f"{param.name_size_file} has {len(judge.sizes)} sizes, but there are {source.examples} examples")
    return judge


def _batches(net: Net, task: Task, source: Source) -> Iterator[Batch]:
    names, starts = source.example_names(), range(0, source.examples, source.batch_size)
    for first in tracked(starts, len(starts), "batches"):
        blobs = net.forward([task.predictions, task.labels, source.blob])
        picture = partial(source.picture, blobs[source.blob])
        yield Batch(first, list(islice(names, source.batch_size)), blobs[task.predictions], blobs[task.labels], picture)
