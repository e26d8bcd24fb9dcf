"""The sizes of listed images, from which SSD's layers bring detections back to pixels."""

import os
from pathlib import PurePath

from caffelite.data import read_image
from caffelite.data.lists import numbered_lines, parse_number, split_pair
from caffelite.errors import DataError, blaming
from caffelite.files import StrPath, write_bytes
from caffelite.tools.sources import on_disk, prefix_of
from caffelite.tools.work import in_parallel, tracked

NamedSize = tuple[str, int, int]  # name, height, width


def get_image_size(
    root: StrPath, listing: StrPath, output: StrPath | None = None, name_id_file: StrPath | None = None
) -> list[NamedSize]:
    """The name, height and width of each image in a list file. They are also saved, if there is an `output`.

    A name is the file's stem, or the id that a line `stem id` of `name_id_file` gives it.
    """
    prefix, lines = prefix_of(root), list(numbered_lines(listing))
    ids = _read_ids(name_id_file) if name_id_file else None
    if not lines:
        raise DataError(f"{listing} lists no images")

    def measure(numbered: tuple[int, str]) -> NamedSize:
        number, line = numbered
        file = (split_pair(line) or [line])[0]
        stem = PurePath(file).stem
        with blaming(f"{listing}, line {number}"):
            if ids is not None and stem not in ids:
                raise DataError(f"{name_id_file} has no id for {stem!r}")
            _, height, width = read_image(on_disk(prefix + file), color=False).shape
        return stem if ids is None else str(ids[stem]), height, width

    sizes = list(tracked(in_parallel(measure, lines), len(lines)))
    if output is not None:
        write_bytes(output, os.fsencode("".join(f"{name} {height} {width}\n" for name, height, width in sizes)))
    return sizes


def _read_ids(path: StrPath) -> dict[str, int]:
    ids: dict[str, int] = {}
    for number, line in numbered_lines(path):
        with blaming(f"{path}, line {number}"):
            if len(words := line.rsplit(maxsplit=1)) != 2:
                raise DataError(f"a line has an image's name and its id, not {line!r}")
            if words[0] in ids:
                raise DataError(f"{words[0]!r} is there twice")
            ids[words[0]] = int(parse_number(words[1], integer=True))
    return ids
