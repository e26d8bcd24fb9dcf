"""Rewrite a net's prototxt in today's syntax.

example:
  caffelite upgrade_net_proto_text old.prototxt new.prototxt
"""

from argparse import Namespace

from caffelite.cli.upgrading import configure as configure
from caffelite.proto import read_net, write_text


def run(flags: Namespace) -> None:
    write_text(flags.new, read_net(flags.old).param)
