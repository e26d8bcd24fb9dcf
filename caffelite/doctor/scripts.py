"""Python scripts, notebooks and shell scripts, read as text."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path

from caffelite.doctor import references
from caffelite.doctor.findings import Finding, Place, Topic
from caffelite.doctor.project import Project
from caffelite.errors import FormatError

_STRING_OR_COMMENT = re.compile(
    r'''#.*|"""(?:[^"\\]++|\\[\s\S]|"(?!""))*+(?:""")?|"(?:[^"\\\n]++|\\[\s\S])*+"?'''
    r"""|'''(?:[^'\\]++|\\[\s\S]|'(?!''))*+(?:''')?|'(?:[^'\\\n]++|\\[\s\S])*+'?"""
)
_LARGEST_NOTEBOOK = 64 << 20  # bytes, which are mostly pictures
_STATEMENT = r"(?:^|[:;])[ \t]*+"
_PRINT = "print without parentheses."
_SYNTAX = {
    _PRINT: rf"{_STATEMENT}print(?:[ \t]++[^\s(=,.)]|[ \t]*+(?:\"|>>))",
    "exec without parentheses.": rf"{_STATEMENT}exec[ \t]++[^\s(=,.)]",
    "`except Error, name`, which is now `except Error as name`.": r"^[ \t]*+except\b *+(?:[\w.]++|\([^()]*+\)) *+,",
    "`raise Error, text`, which is now `raise Error(text)`.": rf"{_STATEMENT}raise +[\w.]++ *+,",
    "Backticks, which are now repr().": r"`[^`\n]++`",
    "<>, which is now !=.": r"<>",
    "An octal number such as 0755, which is now 0o755.": r"(?<![\w.])(?<![eE][+-])0++[1-9]\d*+(?![\w.])",
    "A number such as 10L, which is now 10.": r"\b\d++[lL]\b",
    "A string with the prefix ur.": r"\b[uU][rR]\"",
    "A tuple among a function's parameters.": r"\blambda *+\(|\bdef +\w++\((?:[\w ]++,)*+ *+\(",
    "async as a name.": r"\basync *+[=,)]",
}
_TABS = "Tabs and spaces mixed in the indentation."
_NAMES = re.compile(
    r"(?<![\w.])(xrange|raw_input|unicode|basestring|execfile)\b|\.(iteritems|itervalues|iterkeys|has_key)\("
    r"|^[ \t]*+(?:import|from) +(cPickle|cStringIO|StringIO|urllib2|ConfigParser|Queue|Tkinter)\b",
    re.MULTILINE,
)
_SERVES_BOTH = re.compile(r"\bsix\b|\bversion_info\b|\bImportError\b|\bNameError\b|\bfrom (past|builtins)\b")
_CONVERT = (
    "Convert it with `2to3 -w` (Python has it up to 3.12), then check each / between integers: it no longer floors."
)
_RENAME = "`2to3 -w` renames these."
_OLD_HABITS = {
    "np.float or its kin, which NumPy has removed.": r"\b(?:np|numpy)\.(?:float|int|object|str)\b",
    "A checkout of Caffe is put on sys.path.": r"(?i)\b(?:sys\.path\.insert|add_path)\(.*caffe",
    "cv2.dnn reads a Caffe or Darknet model, which OpenCV 5 cannot.": r"\bdnn\.readNetFrom(?:Caffe|Darknet)\b",
}
_RUN = "Start the script with `caffelite run SCRIPT`, which sees to it."
_OWN_TYPE = re.compile(r"""^[ \t]*+class \w++\([^()]*\btype ?= ?["'](\w+)["']""", re.MULTILINE)
_WEIGHTS = re.compile(r"""["'/]([\w.+-]++)(?<=\.caffemodel)["']""")
_MAKES_A_FILE = re.compile(r"(?i)save|write|out|dst|http|_iter_|\+ *[\"']|^\s*#")
_TOOL_FLAG = re.compile(r"""(?<![\w-])--?(solver|model|weights)[= ]["']?([\w./+-]++)(?![$*{,])""")


def check_python(file: Path, project: Project) -> Iterator[Finding]:
    source = _text(file, project)
    project.counts["script"] += 1
    project.own_types |= dict.fromkeys(_OWN_TYPE.findall(source), project.name_of(file))
    yield from _check_source(source, Place(project.name_of(file)), project)


