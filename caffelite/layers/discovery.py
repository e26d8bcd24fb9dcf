"""Importing the modules that define layer types. A net needs few of them, and all together are slow to load."""

import importlib
import pkgutil
import re
from functools import cache
from pathlib import Path

PACKAGE = "caffelite.layers"
_FOLDER = Path(__file__).parent
_CLASS_LINE = re.compile(rb', type="(\w+)"')


def import_type(name: str) -> None:
    """Import the module that has this type in a class line, or if none has, every module."""
    if name in _homes():
        importlib.import_module(_homes()[name])
    else:
        import_all()


def import_all() -> None:
    for module in pkgutil.walk_packages([str(_FOLDER)], f"{PACKAGE}."):
        importlib.import_module(module.name)


@cache
def _homes() -> dict[str, str]:
    return {
        name.decode(): f"{PACKAGE}.{path.parent.name}.{path.stem}"
        for path in _FOLDER.glob("*/*.py")
        for name in _CLASS_LINE.findall(path.read_bytes())
    }
