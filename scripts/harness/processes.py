"""Running other engines and their tools, each in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from caffelite import CaffeError
from harness.engines import ENGINES


class EngineError(CaffeError):
    """An engine or its converter failed, or gave a wrong result."""


def exit_with(main: Callable[[], int | None]) -> None:
    """Run a script's `main`, and show its failure as one line."""
    try:
        sys.exit(main())
    except CaffeError as error:
        sys.exit(f"error: {error}")


def python_of(engine: str) -> Path | None:
    """The interpreter that has this engine, if any does."""
    if engine != "bvlc":
        modules = ["torch"] if engine == "pytorch" else ENGINES[engine].modules
        return Path(sys.executable) if all(map(find_spec, modules)) else None
    prefix = os.environ.get("CAFFELITE_BVLC")
    python = Path(prefix, "bin", "python").absolute() if prefix else None
    return python if python and python.exists() else None


def environment(program: object, threads: int | None = None) -> dict[str, str]:
    """Without the settings that hold OpenBLAS to an older CPU's kernels.

    This interpreter gets this process's modules, so that it times the same caffelite. Any other gets only the harness.
    """
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    if threads:
        variables |= dict.fromkeys(["CAFFELITE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
    scripts = Path(__file__).resolve().parents[1]
    path = os.pathsep.join(sys.path) if str(program) == sys.executable else str(scripts)
    return variables | {"GLOG_minloglevel": "2", "PYTHONPATH": path}


def run(*command: object, folder: Path | None = None, **variables: str) -> str:
    """Returns the command's log."""
    variables = environment(command[0]) | variables
    done = subprocess.run(list(map(str, command)), cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise _failure(done.returncode, done.stdout + done.stderr)
    return done.stderr


class Child:
    """A process that answers in lines of JSON, as a context manager. It is idle except during `answer` and `time`."""

    def __init__(self, name: str, command: list[object], threads: int, scratch: Path) -> None:
        self._log = scratch / f"{name}.log"
        with self._log.open("w") as log:
            # Python looks for modules in its folder first, and in the repository's root `caffe` is caffelite's alias.
            options = {"cwd": scratch, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            variables = environment(command[0], threads)
            self._process = subprocess.Popen(list(map(str, command)), env=variables, text=True, **options)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()

    def answer(self) -> dict[str, float]:
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise _failure(self._process.wait(), self._log.read_text(errors="replace"))

    def time(self, seconds: float) -> dict[str, float]:
        with suppress(BrokenPipeError):  # `answer` says why it ended
            print(seconds, file=self._process.stdin, flush=True)
        return self.answer()


class Worker(Child):
    """A running `harness.worker`."""

    def __init__(
        self, engine: str, precision: str, folder: Path, outputs: list[str], threads: int, scratch: Path
    ) -> None:
        self.results = scratch / f"{engine}.npz"
        arguments = engine, precision, folder, threads, self.results, *outputs
        super().__init__(engine, [python_of(engine), "-m", "harness.worker", *arguments], threads, scratch)


def _failure(status: int, output: str) -> EngineError:
    return EngineError(f"exit status {status}: {' '.join(output.strip().splitlines()[-3:])}")
