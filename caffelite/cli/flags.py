"""Caffe's gflags syntax on argparse, and the flags that several commands share."""

import re
import warnings
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NoReturn

from caffelite import device, log
from caffelite.cli.gflags import Flag, scan
from caffelite.errors import CaffeWarning, DefinitionError, WeightsError, warn
from caffelite.files import StrPath
from caffelite.log import logger

if TYPE_CHECKING:
    from caffelite.net import Net


CAFFE_COMMANDS = "train", "test", "time", "device_query"
"""Those of Caffe's `caffe` tool. Each accepts the flags of all."""
_CAFFE_FLAGS = (
    "gpu", "solver", "model", "phase", "level", "stage", "snapshot", "weights", "iterations", "sigint_effect",
    "sighup_effect",
)  # fmt: skip

_IDLE_SWITCHES = "colorlogtostderr", "drop_log_memory", "stop_logging_if_full_disk", "symbolize_stacktrace"
_IDLE_FLAGS = (
    "v", "vmodule", "log_backtrace_at", "logbuflevel", "logbufsecs", "max_log_size", "logemaillevel", "logmailer",
    "tab_completion_columns", "tab_completion_word",
)  # fmt: skip
"""These tune parts of glog and gflags that are not here, such as buffers, so nothing is lost without them."""

LOG_SWITCHES = *(name for name, default in log.FLAGS.items() if isinstance(default, bool)), *_IDLE_SWITCHES


class Parser(ArgumentParser):
    """Takes `-flag v`, `--flag v`, `-flag=v` and `--flag=v`; for switches `-flag`, `-noflag` and `-flag=false`.

    Every command has glog's flags and gflags' own, which its help leaves out.
    """

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, description=description, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False)
        self._flags = set(log.FLAGS)
        self._switches = set(LOG_SWITCHES)
        self._tolerated = {"alsologtoemail", *(_CAFFE_FLAGS if prog.split()[-1] in CAFFE_COMMANDS else ())}
        self._rest: str | None = None
        self.ignored: list[str] = []
        """The flags that `parse` met and dropped, though they ask for something."""
        for name, default in log.FLAGS.items():
            kind = _boolean if isinstance(default, bool) else type(default)
            self.add_argument(f"-{name}", type=kind, default=SUPPRESS, help=SUPPRESS)

    def flag(self, name: str, value: str, help: str, **options: Any) -> None:
        self._flags.add(name)
        default = " (default: %(default)s)" if options.get("default") else ""
        self.add_argument(f"-{name}", metavar=value, help=help + default, **options)

    def switch(self, name: str, help: str, default: bool | None = False) -> None:
        self._switches.add(name)
        self.flag(name, "=true|false", help, type=_boolean, nargs="?", default=default)

    def rest(self, name: str, value: str, help: str) -> None:
        """Take all arguments as they are, for another program."""
        self._rest = name
        self.add_argument(name, metavar=value, help=help)

    def parse(self, arguments: Sequence[str]) -> Namespace:
        if self._rest and arguments and arguments[0] not in ("-h", "-help", "--help"):
            return Namespace(**{self._rest: list(arguments)})
        known = {*self._flags, *self._tolerated, *_IDLE_FLAGS, *_IDLE_SWITCHES, "undefok"}
        try:
            items = list(scan(arguments, known, self._switches))
        except ArgumentTypeError as error:
            self.error(str(error))
        flags = [item for item in items if isinstance(item, Flag)]
        if Flag("help", None) in flags:
            self.parse_args(["--help"])
        excused = [name for flag in flags if flag.name == "undefok" for name in comma_list(flag.value or "")]
        for name, value in flags:
            if name not in known and name not in excused and name.removeprefix("no") not in excused:
                guesses = [f" (did you mean -{guess}?)" for guess in get_close_matches(name, self._flags, 1)]
                self.error(f"unrecognized arguments: -{name}{''.join(guesses)}")
            if value and name in self._tolerated - self._flags:
                self.ignored.append(name)
        options = [f"-{name}={value}" for name, value in flags if name in self._flags]
        others = [item for item in items if isinstance(item, str)]
        end_of_flags = ["--"] if any(word.startswith("-") for word in others) else []
        return self.parse_args([*options, *end_of_flags, *others])

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def add_state_flags(parser: Parser) -> None:
    parser.flag("level", "N", "the net's level, for include and exclude rules", type=int)
    parser.flag("stage", "A,B", "the net's stages, for include and exclude rules", type=comma_list, default=[])


