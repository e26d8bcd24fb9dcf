"""What the doctor finds, and the report that groups it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from caffelite.text import printable

_LONGEST = 400  # characters of a line that quotes a user's text


class Topic(Enum):
    """The report's headings, in order. All but the notes are problems."""

    TYPES = "Unknown layer types"
    FIELDS = "Unknown fields and values"
    TEMPLATES = "Templates"
    MISTAKES = "Mistakes in definitions"
    UNUSABLE = "Unusable files"
    MISSING = "Missing files"
    PYTHON2 = "Python 2"
    NOTES = "Notes"


class Place(NamedTuple):
    file: str
    line: int = 0
    cell: int = 0
    """Of a notebook, counted from 1."""

    def __str__(self) -> str:
        return self.file + f"[cell {self.cell}]" * bool(self.cell) + f":{self.line}" * bool(self.line)


class Finding(NamedTuple):
    topic: Topic
    what: str
    advice: str
    place: Place


def from_error(error: Exception | str, path: Path, name: str, topic: Topic = Topic.UNUSABLE) -> Finding:
    """An error or a warning about the file at `path`, without its place, so that repeats look alike."""
    start = re.match(rf"{re.escape(str(path))}(?::(\d+))?(: (?:layer '.*?': )?)?", str(error))
    rest = str(error)[start.end() :] if start else str(error)
    what = f"It{rest}" if start and not start[2] else rest
    return Finding(topic, what, ADVICE[topic], Place(name, int(start[1] or 0) if start else 0))


ADVICE = {
    Topic.UNUSABLE: "Get the right file again, or delete this one if nothing reads it.",
    Topic.MISTAKES: "Edit the definition. If its authors could run it, their fork may mean something else by it.",
    Topic.NOTES: "Loading it says so. Check that this is what you mean.",
    Topic.TEMPLATES: "Fill in a copy, or run the project's script that does.",
}


def report(findings: Iterable[Finding], most_places: int | None) -> Iterator[str]:
    """The lines of a report. Each thing is said once with its places, and each advice once below its things."""
    grouped: dict[Topic, dict[str, dict[str, list[Place]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(list))
    )
    for finding in findings:
        grouped[finding.topic][finding.advice][finding.what].append(finding.place)
    for topic in (topic for topic in Topic if topic in grouped):
        yield topic.value
        for advice, things in grouped[topic].items():
            for what, places in things.items():
                yield f"  {_shown(what)}"
                yield from (f"      {_shown(line)}" for line in _places(places, most_places))
            yield f"  -> {_shown(advice)}"
            yield ""


def _places(places: list[Place], most: int | None) -> Iterator[str]:
    """One line for each place, or if there is a limit, for each of the first files."""
    if most is None:
        yield from map(str, sorted(places))
        return
    by_file = defaultdict(list)
    for place in sorted(places, key=lambda place: (place.file, place.cell, place.line)):
        by_file[place.file].append(place)
    for first, *others in list(by_file.values())[:most]:
        yield f"{first} and {len(others)} more there" if others else str(first)
    if len(by_file) > most:
        yield f"and in {len(by_file) - most} more file(s)"


def _shown(text: str) -> str:
    return printable(text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}")
