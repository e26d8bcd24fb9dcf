"""Time the layers for optical flow through `caffelite.dnn` and OpenCV 4's `cv2.dnn`, and print a Markdown table.

A time is the best of several passes, each with its `setInput` calls.
"""

import argparse
from collections.abc import Callable
from types import ModuleType

import cv2
import numpy as np
from harness.passes import milliseconds
from harness.tables import heading, row

from caffelite import dnn
from caffelite.cli.flags import positive

_CORRELATION = "correlation_param {{ kernel_size: 1 pad: {0} max_displacement: {0} stride_2: {1} }}"
LAYERS = {
    # The type, its settings, and the shapes of its bottoms.
    "FlowNetC's Correlation": ("Correlation", _CORRELATION.format(20, 2), [(1, 256, 48, 64)] * 2),
    "PWC-Net's Correlation": ("Correlation", _CORRELATION.format(4, 1), [(1, 32, 96, 128)] * 2),
    "FlowWarp of an image": ("FlowWarp", "", [(1, 3, 384, 512), (1, 2, 384, 512)]),
    "FlowWarp of features": ("FlowWarp", "", [(1, 32, 96, 128), (1, 2, 96, 128)]),
    "Resample by 4": ("Resample", "resample_param { type: LINEAR height: 384 width: 512 }", [(1, 2, 96, 128)]),
}


def forward_pass(module: ModuleType, definition: str, inputs: dict[str, np.ndarray]) -> Callable[[], None]:
    net = module.readNetFromCaffe(np.frombuffer(definition.encode(), np.uint8))

    def run() -> None:
        for name, array in inputs.items():
            net.setInput(array, name)
        net.forward()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=positive, default=10, help="default: %(default)s")
    options, random = parser.parse_args(), np.random.default_rng(0)
    heading("Milliseconds a pass", "Layer", "First bottom", "caffelite", "OpenCV")
    for name, (type, settings, shapes) in LAYERS.items():
        inputs = {f"x{n}": random.normal(size=shape).astype(np.float32) for n, shape in enumerate(shapes)}
        names = list(inputs)
        definition = f'input: {names} layer {{ name: "y" type: "{type}" bottom: {names} top: "y" {settings} }}'
        times = [milliseconds(forward_pass(module, definition, inputs), options.passes) for module in (dnn, cv2.dnn)]
        row(name, " x ".join(map(str, shapes[0][1:])), *(f"{ms:.2f}" for ms in times))


if __name__ == "__main__":
    main()
