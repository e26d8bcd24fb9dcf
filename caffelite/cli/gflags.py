"""gflags' syntax, and the flags with which it finds further flags: `-flagfile`, `-fromenv` and `-tryfromenv`."""

import os
from argparse import ArgumentTypeError
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_SOURCES = "flagfile", "fromenv", "tryfromenv"
_HELP = "h", "help", "helpfull", "helpshort", "helppackage", "helpxml", "helpon", "helpmatch"


class Flag(NamedTuple):
    name: str
    value: str | None
    """None for an unknown flag that has no `=`."""


def scan(
    words: Iterable[str], flags: Collection[str], switches: Collection[str], files: tuple[Path, ...] = ()
) -> Iterator[Flag | str]:
    """The flags and the other arguments of a command line, in order. `files` are the flag files being read."""
    words = iter(words)
    for word in words:
        if word == "--":
            yield from words
        elif not word.startswith("-") or word == "-" or word[1].isdecimal():
            yield word
        elif (flag := _flag(word, words, flags, switches)).name not in _SOURCES:
            yield flag
        else:
            for source in filter(None, (flag.value or "").split(",")):
                if flag.name != "flagfile":
                    yield from _from_environment(source, required=flag.name == "fromenv")
                elif (path := Path(source).resolve()) in files:
                    raise ArgumentTypeError(f"the flag file {source} includes itself")
                else:
                    yield from scan(_lines_of(source), flags, switches, (*files, path))


def _flag(word: str, following: Iterator[str], flags: Collection[str], switches: Collection[str]) -> Flag:
    name, equals, value = word.lstrip("-").partition("=")
    name = name.replace("-", "_")
    if name in _HELP:
        return Flag("help", None)
    if equals:
        return Flag(name, value)
    if name in switches:
        return Flag(name, "true")
    if name.startswith("no") and name[2:] in switches:
        return Flag(name[2:], "false")
    if name not in flags and name not in _SOURCES:
        return Flag(name, None)
    if (next_word := next(following, None)) is None:
        raise ArgumentTypeError(f"-{name} needs a value")
    return Flag(name, next_word)


def _from_environment(name: str, required: bool) -> Iterator[Flag]:
    if (variable := f"FLAGS_{name}") in os.environ:
        yield Flag(name, os.environ[variable])
    elif required:
        raise ArgumentTypeError(f"-fromenv needs the variable {variable}, which is not set")


def _lines_of(flagfile: str) -> Iterator[str]:
    """Its flags, one to a line, without comments and blank lines."""
    text = Path(flagfile).read_text("utf-8-sig", "surrogateescape")
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith("-") and "\0" not in line and len(line.partition("=")[0].split()) == 1:
            yield line
        elif line and not line.startswith("#"):
            raise ArgumentTypeError(f"{flagfile}:{number}: expected -flag=value, not {line[:60]!r}")
