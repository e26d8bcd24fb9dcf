"""What earlier releases stored opens whole. scripts/record_release.py had each of them write a folder of its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite.cli import main
from caffelite.data import Dataset
from caffelite.testing import WHOLE_NET, assert_close

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/seen.npz"))
SUFFIXES = {"binary": "", "hdf5": ".h5"}


@pytest.fixture(params=RELEASES)
def seen(request, tmp_path, monkeypatch):
    """What the release had in memory. The test runs in a copy of its folder, since opening a LevelDB rewrites it."""
    monkeypatch.chdir(shutil.copytree(HERE, tmp_path / "released") / request.param)
    with np.load("seen.npz") as file:
        return dict(file)


@pytest.fixture(params=SUFFIXES)
def kind(request):
    return request.param


def snapshot(kind, part):
    return f"{kind}_iter_5.{part}{SUFFIXES[kind]}"


def under(prefix, seen):
    return {key.removeprefix(prefix): values for key, values in seen.items() if key.startswith(prefix)}


def state_of(solver):
    lists = {"history": solver.history, **solver.net.params}
    return {f"{name}/{n}": blob.data for name, blobs in lists.items() for n, blob in enumerate(blobs)}


def test_a_database_has_every_record(seen, backend):
    images, labels = zip(*Dataset(backend), strict=True)
    assert_array_equal(images, seen["images"])
    assert_array_equal(labels, seen["labels"])
    assert main(["db", "check", backend]) == 0


def test_a_snapshot_has_every_value(seen, kind):
    solver = caffelite.get_solver(f"../{kind}.prototxt")
    solver.restore(snapshot(kind, "solverstate"))
    found, expected = state_of(solver), under(f"{kind}/snapshot/", seen)
    assert (solver.iter, list(found)) == (5, list(expected))
    for key, values in expected.items():
        assert_array_equal(found[key], values, key, strict=True)


def test_a_resumed_run_goes_on_as_it_did(seen, kind):
    solver = caffelite.get_solver(f"../{kind}.prototxt")
    solver.solve(snapshot(kind, "solverstate"))
    found = state_of(solver) | {"scores": solver.test_nets[0].forward(["fc"])["fc"]}
    expected = under(f"{kind}/end/", seen)
    for state in found, expected:  # they may be sums or averages: what counts is the quotient
        total = state.pop("scaled_bn/2")
        state |= {key: state[key] / total for key in ("scaled_bn/0", "scaled_bn/1")}
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert_close(found[key], values, WHOLE_NET, key)


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_weights_and_their_scales_give_the_same_outputs(seen, kind, precision):
    weights = snapshot(kind, "caffemodel")
    net = caffelite.Net("../net.prototxt", caffelite.TEST, weights=weights, precision=precision, strict=True)
    assert_close(net.forward(["fc"])["fc"], seen[f"{kind}/{precision}"], WHOLE_NET)
