"""Run an old script as it is, with caffelite for its Caffe.

`import caffe` gives caffelite even if a Caffe checkout is first on sys.path, cv2.dnn reads Caffe's and Darknet's files,
and np.float and its kin exist. That holds in each Python that the script starts, too. All that follows `run` goes to
`python`, unless it starts with a shell script or a command.

examples:
  caffelite run tools/demo.py --cpu
  caffelite run -u -m package.train
  caffelite run experiments/train.sh 0 VGG16
  caffelite run jupyter lab
"""

import os
import shutil
import sys
from argparse import Namespace
from pathlib import Path

from caffelite import compat
from caffelite.cli.flags import Parser
from caffelite.cli.processes import become
from caffelite.errors import CaffeError


def configure(parser: Parser) -> None:
    parser.rest("command", "SCRIPT [ARGS...]", "a Python script, a shell script or a command, and its arguments")


def run(flags: Namespace) -> None:
    os.environ.update(compat.environment())
    become([*_interpreter(flags.command[0]), *flags.command])


def _interpreter(program: str) -> list[str]:
    """The words to put before a program to run it. A script need not be marked as executable."""
    path = Path(program)
    if program.startswith("-") or path.suffix == ".py":
        return [sys.executable]
    if path.suffix == ".ipynb":
        raise CaffeError(f"{program} is a notebook. Open it with: caffelite run jupyter lab {program}")
    if not path.is_file():
        return [] if shutil.which(program) else [sys.executable]
    with path.open("rb") as file:
        first_line = file.readline(256)
    if b"\0" in first_line:  # a compiled program, or else a zip or a .pyc
        return [] if os.access(path, os.X_OK) else [sys.executable]
    if first_line.startswith(b"#!") and b"python" not in first_line:
        return os.fsdecode(first_line[2:]).split() or ["bash"]
    return ["bash"] if path.suffix == ".sh" else [sys.executable]
