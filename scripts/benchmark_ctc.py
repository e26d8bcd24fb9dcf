"""Time CtcLoss, forward and backward, beside PyTorch's log_softmax and ctc_loss, and print a Markdown table.

A time is the best of several passes. An error is the gradient's largest difference from PyTorch's in float64.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from harness.passes import milliseconds
from harness.tables import heading, row

import caffelite
from caffelite.cli.flags import positive
from caffelite.jit.target import thread_count

BATCHES = {
    # Steps, items, classes and the labels of an item.
    "Captchas": (80, 512, 11, 5),
    "Latin words": (26, 256, 37, 10),
    "Chinese lines": (35, 64, 5990, 10),
    "Speech": (1000, 32, 29, 200),
}


def in_caffelite(logits: np.ndarray, labels: np.ndarray) -> Callable[[], np.ndarray]:
    spec = caffelite.NetSpec()
    spec.logits = caffelite.layers.Input(shape={"dim": list(logits.shape)})
    spec.labels = caffelite.layers.Input(shape={"dim": list(labels.shape)})
    spec.loss = caffelite.layers.CtcLoss(spec.logits, spec.labels)
    definition = spec.to_proto()
    definition.force_backward = True
    net = caffelite.Net(definition, caffelite.TRAIN)
    net.forward(logits=logits, labels=labels)

    def run() -> np.ndarray:
        net.forward()
        return net.backward()["logits"]

    return run


def in_pytorch(logits: np.ndarray, labels: np.ndarray) -> Callable[[], np.ndarray]:
    torch.set_num_threads(thread_count())
    x, targets = torch.tensor(logits, requires_grad=True), torch.tensor(labels)
    steps, lengths = (torch.full([len(labels)], size) for size in (len(logits), labels.shape[1]))

    def run() -> np.ndarray:
        loss = torch.nn.functional.ctc_loss(x.log_softmax(2), targets, steps, lengths, reduction="sum")
        return torch.autograd.grad(loss, x)[0].numpy()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=positive, default=10, help="default: %(default)s")
    options, random = parser.parse_args(), np.random.default_rng(0)
    columns = "Batch", "Steps, items, classes, labels", "caffelite", "PyTorch", "Our error", "PyTorch's error"
    heading("Milliseconds a pass", *columns)
    for name, sizes in BATCHES.items():
        steps, items, classes, length = sizes
        logits = random.normal(size=(steps, items, classes)).astype(np.float32)
        labels = random.integers(1, classes, (items, length))
        exact = in_pytorch(logits.astype(np.float64), labels)()
        runs = in_caffelite(logits, labels), in_pytorch(logits, labels)
        errors = [f"{np.abs(run() - exact).max():.0e}" for run in runs]
        times = [f"{milliseconds(run, options.passes):.1f}" for run in runs]
        row(name, ", ".join(map(str, sizes)), *times, *errors)


if __name__ == "__main__":
    main()
