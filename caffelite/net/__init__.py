"""Nets: from a definition to layers wired by blobs, and weights in and out."""

from caffelite.net.net import Net

__all__ = ["Net"]
