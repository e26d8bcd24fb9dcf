"""Time the GPU back end beside eager PyTorch and torch.compile, in f32 without TF32, and print Markdown tables.

Inference goes from a NumPy array to a NumPy array. In training, caffelite reads an LMDB and PyTorch has its data on the
device. The rivals use channels last and cuDNN's tuning, and must agree with caffelite on the output or the first loss.
They all take turns in one process, and a time is the best of the rounds' medians.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from math import isclose
from pathlib import Path

import numpy as np
import torch
from benchmark import TOLERANCES
from benchmark_training import laid_out, random_task
from harness import weights
from harness.models import relative_error
from harness.processes import exit_with
from harness.pytorch import Trainer, Translation
from harness.tables import OURS, cells, heading, row, speedup
from harness.worker import median_ms

import caffelite
from caffelite import CaffeError, device
from caffelite.cli.flags import positive
from caffelite.tools.device_query import describe_gpu

Runs = dict[str, Callable[[], object]]


def inference(prototxt: Path, gpu: str, rivals: list[str]) -> Runs:
    net = caffelite.Net(prototxt, caffelite.TEST)
    for name in net.inputs:
        net.blobs[name].reshape(1, *net.blobs[name].shape[1:])
    weights.randomize(net)
    inputs = weights.random_inputs(net)
    runs: Runs = {OURS: partial(net.forward, **inputs)}
    blobs = {name: [torch.from_numpy(blob.peek()) for blob in blobs] for name, blobs in net.params.items()}
    try:
        model = Translation(list(net.wiring.definition.param.layer), blobs).eval()
    except NotImplementedError as error:
        print(f"{prototxt.stem}: {error}", file=sys.stderr)
        return runs
    model.to(gpu, memory_format=torch.channels_last)
    images, expected = torch.from_numpy(inputs[net.inputs[0]]), net.forward(**inputs)[net.outputs[-1]]

    @torch.inference_mode()
    def run(model: Callable) -> np.ndarray:
        return model(images.to(gpu, memory_format=torch.channels_last)).cpu().numpy()

    for name in rivals:
        rival = partial(run, model if name == "PyTorch" else torch.compile(model))
        if (error := relative_error(rival().ravel(), expected.ravel())) > TOLERANCES["f32"]:
            print(f"{prototxt.stem}: {name} differs by {error:.1e} of the largest value", file=sys.stderr)
        else:
            runs[name] = rival
    return runs


def training(param: object, gpu: str, rivals: list[str]) -> Runs:
    solvers = {OURS: caffelite.get_solver(param)} | {name: Trainer(param, name != "PyTorch", gpu) for name in rivals}
    for solver in solvers.values():
        solver.step(1)
    losses = {name: solver.loss for name, solver in solvers.items()}
    if not all(isclose(loss, losses[OURS], rel_tol=1e-3) for loss in losses.values()):
        raise CaffeError(f"the first losses differ: {losses}")
    return {name: partial(solver.step, 1) for name, solver in solvers.items()}


def report(net: str, runs: Runs, options: argparse.Namespace) -> None:
    def finish(name: str) -> None:
        runs[name]()
        device.synchronize()

    rounds = [{name: median_ms(finish, name, options.seconds) for name in runs} for _ in range(options.rounds)]
    figures = {name: {"ms": min(times[name] for times in rounds)} for name in runs}
    row(net, *cells(figures, [OURS, *options.rivals], "ms"), f"{ratio:.2f}x" if (ratio := speedup(figures)) else "-")
    torch.compiler.reset()  # all nets are one function to it, which it compiles only so many times


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, rivals = parser.add_argument, ["PyTorch", "torch.compile"]
    add("nets", nargs="*", type=Path, metavar="PROTOTXT", help="deploy nets, for inference at batch 1")
    add("--train", nargs="*", default=["lenet", "resnet20"], help="as in benchmark_training (default: %(default)s)")
    add("--batch", type=positive, default=128, help="for training a prototxt (default: %(default)s)")
    add("--rivals", nargs="*", choices=rivals, default=rivals)
    add("--rounds", type=positive, default=3, help="turns of each (default: %(default)s)")
    add("--seconds", type=float, default=1, help="the length of a turn (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    caffelite.init_log(1)
    caffelite.set_mode_gpu()
    if not (gpu := device.current_gpu()):
        raise CaffeError("There is no GPU to time.")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    setting = f"{describe_gpu(0)['Name']}, PyTorch {torch.__version__}"
    columns = "Net", OURS, *options.rivals, "Fastest rival / ours"
    heading(f"Milliseconds a pass at batch 1 ({setting})", *columns)
    for prototxt in options.nets:
        report(prototxt.stem, inference(prototxt, gpu, options.rivals), options)
    heading(f"Milliseconds a step of SGD ({setting})", *columns)
    for net in options.train:
        param, data = random_task(net, options.batch)
        with laid_out(param, data):
            report(Path(net).stem, training(param, gpu, options.rivals), options)


if __name__ == "__main__":
    exit_with(main)
