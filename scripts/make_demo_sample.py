"""Make data/fashion_mnist_sample.npz: the first images of each class in Fashion-MNIST's training and test sets."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from caffelite.datasets import read_idx
from caffelite.files import replacing

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
PARTS = {"train": ("train", 800), "test": ("t10k", 100)}  # the files' prefix, and images per class


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data set's four *-ubyte.gz files")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "data/fashion_mnist_sample.npz")
    arguments = parser.parse_args()

    arrays: dict[str, Any] = {}
    for part, (prefix, per_class) in PARTS.items():
        images = read_idx(arguments.folder / f"{prefix}-images-idx3-ubyte.gz", axes=3)
        labels = read_idx(arguments.folder / f"{prefix}-labels-idx1-ubyte.gz", axes=1)
        chosen = np.sort([np.flatnonzero(labels == label)[:per_class] for label in range(len(CLASSES))], axis=None)
        arrays[f"{part}_images"] = images[chosen, np.newaxis]
        arrays[f"{part}_labels"] = labels[chosen]
    with replacing(arguments.output) as draft, draft.open("wb") as file:
        np.savez_compressed(file, classes=CLASSES, **arrays)
    print(f"Wrote {arguments.output} ({arguments.output.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()
