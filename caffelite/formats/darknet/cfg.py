"""The syntax of a cfg file: `[section]` lines, each followed by `key=value` lines."""

import difflib
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from caffelite.errors import FormatError, warn
from caffelite.text import printable

_LIMIT = 2**31
_REMARK = re.compile(r"[#;]|//|(?<=\d)\s+(?=[a-z(])")
"""Where a comment starts. Darknet reads a number as far as it goes, so words after one are a comment too."""


class Entry(NamedTuple):
    """A line of a section."""

    key: str
    """In lower case. It is empty if the line has no `=`."""
    text: str
    """The value in lower case, without a comment."""
    line: int
    written: str
    """The whole line."""


@dataclass
class Section:
    """Its readers take a default, without which the key is required. Their errors name the file and the line."""

    name: str
    origin: str
    line: int
    lines: list[Entry] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    """The line that counts for each key."""
    _asked: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        self._asked.add(key)
        return key in self.entries

    @property
    def is_net(self) -> bool:
        return self.name in ("net", "network")

    def review(self) -> None:
        """Report the lines that were passed over, and yet look meant to count. Call it after the section is read.

        Most keys that nothing asked for are for training, and what they say does not matter.
        """
        missed = self._asked - self.entries.keys()
        for key, text, line, written in self.lines:
            ignores = f"{self.origin}:{line}: [{self.name}] ignores"
            if not key:
                if "[" in text or "]" in text or re.split(r"\W", text)[0] in self._asked:
                    raise FormatError(f"{self.origin}:{line}: expected [section] or key=value, not {_quote(written)}")
                warn(f"{ignores} {_quote(written)}, which is not key=value")
            elif key not in self._asked:
                for meant in difflib.get_close_matches(key, missed, n=1, cutoff=0.8):
                    warn(f"{ignores} '{key}'. Did you mean '{meant}'?")
            elif key in self.entries and text != self.entries[key].text:
                warn(f"{ignores} {_quote(written)}: the value on line {self.entries[key].line} counts")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise FormatError(f"{self.cite(key)} {reason}")

    def cite(self, key: str) -> str:
        """The key's place and value, with which to begin a message."""
        entry = self.entries.get(key, Entry(key, "(its default)", self.line, ""))
        return f"{self.origin}:{entry.line}: {key}={printable(entry.text)} in [{self.name}]"

    def text(self, key: str, default: str | None = None) -> str:
        if key in self:
            return self.entries[key].text
        if default is None:
            raise FormatError(f"{self.origin}:{self.line}: [{self.name}] needs a value for '{key}'")
        return default

    def words(self, key: str) -> list[str]:
        return self.text(key).strip("(),").split(",")

    def numbers(self, key: str) -> list[float]:
        words = self.words(key)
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
    """The sections. As in Darknet, a key's first value counts, and an empty one is as good as none."""
    sections: list[Section] = []
    for number, line in enumerate(content.splitlines(), 1):
        written = line.decode("utf-8-sig", "replace").strip()  # only a comment can hold anything but ASCII
        text = _REMARK.split(written.lower())[0].strip()
        if header := re.fullmatch(r"\[\s*([\w-]+)\s*\]\s*(.*)", text):
            sections.append(Section(header[1], origin, number))
            text = header[2]
        if not text:
            continue
        if not sections:
            raise FormatError(f"{origin}:{number}: expected [net], in UTF-8 text, not {_quote(written)}")
        key, equals, value = ("".join(part.split()) for part in text.partition("="))
        if header or not (key and equals):
            sections[-1].lines.append(Entry("", text, number, written))
        elif value:
            entry = Entry(key, re.sub(r"\s*([,()])\s*", r"\1", text.partition("=")[2].strip()), number, written)
            sections[-1].lines.append(entry)
            sections[-1].entries.setdefault(key, entry)
    if all(section.is_net for section in sections):
        raise FormatError(f"{origin}: a cfg must have a [net] section, followed by at least one layer")
    return sections


def _quote(written: str) -> str:
    return f"'{printable(written[:40])}'"
