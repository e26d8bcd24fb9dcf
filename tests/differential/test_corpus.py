"""Other people's nets and models, against BVLC Caffe."""

import csv
import os
import re
import shutil
from pathlib import Path

import pytest

from caffelite import TEST

pytestmark = pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning")


def listed(*kinds):
    """The rows of the corpus's manifest, of these kinds, that BVLC Caffe loads."""
    if not (folder := os.environ.get("CAFFELITE_CORPUS")):
        return [pytest.param(None, id="no corpus")]
    with Path(folder, "manifest.tsv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] in kinds]
    return [pytest.param(row, id=row["path"]) for row in rows if row["loads_in_bvlc"] == "yes"]


@pytest.fixture
def local(corpus, tmp_path):
    """Gives a definition's path, with its databases copied to where it looks for them: opening one writes to it."""

    def local(path):
        definition = corpus / path
        for source in set(re.findall(r'^\s*source:\s*"(.+?)"', definition.read_text(errors="replace"), re.MULTILINE)):
            parts = Path(source).parts  # its author's folders may come before the definition's
            database = next(filter(Path.is_dir, (definition.parent.joinpath(*parts[n:]) for n in range(len(parts)))))
            assert (tmp_path / source).resolve().is_relative_to(tmp_path.resolve())
            shutil.copytree(database, tmp_path / source, copy_function=shutil.copyfile)
            (tmp_path / source).chmod(0o700)
        return str(definition)

    return local


@pytest.mark.parametrize("row", listed("deploy", "train"))
def test_a_net_has_the_same_blobs(row, local, compare, monkeypatch):
    monkeypatch.setenv("CAFFELITE_FORK", "bvlc")
    compare(definition=local(row["path"]), phase=TEST, passes=0)


@pytest.mark.parametrize("row", listed("weights"))
def test_a_model_gives_the_same_values(row, corpus, local, compare):
    compare(definition=local(row["prototxt"]), phase=TEST, passes=1, weights=str(corpus / row["path"]))
