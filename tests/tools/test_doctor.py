"""`caffelite doctor`, and `summary` and `draw` on nets with unknown layers."""

import json
import os
from pathlib import Path

import pytest

from caffelite.cli import main
from caffelite.doctor import Topic, examine
from caffelite.draw import draw_net
from caffelite.errors import CaffeWarning
from caffelite.proto.caffe_pb2 import NetParameter

INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 3 dim: 8 dim: 8 } } }\n'
CONV = (
    'layer { name: "c" type: "Convolution" bottom: "x" top: "c" convolution_param { num_output: 2 kernel_size: 3 } }\n'
)
ODD = 'layer { name: "o" type: "MaskPooling" bottom: "c" top: "o" mask_pooling_param { a: 1 } }\n'
AFTER = 'layer { name: "r" type: "ReLU" bottom: "o" top: "r" }\n'
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
WEIGHTS = NetParameter(layer=[{"name": "c", "blobs": [{"data": range(99)}]}]).SerializeToString()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def found(files, path="p"):
    """The findings in a project of these files, each as one line."""
    for name, content in files.items():
        Path("p", name).parent.mkdir(parents=True, exist_ok=True)
        Path("p", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [f"{finding.topic.name} {finding.place} {finding.what}" for finding in examine(path)[0]]


def assert_lists(lines, *starts):
    assert len(lines) == len(starts), lines
    for start in starts:
        assert any(line.startswith(start) for line in lines), (start, lines)


def test_a_sound_project_has_no_problem(capsys):
    files = {
        "m/net.prototxt": INPUT + CONV.replace("3 }", '3 weight_filler { type: "bilinear" } }'),
        "m/w.caffemodel": WEIGHTS,
        "a.py": "print('print x')  # print y",
        "t.pt": b"\0",
    }
    solver = 'net: "m/net.prototxt" base_lr: 1 lr_policy: "fixed" weights: "m/w.caffemodel"'
    assert found(files | {"m/solver.prototxt": solver, "setup.cfg": "[metadata]"}) == []
    assert main(["doctor", "p"]) == 0
    assert capsys.readouterr().out == "Read 1 binary file, 1 net, 1 script, 1 solver.\nFound no problem.\n"


def test_all_of_a_nets_troubles_are_listed_at_once():
    rest = """layer { name: "d" type: "Data" top: "d" data_param { source: "db" } transform_param { fix_crop: true } }
        layer { name: "t" type: "Convolutoin" bottom: "c" top: "t" }
        layer { name: "p" type: "Pooling" bottom: "c" top: "p" pooling_param { pool: MEDIAN kernel_size: $K } }
        layer { name: "e" type: "Eltwise" bottom: "c" bottom: "x" top: "e" }
        layer { name: "b" type: "Scale" bottom: "lost" top: "b" scale_param { filler { type: "file" } } }
        layer { name: "y" type: "Python" bottom: "c" top: "y" python_param { module: "rpn.gone" layer: "A" } }"""
    assert_lists(
        found({"n.prototxt": INPUT + CONV + ODD + rest, "src/mask_pooling_layer.cpp": ""}),
        "TYPES n.prototxt:3 MaskPooling, from MNC (daijifeng001/MNC). Its source is src/mask_pooling_layer.cpp",
        "MISSING n.prototxt:4 The data db is not there",
        "FIELDS n.prototxt:4 unknown field 'fix_crop' in TransformationParameter. It comes from a fork of Caffe: TSN",
        "TYPES n.prototxt:5 Convolutoin. Did you mean 'Convolution'?",
        "FIELDS n.prototxt:6 pool: MEDIAN is not a value",
        "TEMPLATES n.prototxt:6 $K is a placeholder",
        "MISTAKES n.prototxt:7 ",
        "MISTAKES n.prototxt:8 Unknown bottom blob 'lost'",
        "FIELDS n.prototxt:8 Unknown filler name: file. It belongs to daerduoCarey",
        "MISSING n.prototxt:9 The Python layers' module rpn.gone is not there",
    )


def test_only_the_phases_that_a_net_is_written_for_are_checked():
    deploy = CONV.replace('top: "c"', 'top: "c" include { phase: TEST }') + AFTER.replace('"o"', '"c"')
    train = AFTER.replace('top: "r"', 'top: "r" include { phase: TRAIN }')
    lines = found({"deploy.prototxt": INPUT + deploy, "train.prototxt": INPUT + train})
    assert_lists(lines, "MISTAKES train.prototxt:2 In TRAIN: Unknown bottom blob 'o'")


def test_a_lone_solver_leads_to_its_nets():
    solver = 'train_net: "m/net.txt"\ntest_net: "m/test.txt"\nweights: "w.caffemodel"\nlarc: true'
    files = {"m/s.prototxt": solver, "m/net.txt": 'layers { name: "a" type: VIDEO_DATA }', "w.caffemodel": LFS}
    lines = found(files, "p/m/s.prototxt")
    assert_lists(
        lines,
        "TYPES p/m/net.txt:1 VIDEO_DATA, from C3D",
        "MISSING p/m/s.prototxt:2 The net m/test.txt",
        "MISSING p/w.caffemodel A Git LFS pointer",
        "FIELDS p/m/s.prototxt:4 unknown field 'larc'",
        "MISTAKES p/m/s.prototxt ",
    )


def test_a_file_is_examined_once_however_it_is_named():
    solver = 'net: "../m/n.prototxt" base_lr: 1 lr_policy: "fixed"'
    assert len(found({"m/n.prototxt": INPUT + CONV + ODD, "s/s.prototxt": solver})) == 1


def test_nothing_is_run_or_imported():
    script = """open("ran", "w")\nclass Mine(Layer, type="Mine"): pass\nclass A: pass"""
    net = """layer { name: "m" type: "Mine" bottom: "x" top: "m" mine_param { a: 1 } }
        layer { name: "y" type: "Python" bottom: "x" top: "y" python_param { module: "mine" layer: "A" } }
        layer { name: "h" type: "HDF5Output" bottom: "x" bottom: "x" hdf5_output_param { file_name: "ran" } }"""
    assert_lists(
        found({"lib/mine.py": script, "n.prototxt": INPUT + net}),
        "NOTES n.prototxt:2 Mine is defined in lib/mine.py",
        "NOTES n.prototxt:3 Python layers come from the folder lib/",
    )
    assert os.listdir() == ["p"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("source", "what"),
    [
        ("if a: print 'x'", "print without"),
        ("print >>f, 1", "print without"),
        ("exec code", "exec without"),
        ("try: f()\nexcept (A, B), e: pass", "`except Error, name`"),
        ("raise E, 'x'", "`raise Error, text`"),
        ("a = `b`", "Backticks"),
        ("a <> b", "<>"),
        ("a = 0755", "An octal"),
        ("a = 10L", "A number such as 10L"),
        ("f = lambda (a, b): a", "A tuple"),
        ("if a:\n        b\n\tc", "Tabs and spaces"),
        ("for i in xrange(3): pass", "xrange, which"),
        ("import cPickle", "cPickle, which"),
    ],
)
def test_python_2(source, what):
    line = 3 + source.count("\n")
    assert_lists(found({"a.py": f'"""print x\n`y`"""\n{source}\n'}), f"PYTHON2 a.py:{line} {what}")


def test_python_that_serves_both_versions_is_left_alone():
    assert found({"a.py": "from six.moves import xrange\nxrange(1e-05)", "b.py": "xrange = range\nxrange(2)"}) == []


def test_notebooks_of_both_formats():
    cells = [{"cell_type": "markdown", "source": "print x"}, {"cell_type": "code", "source": ["%pylab\n", "print x"]}]
    old = {"worksheets": [{"cells": [{"cell_type": "code", "input": ["!ls `a`\n", "print x"]}]}]}
    assert_lists(
        found({"a.ipynb": json.dumps({"cells": cells}), "b.ipynb": json.dumps(old), "c.ipynb": "[]"}),
        "PYTHON2 a.ipynb[cell 2]:2 print",
        "PYTHON2 b.ipynb[cell 1]:2 print",
        "UNUSABLE c.ipynb It is not a notebook",
    )


def test_shell_scripts():
    script = "# caffe -model old.prototxt\n./build/tools/caffe train --solver=s.prototxt -weights $DIR/w.caffemodel\n"
    assert_lists(found({"a.sh": script}), "NOTES a.sh:2 A shell script calls", "MISSING a.sh:2 The solver s.prototxt")


def test_binary_files():
    assert_lists(
        found({"a.caffemodel": WEIGHTS[:-9], "b.binaryproto": WEIGHTS, "c.caffemodel": "", "d.npy": LFS}),
        "UNUSABLE a.caffemodel It is truncated",
        "UNUSABLE b.binaryproto It is a caffemodel",
        "UNUSABLE c.caffemodel It is empty",
        "MISSING d.npy A Git LFS pointer",
    )


@pytest.mark.skipif(os.name != "posix", reason="it needs links, pipes and sparse files")
def test_loops_pipes_and_huge_files():
    found({"huge.prototxt": "", "huge.caffemodel": WEIGHTS})
    for name in "huge.prototxt", "huge.caffemodel":
        os.truncate(f"p/{name}", 8 << 30)
    Path("p/loop").symlink_to(".")
    Path("p/self.prototxt").symlink_to("self.prototxt")
    os.mkfifo("p/pipe.prototxt")
    assert_lists(
        found({}),
        "NOTES huge.prototxt It is larger",
        "UNUSABLE huge.caffemodel It is truncated or corrupt",
        "MISSING self.prototxt A link",
    )


def test_the_report_groups_repeats_and_keeps_text_as_text(capsys):
    found({f"{n}.prototxt": 'layer { type: "[red]\\033[2J" }\n' * 2 for n in range(5)})
    assert main(["doctor", "p"]) == 1
    out, err = capsys.readouterr()
    assert out.count("[red]\\x1b[2J") == 1
    assert "0.prototxt:1 and 1 more there\n" in out
    assert "and in 2 more file(s)\n" in out
    assert "1 problem(s) in 5 file(s)" in err
    main(["doctor", "-all", "p"])
    assert "4.prototxt:2\n" in capsys.readouterr().out
    assert {finding.topic for finding in examine("p")[0]} == {Topic.TYPES}
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "absent"])


