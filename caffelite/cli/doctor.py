"""List all that keeps a project or a file from running, with a way forward for each.

It reads nets, solvers, weights, scripts and notebooks, and neither runs nor imports any of them.
The exit status is 0 if there are only notes, and 1 if there are problems.

example:
  caffelite doctor .
"""

import os
from argparse import ArgumentTypeError, Namespace

from caffelite.cli.flags import Parser
from caffelite.doctor import Topic, examine
from caffelite.doctor.findings import report
from caffelite.errors import CaffeError
from caffelite.files import describe
from caffelite.text import printable

_FILES_SHOWN = 3


def configure(parser: Parser) -> None:
    parser.add_argument("path", metavar="PATH", type=_existing, help="a project's folder, or one file")
    parser.switch("all", f"list every place, instead of the first {_FILES_SHOWN} files for each finding")


def run(flags: Namespace) -> None:
    findings, project = examine(flags.path)
    for line in report(findings, None if flags.all else _FILES_SHOWN):
        print(line)
    read = ", ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in sorted(project.counts.items()))
    print(f"Read {read or 'no net, solver, weights or script'}.", flush=True)
    problems = [finding for finding in findings if finding.topic is not Topic.NOTES]
    if problems:
        things, files = {finding.what for finding in problems}, {finding.place.file for finding in problems}
        raise CaffeError(f"found {len(things)} problem(s) in {len(files)} file(s)")
    print("Found no problem.")


def _existing(path: str) -> str:
    if not os.path.isdir(path) and not os.path.isfile(path):  # noqa: PTH112, PTH113 (they never raise)
        raise ArgumentTypeError(f"there is no file or folder {printable(describe(path))}")
    return path
