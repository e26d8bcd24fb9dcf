"""Time a net's forward and backward passes, layer by layer.

Layers are fused into steps. A step's time goes to its main layer, and the others in it show 0. In a precision of fewer
than 32 bits there is no backward pass. Inputs are noise, and so are weights that would all be zero.

example:
  caffelite time -model deploy.prototxt -phase TEST -iterations 100
"""

from argparse import Namespace
from pathlib import Path

from caffelite.cli.display import print_table
from caffelite.cli.flags import (
    Parser,
    add_gpu_flag,
    add_precision_flags,
    add_state_flags,
    comma_list,
    positive,
    precision_options,
    start_as_caffe,
)
from caffelite.ir.dtypes import NARROW_DTYPES
from caffelite.log import logger
from caffelite.net import Net
from caffelite.net.precision import TRAINABLE
from caffelite.net.timing import Timing, fill_with_noise, time_net
from caffelite.proto.caffe_pb2 import Phase
from caffelite.text import printable


def configure(parser: Parser) -> None:
    parser.flag("model", "FILE", "the net's prototxt", type=Path, required=True)
    parser.flag("iterations", "N", "how many passes to time", type=positive, default=50)
    purpose = "by default TRAIN, or TEST in under 32 bits"
    parser.flag("phase", "TRAIN|TEST", purpose, type=lambda text: text.upper() or None, choices=[*Phase.keys(), None])
    parser.flag("weights", "A,B", "caffemodels to load first", type=comma_list, default=[])
    add_precision_flags(parser)
    add_state_flags(parser)
    add_gpu_flag(parser)


def run(flags: Namespace) -> None:
    start_as_caffe(flags)
    phase = Phase.Value(flags.phase or ("TRAIN" if flags.precision in TRAINABLE else "TEST"))
    net = Net(flags.model, phase, flags.level, flags.stage, **precision_options(flags, *flags.weights))
    if flags.weights:
        net.copy_from(*flags.weights)
    fill_with_noise(net)
    logger.info("*** Benchmark begins ***")
    logger.info(f"Testing for {flags.iterations} iterations.")
    forward, backward = time_net(net, flags.iterations)
    passes = {"forward": forward, "backward": backward}
    logger.info("Average time per layer: ")
    by_layer = {direction: timing.by_layer() for direction, timing in passes.items()}
    for layer in net.wiring.layers:
        for direction, seconds in by_layer.items():
            logger.info(f"{layer.name:>10}\t{direction}: {1000 * seconds[layer.name]:g} ms.")
    both = forward.seconds + backward.seconds
    logger.info(f"Average Forward pass: {1000 * forward.seconds:g} ms.")
    logger.info(f"Average Backward pass: {1000 * backward.seconds:g} ms.")
    logger.info(f"Average Forward-Backward: {1000 * both:g} ms.")
    logger.info(f"Total Time: {1000 * both * flags.iterations:g} ms.")
    logger.info("*** Benchmark ends ***")
    for direction, timing in passes.items():
        if timing.steps:
            _print_steps(f"Steps of the {direction} pass", timing, "f64" if net.precision == "f64" else "f32")


def _print_steps(title: str, timing: Timing, floats: str) -> None:
    """A product multiplies `floats`, unless its algorithm starts with the narrow type of its instructions."""
    from rich import box
    from rich.table import Column, Table

    words = [Column(header, overflow="fold") for header in ("Layers", "Algorithm", "Type")]
    numbers = [Column(header, justify="right") for header in ("ms", "Share", "GFLOP/s")]
    table, total = Table(*words, *numbers, title=title, box=box.SIMPLE_HEAD), sum(s.seconds for s in timing.steps)
    for layers, algorithm, multiply_adds, seconds in timing.steps:
        speed = f"{2e-9 * multiply_adds / seconds:.0f}" if multiply_adds else ""
        kind, _, rest = algorithm.partition(" ")
        how = (rest, kind) if kind in {e.name for e in NARROW_DTYPES} else (algorithm, floats if multiply_adds else "")
        table.add_row(printable(", ".join(layers)), *how, f"{1000 * seconds:.3f}", f"{seconds / total:.0%}", speed)
    print_table(table)
