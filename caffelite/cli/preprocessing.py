"""The flags that say how an image becomes a net's input, for `predict`, `quantize` and `compare`."""

import sys
from argparse import Namespace
from dataclasses import replace

import numpy as np

from caffelite.cli.flags import Parser, comma_list
from caffelite.errors import DefinitionError, blaming
from caffelite.net import Net
from caffelite.tools.predict import read_mean
from caffelite.tools.preprocessing import Preprocessing, own_preprocessing

_STEPS = "images_dim", "channel_swap", "raw_scale", "mean_file", "mean_value", "input_scale", "std"


def add_image_flags(parser: Parser) -> None:
    parser.flag("channel_swap", "A,B,C", "the order of channels: 2,1,0 for BGR, '' for RGB", type=integers)
    parser.flag("raw_scale", "X", "the value of white, if not 255; drops the net's own mean and scale", type=float)
    parser.flag("mean_file", "FILE", "the mean, as .npy or binaryproto")
    parser.flag("mean_value", "A,B,C", "the mean of each channel, in the net's order, or one for all", type=numbers)
    parser.flag("input_scale", "A,B,C", "the factor after that, for each channel or for all", type=numbers)
    parser.flag("std", "A,B,C", "the divisor in its place, as in PyTorch", type=numbers)
    parser.flag("ext", "EXT", "take only such files from a folder")


def integers(text: str) -> list[int]:
    return [int(item) for item in comma_list(text)]


def numbers(text: str) -> list[float]:
    return [float(item) for item in comma_list(text)]


def choose_preprocessing(flags: Namespace, net: Net) -> Preprocessing:
    """The net's own steps, with those that the flags give in their place. It tells them in a line on stderr."""
    for one, other in ("mean_file", "mean_value"), ("input_scale", "std"):
        if getattr(flags, one) and getattr(flags, other):
            raise DefinitionError(f"give -{one} or -{other}, but not both")
    if flags.std and not all(flags.std):
        raise DefinitionError("-std is divided by, so it cannot be 0")
    steps, origin = own_preprocessing(net)
    if flags.raw_scale is not None:  # the net's mean and scale are meant for bytes
        steps = replace(steps, raw_scale=flags.raw_scale, mean=np.zeros(1), scale=(1,))
    if getattr(flags, "images_dim", None):
        steps = steps.with_crops(flags.images_dim, 1 if flags.center_only else 10)
    if flags.channel_swap is not None:
        steps = replace(steps, channel_swap=flags.channel_swap or range(steps.shape[0]))
    if flags.mean_file:
        mean = read_mean(flags.mean_file)
        with blaming(flags.mean_file):
            steps = steps.with_mean(mean)
    if flags.mean_value:
        steps = steps.with_mean(np.array(flags.mean_value))
    if scale := flags.input_scale or [1 / std for std in flags.std or ()]:
        steps = replace(steps, scale=scale)
    given = " ".join(f"-{name}" for name in _STEPS if getattr(flags, name, None) is not None)
    print(f"Preprocessing ({origin}{f', with {given}' * bool(given)}): {steps}", file=sys.stderr)
    return steps
