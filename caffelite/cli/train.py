"""Train a net, fine-tune it, or resume its training.

Ctrl-C stops after the iteration under way, with a snapshot to resume from.

examples:
  caffelite train -solver solver.prototxt
  caffelite train -solver solver.prototxt -weights pretrained.caffemodel
  caffelite train -solver solver.prototxt -snapshot lenet_iter_500.solverstate
"""

from argparse import Namespace
from pathlib import Path

from caffelite.cli import progress
from caffelite.cli.flags import Parser, add_net_flags, comma_list, start_as_caffe
from caffelite.errors import DefinitionError
from caffelite.log import logger
from caffelite.solvers import get_solver, load_definition
from caffelite.solvers.signals import EFFECTS, obeying_signals


def configure(parser: Parser) -> None:
    parser.flag("solver", "FILE", "the solver's prototxt", type=Path, required=True)
    parser.flag("weights", "A,B", "caffemodels to start from, in place of the solver's", type=comma_list, default=[])
    parser.flag("snapshot", "FILE", "a solverstate to resume from")
    for name, effect in ("sigint", "stop"), ("sighup", "snapshot"):
        purpose = f"what {name.upper()} does"
        parser.flag(f"{name}_effect", "|".join(EFFECTS), purpose, type=str.lower, choices=EFFECTS, default=effect)
    add_net_flags(parser)


def run(flags: Namespace) -> None:
    if flags.snapshot and flags.weights:
        raise DefinitionError("give -snapshot to resume training or -weights to fine-tune, but not both")
    start_as_caffe(flags)
    param = load_definition(flags.solver)
    param.train_state.stage.extend(flags.stage)
    if flags.level is not None:
        param.train_state.level = flags.level
    if flags.snapshot or flags.weights:
        param.weights[:] = flags.weights
    for weights in param.weights:
        logger.info(f"Finetuning from {weights}")
    solver = get_solver(param)
    if flags.snapshot:
        logger.info(f"Resuming from {flags.snapshot}")
        solver.restore(flags.snapshot)
    logger.info("Starting Optimization")
    with obeying_signals(solver, SIGINT=flags.sigint_effect, SIGHUP=flags.sighup_effect):
        progress.solve(solver)
    logger.info("Optimization Done.")
