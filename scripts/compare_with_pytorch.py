"""Export architectures with both of PyTorch's exporters, import them, and compare with PyTorch. Prints Markdown.

Each figure is the largest difference over the output's largest value. This needs torchvision, timm and onnxscript.
"""

import argparse
from pathlib import Path

import torch
from harness.architectures import MAKERS, build
from harness.tables import heading, row

from caffelite import Net
from caffelite.formats import import_onnx

EXPORTERS = "script", "dynamo"


def difference(model: torch.nn.Module, x: torch.Tensor, exporter: str, stem: Path) -> float:
    paths = [Path(f"{stem}.{exporter}.{suffix}") for suffix in ("onnx", "prototxt", "caffemodel")]
    ports = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model, (x,), paths[0], dynamo=exporter == "dynamo", verbose=False, **ports)
    import_onnx(*paths)
    actual, expected = Net(paths[1], weights=paths[2]).forward(x=x.numpy())["y"], model(x).detach().numpy()
    return float(abs(actual - expected).max() / abs(expected).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models and their nets are left")
    parser.add_argument("--nets", nargs="+", choices=MAKERS, default=list(MAKERS), metavar="NAME")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    heading("Imported nets against PyTorch", "Net", *EXPORTERS)
    for name in options.nets:
        model, x = build(name)
        differences = [difference(model, x, exporter, options.folder / name) for exporter in EXPORTERS]
        row(name, *(f"{value:.1e}" for value in differences))


if __name__ == "__main__":
    main()
