"""Make a data set for detectors and segmenters, laid out as Pascal VOC: Fashion-MNIST items pasted on clutter.

Training pictures show only the sample's training items, and test pictures only its test items. In the masks, 0 is the
background and the classes follow in alphabetical order, as in the folder's labels.txt.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from caffelite.tools.drawing import class_colour

SAMPLE = Path(__file__).parents[1] / "data/fashion_mnist_sample.npz"
NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]  # by label
CLASSES = ["background", *sorted(NAMES)]
PALETTE = [0, 0, 0, *(part for label in range(1, len(CLASSES)) for part in class_colour(label))]

SIDE = 96  # of a picture
ITEM_SIDES = 24, 56
MOST_ITEMS = 4
MOST_HIDDEN = 0.15  # the share of a box that another may cover
INK = 16  # an item's pixels are those that are brighter


class Item(NamedTuple):
    name: str
    corners: NDArray[Any]
    """Left, top, right and bottom, in pixels."""


def background(rng: np.random.Generator) -> Image.Image:
    """Clouds of colour under lines, ellipses and rectangles, with grain."""
    cells = rng.integers(2, 9)
    clouds = Image.fromarray(rng.integers(20, 200, (cells, cells, 3), np.uint8))
    picture = clouds.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for _ in range(rng.integers(3, 9)):
        corner, colour = rng.integers(-10, SIDE, 2), tuple(rng.integers(256, size=3))
        draw = (pen.line, pen.ellipse, pen.rectangle)[rng.integers(3)]
        draw([*corner, *(corner + rng.integers(4, 40, 2))], fill=colour)
    return Image.fromarray(np.clip(picture + rng.normal(0, 6, (SIDE, SIDE, 3)), 0, 255).astype(np.uint8))


def hide_each_other(first: NDArray[Any], second: NDArray[Any]) -> bool:
    shared = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0).prod()
    return any(shared > MOST_HIDDEN * (box[2:] - box[:2]).prod() for box in (first, second))


def scene(
    rng: np.random.Generator, images: NDArray[Any], labels: NDArray[Any]
) -> tuple[Image.Image, Image.Image, list[Item]]:
    """A picture, its mask and its items, each of a random size, place and tint."""
    picture, mask, items = background(rng), Image.new("P", (SIDE, SIDE)), list[Item]()
    mask.putpalette(PALETTE)
    for index in rng.integers(len(images), size=MOST_ITEMS):
        side = int(rng.integers(*ITEM_SIDES, endpoint=True))
        gray = np.asarray(Image.fromarray(images[index, 0]).resize((side, side), Image.Resampling.BICUBIC))
        shape = Image.fromarray(gray > INK)
        left, top = map(int, rng.integers(SIDE - side, size=2, endpoint=True))
        item = Item(NAMES[labels[index]], np.array(shape.getbbox()) + np.tile([left, top], 2))
        if not any(hide_each_other(item.corners, other.corners) for other in items):
            tinted = gray[..., np.newaxis] * rng.uniform(0.6, 1, 3)
            picture.paste(Image.fromarray(tinted.astype(np.uint8)), (left, top), shape)
            mask.paste(CLASSES.index(item.name), (left, top), shape)
            items.append(item)
    return picture, mask, items


def annotation(filename: str, items: list[Item]) -> ElementTree.ElementTree:
    def add(parent: ElementTree.Element, **children: object) -> None:
        for tag, value in children.items():
            ElementTree.SubElement(parent, tag).text = str(value)

    root = ElementTree.Element("annotation")
    add(root, filename=filename)
    add(ElementTree.SubElement(root, "size"), width=SIDE, height=SIDE, depth=3)
    for name, (left, top, right, bottom) in items:
        entry = ElementTree.SubElement(root, "object")
        add(entry, name=name, difficult=0)
        add(ElementTree.SubElement(entry, "bndbox"), xmin=left, ymin=top, xmax=right, ymax=bottom)
    ElementTree.indent(root)
    return ElementTree.ElementTree(root)


def write_scenes(folder: Path, train: int, test: int, seed: int = 0) -> None:
    for name in "JPEGImages", "Annotations", "SegmentationClass", "ImageSets/Main", "ImageSets/Segmentation":
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "labels.txt").write_text("".join(f"{name}\n" for name in CLASSES))
    for stream, (part, count) in enumerate({"train": train, "test": test}.items()):
        with np.load(SAMPLE) as sample:
            images, labels = sample[f"{part}_images"], sample[f"{part}_labels"]
        rng, stems = np.random.default_rng([seed, stream]), [f"{part}_{number:05}" for number in range(count)]
        for stem in stems:
            picture, mask, items = scene(rng, images, labels)
            picture.save(folder / f"JPEGImages/{stem}.jpg", quality=92)
            mask.save(folder / f"SegmentationClass/{stem}.png")
            annotation(f"{stem}.jpg", items).write(folder / f"Annotations/{stem}.xml")
        pairs = (f"JPEGImages/{stem}.jpg SegmentationClass/{stem}.png\n" for stem in stems)
        (folder / f"{part}_pairs.txt").write_text("".join(pairs))
        for task in "Main", "Segmentation":
            (folder / f"ImageSets/{task}/{part}.txt").write_text("".join(f"{stem}\n" for stem in stems))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=8000, help="pictures to train on")
    parser.add_argument("--test", type=int, default=500, help="pictures to test on")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_scenes(arguments.folder, arguments.train, arguments.test, arguments.seed)
    print(f"Wrote {arguments.train} training and {arguments.test} test pictures to {arguments.folder}")


if __name__ == "__main__":
    main()
