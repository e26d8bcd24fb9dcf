"""Make a training and a test database from CIFAR-10's binary version.

example:
  caffelite convert_cifar_data cifar-10-batches-bin . lmdb
"""

from argparse import Namespace

from caffelite.cli.converting import BACKEND, report
from caffelite.cli.flags import Parser
from caffelite.datasets import convert_cifar_data


def configure(parser: Parser) -> None:
    parser.add_argument("source", metavar="IN", help="the folder of data_batch_1.bin and the others")
    parser.add_argument("folder", metavar="OUT", help="where to make cifar10_train_BACKEND and cifar10_test_BACKEND")
    parser.add_argument("backend", nargs="?", default="lmdb", help="default: %(default)s", **BACKEND)


def run(flags: Namespace) -> None:
    report(convert_cifar_data(flags.source, flags.folder, flags.backend))