def check_notebook(file: Path, project: Project) -> Iterator[Finding]:
    try:
        notebook = json.loads(project.read(file, _LARGEST_NOTEBOOK))
        cells = [cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]]
        sources = ["".join(c.get("source", c.get("input", ""))) if c["cell_type"] == "code" else "" for c in cells]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{file} is not a notebook that Jupyter can read.") from None
    project.counts["notebook"] += 1
    for number, source in enumerate(sources, 1):
        if not re.match(r"\s*%%(?!time|capture)", source):  # a cell in another language
            source = re.sub(r"(?m)^([ \t]*+)(?:\w+ *= *)?[%!?].*", r"\1pass", source)
            yield from _check_source(source, Place(project.name_of(file), cell=number), project)


def check_shell(file: Path, project: Project) -> Iterator[Finding]:
    source, name = re.sub(r"(?m)^[ \t]*+#.*", "", _text(file, project)), project.name_of(file)
    project.counts["script"] += 1
    tools = "Start it with `caffelite run`, after `caffelite link_tools` has laid those links."
    for line, _ in _matches(r"\bbuild/(?:tools|examples)/", source):
        yield Finding(Topic.NOTES, "A shell script calls the tools of a built Caffe.", tools, Place(name, line))
    for line, match in _matches(_TOOL_FLAG, source):
        if match[2].endswith((".prototxt", ".caffemodel")) and "_iter_" not in match[2]:
            yield from references.check_file(match[1], match[2], file, line, project)


def check_cython(file: Path, project: Project) -> Iterator[Finding]:
    advice = "Build it for this Python, or put NumPy in its place."
    yield Finding(Topic.NOTES, "A Cython module.", advice, Place(project.name_of(file)))


def _text(file: Path, project: Project) -> str:
    return re.sub(r"\r\n?", "\n", project.read(file).decode("utf-8-sig", "replace"))


def _check_source(source: str, place: Place, project: Project) -> Iterator[Finding]:
    code = _STRING_OR_COMMENT.sub(lambda found: '""' * (found[0][0] != "#") + "\n" * found[0].count("\n"), source)
    for what, line in _old_syntax(source, code):
        yield Finding(Topic.PYTHON2, what, _CONVERT, place._replace(line=line))
    if not _SERVES_BOTH.search(code):
        names = [(line, match[1] or match[2] or match[3]) for line, match in _matches(_NAMES, code)]
        own = {
            name for name in {name for _, name in names} if re.search(rf"\b{name} *=|(def|as|io import) {name}\b", code)
        }
        for line, name in names:
            if name not in own:
                yield Finding(Topic.PYTHON2, f"{name}, which Python 3 lacks.", _RENAME, place._replace(line=line))
    for what, pattern in _OLD_HABITS.items():
        for line, _ in _matches(pattern, source if "caffe" in pattern else code):
            yield Finding(Topic.NOTES, what, _RUN, place._replace(line=line))
    for line, _ in _matches(r"\.tostring\(\)", code):
        what = "An array's tostring(), which NumPy has removed and `caffelite run` cannot put back."
        yield Finding(Topic.NOTES, what, "Write tobytes().", place._replace(line=line))
    lines = source.split("\n") if ".caffemodel" in source else []
    for line, match in _matches(_WEIGHTS, source) if lines else ():
        if not project.namesakes(match[1]) and not _MAKES_A_FILE.search(lines[line - 1]) and match[1][0].isalnum():
            what, advice = (
                f"A script names {match[1]}, which is not in the project.",
                "Download it as the project says.",
            )
            yield Finding(Topic.NOTES, what, advice, place._replace(line=line))


def _old_syntax(source: str, code: str) -> list[tuple[str, int]]:
    """Python's parser stops at the first error, so patterns find them all, and the parser has the last word.

    `code` is the source with its strings emptied and without its comments.
    """
    found = [(what, line) for what, pattern in _SYNTAX.items() for line, _ in _matches(pattern, code)]
    if not found and not re.search(r"(?m)^ *\t", code):
        return []
    try:
        ast.parse(source)
    except TabError as error:
        return [*found, (_TABS, error.lineno or 0)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return found
    return [(_PRINT, line) for line, _ in _matches(rf"{_STATEMENT}print *>>", code)]  # it parses, and then fails


def _matches(pattern: str | re.Pattern[str], text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Each match, after the number of its line."""
    line, counted = 1, 0
    for match in (re.compile(pattern, re.MULTILINE) if isinstance(pattern, str) else pattern).finditer(text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        yield line, match
