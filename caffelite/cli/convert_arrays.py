"""Make a database from NumPy arrays in .npy files.

uint8 is stored as bytes, and any other type as floats.

example:
  caffelite convert_arrays images.npy labels.npy train_lmdb -test_db test_lmdb
"""

from argparse import Namespace

from caffelite.cli.converting import add_output_flags, output_options, report
from caffelite.cli.flags import Parser
from caffelite.datasets import convert_arrays
from caffelite.tools.predict import load_array


def configure(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGES", help="of shape (N, C, H, W), (N, H, W) or (N, features)")
    parser.add_argument("targets", metavar="LABELS", nargs="?", help="N whole numbers or class names")
    parser.add_argument("database", metavar="DB", help="the database to make")
    parser.switch("channels_last", "the images are (N, H, W, C)")
    add_output_flags(parser)


def run(flags: Namespace) -> None:
    images, labels = load_array(flags.images), load_array(flags.targets) if flags.targets else None
    report(convert_arrays(images, labels, flags.database, channels_last=flags.channels_last, **output_options(flags)))
