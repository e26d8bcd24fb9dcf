"""Nets that BVLC Caffe 1.0 reads, by exact rewrites of the layers and settings that it lacks."""

from caffelite.formats.plain.refusal import NotPlainError
from caffelite.formats.plain.rewriting import to_plain

__all__ = ["NotPlainError", "to_plain"]
