"""Make data/fashion_mnist_sample.npz: the first images of each class in Fashion-MNIST's training and test sets."""

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.files import replacing

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
PARTS = {"train": ("train", 800), "test": ("t10k", 100)}  # the files' prefix, and images per class


def read_idx(path: Path) -> NDArray[np.uint8]:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the data set's four *-ubyte.gz files")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "data/fashion_mnist_sample.npz")
    arguments = parser.parse_args()

    arrays: dict[str, Any] = {}
    for part, (prefix, per_class) in PARTS.items():
        images = read_idx(arguments.folder / f"{prefix}-images-idx3-ubyte.gz")
        labels = read_idx(arguments.folder / f"{prefix}-labels-idx1-ubyte.gz")
        chosen = np.sort([np.flatnonzero(labels == label)[:per_class] for label in range(len(CLASSES))], axis=None)
        arrays[f"{part}_images"] = images[chosen, np.newaxis]
        arrays[f"{part}_labels"] = labels[chosen]
    with replacing(arguments.output) as draft, draft.open("wb") as file:
        np.savez_compressed(file, classes=CLASSES, **arrays)
    print(f"Wrote {arguments.output} ({arguments.output.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()
