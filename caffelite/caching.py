"""A cached property that a fork cannot leave locked."""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's has a lock, which a child that was forked while another thread held it awaits for ever."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()
