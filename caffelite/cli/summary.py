"""List a net's layers with their shapes, parameters, multiply-adds and memory.

example:
  caffelite summary deploy.prototxt
"""

from argparse import Namespace
from pathlib import Path

from caffelite.cli.display import print_table
from caffelite.cli.flags import Parser, add_state_flags
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import Phase
from caffelite.text import printable
from caffelite.tools.summary import summarize


def configure(parser: Parser) -> None:
    parser.add_argument("model", metavar="PROTOTXT", type=Path, help="the net")
    parser.flag("phase", "TRAIN|TEST", "the net's phase", type=str.upper, choices=Phase.keys(), default="TEST")
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    from rich import box
    from rich.filesize import decimal
    from rich.table import Column, Table

    net = Net(flags.model, Phase.Value(flags.phase), flags.level, flags.stage)
    rows = summarize(net)
    costs = [(row.parameters, row.multiply_adds, row.memory) for row in rows]
    totals = [sum(cost[column] for cost in costs) for column in range(3)]

    def cells(parameters: int, multiply_adds: int, memory: int) -> list[str]:
        return [f"{parameters:,}" * bool(parameters), _rounded(multiply_adds), decimal(memory) * bool(memory)]

    table = Table(
        Column("Layer", f"Total ({len(rows)})", overflow="fold"),
        *(Column(header, overflow="fold") for header in ("Type", "Output")),
        *(
            Column(header, total, justify="right", no_wrap=True)
            for header, total in zip(("Parameters", "Mult-adds", "Memory"), cells(*totals), strict=True)
        ),
        title=printable(f"{net.name or flags.model} ({flags.phase})"),
        caption=f"The weights take {decimal(4 * totals[0])}. Mult-adds and memory are for a whole batch.",
        box=box.SIMPLE,
        show_footer=True,
        show_edge=False,
        padding=(0, 1, 0, 0),
    )
    for row, cost in zip(rows, costs, strict=True):
        shapes = "\n".join("x".join(map(str, shape)) or "scalar" for shape in row.shapes)
        table.add_row(printable(row.name), row.type, shapes, *cells(*cost))
    print_table(table)


def _rounded(count: int) -> str:
    for unit, size in ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return str(count or "")
