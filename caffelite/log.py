"""Log lines in glog's format, which users' scripts parse: `I0102 08:55:12.899390  9318 solver.py:272] text`.

Progress goes to `logger.info` and is shown by default, as in Caffe. The description of a net being set up goes to
`logger.debug` and is shown only by the command line or after `init_log()`. `GLOG_minloglevel` silences both.
With glog's other `FLAGS`, the log also goes to files.
"""

import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from caffelite.errors import CaffeError, warn

_SEVERITIES = (logging.DEBUG, logging.WARNING, logging.ERROR, logging.CRITICAL)
_SEVERITY_NAMES = ("INFO", "WARNING", "ERROR", "FATAL")

FLAGS: dict[str, Any] = {
    "minloglevel": 0,
    "log_dir": "",
    "log_link": "",
    "logfile_mode": 0o664,
    "log_prefix": True,
    "logtostderr": False,
    "alsologtostderr": True,
    "stderrthreshold": 2,
}
"""glog's flags, with the defaults of Caffe's tools. A variable `GLOG_name` changes a default."""

logger = logging.getLogger("caffelite")


class _GlogHandler(logging.Handler):
    """Writes to stderr, and to a file for each severity that holds the lines of that severity and above."""

    def __init__(self, program: str, given: Mapping[str, Any]) -> None:
        super().__init__()
        self.program = program
        self.given = given
        self.flags = {name: given[name] if name in given else _default(name) for name in FLAGS}
        self._paths: dict[str, Path] = {}

    def emit(self, record: logging.LogRecord) -> None:
        flags = self.flags
        if flags["logtostderr"] or flags["alsologtostderr"] or _severity_of(record) >= flags["stderrthreshold"]:
            # sys.stderr is looked up each time because progress bars and notebooks replace it.
            print(self.format(record), file=sys.stderr, flush=True)
        self.save(record)

    def format(self, record: logging.LogRecord) -> str:
        if not self.flags["log_prefix"]:
            return record.getMessage()
        time = f"{datetime.fromtimestamp(record.created):%m%d %H:%M:%S.%f}"
        place = f"{threading.get_native_id():5} {record.filename}:{record.lineno}"
        return f"{_SEVERITY_NAMES[_severity_of(record)][0]}{time} {place}] {record.getMessage()}"

    def save(self, record: logging.LogRecord) -> None:
        """Add a line to the files, if any are asked for. As in glog, a failure does not end the program."""
        if self.flags["logtostderr"] or (self.flags["alsologtostderr"] and not self.flags["log_dir"]):
            return
        try:
            for severity in _SEVERITY_NAMES[: _severity_of(record) + 1]:
                if severity not in self._paths:
                    self._paths[severity] = self._create(severity)
                with self._paths[severity].open("a", encoding="utf-8", errors="backslashreplace") as file:
                    print(self.format(record), file=file)
        except OSError as error:
            self.flags["logtostderr"] = True
            warn(f"The log goes to stderr only, as its file cannot be written: {error}")

    def _create(self, severity: str) -> Path:
        """A file with glog's name and header, and the link `program.SEVERITY` to it."""
        import platform
        import tempfile

        now, host = datetime.now(), platform.node()
        user = os.environ.get("USER") or os.environ.get("USERNAME") or "invalid-user"
        folder = Path(self.flags["log_dir"] or tempfile.gettempdir()).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{self.program}.{host}.{user}.log.{severity}.{now:%Y%m%d-%H%M%S}.{os.getpid()}"
        mode = self.flags["logfile_mode"]
        with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            print(f"Log file created at: {now:%Y/%m/%d %H:%M:%S}", file=file)
            print(f"Running on machine: {host}", file=file)
            print("Log line format: [IWEF]mmdd hh:mm:ss.uuuuuu threadid file:line] msg", file=file)
        _relink(folder / f"{self.program}.{severity}", path.name)
        if self.flags["log_link"]:
            _relink(Path(self.flags["log_link"], f"{self.program}.{severity}"), path)
        return path


def _relink(link: Path, target: Path | str) -> None:
    with suppress(OSError):  # not every file system has links, and a file of that name stays
        if link.is_symlink():
            link.unlink()
        link.symlink_to(target)


def _default(name: str) -> Any:
    """A flag's default, with its variable read as leniently as by glog. Caffe's tools override one of those."""
    default, text = FLAGS[name], os.environ.get(f"GLOG_{name}")
    if text is None or name == "alsologtostderr":
        return default
    if isinstance(default, bool):
        return text[:1] in "tTyY1"
    if isinstance(default, int):
        return int(text) if text.strip().isdecimal() else 0
    return text


def _severity_of(record: logging.LogRecord) -> int:
    return sum(record.levelno >= level for level in _SEVERITIES[1:])


def _level(severity: int) -> int:
    return _SEVERITIES[min(max(severity, 0), len(_SEVERITIES) - 1)]


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Log all that Caffe logs from glog severity `level` up (0 to 3, by default `GLOG_minloglevel`).

    It goes to stderr, where `stderr=False` leaves only errors, and to files if `GLOG_log_dir` names a folder.
    """
    flags = _handler.flags
    flags |= {name: _default(name) for name in FLAGS.keys() - _handler.given.keys() - {"logtostderr"}}
    severity = flags["minloglevel"] if level is None else level
    if not stderr and flags["log_dir"]:
        flags["alsologtostderr"] = False
    elif not stderr:
        severity = max(severity, 2)
    logger.setLevel(_level(severity))


def reread_level() -> None:
    """Obey a `GLOG_minloglevel` that has changed since it was last read."""
    severity = _default("minloglevel")
    if "minloglevel" not in _handler.given and severity != _handler.flags["minloglevel"]:
        _handler.flags["minloglevel"] = severity
        logger.setLevel(max(_level(severity), logging.INFO))


@contextmanager
def as_program(name: str, flags: Mapping[str, Any]) -> Iterator[None]:
    """Log as a tool of this name does with these flags. An error that ends the block is the files' last line."""
    usual = _replace_handler(_GlogHandler(name, flags))
    if "minloglevel" in flags:
        logger.setLevel(max(_level(flags["minloglevel"]), logging.INFO))
    try:
        yield
    except (CaffeError, OSError) as error:
        to_files(logging.ERROR, str(error))
        raise
    finally:
        _replace_handler(usual)


def _replace_handler(new: _GlogHandler) -> _GlogHandler:
    global _handler
    old, _handler = _handler, new
    logger.removeHandler(old)
    logger.addHandler(new)
    return old


def to_files(level: int, message: str) -> None:
    """Log a message that stderr gets in another way."""
    if logger.isEnabledFor(level):
        _handler.save(logger.makeRecord(logger.name, level, *logger.findCaller(stacklevel=2)[:2], message, (), None))


def set_logging_disabled() -> None:
    """Show only errors. The name is from FlowNet's Caffe."""
    logger.setLevel(logging.ERROR)


class _CallableModule(ModuleType):
    """pycaffe's function `caffe.log` has this module's name, so calling the module logs a line."""

    def __call__(self, message: str) -> None:
        logger.info(message, stacklevel=2)


sys.modules[__name__].__class__ = _CallableModule
_handler = _GlogHandler("caffe", {})
logger.addHandler(_handler)
logger.propagate = False
logger.setLevel(max(_level(_default("minloglevel")), logging.INFO))
