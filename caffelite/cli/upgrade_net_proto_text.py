"""Rewrite a net's prototxt in today's syntax.

example:
  caffelite upgrade_net_proto_text old.prototxt new.prototxt
"""

from argparse import Namespace
from pathlib import Path

from caffelite.cli.flags import Parser
from caffelite.proto import read_net, write_text


def configure(parser: Parser) -> None:
    parser.add_argument("old", metavar="IN", type=Path)
    parser.add_argument("new", metavar="OUT", type=Path)


def run(flags: Namespace) -> None:
    write_text(flags.new, read_net(flags.old).param)
