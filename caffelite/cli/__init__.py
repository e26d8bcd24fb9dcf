"""The command line. Each command is a module with a `configure` and a `run`, whose docstring is its help."""

import importlib
import io
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from caffelite import __version__, device, log, plugins
from caffelite.cli.flags import CAFFE_COMMANDS, LOG_SWITCHES, Parser, comma_list
from caffelite.errors import CaffeError, CaffeWarning, did_you_mean, warn

COMMANDS = (
    "train",
    "test",
    "evaluate",
    "time",
    "demo",
    "run",
    "link_tools",
    "convert_imageset",
    "convert_annoset",
    "create_label_map",
    "get_image_size",
    "convert_arrays",
    "convert_mnist_data",
    "convert_mnist_siamese_data",
    "convert_cifar_data",
    "compute_image_mean",
    "extract_features",
    "db",
    "predict",
    "quantize",
    "import",
    "deploy",
    "export",
    "compare",
    "doctor",
    "summary",
    "draw",
    "plot",
    "parse_log",
    "device_query",
    "upgrade_net_proto_text",
    "upgrade_net_proto_binary",
    "upgrade_solver_proto_text",
)
_READING_NETS = (
    *("train", "test", "evaluate", "time", "extract_features", "predict", "quantize", "export", "compare"),
    *("deploy", "summary", "draw", "doctor", "upgrade_net_proto_text"),
)

TOOLS = {
    "caffe": "tools",
    "compute_image_mean": "tools",
    "convert_annoset": "tools",
    "convert_imageset": "tools",
    "create_label_map": "tools",
    "extract_features": "tools",
    "get_image_size": "tools",
    "upgrade_net_proto_binary": "tools",
    "upgrade_net_proto_text": "tools",
    "upgrade_solver_proto_text": "tools",
    "convert_cifar_data": "examples/cifar10",
    "convert_mnist_data": "examples/mnist",
    "convert_mnist_siamese_data": "examples/siamese",
}
"""The programs that Caffe and its SSD fork build, and their folders under `build`."""


def tool() -> int:
    """Be the one of Caffe's programs by whose name this process was started, with or without `.bin`."""
    from caffelite import compat

    compat.install()  # for the project's Python layers
    name = Path(sys.argv[0]).name.partition(".")[0]
    return main([name, *sys.argv[1:]] if name in COMMANDS else sys.argv[1:])


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if {"-version", "--version"} & set(arguments) and arguments[0] != "run":
        print(f"caffelite version {__version__}")
        return 0
    name = _take_command(arguments)
    if name is None:
        print(_overview())
        return 0
    if name not in COMMANDS:
        print(f"caffelite: unknown command '{name}'.{did_you_mean(name, COMMANDS)}\n\n{_overview()}", file=sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows writes to a file in a code page
    with warnings.catch_warnings(action="default", category=CaffeWarning), _keeping_interrupts():
        warnings.showwarning = _show_warning
        try:
            _run(name, arguments)
        except (CaffeError, OSError) as error:
            print(f"caffelite: error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("caffelite: interrupted", file=sys.stderr)
            return 130
    return 0


def parser_of(name: str) -> Parser:
    parser = Parser(f"caffelite {name}", _load(name).__doc__)
    _load(name).configure(parser)
    if name in _READING_NETS:
        purpose = "import these .py files or modules first, for the layer types that they define"
        parser.flag("layers", "A.py,B", purpose, type=comma_list, default=[])
    return parser


def _run(name: str, arguments: list[str]) -> None:
    parser = parser_of(name)
    flags = parser.parse(arguments)
    program = "caffe" if name in CAFFE_COMMANDS else name
    if rank := device.solver_rank():  # so that the link `caffe.INFO` leads to the first rank's log, which is whole
        program += f"-rank{rank}"
    with log.as_program(program, vars(flags)):
        for flag in parser.ignored:
            warn(f"-{flag} has no effect on `{parser.prog}`.")
        for source in flags.layers if name in _READING_NETS else ():
            plugins.import_layers(source)
        _load(name).run(flags)


def _take_command(arguments: list[str]) -> str | None:
    """Remove and return the first word that is neither a flag nor a flag's value: gflags allows flags anywhere."""
    for index, (before, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
        is_switch = before.lstrip("-").removeprefix("no") in ("h", "help", *LOG_SWITCHES)
        is_value = before.startswith("-") and "=" not in before and not is_switch
        if not word.startswith("-") and not is_value:
            return arguments.pop(index)
    return next((arguments.pop(index) for index, word in enumerate(arguments) if word in COMMANDS), None)


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _overview() -> str:
    commands = "\n".join(f"  {name:27}{(_load(name).__doc__ or name).splitlines()[0]}" for name in COMMANDS)
    advice = "`caffelite COMMAND --help` lists a command's flags, with an example. To begin, try `caffelite demo`."
    return f"usage: caffelite COMMAND [flags]\n\n{commands}\n\n{advice}"


@contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """A Ctrl-C that meets a finalizer would be printed and then forgotten. Have it come again a moment later."""
    usual = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
        else:
            usual(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"caffelite: warning: {message}", file=sys.stderr)
    log.to_files(logging.WARNING, str(message))