def add_shape_flag(parser: Parser, purpose: str) -> None:
    parser.flag("shape", "[NAME=]N,C,H,W", f"{purpose}; one flag for each input", type=_named_shape, action="append")


def given_shapes(flags: Namespace) -> dict[str, tuple[int, ...]] | tuple[int, ...] | None:
    """The shapes by name, or the one shape that has none."""
    shapes = dict(given := flags.shape or [])
    if len(shapes) < len(given) or ("" in shapes and len(shapes) > 1):
        raise DefinitionError("each of several -shape flags must name another input, as in -shape data=1,3,224,224")
    return shapes.get("") or shapes or None


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, dims = text.rpartition("=")
    return name, tuple(map(positive, re.split("[,xX]", dims.strip("[]() "))))


def add_gpu_flag(parser: Parser) -> None:
    purpose = "run on the GPUs with these numbers, or on all; only `train` uses more than the first"
    parser.flag("gpu", "0,1|all", purpose, type=_gpu_list, default=[])


def add_ap_flag(parser: Parser, default: str | None = "Integral") -> None:
    from caffelite.net.average_precision import VERSIONS

    purpose = "how a detector's average precision is computed"
    parser.flag("ap_version", "|".join(VERSIONS), purpose, choices=VERSIONS, default=default)


def add_precision_flags(parser: Parser, choices: tuple[str, ...] = ()) -> None:
    from caffelite.net.precision import PRECISIONS

    purpose, choices = "the type to compute in", choices or PRECISIONS
    parser.flag("precision", "|".join(choices), purpose, type=str.lower, choices=choices, default="f32")
    parser.flag("scales", "FILE", "for int8 and int16, from `caffelite quantize`; by default, beside the weights")


def precision_options(flags: Namespace, *weights: StrPath) -> dict[str, Any]:
    """Those flags as the keywords of a Net that is to get these weights."""
    from caffelite.net.scales_file import default_scales

    return {"precision": flags.precision, "scales": flags.scales or default_scales(flags.precision, *weights)}


def warn_if_untrained(net: "Net", flags: Namespace) -> None:
    if not flags.weights and not all(layer.self_sufficient for layer in net.wiring.layers if layer.blobs):
        warn("No -weights are given, so the net has the fillers' untrained values.")


def add_strict_flag(parser: Parser) -> None:
    parser.switch("strict", "refuse a net in which a layer gets no weights; -nostrict only warns", default=True)


@contextmanager
def needing_weights(flags: Namespace) -> Iterator[None]:
    """Unless `-nostrict` is given, a warning of missing weights in this block is an error."""
    try:
        with warnings.catch_warnings(action="error" if flags.strict else "default", category=CaffeWarning):
            yield
    except CaffeWarning as complaint:
        raise WeightsError(f"{complaint} Pass -nostrict to use the net anyway.") from None


def start_as_caffe(flags: Namespace) -> None:
    """Log all that Caffe's tool logs, and choose the device."""
    log.init_log()
    choose_device(flags)


def choose_device(flags: Namespace) -> None:
    if numbers := gpu_numbers(flags):
        device.set_device(numbers[device.solver_rank() % len(numbers)])
        device.set_mode_gpu()
        logger.info(f"Using GPUs {', '.join(map(str, numbers[: device.solver_count()]))}")


def gpu_numbers(flags: Namespace) -> list[int]:
    """Those that `-gpu` names. Where there is no GPU, that gives a warning and none."""
    if not flags.gpu or not (names := device.gpus()):
        return []
    numbers = list(range(len(names)) if flags.gpu == ["all"] else map(int, flags.gpu))
    for number in numbers:
        device.gpu_numbered(number, names)
    return numbers


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number of at least 1, not '{text}'")
    return int(text)


def _gpu_list(text: str) -> list[str]:
    items = text.lower().replace(",", " ").split()
    if items == ["-1"]:  # the CPU, in scripts for Caffe before 2015
        return []
    if items != ["all"] and not all(item.isdecimal() for item in items):
        raise ArgumentTypeError(f"must be numbers with commas between, or all, not '{text}'")
    return items


def _boolean(text: str) -> bool:
    yes, no = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
    if text.lower() not in yes + no:
        raise ArgumentTypeError(f"must be true or false, not '{text}'")
    return text.lower() in yes
