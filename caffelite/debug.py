"""Showing what the compiler does. `CAFFELITE_DEBUG` lists the topics to print, with commas between them."""

import os
import sys
from collections.abc import Iterable

from caffelite.errors import CaffeError

TOPICS = "graph", "choices", "plan", "asm"


def wanted(topic: str) -> bool:
    topics = os.environ.get("CAFFELITE_DEBUG", "").lower().replace(",", " ").split()
    if unknown := [name for name in topics if name not in (*TOPICS, "all")]:
        raise CaffeError(f"CAFFELITE_DEBUG takes {', '.join(TOPICS)} or all, not '{unknown[0]}'")
    return topic in topics or "all" in topics


def show(topic: str, title: str, lines: Iterable[str]) -> None:
    """Print a section if its topic is wanted. Otherwise the lines are never made."""
    if wanted(topic):
        print(f"{topic}: {title}", *(f"  {line}" for line in lines), sep="\n", file=sys.stderr)
