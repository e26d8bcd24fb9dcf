"""Masks on a sheet, with a colour for each class."""

from collections.abc import Mapping

import numpy as np

from caffelite.data.datum import Pixels
from caffelite.data.decoders.masks import Mask
from caffelite.data.lists import ListedPair, read_pair_list
from caffelite.data.pairs import read_pair
from caffelite.errors import blaming
from caffelite.files import StrPath
from caffelite.tools.drawing import VOID, tint
from caffelite.tools.sheets import LARGE, Tile, save_sheet, thumbnail
from caffelite.tools.sources import prefix_of
from caffelite.tools.work import in_parallel


def mask_tile(mask: Mask, names: Mapping[int, str], image: Pixels | None = None) -> Tile:
    """A mask over its image, or over black, above its classes other than the background and the void."""
    picture = thumbnail(np.zeros(mask.shape, np.uint8) if image is None else image, LARGE)
    tint(picture, mask[0])
    labels = [label for label in map(int, np.unique(mask)) if label not in (0, VOID)]
    return Tile(picture, ", ".join(f"{label} {names.get(label, '')}".strip() for label in labels))


def pair_sheet(listing: StrPath, output: StrPath, count: int = 60, root: StrPath = "") -> None:
    """Draw `count` images from all over a list of images with masks, whose names start from `root`."""
    pairs, prefix = read_pair_list(listing), prefix_of(root)

    def tile(pair: ListedPair) -> Tile:
        with blaming(f"{listing}, line {pair.line}"):
            image, mask = read_pair(prefix, pair)
        picture, classes = mask_tile(mask, {}, image)
        return Tile(picture, f"line {pair.line}: {classes}")

    chosen = np.random.default_rng(0).choice(len(pairs), min(count, len(pairs)), replace=False)
    save_sheet(list(in_parallel(tile, [pairs[index] for index in sorted(chosen)])), output)
