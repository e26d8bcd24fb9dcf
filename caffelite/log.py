"""Log lines in glog's format, which users' scripts parse: `I0102 08:55:12.899390  9318 solver.py:272] text`.

Progress goes to `logger.info` and is shown by default, as in Caffe. The description of a net being set up goes to
`logger.debug` and is shown only by the command line or after `init_log()`. `GLOG_minloglevel` silences both.
"""

import logging
import os
import sys
import threading
from datetime import datetime
from types import ModuleType

_SEVERITIES = (logging.DEBUG, logging.WARNING, logging.ERROR, logging.CRITICAL)

logger = logging.getLogger("caffelite")


class _GlogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        severity = {logging.WARNING: "W", logging.ERROR: "E", logging.CRITICAL: "F"}.get(record.levelno, "I")
        time = f"{datetime.fromtimestamp(record.created):%m%d %H:%M:%S.%f}"
        place = f"{threading.get_native_id():5} {record.filename}:{record.lineno}"
        # sys.stderr is looked up each time because progress bars and notebooks replace it.
        print(f"{severity}{time} {place}] {record.getMessage()}", file=sys.stderr, flush=True)


def _severity(level: int | None) -> int:
    if level is None:
        setting = os.environ.get("GLOG_minloglevel", "").strip()  # noqa: SIM112
        level = int(setting) if setting.isdecimal() else 0
    return _SEVERITIES[min(max(level, 0), len(_SEVERITIES) - 1)]


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Show all that Caffe logs from glog severity `level` up (0 to 3, by default `GLOG_minloglevel`)."""
    logger.setLevel(_severity(level) if stderr else max(_severity(level), logging.ERROR))


class _CallableModule(ModuleType):
    """pycaffe's function `caffe.log` has this module's name, so calling the module logs a line."""

    def __call__(self, message: str) -> None:
        logger.info(message, stacklevel=2)


sys.modules[__name__].__class__ = _CallableModule
logger.addHandler(_GlogHandler())
logger.propagate = False
logger.setLevel(max(_severity(None), logging.INFO))
