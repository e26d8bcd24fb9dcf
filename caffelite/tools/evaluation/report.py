"""What an evaluation found, and the files that it is saved as."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from caffelite.files import StrPath, explaining_write, replacing, together, write_bytes
from caffelite.tools.evaluation.matrix import draw_matrix
from caffelite.tools.evaluation.scorer import Facts, Scorer
from caffelite.tools.sheets import save_sheet

REPORT, MATRIX, SHEET = "report.json", "confusion.png", "mistakes.png"


@dataclass(frozen=True)
class Evaluation:
    """A score is None where it would be a share of nothing, such as the recall of a class that does not occur."""

    kind: str
    """One of classification, detection and segmentation."""
    examples: int
    summary: Facts
    classes: list[Facts]
    """Each one's label, name, count and scores."""
    _scorer: Scorer = field(repr=False)

    @classmethod
    def of(cls, scorer: Scorer, examples: int) -> "Evaluation":
        classes = [{"label": label, "name": scorer.name(label), **facts} for label, facts in scorer.by_class().items()]
        return cls(scorer.kind, examples, scorer.summary(), classes, scorer)

    @property
    def confusion(self) -> dict[tuple[int, int], int]:
        """The count of each pair of a true and a predicted label that occurs."""
        return dict(sorted(self._scorer.confusion.cells.items()))

    @property
    def mistakes(self) -> list[Facts]:
        """The worst first."""
        return [mistake.facts for mistake in self._scorer.worst_mistakes()]

    def matrix(self) -> Image.Image:
        return draw_matrix(self._scorer.confusion, self._scorer.name)

    def to_json(self) -> str:
        cells = sorted((*pair, count) for pair, count in self._scorer.confusion.cells.items())
        facts = {"kind": self.kind, "examples": self.examples, "summary": self.summary, "classes": self.classes}
        return json.dumps(facts | {"confusion": cells, "mistakes": self.mistakes}, allow_nan=False) + "\n"

    def save(self, folder: StrPath) -> list[Path]:
        """Write the report, the matrix and, if there are mistakes, their sheet. They replace an earlier run's."""
        report, matrix, sheet = (Path(folder, name) for name in (REPORT, MATRIX, SHEET))
        tiles = [mistake.tile for mistake in self._scorer.worst_mistakes()]
        with explaining_write(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
        with together():
            write_bytes(report, self.to_json().encode())
            with replacing(matrix) as draft:
                self.matrix().save(draft, "PNG")
            if tiles:
                save_sheet(tiles, sheet)
        if not tiles:
            sheet.unlink(missing_ok=True)
        return [report, matrix, sheet] if tiles else [report, matrix]
