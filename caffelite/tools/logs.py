"""The numbers in a training log, of caffelite or of Caffe, and the tables that Caffe's parse_log.py makes of them."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal, NamedTuple

from caffelite.errors import FormatError
from caffelite.files import StrPath, write_bytes
from caffelite.text import inert, read_lines

_GLOG = re.compile(r"[IWEF](?:\d{4})?(\d{4})\s+(\d\d:\d\d:\d\d\.\d{1,6})\s[^]]*]\s+(.*)")
_SPACING = re.compile(r"(?:[\s\0]|\x1b\[[\d;?]*[A-Za-z])+")  # with a terminal's color and cursor codes
_NUMBER = r"([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))(?!\S)"
_ITERATION = re.compile(rf"Iteration (\d{{1,18}})\b(?:.*, (?:(loss|lr) = {_NUMBER}|Testing net \(#(\d{{1,18}})\)))?")
_OUTPUT = re.compile(rf"(Train|Test) net output #(\d+): (.+?) = {_NUMBER}( \(\*)?")

Row = dict[str, float]


class Reading(NamedTuple):
    """A logged number: an output of the train net or of a test net, or the solver's `loss` or `lr`."""

    source: Literal["train", "test", "solver"]
    name: str
    value: float
    iteration: int
    seconds: float
    is_loss: bool


def read_log(path: StrPath) -> list[Reading]:
    """Every number in order. A vector's later elements are `name[1]`...; a later test net's outputs `name (#1)`..."""
    readings, iteration, net, seen = [], None, 0, Counter[str]()
    for seconds, message in _messages(path):
        if match := _ITERATION.match(message):
            iteration, net = int(match[1]), int(match[4] or 0)
            seen.clear()
            if match[2]:
                readings.append(Reading("solver", match[2], float(match[3]), iteration, seconds, match[2] == "loss"))
        elif (match := _OUTPUT.match(message)) and iteration is not None:
            source: Literal["train", "test"] = "train" if match[1] == "Train" else "test"
            if match[2] == "0":
                seen.clear()
            name = match[3] + (f"[{seen[match[3]]}]" if seen[match[3]] else "") + (f" (#{net})" if net else "")
            seen[match[3]] += 1
            readings.append(Reading(source, name, float(match[4]), iteration, seconds, bool(match[5])))
    if not readings:
        raise FormatError(
            f"{path} has no training progress: expected UTF-8 lines like `I0102 08:55:12.899390 1 solver.cpp:218] "
            "Iteration 100, loss = 0.5`. The log goes to stderr (save it with 2> FILE), if the solver sets `display`."
        )
    return readings


def _messages(path: StrPath) -> Iterator[tuple[float, str]]:
    """Each glog line's text, and its seconds since solving began. Other lines are skipped."""
    texts = (_SPACING.sub(" ", line) for line in read_lines(path, errors="replace"))
    lines = [match for text in texts if (match := _GLOG.search(text))]
    year = 2000 if any(line[1] == "0229" for line in lines) else 2001  # glog leaves it out
    start, last, years = None, None, timedelta()
    for line in lines:
        try:
            time = datetime.strptime(f"{year}{line[1]} {line[2]}", "%Y%m%d %H:%M:%S.%f")
        except ValueError:
            raise FormatError(f"{path}: the line `{line[0]}` has an impossible date") from None
        if last and time.month < last.month:
            years += datetime(year + 1, 1, 1) - datetime(year, 1, 1)
        last = time
        if start is None and line[3].startswith(("Solving", "Iteration")):
            start = time + years
        if start:
            yield (time + years - start).total_seconds(), line[3]


def parse_log(path: StrPath) -> tuple[list[Row], list[Row]]:
    """The train rows and the test rows: NumIters, Seconds, LearningRate and every output.

    As in Caffe's script, LearningRate is the last one logged before the row, or else the first of all.
    """
    readings, tables = read_log(path), {"train": list[Row](), "test": list[Row]()}
    rate = next((r.value for r in readings if (r.source, r.name) == ("solver", "lr")), math.nan)
    for source, name, value, iteration, seconds, _ in readings:
        if source in tables:
            rows = tables[source]
            if not rows or rows[-1]["NumIters"] != iteration or name in rows[-1]:
                rows.append({"NumIters": float(iteration), "Seconds": seconds, "LearningRate": rate})
            rows[-1][name] = value
        elif name == "lr":
            rate = value
    return tables["train"], tables["test"]


def write_tables(log: StrPath, folder: StrPath, delimiter: str = ",") -> list[Path]:
    """Write a log's rows to LOG.train and LOG.test in `folder`, if it has any of the kind. Returns the files."""
    paths = [Path(folder, f"{Path(log).name}.{kind}") for kind in ("train", "test")]
    tables = {path: rows for path, rows in zip(paths, parse_log(log), strict=True) if rows}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, rows in tables.items():
        columns, text = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerow(map(inert, columns))
        writer.writerows([row.get(name, "") for name in columns] for row in rows)
        write_bytes(path, text.getvalue().encode())
    return list(tables)
