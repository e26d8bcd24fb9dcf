"""Snapshots: a caffemodel, and a solverstate with all else that training needs to go on. BVLC Caffe reads both."""

import os
from collections import defaultdict
from pathlib import Path

from caffelite.engine import Shape
from caffelite.errors import FileError, WeightsError, blaming
from caffelite.files import StrPath, as_path, describe, together
from caffelite.log import logger
from caffelite.net import weights
from caffelite.proto import decode_blob, hdf5, read_state, read_weights, write_binary
from caffelite.proto.caffe_pb2 import LayerState, SolverParameter, SolverState
from caffelite.solvers.plateau import Plateau
from caffelite.solvers.state import TrainingState


def check_writable(solver: TrainingState) -> None:
    """Fail now, rather than after the training that the snapshot was to keep."""
    if solver.ranks.rank:
        return
    check_folder(solver.param)
    if solver.param.snapshot_format == SolverParameter.HDF5:
        hdf5.check_names([layer.name for layer in solver.net.wiring.layers if layer.blobs])


def check_folder(param: SolverParameter) -> None:
    """The part of `check_writable` that needs no net."""
    folder = as_path(f"{param.snapshot_prefix}_iter").parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        cause = "is not writable" if folder.is_dir() else "does not exist"
        raise FileError(f'Cannot write to snapshot_prefix "{param.snapshot_prefix}": folder {describe(folder)} {cause}')


def layer_states(solver: TrainingState) -> list[LayerState]:
    return [
        LayerState(net=number, name=layer.name, value=values, rank=solver.ranks.rank or None)
        for number, net in enumerate([solver.net, *solver.test_nets])
        for layer in net.wiring.layers
        if (values := layer.save_state())
    ]


def save(solver: TrainingState, other_ranks: list[LayerState]) -> str:
    """Write both files if this is the first rank, and return the caffemodel's path."""
    param = solver.param
    as_hdf5 = param.snapshot_format == SolverParameter.HDF5
    kind, suffix = ("HDF5", ".h5") if as_hdf5 else ("binary proto", "")
    model, path = (
        f"{param.snapshot_prefix}_iter_{solver.iter}.{part}{suffix}" for part in ("caffemodel", "solverstate")
    )
    if solver.ranks.rank:
        return model
    state = SolverState(iter=solver.iter, learned_net=model, current_step=solver.current_step)
    if param.lr_policy == "plateau":
        solver.plateau.to_proto(into=state)
    for blob in solver.history:
        blob.to_proto(into=state.history.add())
    state.layer_state.extend(layer_states(solver) + other_ranks)

    with together():  # or new weights might come to lie beside an earlier run's state
        logger.info(f"Snapshotting to {kind} file {model}")
        if as_hdf5:
            solver.net.save_hdf5(model, param.snapshot_diff)
        else:
            write_binary(model, solver.net.to_proto(param.snapshot_diff))
        logger.info(f"Snapshotting solver state to {kind} file {path}")
        (hdf5.write_state if as_hdf5 else write_binary)(path, state)
    return model


def restore(solver: TrainingState, path: StrPath) -> None:
    """Only the first rank reads the files."""
    state = solver.ranks.from_first(lambda: read_state(path))
    with blaming(os.fsdecode(path)):
        history = [decode_blob(proto) for proto in state.history]
        model = _locate(as_path(state.learned_net), beside=as_path(path)) if state.learned_net else None
        if model and len(history) > len(solver.history):  # its weights may have blobs that the net is yet to gain
            weights.conform(solver.net.wiring, solver.ranks.from_first(lambda: _shapes_with(model, solver)))
        if len(history) != len(solver.history):
            raise WeightsError(
                f"it holds {len(history)} history blobs, but this net and solver type need {len(solver.history)}"
            )
        for number, (stored, blob) in enumerate(zip(history, solver.history, strict=True)):
            if not stored.fits(blob.shape):
                raise WeightsError(f"history blob {number} has shape {stored.data.shape}, but must be {blob.shape}")
        if model and not solver.ranks.rank:
            solver.net.copy_from(model)
        solver.broadcast_weights()
        for stored, blob in zip(history, solver.history, strict=True):
            blob.assign(stored.data.reshape(blob.shape))
        solver.iter, solver.current_step = state.iter, state.current_step
        solver.plateau = Plateau.from_proto(state)
        _restore_layers(solver, state)


def _shapes_with(model: Path, solver: TrainingState) -> list[list[Shape]]:
    return weights.shapes_after(solver.net.wiring.layers, [(os.fspath(model), read_weights(model))])


def _locate(model: Path, beside: Path) -> Path:
    """A solverstate holds its caffemodel's path as it was written, but the two are often moved together."""
    moved = beside.with_name(model.name)
    return moved if moved.exists() and not model.exists() else model


def _restore_layers(solver: TrainingState, state: SolverState) -> None:
    """A layer without a saved state, as in all of BVLC's files, goes to where training would have taken it."""
    saved = defaultdict(list)
    rank = solver.ranks.rank if any(entry.rank == solver.ranks.rank for entry in state.layer_state) else 0
    for entry in state.layer_state:
        if entry.rank == rank:
            saved[entry.net, entry.name].append(entry.value)
    for number, net in enumerate([solver.net, *solver.test_nets]):
        for layer in net.wiring.layers:
            if layer.save_state() and saved[number, layer.name]:
                layer.load_state(saved[number, layer.name].pop(0))
            elif net is solver.net:
                layer.skip(state.iter * solver.param.iter_size)
