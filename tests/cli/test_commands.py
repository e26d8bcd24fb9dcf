"""The commands, run as users run them, mostly on the files that the demo leaves."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.cli import COMMANDS, demo, main, parser_of

MODEL, WEIGHTS = "-model lenet_train_test.prototxt", "-weights lenet_iter_750.caffemodel"


def command(line):
    return [sys.executable, "-m", "caffelite", *line.split()]


@pytest.fixture(scope="module")
def finished_demo(tmp_path_factory):
    """Its folder, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    output = subprocess.check_output(command("demo"), cwd=folder, text=True)
    return folder / "caffelite-demo", output


@pytest.fixture
def run(finished_demo, tmp_path, monkeypatch, capsys):
    """Runs a command line in a copy of the demo's folder. Gives the exit status and all that was printed."""
    monkeypatch.chdir(shutil.copytree(finished_demo[0], tmp_path / "copy"))

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return run


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


def accuracy(log):
    return float(re.search(r"] accuracy = (\S+)", log)[1])


def test_the_demo_learns_and_its_next_steps_agree_with_it(finished_demo, run):
    reported = float(re.search(r"Test accuracy: ([\d.]+)%", finished_demo[1])[1])
    assert reported > 85
    status, log = run(re.search(r"caffelite (test .*)", finished_demo[1])[1])
    assert (status, accuracy(log)) == (0, pytest.approx(reported / 100))
    assert "] Batch 9, accuracy = " in log
    assert re.search(r"] Loss: (\S+)\n.*\n.*] loss = \1 \(\* 1 = \1 loss\)", log)


def test_the_demos_deploy_net_classifies(run):
    net = caffelite.Net("lenet_deploy.prototxt", "lenet_iter_750.caffemodel", caffelite.TEST)
    net.blobs["data"].reshape(100, 1, 28, 28)
    with np.load(demo.RESOURCES / "fashion_mnist_sample.npz") as sample:
        guesses = net.forward(data=sample["test_images"][:100] / 256)["prob"].argmax(axis=1)
        assert np.mean(guesses == sample["test_labels"][:100]) > 0.75


def test_a_second_demo_overwrites_nothing(run):
    edit("lenet_solver.prototxt", "750", "my own")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert run("demo . --backend=LevelDB")[0] == 0
    assert before == {path: path.read_bytes() for path in before}
    assert Path("run-2/train_leveldb/CURRENT").exists()
    assert Path("run-2/lenet_iter_750.caffemodel").exists()


@pytest.mark.parametrize(
    ("flags", "start"),
    [("", "Iteration 0 ("), (WEIGHTS, "Finetuning from"), ("-snapshot lenet_iter_750.solverstate", "Iteration 750 (")],
)
def test_train(run, flags, start):
    last = 752 if "snapshot" in flags else 2
    edit("lenet_solver.prototxt", "max_iter: 750", f"max_iter: {last}")
    status, log = run(f"train -solver lenet_solver.prototxt {flags}")
    assert (status, log.count("Optimization Done.")) == (0, 2)
    assert start in log
    assert Path(f"lenet_iter_{last}.solverstate").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_shows_a_progress_bar(run):
    edit("lenet_solver.prototxt", "max_iter: 750", "max_iter: 3")
    on_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    train, environment = command("train -solver lenet_solver.prototxt"), os.environ | {"TERM": "xterm"}
    shown = subprocess.check_output(on_terminal + train, stdin=subprocess.DEVNULL, env=environment, text=True)
    assert re.search(r"Training.*3/3.*loss \d\.\d+  lr 0.*\d:\d\d:\d\d", shown)


def test_a_layer_without_weights_stops_test_but_only_warns_train(run):
    edit("lenet_train_test.prototxt", 'name: "ip2"', 'name: "head"')
    edit("lenet_solver.prototxt", "max_iter: 750", "max_iter: 1")
    status, log = run(f"test {MODEL} {WEIGHTS}")
    assert status == 1
    assert re.search(r"caffelite: error: .*no weights for 'head'.*-nostrict", log)
    for line in f"test {MODEL} -nostrict", f"test {MODEL} --strict=false", "train -solver lenet_solver.prototxt":
        status, log = run(f"{line} {WEIGHTS}")
        assert (status, len(re.findall(r"(?m)^caffelite: warning: .*no weights for 'head'", log))) == (0, 1)


