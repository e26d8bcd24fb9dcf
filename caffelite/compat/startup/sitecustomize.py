"""Python imports this as it starts, if this folder is on PYTHONPATH. `compat.environment` puts it there.

A script may start any other Python, Python 2 included, so the syntax here is what they all read.
"""

import os
import sys

_here = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [folder for folder in sys.path if folder != _here]

_this = sys.modules.pop(__name__)
try:
    __import__(__name__)  # the one that this file hides, as on Debian
except ImportError:
    sys.modules[__name__] = _this

try:
    from caffelite import compat
except ImportError:
    pass  # another Python, which has no caffelite
else:
    compat.hook_imports()
