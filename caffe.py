"""`import caffe` gives caffelite, and `caffe.x` is the very module `caffelite.x`.

A real `caffe` package in the same folder wins, because Python prefers a package to a module.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import caffelite
from caffelite._version import CAFFE_VERSION

__version__ = CAFFE_VERSION
__path__: list[str] = []


class _Aliases:
    """Finds and loads the submodules."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("caffe.") and importlib.util.find_spec(_real(name)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Have Python make a placeholder. Given the real module, it would overwrite that module's spec."""

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = importlib.import_module(_real(placeholder.__name__))


def _real(name: str) -> str:
    return f"caffelite{name.removeprefix('caffe')}"


def __getattr__(name: str) -> Any:
    return getattr(caffelite, name)


def __dir__() -> list[str]:
    return dir(caffelite)


sys.meta_path.insert(0, _Aliases())  # first, or Python would load a second copy of caffe.proto.caffe_pb2
