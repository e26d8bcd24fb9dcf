import csv
import math

import pytest

from caffelite.cli import main
from caffelite.errors import FormatError
from caffelite.tools.logs import parse_log
from caffelite.tools.plot import learning_curves

LOG = """\
I1231 23:59:50.000000  7 net.cpp:1] Network initialization done.
I1231 23:59:58.000000  7 solver.cpp:1] Solving Net
I1231 23:59:58.000000  7 solver.cpp:1] Iteration 0, Testing net (#0)
I1231 23:59:59.000000  7 solver.cpp:1]     Test net output #0: accuracy = 0.1
I1231 23:59:59.000000  7 solver.cpp:1]     Test net output #1: loss = 2.5 (* 1 = 2.5 loss)
I0101 00:00:00.000000  7 solver.cpp:1] Iteration 0 (0 iter/s, 2s/10 iters), loss = 2
I0101 00:00:00.500000  7 solver.cpp:1]     Train net output #0: loss = 2 (* 1 = 2 loss)
I0101 00:00:00.500000  7 sgd_solver.cpp:1] Iteration 0, lr = 1e-02
a line that a Python layer printed
I0101 00:00:02.000000  7 solver.cpp:1] Iteration 10 (5 iter/s, 2s/10 iters), loss = 1.5
I0101 00:00:02.000000  7 solver.cpp:1]     Train net output #0: loss = 1 (* 1 = 1 loss)
I0101 00:00:02.000000  7 sgd_solver.cpp:1] Iteration 10, lr = 0.005
"""
SAVED = {
    "clean": LOG,
    "on Windows": "\ufeff" + LOG.replace("\n", " \r\n\r\n"),
    "from a terminal": LOG.replace("\n", "\x1b[0m\n").replace(" = ", "\xa0=\t"),
    "with years": LOG.replace("I1231", "I20261231").replace("I0101", "I20270101"),
    "by a scheduler": "".join(f"job-1 | {line}" for line in LOG.splitlines(keepends=True)),
}


@pytest.fixture
def save(tmp_path):
    def save(text):
        (tmp_path / "run.log").write_bytes(text.encode())
        return tmp_path / "run.log"

    return save


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_rows(save, text):
    train, test = parse_log(save(text))
    assert [list(row.values()) for row in train] == [[0, 2.5, 0.01, 2], [10, 4, 0.01, 1]]
    assert test == [{"NumIters": 0, "Seconds": 1, "LearningRate": 0.01, "accuracy": 0.1, "loss": 2.5}]


def test_vectors_further_test_nets_and_nan_are_kept(save):
    lines = "Iteration 0, Testing net (#1)", "Test net output #0: v = 1", "Test net output #1: v = -nan"
    head = "".join(LOG.splitlines(keepends=True)[:5])
    [row] = parse_log(save(head + "".join(f"I1231 23:59:59.5 7 a:1] {line}\n" for line in lines)))[1]
    assert (row["loss"], row["v (#1)"]) == (2.5, 1) and math.isnan(row["v[1] (#1)"])


def test_a_file_without_progress_is_explained(save):
    with pytest.raises(FormatError, match=r"run\.log has no training progress"):
        parse_log(save("hello"))


def test_names_stay_text_in_tables(save, tmp_path):
    assert main(["parse_log", str(save(LOG.replace("accuracy", "=A1;2"))), str(tmp_path), "--delimiter", ";"]) == 0
    assert list(csv.reader((tmp_path / "run.log.test").read_text().splitlines(), delimiter=";")) == [
        ["NumIters", "Seconds", "LearningRate", "'=A1;2", "loss"],
        ["0.0", "1.0", "0.01", "0.1", "2.5"],
    ]


def test_curves(save):
    panels = learning_curves([save(LOG)]).axes
    assert [{line.get_label(): line.get_xydata().tolist() for line in panel.lines} for panel in panels] == [
        {"test loss": [[0, 2.5]], "train loss": [[0, 2], [10, 1.5]]},
        {"test accuracy": [[0, 0.1]]},
        {"rate": [[0, 0.01], [10, 0.005]]},
    ]


def test_names_stay_text_in_plots(save, tmp_path):
    assert main(["plot", str(save(LOG.replace("accuracy", r"$\nope$"))), str(tmp_path / "a.svg")]) == 0
    assert r"test $\nope$" in (tmp_path / "a.svg").read_text()


def test_a_forgotten_image_name_does_not_overwrite_a_log(save):
    log = save(LOG)
    assert main(["plot", str(log), str(log)]) == 1
    assert log.read_text() == LOG
