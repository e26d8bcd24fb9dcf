"""List a net's layers with their shapes, parameters, multiply-adds and memory.

example:
  caffelite summary deploy.prototxt
"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from caffelite.cli.display import print_table
from caffelite.cli.flags import Parser, add_state_flags
from caffelite.errors import warn
from caffelite.layers.base import layer_class, unknown_type
from caffelite.net import Net
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import NetState, Phase
from caffelite.proto.definitions import read_net_leniently
from caffelite.proto.lenient import Skipped, warn_of
from caffelite.text import printable
from caffelite.tools.summary import LayerSummary, summarize, summarize_survey
from caffelite.tools.survey import included, survey


def configure(parser: Parser) -> None:
    parser.add_argument("model", metavar="PROTOTXT", type=Path, help="the net")
    parser.flag("phase", "TRAIN|TEST", "the net's phase", type=str.upper, choices=Phase.keys(), default="TEST")
    add_state_flags(parser)


def run(flags: Namespace) -> None:
    from rich import box
    from rich.filesize import decimal
    from rich.table import Column, Table

    definition, skipped = read_net_leniently(flags.model)
    rows = _rows(definition, skipped, flags)
    unsized = sum(row.shapes is None for row in rows)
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
        title=printable(f"{definition.param.name or flags.model} ({flags.phase})"),
        caption=f"The weights take {decimal(4 * totals[0])}. Mult-adds and memory are for a whole batch."
        + f" The totals leave out {unsized} layer(s) marked ?." * bool(unsized),
        box=box.SIMPLE,
        show_footer=True,
        show_edge=False,
        padding=(0, 1, 0, 0),
    )
    for row, cost in zip(rows, costs, strict=True):
        shapes = "\n".join("x".join(map(str, shape)) or "scalar" for shape in row.shapes or ())
        table.add_row(printable(row.name), printable(row.type), "?" if row.shapes is None else shapes, *cells(*cost))
    print_table(table)


def _rows(definition: NetDefinition, skipped: Sequence[Skipped], flags: Namespace) -> list[LayerSummary]:
    """Of the whole net if all of it is known, and else of as much as can be set up."""
    stages = [*definition.param.state.stage, *flags.stage]
    state = NetState(phase=flags.phase, level=flags.level or 0, stage=stages)
    types = dict.fromkeys(layer.type for layer in included(definition, state).values())
    unknown = [name for name in types if not layer_class(name)]
    if not unknown and not skipped:
        return summarize(Net(definition, state.phase, flags.level, flags.stage))
    warn_of(skipped, definition.origin)
    for name in unknown:
        warn(printable(unknown_type(name)))
    steps = list(survey(definition, state, skipped))
    for step in (step for step in steps if step.error):
        warn(printable(f"{definition.where(step.number)}: layer '{step.param.name}': {step.error}"))
    return summarize_survey(steps)


def _rounded(count: int) -> str:
    for unit, size in ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return str(count or "")
