"""Importing the modules in which users and other packages define layer types."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from caffelite.errors import DefinitionError
from caffelite.files import check_file

GROUP = "caffelite.layers"
"""The group of entry points. Each is named after a layer type, and points to the module that registers it."""

_withheld = ContextVar("withheld", default=False)


@cache
def installed() -> dict[str, str]:
    """The module of each type that an installed package offers. This imports none of them."""
    from importlib.metadata import entry_points

    return {point.name: point.module for point in entry_points(group=GROUP)}


@contextmanager
def withheld() -> Iterator[None]:
    """Within the block, no installed package is imported, and so its types stay unknown."""
    token = _withheld.set(True)
    try:
        yield
    finally:
        _withheld.reset(token)


def import_installed(layer_types: Iterable[str]) -> bool:
    """Import the modules that packages offer for these types, and tell whether any was new."""
    if _withheld.get():
        return False
    modules = {installed()[name] for name in layer_types if name in installed()} - sys.modules.keys()
    for module in sorted(modules):
        import_layers(module)
    return bool(modules)


def import_layers(source: str) -> None:
    """Import a module by its name, or a .py file. A file can import its neighbours."""
    if source.endswith(".py"):
        _import_file(Path(source))
        return
    if not all(part.isidentifier() for part in source.split(".")):
        raise DefinitionError(f"Layers come from a .py file or a module's name, and '{source}' is neither.")
    try:
        importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):  # the module is there, and lacks one of its own imports
            raise
        raise DefinitionError(f"No module named '{source}'. Give its .py file, or put it on PYTHONPATH.") from None


def _import_file(path: Path) -> None:
    check_file(path)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
