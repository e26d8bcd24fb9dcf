"""gflags' syntax and glog's flags."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from caffelite.cli import main, parser_of

NET = """layer { name: "x" type: "DummyData" top: "x" dummy_data_param { shape { dim: 1 dim: 2 } } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc" loss_weight: 1 inner_product_param { num_output: 1 } }"""
SOLVER = 'net: "net" base_lr: 0.1 lr_policy: "fixed" max_iter: 1 display: 1 solver_mode: CPU snapshot_prefix: "out"'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net").write_text(NET)
    Path("solver").write_text(SOLVER)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, capsys.readouterr().err

    return run


def saved(severity):
    return "".join(path.read_text() for path in Path("logs").glob(f"caffe.*.log.{severity}.*"))


@pytest.mark.parametrize(
    ("flags", "shown", "written"),
    [
        ("-log_dir logs", True, True),
        ("--log-dir=logs --alsologtostderr -v 2 -logbufsecs=0 -colorlogtostderr", True, True),
        ("-log_dir logs -logtostderr", True, False),
        ("-log_dir logs -noalsologtostderr", False, True),
        ("-log_dir logs -alsologtostderr=0 -stderrthreshold=0", True, True),
        ("-log_dir logs -minloglevel 1", False, False),
    ],
)
def test_where_the_log_goes(run, flags, shown, written):
    status, log = run(f"{flags} train -solver solver")
    assert (status, "Optimization Done." in log, "Optimization Done." in saved("INFO")) == (0, shown, written)


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_the_variable_writes_the_same_lines_and_links_the_newest_file(run, monkeypatch):
    monkeypatch.setenv("GLOG_log_dir", "logs")
    monkeypatch.setenv("GLOG_logtostderr", "0")
    log = run("train -solver solver")[1]
    assert Path("logs/caffe.INFO").read_text().split("\n", 3)[3] == log
    assert run("parse_log logs/caffe.INFO .")[0] == 0


@pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")
def test_the_lines_prefix_a_second_link_and_the_files_mode(run):
    run("train -solver solver -log_dir logs -nolog_prefix -log_link . -logfile_mode 384")
    assert Path("caffe.INFO").read_text().endswith("\nOptimization Done.\n")
    assert Path("caffe.INFO").stat().st_mode & 0o777 == 384


def test_a_script_can_send_its_log_to_files_only(run):
    script = "import caffe; caffe.init_log(0, False); caffe.log('a line')"
    variables = os.environ | {"GLOG_log_dir": "logs"}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, stderr=subprocess.STDOUT) == b""
    assert saved("INFO").endswith("] a line\n")


def test_warnings_and_the_last_error_are_in_the_files(run):
    assert run("train -solver nothing -iterations 5 -log_dir logs")[0] == 1
    assert all("nothing" in saved(severity) for severity in ("INFO", "WARNING", "ERROR"))
    assert ("-iterations" in saved("WARNING"), "-iterations" in saved("ERROR")) == (True, False)


def test_a_log_file_that_cannot_be_written_does_not_stop_training(run):
    status, log = run("train -solver solver -log_dir net -noalsologtostderr")
    assert (status, log.count("cannot be written"), "Optimization Done." in log) == (0, 1, True)


def test_caffes_commands_take_each_others_flags(run):
    status, log = run("train -solver solver -iterations 5 -model= -snapshot= -weights= -gpu=-1")
    assert (status, log.count("has no effect"), "-iterations has no effect" in log) == (0, 1, True)
    assert run("test -model net -weights out_iter_1.caffemodel -phase TEST -iterations 1")[0] == 0
    assert run("time -model net -phase= -iterations 1 -sigint_effect none")[0] == 0


def test_flags_come_from_files_and_variables(run, monkeypatch):
    Path("outer").write_bytes(b"\xef\xbb\xbf# comment\r\n\r\n  --stage=a b\r\n--flagfile=inner\r\n")
    Path("inner").write_text("-iterations=3\n-level=1")
    monkeypatch.setenv("FLAGS_model", "net")
    line = "-flagfile outer -level -2 -fromenv=model -tryfromenv=weights -undefok=new,old -new=1 -noold"
    flags = parser_of("time").parse(line.split())
    assert (flags.stage, flags.iterations, flags.level, flags.model) == (["a b"], 3, -2, Path("net"))


def test_two_dashes_end_the_flags():
    flags = parser_of("convert_imageset").parse(["root", "-gray", "--", "-list", "-db"])
    assert (flags.root, flags.gray, flags.listing, flags.database) == ("root", True, "-list", "-db")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-logdir logs", "did you mean -log_dir?"),
        ("-log_dir", "-log_dir needs a value"),
        ("-minloglevel=x", "invalid int value"),
        ("-fromenv=snapshot", "FLAGS_snapshot"),
        ("-flagfile=loop", "loop includes itself"),
        ("-flagfile=solver", "solver:1: expected -flag=value"),
        ("-flagfile=nothing", "nothing"),
    ],
)
def test_bad_flags_are_named(run, flags, message):
    Path("loop").write_text("-flagfile=loop")
    status, log = run(f"train -solver solver {flags}")
    assert status != 0
    assert message in log
