"""Rewrite a caffemodel in today's syntax.

example:
  caffelite upgrade_net_proto_binary old.caffemodel new.caffemodel
"""

from argparse import Namespace

from caffelite.cli.upgrading import configure as configure
from caffelite.proto import read_binary, upgrade_net, write_binary
from caffelite.proto.caffe_pb2 import NetParameter


def run(flags: Namespace) -> None:
    write_binary(flags.new, upgrade_net(read_binary(flags.old, NetParameter)))
