"""The syntax of a cfg file: `[section]` lines, each followed by `key=value` lines."""

import difflib
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from caffelite.errors import FormatError, warn
from caffelite.text import printable

_LIMIT = 2**31


class Entry(NamedTuple):
    text: str
    line: int


@dataclass
class Section:
    """Its readers take a default, without which the key is required. Their errors name the file and the line."""

    name: str
    origin: str
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        self._asked.add(key)
        return key in self.entries

    def warn_of_typos(self) -> None:
        """Most keys that nothing asked for are for training. Not so one that is nearly a key which was missed."""
        for key in self.entries.keys() - self._asked:
            for meant in difflib.get_close_matches(key, self._asked - self.entries.keys(), n=1, cutoff=0.8):
                warn(f"{self.origin}:{self.entries[key].line}: [{self.name}] ignores '{key}'. Did you mean '{meant}'?")

    def refuse(self, key: str, reason: str) -> NoReturn:
        text, line = self.entries.get(key, Entry("(its default)", self.line))
        raise FormatError(f"{self.origin}:{line}: {key}={printable(text)} in [{self.name}] {reason}")

    def text(self, key: str, default: str | None = None) -> str:
        if key in self:
            return self.entries[key].text
        if default is None:
            raise FormatError(f"{self.origin}:{self.line}: [{self.name}] needs a value for '{key}'")
        return default

    def numbers(self, key: str) -> list[float]:
        words = self.text(key).strip("(),").split(",")
        try:
            numbers = list(map(float, words))
        except ValueError:
            self.refuse(key, "must be a number, or numbers with commas between them")
        if not all(math.fabs(number) < _LIMIT for number in numbers):
            self.refuse(key, "is out of range")
        return numbers

    def integers(self, key: str, least: int = -_LIMIT) -> list[int]:
        numbers = self.numbers(key)
        if not all(number.is_integer() for number in numbers):
            self.refuse(key, "must be whole")
        if min(numbers) < least:
            self.refuse(key, f"must be at least {least}")
        return list(map(int, numbers))

    def number(self, key: str, default: float | None = None) -> float:
        if default is not None and key not in self:
            return default
        first, *others = self.numbers(key)
        if others:
            self.refuse(key, "must be one number, with a point for decimals")
        return first

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        if key in self:
            self.integers(key, least)
        return int(self.number(key, default))

    def pair(self, key: str, default: int, least: int = 1) -> list[int]:
        """For the height and the width, which one number stands for alike."""
        values = self.integers(key, least) if key in self else [default]
        if len(values) > 2:
            self.refuse(key, "must be one number, or (height,width)")
        return [values[0], values[-1]]

    def flag(self, key: str, default: bool = False) -> bool:
        if self.text(key, "") == "true":
            self.refuse(key, "is ambiguous, for Darknet and RoboDNN read any word as 0: write 1 or 0")
        return self.text(key, "") != "false" and bool(self.integer(key, default, least=0))


def read_cfg(content: bytes, origin: str) -> list[Section]:
    """The sections, of which the first is [net]. Letter case, blank space and comments do not count."""
    sections: list[Section] = []
    for number, line in enumerate(content.splitlines(), 1):
        shown = line.decode("utf-8-sig", "replace").strip()  # only a comment can hold anything but ASCII
        text = re.split("[#;]", shown)[0].lower()
        if header := re.fullmatch(r"\[\s*([\w-]+)\s*\]\s*", text):
            sections.append(Section(header[1], origin, number))
        elif sections and (pair := re.fullmatch(r"(\w+)\s*=(.*)", text)):
            key, value, section = pair[1], re.sub(r"\s*([,()])\s*", r"\1", pair[2].strip()), sections[-1]
            if section.entries.setdefault(key, Entry(value, number)).text != value:
                section.refuse(key, f"is given another value on line {number}")
        elif text:
            expected = "[section] or key=value" if sections else "[net], in UTF-8 text"
            raise FormatError(f"{origin}:{number}: expected {expected}, not '{printable(shown[:40])}'")
    if len(sections) < 2 or sections[0].name not in ("net", "network"):
        raise FormatError(f"{origin}: a cfg must have a [net] section, followed by at least one layer")
    return sections
