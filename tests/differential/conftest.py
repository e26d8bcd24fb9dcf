import json
import os
import subprocess

import numpy as np
import pytest

import caffelite
from caffelite.testing import WHOLE_NET, Tolerance, assert_close
from tests.differential import observe


@pytest.fixture(scope="session")
def bvlc_process(bvlc):
    environment = os.environ | {"GLOG_minloglevel": "2", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [bvlc / "python", "-I", observe.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:
        yield child


@pytest.fixture
def compare(bvlc_process, tmp_path, monkeypatch):
    """Checks that `observe` finds the same in both implementations, which run in `tmp_path`."""

    def compare(**job):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "job.json").write_text(json.dumps(job))
        print(tmp_path, file=bvlc_process.stdin, flush=True)
        assert bvlc_process.stdout.readline() == "0\n", f"BVLC failed: {(tmp_path / 'log.txt').read_text()[:1000]}"
        with np.load("found.npz") as file:
            expected = dict(file)
        found = observe.observe(caffelite, **job)

        assert list(found) == list(expected)
        # A gradient that is zero in theory, such as that of a bias before a BatchNorm, is only the others' rounding.
        noise = 1e-6 * max([abs(v).max(initial=0) for key, v in expected.items() if key.startswith("diff")], default=0)
        gradient = Tolerance(absolute=noise, of_peak=WHOLE_NET.of_peak)
        for key, values in expected.items():
            tolerance = {"shape": Tolerance(), "data": WHOLE_NET, "diff": gradient}[key.split()[0]]
            assert_close(found[key], values, tolerance, key)

    return compare
