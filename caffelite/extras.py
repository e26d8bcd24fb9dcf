"""Libraries that only some features need."""

import importlib
from typing import Any

from caffelite.errors import CaffeError


def require(module: str, extra: str) -> Any:
    """Import a module that comes with one of caffelite's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f"Install it with: pip install 'caffelite[{extra}]'"
        raise CaffeError(f"This needs {module.partition('.')[0]} ({error}). {advice}") from error
