"""The code cache never serves a process machine code that its own kernels would not compile to."""

import compileall
import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import caffelite
from caffelite import provenance
from caffelite.jit import Launch, current_target

KERNEL = """
from caffelite.jit import Lanes, Vec
from caffelite.kernels.answer import ANSWER

def tell(task, out):
    out.store(Lanes(0, 1), Vec.of(ANSWER))
"""
PROGRAM = """
import numpy as np
from caffelite.jit import Address, Launch, Routine, View, compiler, current_target
from {home} import tell
{after_import}
out = np.zeros(1, np.float32)
routine = Routine([Launch(tell, 1, (View(Address(0, 0), (1,), (1,)),))], lambda _: (0, 0), current_target())
routine.at().run([out.ctypes.data])
print(int(out[0]))
"""
WARM = "compiler.object_code = Launch.assembly = None"


@pytest.fixture
def install(tmp_path):
    """Copies the package, with one more kernel. That stores a number which another module holds."""

    def install(answer):
        package = tmp_path / f"version{answer}" / "caffelite"
        shutil.copytree(Path(caffelite.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
        (package / "kernels" / "tell.py").write_text(KERNEL)
        (package / "kernels" / "answer.py").write_text(f"ANSWER = {answer}.0")
        return package.parent

    return install


@pytest.fixture
def answer_of(tmp_path):
    """Runs that kernel in a new process. All of them share one cache."""

    def answer_of(path, after_import="", home="caffelite.kernels.tell"):
        program = PROGRAM.format(home=home, after_import=after_import)
        variables = os.environ | {"PYTHONPATH": str(path), "CAFFELITE_CACHE": str(tmp_path / "cache")}
        return int(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=variables))

    return answer_of


def as_zip(folder):
    return shutil.make_archive(folder, "zip", folder)


def as_bytecode(folder):
    for part in "jit", "kernels":
        compileall.compile_dir(folder / "caffelite" / part, legacy=True, quiet=1)
        for source in (folder / "caffelite" / part).glob("*.py"):
            source.unlink()
    return folder


@pytest.mark.parametrize("pack", [Path, as_zip, as_bytecode])
def test_versions_keep_apart_and_each_starts_warm(install, answer_of, pack):
    old, new = pack(install(1)), pack(install(2))
    assert [answer_of(old), answer_of(new), answer_of(old, WARM)] == [1, 2, 1]


def test_an_upgrade_between_the_import_and_the_first_pass(install, answer_of):
    folder = install(1)
    upgrade = f"open({str(folder / 'caffelite/kernels/answer.py')!r}, 'w').write('ANSWER = 22.0')"
    assert [answer_of(folder, upgrade), answer_of(folder)] == [1, 22]


def test_bytecode_that_python_prefers_to_a_newer_source(install, answer_of):
    stale = install(1)
    source = stale / "caffelite/kernels/answer.py"
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    source.write_text("ANSWER = 2.0")
    assert [answer_of(stale), answer_of(install(2))] == [1, 2]


def test_a_reloaded_module_vouches_for_nothing(install, answer_of):
    folder = install(1)
    upgrade = f"open({str(folder / 'caffelite/kernels/answer.py')!r}, 'w').write('ANSWER = 22.0')"
    reload = "import importlib, caffelite.kernels.answer as module; importlib.reload(module)"
    assert [answer_of(folder, f"{upgrade}; {reload}"), answer_of(folder)] == [1, 22]


def test_a_kernel_from_elsewhere_goes_by_its_assembly(install, answer_of):
    folder = install(1)
    (folder / "mine.py").write_text(KERNEL)
    first = answer_of(folder, home="mine")
    (folder / "mine.py").write_text(KERNEL.replace("(ANSWER)", "(ANSWER + 1)"))
    assert [first, answer_of(folder, home="mine"), answer_of(folder, "compiler.object_code = None", "mine")] == [
        1,
        2,
        2,
    ]


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("golden/*.prototxt")), ids=lambda path: path.stem)
def test_a_kernels_key_covers_every_module_that_its_trace_runs(path, monkeypatch):
    launches, describe = {}, Launch.__post_init__

    def collect(launch):
        describe(launch)
        launches[launch.signature] = launch

    monkeypatch.setattr(Launch, "__post_init__", collect)
    net = caffelite.Net(path, caffelite.TRAIN)
    net.forward()
    net.backward()
    assert launches
    for launch in launches.values():
        ran, roots = set(), (launch.kernel.__module__, "caffelite.jit")
        sys.setprofile(lambda frame, *_, ran=ran: ran.add(frame.f_globals.get("__name__", "")))
        try:
            launch.assembly("any", current_target())
        finally:
            sys.setprofile(None)
        ours = {name for name in ran if name.startswith("caffelite.")} - {"caffelite.caching"}
        assert ours <= provenance.dependencies(*roots)
        assert provenance.digest(*roots)
