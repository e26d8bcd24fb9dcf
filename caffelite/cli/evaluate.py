"""Score a classifier, detector or segmenter on each test example once, class by class.

It prints the scores, and writes report.json, confusion.png and mistakes.png to the -output folder.

examples:
  caffelite evaluate -model train_val.prototxt -weights net.caffemodel
  caffelite evaluate -solver solver.prototxt -weights ssd.caffemodel -database holdout_lmdb -output holdout
"""

from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from caffelite.cli.display import print_table
from caffelite.cli.flags import (
    Parser,
    add_ap_flag,
    add_gpu_flag,
    add_precision_flags,
    add_state_flags,
    add_strict_flag,
    choose_device,
    comma_list,
    positive,
    precision_options,
)
from caffelite.errors import DefinitionError, FileError
from caffelite.proto import read_net
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.definition import first_test_net, load_definition
from caffelite.text import printable
from caffelite.tools.evaluation import Evaluation, evaluate

_MOST_ROWS = 100  # in the table of classes. With more, only the worst are shown
_WORST_ROWS = 20
_MOST_MISTAKES = 1000
_WORST_BY = {"classification": "recall", "detection": "AP", "segmentation": "iou"}
_HEADINGS = {
    "AP": "AP",
    "mAP": "mAP",
    "ap_version": "AP version",
    "iou": "IoU",
    "mean_iou": "Mean IoU",
    "mean_f1": "Mean F1",
    "top_5_accuracy": "Top-5 accuracy",
}


def configure(parser: Parser) -> None:
    parser.flag("model", "FILE", "the train_val or test prototxt", type=Path)
    parser.flag("solver", "FILE", "or a solver, for its first test net and its ap_version", type=Path)
    parser.flag("weights", "A,B", "the caffemodels to score", type=comma_list, required=True)
    parser.flag("database", "DB", "a database or list to read in place of the data layer's source", type=Path)
    parser.flag("labels", "FILE", "a class name on each line, or SSD's label map; by default, the database's")
    parser.flag("layer", "NAME", "the accuracy or loss layer whose predictions are scored; by default, the last")
    parser.flag("output", "FOLDER", "where the files go", type=Path, default="evaluation")
    parser.flag("mistakes", "N", "how many of the worst to show", type=_mistakes, default=40)
    parser.flag("threshold", "X", "the score from which a detection counts, except in AP", type=_score, default=0.5)
    add_ap_flag(parser, default=None)
    add_strict_flag(parser)
    add_precision_flags(parser)
    add_state_flags(parser)
    add_gpu_flag(parser)


def run(flags: Namespace) -> None:
    if bool(flags.model) == bool(flags.solver):
        raise DefinitionError("give either -model or -solver")
    if flags.output.exists() and not flags.output.is_dir():
        raise FileError(f"-output {flags.output} is not a folder")
    choose_device(flags)
    solver, level, stages = SolverParameter(), flags.level, flags.stage
    if flags.solver:
        solver = load_definition(flags.solver)
        definition, state = first_test_net(solver)
        level, stages = state.level if level is None else level, [*state.stage, *stages]
    else:
        definition = read_net(flags.model)
    options = {
        name: getattr(flags, name) for name in ("database", "labels", "layer", "threshold", "mistakes", "strict")
    }
    options |= precision_options(flags, *flags.weights)
    ap_version = flags.ap_version or solver.ap_version
    result = evaluate(definition, *flags.weights, ap_version=ap_version, level=level, stages=stages, **options)
    _print_classes(result)
    print(f"\n{'Examples':18}{result.examples:,}")
    for name, value in result.summary.items():
        print(f"{_heading(name):18}{_cell(value)}")
    print(printable(f"Wrote {', '.join(map(str, result.save(flags.output)))}"))


def _print_classes(result: Evaluation) -> None:
    from rich import box
    from rich.table import Column, Table

    rows = result.classes
    if not rows:
        return
    if len(rows) > _MOST_ROWS:
        key = _WORST_BY[result.kind]
        rows = sorted(rows, key=lambda row: (row[key] is None, row[key]))[:_WORST_ROWS]
        print(f"The worst {len(rows)} of {len(result.classes):,} classes. The report has all.")
    columns = (
        Column(_heading(name), justify="left" if name == "name" else "right", overflow="fold") for name in rows[0]
    )
    table = Table(*columns, box=box.SIMPLE, show_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(_cell, row.values()))
    print_table(table)


def _heading(name: str) -> str:
    return _HEADINGS.get(name) or name.replace("_", " ").capitalize()


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else printable(str(value))


def _mistakes(text: str) -> int:
    if (count := positive(text)) > _MOST_MISTAKES:
        raise ArgumentTypeError(f"must be at most {_MOST_MISTAKES}, not {count}")
    return count


def _score(text: str) -> float:
    if not 0 <= (score := float(text)) <= 1:
        raise ArgumentTypeError(f"must be from 0 to 1, not '{text}'")
    return score
