"""Accuracy by class, over batches that differ in the classes that they hold."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.cli import main
from caffelite.data import writing

IGNORED = 9
LABELS = [0, 0, 0, 0, 1, 1, 2, IGNORED, 0, 1, IGNORED, IGNORED]
GUESSES = [0, 0, 0, 1, 1, 0, 2, 2, 1, 0, 3, 0]
BY_CLASS = pytest.approx([3 / 5, 1 / 3, 1, 0], abs=1e-6)
NET = f"""
layer {{ name: "d" type: "Data" top: "x" top: "label" data_param {{ source: "db" batch_size: 2 }} }}
layer {{ name: "a" type: "Accuracy" bottom: "x" bottom: "label" top: "all" top: "by_class"
         accuracy_param {{ ignore_label: {IGNORED} }} }}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with writing("db", "lmdb") as db:
        for label, guess in zip(LABELS, GUESSES, strict=True):
            db.append(np.eye(4, dtype=np.uint8)[guess].reshape(4, 1, 1), label)
    Path("net").write_text(NET)
    Path("solver").write_text('net: "net" base_lr: 0 lr_policy: "fixed" test_iter: 6 test_interval: 1 solver_mode: CPU')


def logged(pattern, log):
    return list(map(float, re.findall(rf"{pattern} by_class = (\S+)", log)))


@pytest.mark.parametrize("precision", ["f32", "f64"])
def test_in_a_solver(precision):
    scores = caffelite.get_solver("solver", precision=precision).test()
    assert scores["by_class"].tolist() == BY_CLASS
    assert scores["all"] == pytest.approx(np.mean([1, 0.5, 0.5, 1, 0, 0]))  # as in Caffe


def test_in_the_test_command(capsys):
    caffelite.Net("net").save("weights")
    assert main(["test", "-model", "net", "-weights", "weights", "-iterations", "6"]) == 0
    assert logged("]", capsys.readouterr().err) == BY_CLASS


def test_with_several_ranks():
    pytest.importorskip("mpi4py")
    command = [sys.executable, "-m", "caffelite", "train", "-solver", "solver", "-workers", "2"]
    variables = os.environ | {"UCX_TLS": "self,sm", "GLOG_minloglevel": "0"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True, timeout=120)
    assert logged(r"Test net output #\d:", done.stderr) == BY_CLASS
