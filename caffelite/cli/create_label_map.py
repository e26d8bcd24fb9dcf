"""Make a detector's label map from lines of `name [label [display name]]`.

example:
  caffelite create_label_map -include_background -delimiter , names.txt labelmap.prototxt
"""

from argparse import Namespace

from caffelite.cli.flags import Parser
from caffelite.datasets import create_label_map


def configure(parser: Parser) -> None:
    parser.add_argument("names", metavar="NAMES", help="a class on each line; without labels, they count up")
    parser.add_argument("output", metavar="OUT", help="the LabelMap to write")
    parser.switch("include_background", "start with none_of_the_above, as label 0")
    parser.flag("delimiter", "CHARACTERS", "any of these parts a line's fields (default: a space)")


def run(flags: Namespace) -> None:
    delimiter = " " if flags.delimiter is None else flags.delimiter
    count = len(create_label_map(flags.names, flags.output, flags.include_background, delimiter).item)
    print(f"Wrote {count:,} item{'s' * (count != 1)} to {flags.output}")
