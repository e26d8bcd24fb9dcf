"""The fake CUDA device catches the faults that it is there for, and transfers are queued in the right order."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from caffelite.ir.ops.callbacks import callback
from caffelite.ir.ops.rows import ScatterAdd
from tests.engine.running import evaluate

torch = pytest.importorskip("torch", reason="the GPU back end needs PyTorch, from the gpu extra")

from caffelite.engine.gpu import rules, values  # noqa: E402
from caffelite.testing.fake_cuda import DEVICE, CudaError, Event, Stream, fake_cuda  # noqa: E402

X = np.arange(1.0, 5.0)


@pytest.fixture(autouse=True)
def log():
    with fake_cuda() as log:
        yield log


@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        (lambda x: x + torch.ones(4), "host tensor"),
        (lambda x: torch.cat([x[:2], torch.ones(2)]), "host tensor"),
        (lambda x: torch.from_numpy(x.numpy()), "NumPy"),
        (lambda x: x * x[0].item(), "waits"),
        (lambda x: x * x.tolist()[0], "waits"),
        (lambda x: x if x.any() else -x, "waits"),
        (lambda x: torch.add(x, x, alpha=x[0]), "waits"),
        (lambda x: x[x > 0], "waits"),
        (lambda x: x.nonzero(), "waits"),
        (lambda x: x.cpu(), "waits.*download"),
        (lambda x: torch.ones(4).copy_(x), "waits.*download"),
        (lambda x: torch.ones(4).to(x.device), "waits.*upload"),
        (lambda x: torch.ones(4).to(x.device, non_blocking=True), "waits.*upload"),
        (lambda x: torch.tensor(X, device=x.device), "waits.*upload"),
        (lambda x: torch.cuda.synchronize(x.device), "waits.*synchronize"),
        (lambda x: values.Arriving(x).wait(), "waits.*event"),
        (lambda x: x.index_add(0, x.long() - 1, x), "any order"),
        (lambda x: torch.ops.aten.avg_pool2d_backward(*[x.view(1, 1, 2, 2)] * 2, 3, 1, 1, False, True, 1), "pad"),
    ],
)
def test_a_faulty_rule_is_caught(monkeypatch, rule, fault):
    monkeypatch.setitem(rules.FUNCTIONS, "absolute", rule)
    with pytest.raises(CudaError, match=fault):
        evaluate(abs, X)


def test_a_pass_waits_only_when_its_result_is_read(log):
    assert_array_equal(evaluate(abs, -X), X)
    assert log == ["upload", "abs", "wait: download"]


def test_a_callback_may_wait(log):
    assert_array_equal(evaluate(lambda x: callback(lambda x: [x[::-1]], [(4,)], x)[0], X), X[::-1])
    assert log.count("wait: download") == 2


def test_rows_are_added_without_atomics_and_the_users_setting_stays():
    assert_array_equal(evaluate(ScatterAdd(2), X.reshape(4, 1), [0, 1, 1, 0]), [[5], [5]])
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("owner", "call", "fault"), [(Stream, "wait_stream", "without waiting"), (torch.Tensor, "record_stream", "record")]
)
def test_an_upload_needs_each_of_its_precautions(monkeypatch, owner, call, fault):
    monkeypatch.setattr(owner, call, lambda *_: None)
    with pytest.raises(CudaError, match=fault):
        evaluate(abs, X)


def test_a_download_is_garbage_until_an_event_behind_it_is_awaited():
    early = Event()
    early.record(torch.cuda.current_stream(DEVICE))
    arriving = values.Arriving(torch.ones(3, device=DEVICE))
    early.synchronize()
    assert arriving._copy.isnan().all()
    assert arriving.wait().tolist() == [1, 1, 1]
