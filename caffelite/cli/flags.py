"""Caffe's gflags syntax on argparse, and the flags that several commands share."""

import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from caffelite import device, log
from caffelite.errors import CaffeWarning, WeightsError, warn
from caffelite.files import StrPath
from caffelite.log import logger

if TYPE_CHECKING:
    from caffelite.net import Net


class Parser(ArgumentParser):
    """Takes `-flag v`, `--flag v`, `-flag=v` and `--flag=v`; for switches `-flag`, `-noflag` and `-flag=false`."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, description=description, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False)
        self._flags: set[str] = set()
        self._spellings = {"help": "--help"}

    def flag(self, name: str, value: str, help: str, **options: Any) -> None:
        self._flags.add(name)
        default = " (default: %(default)s)" if options.get("default") else ""
        self.add_argument(f"-{name}", metavar=value, help=help + default, **options)

    def switch(self, name: str, help: str, default: bool | None = False) -> None:
        self._spellings |= {name: f"-{name}=true", f"no{name}": f"-{name}=false"}
        self.flag(name, "=true|false", help, type=_boolean, nargs="?", default=default)

    def parse(self, arguments: Sequence[str]) -> Namespace:
        words = [self._respell(word) for word in arguments]
        # The intermixed parser allows flags between optional paths, but loses the defaults that help shows.
        return self.parse_args(words) if {"-h", "--help"} & set(words) else self.parse_intermixed_args(words)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")

    def _respell(self, word: str) -> str:
        bare = word.lstrip("-")
        if bare == word:
            return word
        return self._spellings.get(bare, f"-{bare}" if bare.partition("=")[0] in self._flags else word)


def add_state_flags(parser: Parser) -> None:
    parser.flag("level", "N", "the net's level, for include and exclude rules", type=int)
    parser.flag("stage", "A,B", "the net's stages, for include and exclude rules", type=comma_list, default=[])


def add_gpu_flag(parser: Parser) -> None:
    purpose = "run on the GPUs with these numbers, or on all; only `train` uses more than the first"
    parser.flag("gpu", "0,1|all", purpose, type=_gpu_list, default=[])


def add_ap_flag(parser: Parser, default: str | None = "Integral") -> None:
    from caffelite.net.average_precision import VERSIONS

    purpose = "how a detector's average precision is computed"
    parser.flag("ap_version", "|".join(VERSIONS), purpose, choices=VERSIONS, default=default)


def add_precision_flags(parser: Parser) -> None:
    from caffelite.net.precision import PRECISIONS

    purpose = "the type to compute in"
    parser.flag("precision", "|".join(PRECISIONS), purpose, type=str.lower, choices=PRECISIONS, default="f32")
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
    if items != ["all"] and not all(item.isdecimal() for item in items):
        raise ArgumentTypeError(f"must be numbers with commas between, or all, not '{text}'")
    return items


def _boolean(text: str) -> bool:
    yes, no = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
    if text.lower() not in yes + no:
        raise ArgumentTypeError(f"must be true or false, not '{text}'")
    return text.lower() in yes
