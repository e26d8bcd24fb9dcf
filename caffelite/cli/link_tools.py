"""Lay the build/tools and build/examples commands that a Caffe project's shell scripts call.

Each is a launcher of two lines for this Python, with and without `.bin`. Whatever is there already stays.

examples:
  caffelite link_tools
  caffelite link_tools py-faster-rcnn/caffe-fast-rcnn
"""

import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from caffelite.cli import TOOLS
from caffelite.cli.flags import Parser
from caffelite.errors import CaffeError


def configure(parser: Parser) -> None:
    parser.add_argument("root", metavar="DIR", nargs="?", type=Path, default=".", help="the Caffe root (default: .)")


def run(flags: Namespace) -> None:
    if not flags.root.is_dir():
        raise CaffeError(f"{flags.root} is not a folder. Name the one in which the scripts expect `build`.")
    build = flags.root / "build"
    build.resolve().mkdir(exist_ok=True)  # Caffe's Makefile leaves a link here, whose target may be gone
    laid = 0
    for tool, folder in TOOLS.items():
        (build / folder).mkdir(parents=True, exist_ok=True)
        launcher = _launcher(tool)
        for path in build / folder / tool, build / folder / f"{tool}.bin":
            if not os.path.lexists(path):
                _create_executable(path, launcher)
                laid += 1
            elif not path.is_file() or path.read_bytes() != launcher:
                print(f"Kept {path}, which is something else. To replace it, delete it and run this again.")
    print(f"Laid {laid} command{'s' * (laid != 1)} in {build}")


def _launcher(tool: str) -> bytes:
    """It goes through `run`, for the sake of the project's Python layers."""
    command = [sys.executable, "-m", "caffelite", "run", "-m", "caffelite", *([] if tool == "caffe" else [tool])]
    return os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')


def _create_executable(path: Path, content: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o777)) as file:
        file.write(content)
