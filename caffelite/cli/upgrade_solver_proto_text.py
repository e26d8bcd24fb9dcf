"""Rewrite a solver's prototxt in today's syntax.

example:
  caffelite upgrade_solver_proto_text old.prototxt new.prototxt
"""

from argparse import Namespace

from caffelite.cli.upgrading import configure as configure
from caffelite.proto import read_solver, write_text


def run(flags: Namespace) -> None:
    write_text(flags.new, read_solver(flags.old))
