"""What the commands that upgrade a file share."""

from pathlib import Path

from caffelite.cli.flags import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("old", metavar="IN", type=Path, help="the file to read")
    parser.add_argument("new", metavar="OUT", type=Path, help="the file to write")
