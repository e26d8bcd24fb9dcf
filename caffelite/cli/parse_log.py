"""Turn a training log into two CSV files, LOG.train and LOG.test.

example:
  caffelite parse_log train.log .
"""

from argparse import ArgumentTypeError, Namespace

from caffelite.cli.flags import Parser
from caffelite.errors import FormatError
from caffelite.tools.logs import write_tables


def configure(parser: Parser) -> None:
    parser.add_argument("log", metavar="LOG", help="a log of caffelite or of Caffe")
    parser.add_argument("folder", metavar="OUTDIR", help="where to write the files")
    parser.flag("delimiter", "C", r"the character between columns; \t is a tab", type=_delimiter, default=",")
    parser.switch("verbose", "name the files written")


def run(flags: Namespace) -> None:
    written = write_tables(flags.log, flags.folder, flags.delimiter)
    if not written:
        raise FormatError(f"{flags.log} has no `net output` lines to make rows of")
    if flags.verbose:
        print(*(f"Wrote {path}" for path in written), sep="\n")


def _delimiter(text: str) -> str:
    character = text.replace(r"\t", "\t")
    if len(character) != 1 or character in '"\r\n':
        raise ArgumentTypeError(f"must be one character, and no quote or line break, not {text!r}")
    return character
