import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffelite.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of PNG files, and checks its exit status. Gives all that was printed."""
    monkeypatch.chdir(tmp_path)
    noise = np.random.default_rng(0)
    for name in "a.png", "b.png", "my a.png", "é.png":
        Image.fromarray(noise.integers(256, size=(9, 12, 3), dtype=np.uint8)).save(name)
    Path("list.txt").write_bytes(b"a.png 3\nb.png 1\n")

    def run(line, status=0):
        result = main(shlex.split(line))
        output = "".join(capsys.readouterr())
        assert result == status, output
        return output

    return run
