"""`caffelite run`, `compat.install` and the tools' own names, on projects laid out as old ones are."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from caffelite.cli import TOOLS, main

posix = pytest.mark.skipif(os.name != "posix", reason="needs a shell")
RUN = "-m", "caffelite", "run"
UNBUILT_FIRST = "import sys; sys.path.insert(0, 'python')\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Holds a Caffe checkout that was never built."""
    monkeypatch.chdir(tmp_path)
    write("python/caffe/__init__.py", "from ._caffe import Net")
    write("python/caffe/io.py", "raise ImportError")
    write("python/caffe/of_the_fork.py", "from .io import Transformer")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def python(*arguments, **variables):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | variables)
    return done.returncode, done.stdout, done.stderr


def output(script, *before, **variables):
    write("script.py", script)
    status, printed, errors = python(*before, "script.py", **variables)
    assert status == 0, errors
    return printed.strip()


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('no')", "1 / 0", "print 'Python 2'"])
def test_a_script_sees_and_gives_what_it_does_under_python(ending):
    write("tools/demo.py", f"import sys\nprint(__name__, __file__, sys.argv, sys.path)\n{ending}")
    arguments = "tools/demo.py", "--help", "-version", "--", "", "-log_dir", "train"
    assert python(*RUN, *arguments) == python(*arguments)


def test_a_missing_script_is_pythons_error():
    assert python(*RUN, "nothing.py") == python("nothing.py")


@pytest.mark.parametrize("install", ["", "import caffelite; caffelite.compat.install()\n"])
def test_caffe_is_caffelite_in_the_script_and_its_workers(install):
    script = """
import multiprocessing
def homes():
    import caffe._caffe, caffe.of_the_fork
    from caffe.proto import caffe_pb2
    modules = caffe._caffe.Net.__module__, caffe_pb2.__spec__.name, caffe.of_the_fork.Transformer.__module__
    return {name.partition(".")[0] for name in modules}
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(homes(), pool.apply(homes))"""
    assert output(install + UNBUILT_FIRST + script, *([] if install else RUN)) == "{'caffelite'} {'caffelite'}"


def test_install_replaces_what_a_notebook_has_imported_and_may_be_repeated():
    write("python/caffe/__init__.py", "")
    script = """
import numpy as np, caffe, caffelite
caffelite.compat.install()
finders = len(sys.meta_path)
caffelite.compat.install()
assert len(sys.meta_path) == finders
import caffe
print(caffe.Net is caffelite.Net, np.float is float)"""
    assert output(UNBUILT_FIRST + script) == "True True"


def test_nothing_is_imported_before_the_script_can_set_its_variables():
    assert output("import sys; print({'numpy', 'cv2', 'yaml', 'caffelite.log'} & set(sys.modules))", *RUN) == "set()"


def test_numpy_has_its_old_names():
    script = r"""
import numpy as np
pixels = np.fromstring(b"\1\2", dtype=np.uint8)
pixels += 1
print(pixels.astype(np.float), np.fromstring("4 5", np.int, sep=" "), np.product([2, 3]), np.asscalar(np.ones(1)))
print(np.loadtxt(["a b,c\n", "d\n"], str, delimiter="\n"), np.in1d([[1, 2]], [2]), np.asfarray([1]), np.NaN)"""
    assert output(script, *RUN).splitlines() == ["[2. 3.] [4 5] 6 1.0", "['a b,c' 'd'] [False  True] [1.] nan"]


def test_opencv_and_yaml_are_mended_once_imported():
    write("cv2.py", "from unittest.mock import Mock\ndef __getattr__(name): return Mock()\ndnn = Mock()\n"
          "del dnn.readNetFromCaffe")  # fmt: skip
    script = """
import importlib.util
assert importlib.util.find_spec("cv2")
import cv2, yaml
from caffelite import dnn
print(cv2.dnn.readNetFromCaffe is dnn.readNetFromCaffe, yaml.load("1"), repr(yaml.load("1", yaml.BaseLoader)))
import os
os.environ["GLOG_minloglevel"] = "2"
import caffe
assert caffe.log.logger.level == 40"""
    assert output(script, *RUN) == "True 1 '1'"


def test_the_users_own_sitecustomize_still_runs():
    write("site/sitecustomize.py", "print('own')")
    path = os.pathsep.join([str(Path("site").absolute()), *sys.path])
    assert output("import sitecustomize; print(sitecustomize.__file__)", *RUN, PYTHONPATH=path).endswith(
        str(Path("site/sitecustomize.py").absolute())
    )


@posix
def test_a_shell_script_passes_it_on():
    write("demo.py", UNBUILT_FIRST + "import caffe; print(caffe.__version__, sys.argv[1:])")
    write("demo.sh", f'#!/usr/bin/env sh\nyes | head -1\n"{sys.executable}" demo.py "$@"\nexit 4')
    assert python(*RUN, "demo.sh", "a b") == (4, "y\n1.0.0 ['a b']\n", "")


@posix
@pytest.mark.parametrize(
    ("name", "text", "message"), [("a.sh", "#!/no/shell", "Could not start /no/shell"), ("a.ipynb", "{}", "jupyter")]
)
def test_what_cannot_be_run_is_named(name, text, message):
    write(name, text)
    status, _, errors = python(*RUN, name)
    assert (status, message in errors) == (1, True)


@posix
def test_link_tools_lays_commands_that_run_and_overwrites_nothing(capsys):
    write("build/tools/convert_imageset", "mine")
    Path("build/tools/extract_features").symlink_to("gone")
    assert (main(["link_tools"]), main(["link_tools"])) == (0, 0)
    said = capsys.readouterr().out
    assert (said.count("Kept"), f"Laid {2 * len(TOOLS) - 2} " in said, "Laid 0 " in said) == (4, True, True)
    assert Path("build/tools/convert_imageset").read_text() == "mine"
    assert not Path("build/tools/gone").exists()
    assert "IDX" in subprocess.check_output(["build/examples/mnist/convert_mnist_data.bin", "--help"], text=True)
    assert subprocess.run(["build/tools/caffe", "train", "-solver", "no such file"]).returncode == 1


@pytest.mark.parametrize(
    ("line", "command"), [("convert_imageset.bin -help", "convert_imageset"), ("caffe.bin time -help", "time")]
)
def test_a_tool_answers_to_its_name(line, command):
    script = f"import sys; from caffelite.cli import tool; sys.argv = 'bin/{line}'.split(); tool()"
    assert output(script).startswith(f"usage: caffelite {command} ")


def test_each_tool_is_installed_under_both_names():
    scripts = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts.keys() == {"caffelite", *TOOLS, *(f"{tool}.bin" for tool in TOOLS)}