@pytest.mark.parametrize("weights", [WEIGHTS, ""])
def test_a_layer_without_weights_stops_export(run, weights):
    pytest.importorskip("onnx")
    edit("lenet_deploy.prototxt", 'name: "ip2"', 'name: "head"')
    line = f"export -model lenet_deploy.prototxt {weights} -nocheck -nodynamic out.onnx"
    status, log = run(line)
    assert (status, Path("out.onnx").exists()) == (1, False)
    assert re.search(r"caffelite: error: .*(no weights for 'head'|No -weights).*-nostrict", log)
    assert (run(f"{line} -nostrict")[0], Path("out.onnx").exists()) == (0, True)


def test_the_gpu_flag_and_solver_mode_warn_once(run):
    edit("lenet_solver.prototxt", "max_iter: 750", "max_iter: 1")
    edit("lenet_solver.prototxt", "CPU", "GPU")
    status, log = run("train -solver lenet_solver.prototxt -gpu all")
    assert (status, log.count("running on the CPU")) == (0, 1)


def test_time_gives_caffes_lines_and_the_steps(run):
    status, log = run(f"time {MODEL} -iterations 2")
    times = {(layer, way): float(ms) for layer, way, ms in re.findall(r"] +(\w+)\t(\w+): (\S+) ms\.", log)}
    assert (status, len(times)) == (0, 2 * 9)
    assert min(times["train", "forward"], times["conv2", "forward"], times["conv2", "backward"]) > 0
    assert times["relu1", "forward"] == 0
    for line in "Average Forward pass: ", "Average Backward pass: ", "Average Forward-Backward: ", "ip1, relu1":
        assert line in log


@pytest.mark.parametrize(
    "line",
    [
        "test {0} {1} -iterations 1",
        "test -{0} -{1} --iterations 1",
        "test {0} {1} --iterations=1 -gpu=",
        "-iterations=1 {0} test {1}",
        "-stage time test {0} {1} -iterations 1",
        "--strict test {0} {1} -iterations 1",
    ],
)
def test_flags_are_spelt_and_placed_as_gflags_allows(run, line):
    status, log = run(line.format(MODEL, WEIGHTS))
    assert (status, log.count("Batch ")) == (0, 2)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(run, name):
    status, text = run(f"{name} --help")
    assert status == 0
    examples = re.findall(rf"caffelite {name}\b(.*)", re.search(r"(?s)\nexamples?:\n(.*?)\n\n", text)[1])
    assert examples
    for example in examples:
        parser_of(name).parse(shlex.split(example, comments=True))
    assert f"\n  {name} " in run("")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "required: -solver"),
        ("train -solver gone.prototxt", "Could not open file gone.prototxt"),
        ("train -solver lenet_train_test.prototxt", "looks like a net"),
        ("train -solver lenet_solver.prototxt -snapshot a -weights b", "not both"),
        ("train -solver lenet_solver.prototxt -snapshot lenet_iter_750.caffemodel", "pass it to -weights"),
        ("train -solver lenet_solver.prototxt -weights lenet_iter_750.solverstate", "pass it to -snapshot"),
        (f"test {MODEL} {WEIGHTS} -iterations 0", "at least 1, not '0'"),
        (f"test {MODEL} -weights=", "names no file"),
        (f"time {MODEL} -phase later", "invalid choice"),
        ("demo labels.txt", "labels.txt"),
    ],
)
def test_a_mistake_gets_a_message_and_a_failing_status(run, line, message):
    status, log = run(line)
    assert status
    assert message in log


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [("plyvel", "db copy test_lmdb new", "leveldb"), ("h5py", "train -solver lenet_solver.prototxt", "hdf5")],
)
def test_a_library_without_wheels_costs_only_its_feature(run, monkeypatch, module, line, extra):
    for name in module, f"{module}_next":
        monkeypatch.setitem(sys.modules, name, None)
    edit("lenet_solver.prototxt", "max_iter: 750", "max_iter: 1 snapshot_format: HDF5")
    assert run(f"test {MODEL} {WEIGHTS} -iterations 1")[0] == 0
    status, log = run(line)
    assert status == 1
    assert re.search(rf"This needs {module}.*caffelite\[{extra}]", log)


def test_a_name_that_the_output_cannot_encode_is_escaped(run):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert rb"\u56fe.png" in subprocess.check_output(command("db sheet test_lmdb 图.png"), env=environment)


def test_other_peoples_weights_and_leveldb_score_as_in_bvlc(corpus, tmp_path):
    folder = shutil.copytree(corpus / "zhenglilei+yaleB_recognition", tmp_path / "copy")
    line = command(f"test {MODEL} -weights lenet_iter_50000.caffemodel")
    log = subprocess.check_output(line, cwd=folder, stderr=subprocess.STDOUT, text=True)
    assert accuracy(log) == 0.9822  # what BVLC Caffe 1.0 prints
