"""Fields that hold one value in BVLC Caffe, and so in `caffe_pb2`, but a list in some fork. Text is respelled."""

import re
from collections.abc import Iterator

from caffelite.proto.syntax import Field, read_fields, replaced, walk

_POOLING_LISTS = {"kernel_size": "kernel_shape", "stride": "stride_shape", "pad": "pad_shape"}
_NUMBERS = re.compile(r"\d+|\[\s*\d+(\s*,\s*\d+)*\s*\]")


def respell_lists(text: str) -> str:
    """A prototxt with ECO's pooling sizes and TSN's `device_id` under the names of our lists. Its lines stay put."""
    root = read_fields(text)
    edits = list(_joined(text, root, "device_id", "rank_device_id: {}", fewest=2))
    for block in (field for field in walk(root) if field.name == "pooling_param"):
        for name, shape in _POOLING_LISTS.items():
            edits += _joined(text, block, name, shape + " {{ dim: {} }}", fewest=3)  # twice is more likely a slip
    return replaced(text, edits)


def _joined(text: str, block: Field, name: str, template: str, fewest: int) -> Iterator[tuple[int, int, str]]:
    """The edits that put a field's values into one list, if it is a list already or comes at least `fewest` times."""
    entries = [field for field in block.fields if field.name == name]
    values = [entry.value or "" for entry in entries]
    if not all(map(_NUMBERS.fullmatch, values)) or (len(values) < fewest and "[" not in "".join(values)):
        return
    numbers = ", ".join(re.findall(r"\d+", " ".join(values)))
    for entry in entries:
        written = template.format(f"[{numbers}]") if entry is entries[0] else ""
        yield entry.start, entry.end, written + "\n" * text.count("\n", entry.start, entry.end)
