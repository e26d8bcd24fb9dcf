"""Drawing a confusion matrix."""

from collections.abc import Callable

from PIL import Image, ImageDraw, ImageFont

from caffelite.text import printable
from caffelite.tools.evaluation.confusion import Confusion

MOST_CLASSES = 40
_CELL, _MARGIN, _HEADING = 36, 8, 20  # pixels
_LONGEST_NAME = 28
_RIGHT, _WRONG = (20, 90, 170), (200, 40, 30)


def draw_matrix(confusion: Confusion, name: Callable[[int], str]) -> Image.Image:
    """A row for each true class and a column for each predicted one. A cell is as dark as its share of its row."""
    labels, font = confusion.most_confused(MOST_CLASSES), ImageFont.load_default(12)
    occurring = len({label for pair in confusion.cells for label in pair})
    part = f" (the {len(labels)} most confused of {occurring:,} classes)" if occurring > len(labels) else ""
    names = [_caption(label, name(label)) for label in labels]
    start = _HEADING + round(max(map(font.getlength, names), default=0)) + 2 * _MARGIN
    side = start + _CELL * len(labels) + _MARGIN

    # Upright text is written across the picture while that lies on its side.
    picture = Image.new("RGB", (side, side), "white")
    pen, middle = ImageDraw.Draw(picture), start + _CELL * len(labels) / 2
    pen.text((side - middle, _MARGIN), "True", "gray", font, anchor="ma")
    for column, text in enumerate(names):
        pen.text((side - start + _MARGIN, start + (column + 0.5) * _CELL), text, "black", font, anchor="lm")
    picture = picture.transpose(Image.Transpose.ROTATE_90)

    pen, totals = ImageDraw.Draw(picture), confusion.by_class(labels)
    pen.text((middle, _MARGIN), f"Predicted{part}", "gray", font, anchor="ma")
    for row, true in enumerate(labels):
        pen.text((start - _MARGIN, start + (row + 0.5) * _CELL), names[row], "black", font, anchor="rm")
        for column, predicted in enumerate(labels):
            count, left, top = confusion.cells[true, predicted], start + column * _CELL, start + row * _CELL
            depth = (count / max(totals[true].true, 1)) ** 0.5  # so that rare mistakes still show
            colour = tuple(round(255 + depth * (part - 255)) for part in (_RIGHT if row == column else _WRONG))
            pen.rectangle((left, top, left + _CELL, top + _CELL), colour, "gainsboro")
            if count:
                centre = left + _CELL / 2, top + _CELL / 2
                pen.text(centre, _brief(count), "white" if depth > 0.6 else "black", font, anchor="mm")
    return picture


def _caption(label: int, name: str) -> str:
    """With the number, since the font may lack the name's letters."""
    text = name if name == str(label) else f"{label} {printable(name)}"
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "..."


def _brief(count: int) -> str:
    """In at most four characters."""
    for unit, size in ("", 1), ("k", 10**3), ("M", 10**6):
        if count < size * (1000 if unit else 10_000):
            return f"{count // size}{unit}" if count >= 10 * size or not unit else f"{count * 10 // size / 10}{unit}"
    return f"{count // 10**9}G"
