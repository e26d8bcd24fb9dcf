"""Databases from a net's blobs."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from caffelite.data import writing
from caffelite.errors import ShapeError
from caffelite.files import StrPath, together
from caffelite.tools.output import check_distinct
from caffelite.tools.work import tracked

if TYPE_CHECKING:
    from caffelite.net import Net


def extract_features(
    net: "Net", databases: Mapping[str, StrPath], batches: int, backend: str = "lmdb"
) -> dict[Path, int]:
    """Run `batches` passes, store each item of the named blobs in that blob's database, and count the records."""
    check_distinct(list(databases.values()))
    for name, blob in net._named(databases).items():
        if not 1 <= len(shape := blob.shape) <= 4:
            raise ShapeError(f"Blob {name!r} has shape {shape}, but a Datum takes items of a blob with 1 to 4 axes")
    with together(), ExitStack() as drafts:
        writers = {name: drafts.enter_context(writing(path, backend)) for name, path in databases.items()}
        for _ in tracked(range(batches), batches, "batches"):
            values = net.forward(blobs=list(databases))
            for name, writer in writers.items():
                for item in values[name]:
                    writer.append(item.reshape((*item.shape, 1, 1, 1)[:3]))
    return {Path(path): writers[name].count for name, path in databases.items()}
