"""Rewrite a caffemodel in today's syntax.

example:
  caffelite upgrade_net_proto_binary old.caffemodel new.caffemodel
"""

from argparse import Namespace
from pathlib import Path

from caffelite.cli.flags import Parser
from caffelite.proto import read_binary, upgrade_net, write_binary
from caffelite.proto.caffe_pb2 import NetParameter


def configure(parser: Parser) -> None:
    parser.add_argument("old", metavar="IN", type=Path)
    parser.add_argument("new", metavar="OUT", type=Path)


def run(flags: Namespace) -> None:
    write_binary(flags.new, upgrade_net(read_binary(flags.old, NetParameter)))
