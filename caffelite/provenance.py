"""Which code the modules that make kernels really run. Compiled kernels are cached by it.

Their files cannot tell. There may be none, as in a zip, a stale .pyc may stand in for one, and an upgrade may replace
them while a process runs. So each module's bytecode is recorded as Python imports it.
"""

import marshal
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import source_hash
from operator import attrgetter
from types import CodeType, ModuleType
from typing import Any

_PACKAGES = "caffelite.ir", "caffelite.jit", "caffelite.kernels", "caffelite.layers.detection"
"""Those that define the tracer or a kernel, or what these build on."""
_ESSENTIALS = attrgetter(
    "co_code", "co_exceptiontable", "co_flags", "co_argcount", "co_posonlyargcount", "co_kwonlyargcount",
    "co_name", "co_names", "co_varnames", "co_freevars", "co_cellvars",
)  # fmt: skip

_executed: dict[str, CodeType | None] = {}
"""Each module's code. It is None after a reload, which leaves functions of both versions in use."""


def start_recording() -> None:
    """To be called before any of the packages is imported."""
    sys.meta_path.insert(0, _Finder())


@cache
def digest(*modules: str) -> str | None:
    """A hash of the code of these modules' `dependencies`, or None unless all of it was recorded."""
    names = sorted(dependencies(*modules))
    if not all(map(_executed.get, names)):
        return None
    return source_hash(b"".join([sys.version.encode(), *map(_hash, names)])).hex()


def dependencies(*modules: str) -> set[str]:
    """These modules, and those of the packages that they import, directly or not."""
    found, pending = set[str](), set(modules)
    while pending:
        found |= pending
        pending = {imported for name in pending for imported in _imports(name)} - found
    return found


@cache
def _imports(name: str) -> set[str]:
    """The bytecode of `from a.b import c` has the names `a.b` and `c`. The second may be a module too."""
    names = code.co_names if (code := _executed.get(name)) else ()
    origins = [origin for origin in names if origin.startswith(_PACKAGES)]
    members = [f"{origin}.{member}" for origin in origins if origin in _PACKAGES for member in names]
    return sys.modules.keys() & (origins + members)


@cache
def _hash(name: str) -> bytes:
    code = marshal.dumps(_behaviour(_executed[name]), 2)  # later formats differ with the objects' reference counts
    return source_hash(code)


def _behaviour(constant: object) -> Any:
    """All that decides how a piece of code acts. Its path and its line numbers do not."""
    if type(constant) is CodeType:
        return [*_ESSENTIALS(constant), *map(_behaviour, constant.co_consts)]
    return [repr(constant)] if type(constant) is slice else constant  # marshal's second format has no slices


class _Finder:
    """Finds the packages' modules wherever the other finders do, and gives them a loader that records."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PACKAGES):
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and hasattr(spec.loader, "get_code"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Another loader, except that it keeps the code that it runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        code = self._loader.get_code(name)
        if code is None:  # it was compiled to machine code
            self._loader.exec_module(module)
        else:
            exec(code, vars(module))
        _executed[name] = None if name in _executed else code
        _imports.cache_clear()
        digest.cache_clear()
