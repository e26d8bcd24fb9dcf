"""Handing this process over to another program."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import NoReturn

from caffelite.errors import CaffeError


def become(command: list[str], environment: Mapping[str, str] = os.environ) -> NoReturn:
    """Run a command in place of this process, so that it gets the signals and gives the exit status."""
    if sys.platform == "win32":  # where exec would not wait, and would lose the status
        sys.exit(subprocess.call(command, env=environment))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a shell's pipelines would inherit
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        raise CaffeError(f"Could not start {command[0]}: {error.strerror}") from None
