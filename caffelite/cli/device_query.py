"""Describe the CPU, or the GPUs that -gpu names.

examples:
  caffelite device_query
  caffelite device_query -gpu all
"""

from argparse import Namespace

from caffelite.cli.flags import Parser, add_gpu_flag, gpu_numbers
from caffelite.log import init_log, logger
from caffelite.tools.device_query import describe_cpu, describe_gpu


def configure(parser: Parser) -> None:
    add_gpu_flag(parser)


def run(flags: Namespace) -> None:
    init_log()
    for description in [*map(describe_gpu, gpu_numbers(flags))] or [describe_cpu()]:
        width = max(20, *(len(name) + 2 for name in description))
        for name, value in description.items():
            logger.info(f"{name + ':':{width}}{value}")
