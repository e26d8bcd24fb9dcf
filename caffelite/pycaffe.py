"""pycaffe's Python half, from which some scripts import `Net` and the solvers."""

from caffelite._caffe import __getattr__ as __getattr__
