"""Running a project of Caffe's time as it is. `caffelite run` and a notebook's first cell call `install`."""

import os
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from caffelite.compat.hooks import AfterImport
from caffelite.compat.libraries import restore_numpy, restore_opencv, restore_yaml

_STARTUP = Path(__file__).with_name("startup")
_ALIAS = Path(__file__).parents[2] / "caffe.py"


def install() -> None:
    """Make `import caffe` give caffelite whatever is on `sys.path`, and give libraries back what old scripts use.

    It holds for this process and for the Pythons that it starts. No library is imported before the program imports it.
    """
    os.environ.update(environment())
    hook_imports()


def environment() -> dict[str, str]:
    """The variables under which a new Python calls `hook_imports`, and a shell finds this Python's commands first."""
    return {
        "PYTHONPATH": _search_path("PYTHONPATH", str(_STARTUP)),
        "PATH": _search_path("PATH", sysconfig.get_path("scripts")),
    }


def hook_imports() -> None:
    """The part of `install` that concerns this process."""
    if any(isinstance(finder, _CaffeFinder) for finder in sys.meta_path):
        return
    _forget_other_caffe()
    actions = {"caffe": _finish_caffe, "cv2": restore_opencv, "numpy": restore_numpy, "yaml": restore_yaml}
    sys.meta_path[:0] = AfterImport(actions), _CaffeFinder()


def _search_path(variable: str, first: str) -> str:
    others = os.environ[variable].split(os.pathsep) if os.environ.get(variable) else []
    return os.pathsep.join([first, *(folder for folder in others if folder != first)])


class _CaffeFinder:
    """Finds caffelite's `caffe.py` before Python looks along `sys.path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, _ALIAS) if name == "caffe" else None


def _forget_other_caffe() -> None:
    """A notebook may have imported a folder named `caffe` already, or a part of one."""
    if getattr(sys.modules.get("caffe"), "CaffeError", None) is None:
        for name in [name for name in sys.modules if name.partition(".")[0] == "caffe"]:
            del sys.modules[name]


def _finish_caffe(caffe: ModuleType) -> None:
    _adopt_checkout(caffe)
    # Scripts set GLOG_minloglevel just before `import caffe`, by when the mending of cv2 may have read it.
    if log := sys.modules.get("caffelite.log"):
        log.reread_level()


def _adopt_checkout(caffe: ModuleType) -> None:
    """Let the modules that a fork adds to its `caffe` package be imported. Those that caffelite has come first."""
    checkout = PathFinder.find_spec("caffe")
    if checkout and checkout.origin:
        caffe.__path__ = list(checkout.submodule_search_locations or ())
