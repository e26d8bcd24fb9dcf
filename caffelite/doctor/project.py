"""The files of a project, and finding the ones that they name."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from caffelite.errors import FileError
from caffelite.files import reading
from caffelite.layers import layer_type_list

_NOT_ITS_OWN = {"node_modules", "site-packages", "__pycache__"}
_PICTURES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".xml"}
_REPLACED = ("python/caffe", "src/caffe", "scripts/cpp_lint.py")  # in a checkout of Caffe, by caffelite
_MOST_TEXT = 4 << 20  # bytes, which take seconds to parse
_LEVELS_ABOVE = 4  # of a lone file, in which to look for what it names


class Project:
    """A folder or a lone file. Links to folders are not followed, since they lead to data sets or in circles."""

    def __init__(self, path: Path) -> None:
        self._root = path if path.is_dir() else None
        self.files: list[Path] = []
        """Those to examine."""
        self.unreadable: list[Path] = []
        """The folders that could not be listed."""
        self.counts = Counter[str]()
        """How many files of each kind have been read."""
        self.known_types = set(layer_type_list())
        self.own_types: dict[str, str] = {}
        """The script that registers each of the project's own layer types."""
        self._by_name: defaultdict[str, list[Path]] = defaultdict(list)
        self._named: set[str] = set()
        if self._root:
            self._walk(self._root)
        else:
            self.add(path)

    def add(self, file: Path) -> None:
        """Examine this file as a definition or a model, whatever its name is."""
        if not self.is_named(file):
            self._named.add(os.path.realpath(file))
            self.files.append(file)

    def is_named(self, file: Path) -> bool:
        return bool(self._named) and os.path.realpath(file) in self._named

    def name_of(self, file: Path) -> str:
        """What the report calls a file."""
        return os.path.relpath(file, self._root) if self._root and file.is_relative_to(self._root) else str(file)

    def read(self, file: Path, most: int = _MOST_TEXT) -> bytes:
        with reading(file, is_xml=True) as stream:
            content = stream.read(most + 1)
        if len(content) > most:
            raise FileError(f"{file} is larger than {most >> 20} MiB.")
        return content

    def find(self, name: str, user: Path) -> Path | None:
        """The file that `user` names, from whichever folder the project may be meant to run in."""
        candidates = (folder / name for folder in self._working_folders(user))
        return next(filter(os.path.exists, candidates), None)

    def namesakes(self, name: str) -> list[Path]:
        """The project's files and folders with the last part of this name. The likeliest comes first."""
        parts = PurePosixPath(name.replace("\\", "/")).parts
        found = self._by_name.get(parts[-1], []) if parts else []
        return sorted(found, key=lambda path: -len(set(path.parts) & set(parts)))

    def find_module(self, module: str, user: Path) -> tuple[Path, Path] | None:
        """A module's file, and the folder that must be on Python's path for it."""
        stem = module.replace(".", "/")
        tails = [f"{stem}.py", f"{stem}/__init__.py"]
        for tail in tails:
            if found := [path for path in self.namesakes(tail) if f"/{path.as_posix()}".endswith(f"/{tail}")]:
                nearest = max(found, key=lambda path: len(set(path.parents) & set(user.parents)))
                return nearest, nearest.parents[tail.count("/")]
        folders = [*self._working_folders(user), *map(Path, sys.path)]
        return next(((f / tail, f) for f in folders for tail in tails if os.path.isfile(f / tail)), None)  # noqa: PTH113

    def source_of(self, layer_type: str) -> Path | None:
        """The C++ file of a layer type, which forks name after it."""
        return next(iter(self._by_name.get(_source_key(f"{layer_type}layer.cpp"), [])), None)

    def _working_folders(self, user: Path) -> Iterator[Path]:
        if self._root and user.is_relative_to(self._root):
            yield from (folder for folder in user.parents if folder.is_relative_to(self._root))
        else:
            yield from (Path(os.path.normpath(user.parent / ("../" * up))) for up in range(_LEVELS_ABOVE))
        yield Path()

    def _walk(self, root: Path) -> None:
        replaced: tuple[str, ...] = ()
        for folder, folders, names in os.walk(root, onerror=lambda error: self.unreadable.append(Path(error.filename))):
            if "pyvenv.cfg" in names or "conda-meta" in folders:
                folders.clear()
                continue
            if "src" in folders and os.path.isfile(f"{folder}/src/caffe/proto/caffe.proto"):  # noqa: PTH113
                replaced += tuple(str(Path(folder, part)) for part in _REPLACED)
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NOT_ITS_OWN)
            pictures = {name for name in names if name[name.rfind(".") :].lower() in _PICTURES}
            names = sorted({*names} - pictures) + sorted(pictures)[:1]  # one stands for a data set's million
            for name in folders + names:
                self._by_name[_source_key(name)].append(Path(folder, name))
            self.files += [path for name in names if not str(path := Path(folder, name)).startswith(replaced)]


def _source_key(name: str) -> str:
    """A file's name, or for the C++ of a layer, only its letters."""
    return name.lower().replace("_", "") if name.endswith("layer.cpp") else name
