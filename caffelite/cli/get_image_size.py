"""Write the name, height and width of each listed image, for a detector's name_size_file.

example:
  caffelite get_image_size photos/ test.txt test_name_size.txt
"""

from argparse import Namespace

from caffelite.cli.flags import Parser
from caffelite.datasets import get_image_size


def configure(parser: Parser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the folder that the file names start from")
    parser.add_argument("listing", metavar="LIST", help="a list file, whose lines start with an image")
    parser.add_argument("output", metavar="OUT", help="the file to write")
    parser.flag("name_id_file", "FILE", "lines of `name id`, to write ids in place of names")


def run(flags: Namespace) -> None:
    count = len(get_image_size(flags.root, flags.listing, flags.output, flags.name_id_file))
    print(f"Wrote {count:,} size{'s' * (count != 1)} to {flags.output}")
