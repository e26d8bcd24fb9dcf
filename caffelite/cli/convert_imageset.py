"""Make a database from images: those in a list file, in a CSV file, or in class folders.

A list file has a file name and a label on each line, or the names of an image and its mask. A .csv or .tsv file has a
header. Without either, each folder in ROOT is a class, and the images are shuffled.

examples:
  caffelite convert_imageset -resize_height 256 -resize_width 256 -shuffle photos/ train.txt train_lmdb
  caffelite convert_imageset -resize_height 256 -resize_width 256 photos train_lmdb -test_db test_lmdb
  caffelite convert_imageset -masks scenes/ pairs.txt masks_lmdb
"""

from argparse import ArgumentTypeError, Namespace

from caffelite.cli.converting import add_image_flags, add_output_flags, image_options, output_options, report
from caffelite.cli.flags import Parser, comma_list
from caffelite.datasets import ImageFormat, convert_imageset


def configure(parser: Parser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the folder that the file names start from")
    parser.add_argument("listing", metavar="LIST", nargs="?", help="a list file or a CSV file")
    parser.add_argument("database", metavar="DB", help="the database to make")
    add_image_flags(parser)
    parser.switch("masks", "store class numbers: a palette's indices or gray values, resized by the nearest")
    parser.switch("skip_bad", "leave out bad lines of a list file and unreadable images, and count them")
    parser.flag("columns", "FILES,LABELS", "the headers of a CSV file's two columns", type=_two_names, default=())
    add_output_flags(parser)


def run(flags: Namespace) -> None:
    form = ImageFormat(**image_options(flags), masks=flags.masks)
    options = {"check_size": flags.check_size, "skip_bad": flags.skip_bad, "columns": flags.columns}
    report(convert_imageset(flags.root, flags.listing, flags.database, form, **options, **output_options(flags)))


def _two_names(text: str) -> list[str]:
    if len(names := comma_list(text)) != 2:
        raise ArgumentTypeError(f"must be two headers with a comma between them, not '{text}'")
    return names
