"""Weights, means and snapshots, of which only the outline is read, and the files that stand in for others."""

import os
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np
from google.protobuf.message import Message

from caffelite.doctor.findings import Finding, Place, Topic
from caffelite.doctor.project import Project
from caffelite.files import reading
from caffelite.proto import hdf5, wire
from caffelite.proto.caffe_pb2 import BlobProto, NetParameter, SolverState
from caffelite.proto.diagnosis import decoding, is_text, kind_of

_KINDS: dict[str, type[Message]] = {".caffemodel": NetParameter, ".solverstate": SolverState, ".binaryproto": BlobProto}
_LFS = b"version https://git-lfs"
_LARGEST_POINTER = 1024  # bytes
_MOST_FIELDS = 100_000


def is_named_as_one(file: Path) -> bool:
    return file.suffix.lower() in _KINDS


def is_binary(file: Path) -> bool:
    with reading(file, is_xml=True) as stream:
        return not is_text(stream.peek())


def stand_in(file: Path, project: Project) -> Finding | None:
    """A finding if this is a link to nothing, or a Git LFS pointer."""
    if not os.path.exists(file):  # noqa: PTH110 (never raises)
        topic = Topic.MISSING if is_named_as_one(file) or file.suffix == ".prototxt" else Topic.NOTES
        advice = "Get what it points to. `git submodule update --init` or `git annex get` may bring it."
        return Finding(topic, "A link that leads nowhere.", advice, Place(project.name_of(file)))
    if not len(_LFS) < file.stat().st_size < _LARGEST_POINTER or not os.access(file, os.R_OK):
        return None
    if not project.read(file).startswith(_LFS):
        return None
    what, advice = "A Git LFS pointer in the place of the file.", "Run `git lfs pull` in its repository."
    return Finding(Topic.MISSING, what, advice, Place(project.name_of(file)))


def check(file: Path, project: Project) -> list[Finding]:
    """Raise if the file is of another kind than its name says, or is cut short."""
    with reading(file) as stream:
        content = np.memmap(stream, mode="r").data if stream.peek() else memoryview(b"")
    project.counts["binary file"] += 1
    if content[: len(hdf5.SIGNATURE)] != hdf5.SIGNATURE:
        with decoding(content, _KINDS.get(file.suffix.lower()) or kind_of(content) or NetParameter, str(file)):
            deque(islice(wire.fields(content), _MOST_FIELDS), maxlen=0)
    return []
