"""Train a net, fine-tune it, or resume its training.

Ctrl-C or SIGTERM stops after the iteration under way, with a snapshot to resume from.

examples:
  caffelite train -solver solver.prototxt
  caffelite train -solver solver.prototxt -weights pretrained.caffemodel
  caffelite train -solver solver.prototxt -snapshot lenet_iter_500.solverstate
  caffelite train -solver solver.prototxt -workers 4
  caffelite train -solver solver.prototxt -gpu 0,1
  mpiexec -n 16 caffelite train -solver solver.prototxt
"""

import os
import shutil
import signal
import sys
import sysconfig
from argparse import Namespace
from pathlib import Path
from typing import NoReturn

from caffelite import device
from caffelite.cli.display import solve_with_bar
from caffelite.cli.flags import Parser, add_gpu_flag, add_state_flags, comma_list, gpu_numbers, positive, start_as_caffe
from caffelite.cli.processes import become
from caffelite.errors import CaffeError, DefinitionError
from caffelite.log import logger
from caffelite.solvers import get_solver, load_definition, snapshots
from caffelite.solvers.ranks import current_ranks
from caffelite.solvers.signals import EFFECTS, obeying_signals

_NO_NETWORK = {"UCX_TLS": "self,sm"}
"""Ranks on one machine talk through shared memory, so they need open no ports."""


def configure(parser: Parser) -> None:
    parser.flag("solver", "FILE", "the solver's prototxt", type=Path, required=True)
    parser.flag("weights", "A,B", "caffemodels to start from, in place of the solver's", type=comma_list, default=[])
    parser.flag("snapshot", "FILE", "a solverstate to resume from")
    parser.flag("workers", "N", "processes on this machine that train together, each on a batch", type=positive)
    for name, effect in ("sigint", "stop"), ("sigterm", "stop"), ("sighup", "snapshot"):
        purpose = f"what {name.upper()} does"
        parser.flag(f"{name}_effect", "|".join(EFFECTS), purpose, type=str.lower, choices=EFFECTS, default=effect)
    parser.flag("precision", "f32|f64", "the type to train in", type=str.lower, default="f32")
    add_state_flags(parser)
    add_gpu_flag(parser)


def run(flags: Namespace) -> None:
    if flags.snapshot and flags.weights:
        raise DefinitionError("give -snapshot to resume training or -weights to fine-tune, but not both")
    if flags.workers is None and device.solver_count() == 1:
        flags.workers = len(gpu_numbers(flags)) or None
    if flags.workers not in (None, device.solver_count()):
        _become_mpiexec(flags)
    start_as_caffe(flags)
    with current_ranks().ending_together():
        _train(flags)


def _become_mpiexec(flags: Namespace) -> NoReturn:
    if device.solver_count() > 1:
        raise DefinitionError(f"this is already one of {device.solver_count()} ranks: leave out -workers")
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    mpiexec = shutil.which("mpiexec", path=folders)  # not mpiexec.gforker, which exits with 0 when a rank is killed
    if not mpiexec or not device.has_nccl():
        raise CaffeError("-workers needs MPI, as do several GPUs. Install it with: pip install 'caffelite[mpi]'")
    given = {name: ",".join(value) if isinstance(value, list) else value for name, value in vars(flags).items()}
    command = [mpiexec, "-n", str(flags.workers), sys.executable, "-m", "caffelite", "train"]
    command += [f"-{name}={value}" for name, value in given.items() if value is not None and name != "workers"]
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it would end the launcher, which does not pass it on
    become(command, _NO_NETWORK | dict(os.environ))


def _train(flags: Namespace) -> None:
    param = load_definition(flags.solver)
    if (param.snapshot or param.snapshot_after_train) and not current_ranks().rank:
        snapshots.check_folder(param)  # before the nets are built, which may take long
    param.train_state.stage.extend(flags.stage)
    if flags.gpu:
        param.ClearField("device_id")
        param.ClearField("rank_device_id")
    if flags.level is not None:
        param.train_state.level = flags.level
    if flags.snapshot or flags.weights:
        param.weights[:] = flags.weights
    for weights in param.weights:
        logger.info(f"Finetuning from {weights}")
    solver = get_solver(param, precision=flags.precision)
    if flags.snapshot:
        logger.info(f"Resuming from {flags.snapshot}")
        solver.restore(flags.snapshot)
    logger.info("Starting Optimization")
    with obeying_signals(solver, SIGINT=flags.sigint_effect, SIGTERM=flags.sigterm_effect, SIGHUP=flags.sighup_effect):
        solve_with_bar(solver)
    logger.info("Optimization Done.")
