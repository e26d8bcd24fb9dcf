"""Score a trained net: the mean of each of its outputs over some batches.

example:
  caffelite test -model train_test.prototxt -weights lenet_iter_500.caffemodel -iterations 10
"""

from argparse import Namespace
from pathlib import Path

from caffelite.cli.flags import (
    Parser,
    add_ap_flag,
    add_gpu_flag,
    add_precision_flags,
    add_state_flags,
    add_strict_flag,
    comma_list,
    needing_weights,
    positive,
    precision_options,
    start_as_caffe,
)
from caffelite.errors import WeightsError
from caffelite.layers import TEST
from caffelite.log import logger
from caffelite.net import Net
from caffelite.net.scores import Scores, describe, evaluate, rankings


def configure(parser: Parser) -> None:
    parser.flag("model", "FILE", "the net's prototxt", type=Path, required=True)
    parser.flag("weights", "A,B", "the caffemodels to score", type=comma_list, required=True)
    parser.flag("iterations", "N", "how many batches to run", type=positive, default=50)
    add_ap_flag(parser)
    add_strict_flag(parser)
    add_precision_flags(parser)
    add_state_flags(parser)
    add_gpu_flag(parser)


def run(flags: Namespace) -> None:
    if not flags.weights:
        raise WeightsError("-weights names no file to score")
    start_as_caffe(flags)
    net = Net(flags.model, TEST, flags.level, flags.stage, **precision_options(flags, *flags.weights))
    with needing_weights(flags):
        net.copy_from(*flags.weights)
    logger.info(f"Running for {flags.iterations} iterations.")
    loss, means = evaluate(net, flags.iterations, _log_batch, rankings(net, flags.ap_version))
    logger.info(f"Loss: {loss:g}")
    for line in describe(means, net.blob_loss_weights):
        logger.info(line)


def _log_batch(batch: int, scores: Scores) -> None:
    for line in describe(scores, {}):
        logger.info(f"Batch {batch}, {line}")
