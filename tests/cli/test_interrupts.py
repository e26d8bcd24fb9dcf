import signal
import time

import pytest

from caffelite.cli import main
from caffelite.tools.work import in_parallel


def test_a_ctrl_c_that_meets_a_finalizer_still_ends_the_command(heeding_ctrl_c, monkeypatch, capsys):
    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def run(flags):
        Interrupted()
        for _ in range(3000):
            time.sleep(0.01)

    monkeypatch.setattr("caffelite.cli.device_query.run", run)
    assert (main(["device_query"]), capsys.readouterr().err) == (130, "caffelite: interrupted\n")


def test_a_conversion_drops_the_work_that_it_has_queued(monkeypatch):
    monkeypatch.setenv("CAFFELITE_THREADS", "1")
    done = []

    def items():
        yield from range(32)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(in_parallel(lambda item: done.append(time.sleep(0.1)), items()))
    assert len(done) < 16
