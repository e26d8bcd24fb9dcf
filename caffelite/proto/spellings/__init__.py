"""What forks say in their own words, or leave unsaid, written as the layers and settings that we have.

`table` has what a layer tells by itself, and `homonyms` what takes the whole net or the user's word.
Rewriting a second time changes nothing.
"""

from collections.abc import Callable

from caffelite.errors import blaming
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.proto.spellings.homonyms import named_fork, resolve_homonyms
from caffelite.proto.spellings.table import rewrite_layer, users_types, warn_of_fixed_point

__all__ = ["named_fork", "rewrite_layer", "rewrite_spellings", "users_types"]


def rewrite_spellings(net: NetParameter, where: Callable[[int], str] = lambda number: "") -> None:
    """`where` gives a layer's file and line from its number, for errors."""
    warn_of_fixed_point(net)
    for number, layer in enumerate(net.layer):
        with blaming(where(number)):
            rewrite_layer(layer)
    resolve_homonyms(net, where)
