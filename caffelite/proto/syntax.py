"""A prototxt as a tree of fields with their places, read without a schema."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

_GAP = r"(?:\s|#.*)*+"
_STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_PLACEHOLDER = r"\$\{\w+\}|\{\{ *\w+ *\}\}|\{\w+\}|<\w+>"
_SCALAR = rf"""(?:{_STRING})(?:{_GAP}(?:{_STRING}))*+|{_PLACEHOLDER}|[^\s{{}}<>\[\]:,;"'#]++(?!\s*[:{{])"""
_LIST = rf"""\[(?:{_STRING}|#.*|[^\]{{<"'])*+\]"""

_CLOSING = rf"{_GAP}[}}>](?:{_GAP}\])?(?:{_GAP}(?P<next>,{_GAP}[{{<])|{_GAP}[,;])?"
_FIELD = (
    rf"{_GAP}(?P<name>\w++|\[[\w.]+\]){_GAP}"
    rf"(?::{_GAP}(?P<value>{_SCALAR}|{_LIST})(?:{_GAP}[,;])?|:?{_GAP}(?:\[{_GAP})?[{{<])"
)
_DEEPEST = 64


@dataclass
class Field:
    """`name: value`, or `name { fields }`. It is `text[start:end]`."""

    name: str
    line: int
    start: int
    end: int
    value: str | None
    """As it is written, with its quotes. A block has none."""
    fields: list["Field"] = field(default_factory=list)

    def text_of(self, name: str) -> str:
        """The value of the first field of this name in the block, without its quotes."""
        return next((unquoted(part.value) for part in self.fields if part.name == name and part.value), "")


def unquoted(value: str) -> str:
    return value[1:-1] if value[0] in "\"'" else value


def read_fields(text: str) -> Field:
    """The whole text as one block. It ends early, as do the blocks that are then open, where the syntax is broken."""
    opening, closing = re.compile(_FIELD), re.compile(_CLOSING)  # here, since a plain net never needs them
    blocks = [root := Field("", 1, 0, 0, None)]
    position, line, counted = 0, 1, 0
    while len(blocks) < _DEEPEST:
        if match := opening.match(text, position):
            start, position = match.start("name"), match.end()
            line, counted = line + text.count("\n", counted, start), start
            blocks[-1].fields.append(part := Field(match["name"], line, start, position, match["value"]))
            if part.value is None:
                blocks.append(part)
        elif len(blocks) > 1 and (match := closing.match(text, position)):
            closed = blocks.pop()
            closed.end = position = match.end()
            if match["next"]:  # name [{...}, {...}]
                line, counted = line + text.count("\n", counted, position), position
                blocks[-1].fields.append(part := Field(closed.name, line, position, position, None))
                blocks.append(part)
        else:
            break
    for block in blocks:
        block.end = position
    return root


def walk(block: Field) -> Iterator[Field]:
    """A block and all that is in it, in the order written."""
    yield block
    for part in block.fields:
        yield from walk(part)


def replaced(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """`text` with each (start, end) replaced. They do not overlap."""
    pieces, position = [], 0
    for start, end, new in sorted(edits):
        pieces += [text[position:start], new]
        position = end
    return "".join([*pieces, text[position:]])
