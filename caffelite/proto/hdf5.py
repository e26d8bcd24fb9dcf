"""Caffemodels and solverstates in Caffe's HDF5 form.

A caffemodel holds `/data/<layer>/<number>`, and a layer name with slashes nests its groups. A solverstate holds the
fields of SolverState under their names, with a group of numbered datasets for each repeated one.
"""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from caffelite.encoding import to_bytes, to_text
from caffelite.errors import CaffeError, DefinitionError, FormatError, blaming
from caffelite.extras import require
from caffelite.files import StrPath, replacing
from caffelite.proto.blobs import StoredBlob, StoredLayer, check_shape, decode_blob, encode_blob
from caffelite.proto.caffe_pb2 import NetParameter, SolverState
from caffelite.proto.diagnosis import mistaken

SIGNATURE = b"\x89HDF\r\n\x1a\n"
H5PY_ERRORS = OSError, RuntimeError, KeyError, TypeError, ValueError, OverflowError
_MARKS: dict[type[Message], str] = {NetParameter: "data", SolverState: "history"}
"""The group that tells each kind of file."""

_OWNER = "net", "name", "rank"  # of a layer's state


def read_weights(content: memoryview, origin: str) -> list[StoredLayer]:
    layers: defaultdict[str, dict[int, StoredBlob]] = defaultdict(dict)

    def visit(path: str | bytes, item: Any) -> None:
        if hasattr(item, "shape"):
            name, _, number = to_text(path).rpartition("/")
            layers[name][int(number)] = StoredBlob(_values(item))

    with _reading(content, origin, NetParameter) as file:
        file["data"].visititems(visit)
    return [
        StoredLayer(name, [blobs[n] for n in sorted(blobs)], tuple(sorted(blobs))) for name, blobs in layers.items()
    ]


def write_weights(path: StrPath, layers: Sequence[StoredLayer]) -> None:
    check_names([layer.name for layer in layers])
    with _writing(path) as file:
        file.create_group("data")
        for layer in layers:
            for number, blob in enumerate(layer.blobs):
                file[to_bytes(f"data/{layer.name}/{number}")] = blob.data
                if blob.diff is not None:
                    file[to_bytes(f"diff/{layer.name}/{number}")] = blob.diff


def check_names(names: Sequence[str]) -> None:
    """Raise unless each of these layers can have a group of its own, with no dataset of another in its way."""
    counts = Counter(names)
    for name, count in counts.items():
        parts = name.split("/")
        clashes = any(part.isdecimal() and "/".join(parts[:n]) in counts for n, part in enumerate(parts))
        if count > 1 or clashes or {"", "."} & set(parts):
            cause = f"{count} layers have that name" if count > 1 else "its name is no path for a group"
            raise DefinitionError(f"HDF5 cannot hold layer '{name}': {cause}. Rename it, or use the binary format.")


def read_state(content: bytes, origin: str) -> SolverState:
    with _reading(content, origin, SolverState) as file:
        state = SolverState(iter=file["iter"][()].item(), current_step=file["current_step"][()].item())
        if "minimum_loss" in file:
            state.minimum_loss = file["minimum_loss"][()].item()
            state.iter_last_event = file["iter_last_event"][()].item()
        if "recent_loss" in file:
            state.recent_loss.extend(_values(file["recent_loss"]).tolist())
        if "learned_net" in file:
            state.learned_net = to_text(bytes(file["learned_net"][()]))
        for dataset in _in_order(file["history"]):
            encode_blob(_values(dataset), into=state.history.add(), double=dataset.dtype == np.float64)
        for dataset in _in_order(file.get("layer_state", ())):
            owner = {field: dataset.attrs[field] for field in _OWNER}
            state.layer_state.add(**owner, value=dataset[()].tolist())
    return state


def write_state(path: StrPath, state: SolverState) -> None:
    with _writing(path) as file:
        file["iter"], file["current_step"] = np.array([[state.iter], [state.current_step]], np.int32)
        if state.HasField("minimum_loss"):
            file["minimum_loss"] = np.array([state.minimum_loss], np.float32)
            file["iter_last_event"] = np.array([state.iter_last_event], np.int32)
            file["recent_loss"] = np.array(state.recent_loss, np.float64)
        model = to_bytes(state.learned_net)
        file["learned_net"] = np.array(model, f"S{len(model) + 1}")  # Caffe relies on the closing NUL
        history, layers = file.create_group("history"), file.create_group("layer_state")
        for number, blob in enumerate(state.history):
            history[str(number)] = decode_blob(blob).data
        for number, layer in enumerate(state.layer_state):
            owner = {field: getattr(layer, field) for field in _OWNER}
            layers.create_dataset(str(number), data=np.array(layer.value)).attrs.update(owner)


def _values(dataset: Any) -> NDArray[Any]:
    check_shape(dataset.shape)  # a small file can claim any size
    return np.asarray(dataset[()], "=f8" if dataset.dtype == np.float64 else "=f4")


def _in_order(group: Any) -> list[Any]:
    return [group[str(number)] for number in range(len(group))]


@contextmanager
def _reading(content: bytes | memoryview, origin: str, wanted: type[Message]) -> Iterator[Any]:
    h5py = require("h5py", "hdf5")
    try:
        with h5py.File(io.BytesIO(content), "r") as file:
            kinds = [kind for kind, mark in _MARKS.items() if isinstance(file.get(mark), h5py.Group)]
            if not kinds:
                raise FormatError(f"{origin} is an HDF5 file, but not a Caffe snapshot: it holds {list(file)[:8]}.")
            if wanted not in kinds:
                raise mistaken(origin, kinds[0], wanted)
            with blaming(origin):
                yield file
    except CaffeError:
        raise
    except H5PY_ERRORS as error:
        raise FormatError(f"{origin} is a truncated or corrupt HDF5 file ({len(content)} bytes): {error}") from error


@contextmanager
def _writing(path: StrPath) -> Iterator[Any]:
    h5py = require("h5py", "hdf5")
    with replacing(path) as draft, draft.open("wb+") as stream, h5py.File(stream, "w") as file:
        yield file
