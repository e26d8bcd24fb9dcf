"""Learning curves from training logs."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caffelite.errors import FileError
from caffelite.extras import require
from caffelite.files import StrPath, write_bytes
from caffelite.text import printable
from caffelite.tools.logs import Reading, read_log

_PANELS = LOSS, SCORES, RATE = "Loss", "Scores", "Learning rate"
_MOST_IN_A_LEGEND = 12


def learning_curves(logs: Sequence[StrPath], *, seconds: bool = False, log_scale: bool = False) -> Any:
    """A matplotlib Figure of the losses, the other outputs and the rate, over iterations or `seconds`."""
    curves = _curves(logs)
    titles = [title for title in _PANELS if title in curves]
    heights = [1.4 if title == RATE else 2.8 for title in titles]
    figure = require("matplotlib.figure", "plot").Figure((8, sum(heights) + 0.5), dpi=120, layout="constrained")
    panels = figure.subplots(len(titles), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    colors = {"train": "C0", "solver": "C0", "test": "C1"}
    for title, panel in zip(titles, panels, strict=True):
        sources = [readings[0].source == "test" for readings in curves[title].values()]
        for label, readings in curves[title].items():
            source = readings[0].source
            panel.plot(
                [reading.seconds if seconds else reading.iteration for reading in readings],
                [reading.value for reading in readings],
                "o-" if source == "test" or len(readings) == 1 else "-",
                color=colors[source] if len(set(sources)) == len(sources) else None,
                label=label,
                linewidth=1.4,
                markersize=4,
            )
        panel.set_title(title, loc="left", fontweight="bold")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        if log_scale and title != SCORES:
            panel.set_yscale("log", subs=(2, 5))
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_formatter("{x:g}" if title == LOSS else "")
        if title != RATE or len(logs) > 1:
            lines = panel.lines[:_MOST_IN_A_LEGEND]
            for text, line in zip(panel.legend(lines, ["."] * len(lines)).get_texts(), lines, strict=True):
                text.set(text=line.get_label(), parse_math=False)  # `legend` hides _names and typesets $names$
        for readings in curves[title].values():
            if bad := next((reading for reading in readings if not math.isfinite(reading.value)), None):
                panel.axvline(bad.seconds if seconds else bad.iteration, color="C3", linestyle=":")
                panel.set_title("not finite from the dotted line", loc="right", color="C3", fontsize="medium")
    panels[-1].set_xlabel("Seconds" if seconds else "Iteration")
    return figure


def _curves(logs: Sequence[StrPath]) -> dict[str, dict[str, list[Reading]]]:
    """The readings by panel and label. The solver's loss stands for the train net's, unless that has several."""
    curves = defaultdict[str, dict[str, list[Reading]]](lambda: defaultdict(list))
    for log in logs:
        readings = read_log(log)
        train_losses = {reading.name for reading in readings if reading.source == "train" and reading.is_loss}
        for reading in readings:
            if reading.source == "train" and train_losses == {reading.name}:
                continue
            title = LOSS if reading.is_loss else RATE if reading.source == "solver" else SCORES
            label = f"{reading.source} {reading.name}"
            if reading.source == "solver":
                label = "rate" if title == RATE else "train total" if len(train_losses) > 1 else "train loss"
            curves[title][printable(f"{log}: {label}" if len(logs) > 1 else label)].append(reading)
    return curves


def save_figure(figure: Any, path: StrPath) -> None:
    """Save in the format that the file's extension names."""
    kind, known, content = Path(path).suffix[1:].lower(), figure.canvas.get_supported_filetypes(), io.BytesIO()
    if kind not in known:
        raise FileError(f"{path} needs an extension that names its format: {', '.join(known)}")
    figure.savefig(content, format=kind)
    write_bytes(path, content.getvalue())
