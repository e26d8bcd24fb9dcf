"""Describe the device that nets run on.

example:
  caffelite device_query
"""

from argparse import Namespace

from caffelite.cli.flags import Parser, start_as_caffe
from caffelite.log import logger
from caffelite.tools.device_query import describe_cpu


def configure(parser: Parser) -> None:
    parser.flag("gpu", "IDS", "ask for GPUs, as in `train`")


def run(flags: Namespace) -> None:
    start_as_caffe(flags)
    for name, value in describe_cpu().items():
        logger.info(f"{name + ':':20}{value}")
