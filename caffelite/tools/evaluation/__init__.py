"""Scoring a trained classifier, detector or segmenter on each of its test examples exactly once."""

from caffelite.tools.evaluation.report import Evaluation
from caffelite.tools.evaluation.run import evaluate

__all__ = ["Evaluation", "evaluate"]