def test_summary_goes_as_far_as_it_can(capsys):
    in_place = 'layer { name: "u" type: "Odd" bottom: "x" top: "x" }\n'
    Path("n.prototxt").write_text(INPUT + in_place + CONV + ODD + AFTER)
    assert main(["summary", "n.prototxt"]) == 0
    out, err = capsys.readouterr()
    rows = [line.split()[:4] for line in out.splitlines()]
    assert all(
        row in rows for row in [["c", "Convolution", "1x2x6x6", "56"], ["o", "MaskPooling", "?"], ["r", "ReLU", "?"]]
    )
    assert "MaskPooling. It belongs to MNC" in err


def test_draw_shows_unknown_layers():
    pytest.importorskip("pydot")
    with pytest.warns(CaffeWarning, match="left out unknown fields or values: mask_pooling_param"):
        assert b"MaskPooling" in draw_net(INPUT + CONV + ODD, ext="raw")
    assert b"VIDEO_DATA" in draw_net('layers { name: "a" type: VIDEO_DATA top: "a" }', ext="raw")


def test_a_cfg_that_only_robodnn_reads_is_no_mistake():
    net = "[net]\nwidth=4\nheight=4\nchannels=1\n"
    lines = found({"robo.cfg": net + "[batchnorm]\n", "bad.cfg": net + "[nothing]\n"})
    assert_lists(lines, "NOTES robo.cfg:5", "MISTAKES bad.cfg:5")


def test_an_arrays_tostring_is_noted():
    assert_lists(found({"a.py": "ET.tostring(tree)\nimage.tostring()\n"}), "NOTES a.py:2 An array's tostring()")
