"""All that keeps a project from running, found by reading it. Nothing of it is run or imported."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from caffelite import plugins
from caffelite.doctor import binaries, definitions, scripts
from caffelite.doctor.findings import Finding, Place, Topic, from_error
from caffelite.doctor.project import Project
from caffelite.errors import CaffeError, CaffeWarning, FileError
from caffelite.files import StrPath
from caffelite.log import logger

__all__ = ["Finding", "Topic", "examine"]

Check = Callable[[Path, Project], Iterable[Finding]]

_UNREAD = "It was not examined, so it may hide problems."
_CHECKS: dict[str, Check] = {
    ".py": scripts.check_python,
    ".ipynb": scripts.check_notebook,
    ".sh": scripts.check_shell,
    ".pyx": scripts.check_cython,
    ".cfg": definitions.check_cfg,
}


def examine(path: StrPath) -> tuple[list[Finding], Project]:
    """What is wrong with a file or with the files in a folder, and the project, which counts what was read."""
    project = Project(Path(path))
    # Scripts come first, since they may define the layer types that the nets use.
    project.files.sort(key=lambda file: file.suffix != ".py")
    what = "A folder could not be opened."
    findings = [Finding(Topic.NOTES, what, _UNREAD, Place(project.name_of(folder))) for folder in project.unreadable]
    examined: set[str] = set()
    for file in project.files:  # it grows by the files that these name
        with plugins.withheld(), _listening() as remarks:
            try:
                findings.extend(_examine(file, project, examined))
            except FileError as error:
                unread = from_error(error, file, project.name_of(file))
                findings.append(unread._replace(topic=Topic.NOTES, advice=_UNREAD))
            except CaffeError as error:
                findings.append(from_error(error, file, project.name_of(file)))
        findings += [from_error(remark, file, project.name_of(file), Topic.NOTES) for remark in remarks]
    return list(dict.fromkeys(findings)), project


@contextmanager
def _listening() -> Iterator[list[str]]:
    """Give a list that gets what caffelite logs or warns of within the block, which is then not shown."""
    remarks: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        remarks.append(record.getMessage())
        return False

    logger.addFilter(keep)
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            yield remarks
    finally:
        logger.removeFilter(keep)
    remarks += [str(warning.message) for warning in warned if warning.category is CaffeWarning]


def _examine(file: Path, project: Project, examined: set[str]) -> Iterable[Finding]:
    if os.path.exists(file) and not file.is_file():  # noqa: PTH110 (reading a pipe would never end)
        return []
    if stand_in := binaries.stand_in(file, project):
        return [stand_in]
    check = _check_for(file, project)
    if check is None or os.path.realpath(file) in examined:
        return []
    examined.add(os.path.realpath(file))
    return check(file, project)


def _check_for(file: Path, project: Project) -> Check | None:
    if file.name.startswith("._"):  # what macOS leaves beside each file of an archive
        return None
    if file.suffix.lower() in _CHECKS:
        return _CHECKS[file.suffix.lower()]
    if binaries.is_named_as_one(file):
        return binaries.check
    if definitions.is_named_as_one(file):
        return definitions.check_prototxt
    if project.is_named(file):
        return binaries.check if binaries.is_binary(file) else definitions.check_prototxt
    is_short_for_prototxt = file.suffix == ".pt" and not binaries.is_binary(file)  # PyTorch has that suffix too
    return definitions.check_prototxt if is_short_for_prototxt else None
