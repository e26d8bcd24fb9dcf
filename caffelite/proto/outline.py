"""Where the layers are in a prototxt, which protobuf's parser does not tell.

Every load needs this, so it only counts braces, and it goes on past broken syntax. `syntax` reads each field.
"""

import re
from dataclasses import dataclass

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|\w++(?:: *\d\w*)?|[{}<>]""")


@dataclass
class LayerSpan:
    """From a layer's opening brace to its closing one, as (line, column) counted from 1."""

    start: tuple[int, int]
    end: tuple[int, int] | None = None  # if the block is never closed
    name: str | None = None


def outline(text: str) -> list[LayerSpan]:
    """The `layer` and `layers` blocks in order. The text need not be valid."""
    spans: list[LayerSpan] = []
    blocks: list[str] = []  # the fields whose braces are open
    depth = None  # of the layer that is open
    word = ""
    line, counted = 1, 0

    def place(offset: int) -> tuple[int, int]:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, offset), offset
        return line, offset - text.rfind("\n", 0, offset)

    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in "{<":
            if depth is None and word in ("layer", "layers"):
                depth = len(blocks)
                spans.append(LayerSpan(place(match.start())))
            blocks.append(word)
        elif token in "}>":
            word = blocks.pop() if blocks else ""  # the field's name again, for the next item of a [list]
            if depth == len(blocks):
                depth, spans[-1].end = None, place(match.start())
        elif token[0] in "\"'":
            if depth is not None and word == "name" and blocks[-1] in ("layer", "layers"):
                spans[-1].name = spans[-1].name or token[1:-1]
        elif token[0] != "#":
            word = token
    return spans
