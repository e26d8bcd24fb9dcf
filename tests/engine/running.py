"""Running a function of tensors on arrays."""

import numpy as np

from caffelite.engine import Blob, Pass, Traced, Workspace, gradients
from caffelite.engine.cpu import Planning
from caffelite.kernels.costs import Caches
from caffelite.kernels.machine import Machine
from caffelite.testing import Tolerance, assert_close

CACHES = Caches(l1=12 * 1024)
"""Fixed, so that the same algorithms are tested on every machine."""


def as_pass(function, arrays, *, learned=(), channels_last=False, preferred=(), caches=CACHES, threads=None):
    inputs, outputs = [Blob() for _ in arrays], []
    for blob, array in zip(inputs, arrays, strict=True):
        blob.adopt(np.array(array, np.float32))
        blob.channels_last = channels_last

    def trace(graph):
        results = function(*(graph.read(blob, learned=n in learned) for n, blob in enumerate(inputs)))
        results = results if isinstance(results, list | tuple) else [results]
        outputs[:] = [Blob() for _ in results]
        for blob, tensor in zip(outputs, results, strict=True):
            graph.write(blob, tensor)

    machine = Machine.here()._replace(caches=caches, threads=threads or Machine.here().threads)
    return Pass([Traced("test", "", trace)], Workspace(planning=Planning(machine, preferred))), outputs


def evaluate(function, *arrays, **options):
    run, outputs = as_pass(function, arrays, **options)
    run()
    return outputs[0].data if len(outputs) == 1 else [blob.data for blob in outputs]


def with_gradients(function):
    """From f(*xs) to g(dy, *xs) = [y, *dxs]."""

    def both(dy, *xs):
        y = function(*xs)
        return [y, *gradients([y], [dy], xs)]

    return both


def steps(function, *arrays, **options):
    """The algorithm of each step of the function's plan."""
    return [step.algorithm for step in as_pass(function, arrays, **options)[0].profile(1)]


def assert_near(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected value."""
    __tracebackhide__ = True
    assert_close(actual, expected, Tolerance(of_peak=tolerance))
