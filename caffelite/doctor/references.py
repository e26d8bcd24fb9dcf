"""The files and the Python modules that a prototxt names."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from caffelite.doctor import binaries
from caffelite.doctor.findings import Finding, Place, Topic
from caffelite.doctor.project import Project
from caffelite.encoding import to_native
from caffelite.proto.syntax import Field, unquoted, walk

_DATA = (
    "The data",
    "Get or make it as the project says; `caffelite convert_imageset` and `convert_annoset` make databases. "
    "To feed the net arrays instead, replace its data layer with an Input.",
)
_MEAN = "The mean", "Get it, make it with `caffelite compute_image_mean`, or write mean_value instead."
_NET = "The net", "Get it, or run the project's script that writes the net."
_SOLVER = "The solver", "Get it, or run the project's script that writes it."
_ROLES = {
    **dict.fromkeys(["source", "root_folder"], _DATA),
    **dict.fromkeys(["mean_file", "meanfile"], _MEAN),
    **dict.fromkeys(["net", "train_net", "test_net", "model"], _NET),
    "solver": _SOLVER,
    "weights": ("The weights file", "Download it as the project says."),
    "label_map_file": ("The label map", "Get it, or write it with `caffelite create_label_map`."),
    "name_size_file": ("The list of sizes", "Get it, or write it with `caffelite get_image_size`."),
}


def check(root: Field, file: Path, project: Project) -> Iterator[Finding]:
    for block in walk(root):
        if block.name == "python_param" and block.text_of("module"):
            yield from _check_module(block, file, project)
        for field in block.fields:
            if field.name in _ROLES and field.value and field.value[0] in "\"'":
                value = to_native(unquoted(field.value))
                for name in filter(None, map(str.strip, value.split(",") if field.name == "weights" else [value])):
                    yield from check_file(field.name, name, file, field.line, project)


def check_file(role: str, name: str, user: Path, line: int, project: Project) -> Iterator[Finding]:
    """Look for a file that `user` names in a field or a flag such as `source` or `net`."""
    (title, advice), found = _ROLES[role], project.find(name, user)
    place = Place(project.name_of(user), line)
    if found is None:
        what = f"{title} {name} is not there."
        if namesakes := project.namesakes(name):
            what += f" The project has {project.name_of(namesakes[0])}."
            advice = f"If that is the one, correct the path. If not: {advice}"
        yield Finding(Topic.MISSING, what, advice, place)
    elif _ROLES[role] in (_NET, _SOLVER) or binaries.is_named_as_one(found):
        project.add(found)
    elif found.is_file() and (stand_in := binaries.stand_in(found, project)):
        yield stand_in


def _check_module(block: Field, file: Path, project: Project) -> Iterator[Finding]:
    module, name, place = block.text_of("module"), block.text_of("layer"), Place(project.name_of(file), block.line)
    if not (found := project.find_module(module, file)):
        advice = "Get it from the project or from its fork of Caffe, and put its folder on PYTHONPATH."
        yield Finding(Topic.MISSING, f"The Python layers' module {module} is not there.", advice, place)
        return
    source, folder = found
    if source.is_file() and not re.search(rb"\b%s\b|import \*" % re.escape(name.encode()), project.read(source)):
        what = f"{project.name_of(source)} has no class {name}."
        yield Finding(Topic.MISTAKES, what, "Correct the python_param.", place)
    elif str(folder.absolute()) not in sys.path:
        what = f"Python layers come from the folder {project.name_of(folder)}/"
        yield Finding(Topic.NOTES, what, "Put that folder on PYTHONPATH, unless the script does.", place)
