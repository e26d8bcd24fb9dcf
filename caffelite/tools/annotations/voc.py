"""Pascal VOC: an XML file for each image."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, TreeBuilder, indent, tostring
from xml.parsers import expat

from caffelite.data.lists import parse_number
from caffelite.errors import DataError, FormatError, blaming
from caffelite.files import read_bytes
from caffelite.text import printable, read_lines
from caffelite.tools.annotations.boxes import Annotation, Box, Size, class_name, stated_size

_CORNERS = "xmin", "ymin", "xmax", "ymax"
_DIFFICULT = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def read_voc(path: str) -> Annotation:
    document = _Document(path)
    root = document.root
    if root.tag != "annotation":
        hint = ". From CVAT, export as Pascal VOC, COCO or YOLO" * (root.tag == "annotations")
        raise FormatError(f"{document.place(root)}: a VOC file starts with <annotation>, not <{root.tag}>{hint}")
    boxes = [_box(document, element) for element in root.iter("object")]
    size = root.find("size")
    if size is None or not (_text(size, "width") and _text(size, "height")):
        return Annotation(path, boxes)
    width, height = document.number(size, "width"), document.number(size, "height")
    return Annotation(path, boxes, stated_size(width, height), document.lines[size])


def write_voc(path: Path, size: Size, boxes: Iterable[Box]) -> None:
    root = Element("annotation")
    _add(SubElement(root, "size"), zip(("width", "height"), size, strict=True))
    for box in boxes:
        element = SubElement(root, "object")
        SubElement(element, "name").text = printable(box.name)
        _add(element, [("difficult", box.difficult)])
        _add(SubElement(element, "bndbox"), zip(_CORNERS, box.corners, strict=True))
    indent(root)
    path.write_bytes(tostring(root, "utf-8"))


def declared_classes(folder: Path) -> list[str]:
    """The names in the labelmap.txt that CVAT adds, whose lines are `name:colour:parts:actions`."""
    path = folder / "labelmap.txt"
    lines = [line for line in read_lines(path) if line and not line.startswith("#")] if path.is_file() else []
    return [line.rsplit(":", 3)[0] for line in lines if line.count(":") >= 3]


class _Document:
    """A tree of elements that knows their lines."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.lines: dict[Element, int] = {}
        builder, parser = TreeBuilder(), expat.ParserCreate()

        def start(tag: str, attributes: dict[str, str]) -> None:
            self.lines[builder.start(tag, attributes)] = parser.CurrentLineNumber

        def refuse_entity(name: str, *_: object) -> None:
            raise ValueError(f"it declares the entity {name!r}, and entities are not expanded")

        parser.StartElementHandler = start
        parser.EndElementHandler = builder.end
        parser.CharacterDataHandler = builder.data
        parser.EntityDeclHandler = refuse_entity
        content = read_bytes(path, is_xml=True)
        try:
            parser.Parse(content, True)
        except (expat.ExpatError, ValueError, LookupError) as error:  # the last two also for an encoding
            cause = expat.ErrorString(error.code) if isinstance(error, expat.ExpatError) else error
            raise FormatError(f"{path}, line {parser.CurrentLineNumber}: not readable as XML: {cause}") from None
        finally:
            parser.StartElementHandler = None  # it refers to the parser
        self.root = builder.close()

    def place(self, element: Element) -> str:
        return f"{self.path}, line {self.lines[element]}"

    def only(self, parent: Element, tag: str) -> Element:
        if len(found := parent.findall(tag)) != 1:
            raise FormatError(f"{self.place(parent)}: <{parent.tag}> needs one <{tag}>, but has {len(found)}")
        return found[0]

    def number(self, parent: Element, tag: str) -> float:
        element = self.only(parent, tag)
        try:  # costs nothing, unlike a `with` block
            return parse_number((element.text or "").strip())
        except DataError:
            with blaming(f"{self.place(element)}: bad <{tag}>"):
                raise


def _box(document: _Document, element: Element) -> Box:
    name = document.only(element, "name")
    if not (text := class_name(name.text or "")):
        raise FormatError(f"{document.place(name)}: <name> is empty")
    if (difficult := _DIFFICULT.get(_text(element, "difficult").lower())) is None:
        place = document.place(element.findall("difficult")[0])
        raise FormatError(f"{place}: <difficult> is 0 or 1, not {_text(element, 'difficult')!r}")
    bounds = document.only(element, "bndbox")
    left, top, right, bottom = (document.number(bounds, tag) for tag in _CORNERS)
    return Box(text, (left, top, right, bottom), difficult, document.lines[element])


def _text(parent: Element, tag: str) -> str:
    return parent.findtext(tag, "").strip()


def _add(parent: Element, numbers: Iterable[tuple[str, float]]) -> None:
    for tag, number in numbers:
        SubElement(parent, tag).text = f"{number:.7g}"
