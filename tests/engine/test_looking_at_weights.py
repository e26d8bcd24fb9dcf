"""Weights are packed again when users change them, however slightly, and not when they only look."""

import numpy as np
import pytest

from caffelite import Net
from caffelite.engine.cpu.preparation import Preparation
from caffelite.engine.memory import Memory
from caffelite.ir.dtypes import F32


@pytest.fixture
def packings(monkeypatch):
    calls, compute = [], Preparation._compute
    monkeypatch.setattr(Preparation, "_compute", lambda *arguments: calls.append(None) or compute(*arguments))
    return calls


@pytest.fixture(params=[5, 70_001], ids=["small", "large"])
def net(request):
    net = Net(f"""
        layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: 1 dim: {request.param} }} }} }}
        layer {{ name: "ip" type: "InnerProduct" bottom: "x" top: "y" inner_product_param {{ num_output: 7 }} }}
    """)
    net.blobs["x"].data[...] = 1
    net.forward()
    return net


@pytest.mark.parametrize("hold", [False, True])
def test_looking_packs_nothing(net, packings, hold):
    held = []
    for passes in 1, 1, 2, 6, 1:
        held += [blob.data for blob in net.params["ip"]]
        if not hold:
            held.clear()
        for _ in range(passes):
            net.forward()
    assert not packings


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("passes", range(6))
def test_a_write_is_seen_however_long_ago_the_last_look_was(net, hold, passes):
    weights = net.params["ip"][0]
    held = [weights.data][: int(hold)]
    for _ in range(passes):
        net.forward()
    (held[0] if hold else weights.data)[-1, -1] = 3
    assert net.forward()["y"].tolist() == [[0] * 6 + [3]]


@pytest.mark.parametrize("count", [3, 300_001])
def test_every_bit_counts_in_a_comparison(count):
    values = np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32).view(np.float32)
    original = Memory.of(values, F32)
    copy = original.copy()
    for place in 0, count // 2, count - 1:
        for bit in range(32):
            assert copy.holds_the_same(original)
            copy.array.view(np.uint32)[place] ^= 1 << bit
            assert not copy.holds_the_same(original)
            copy.array.view(np.uint32)[place] ^= 1 << bit
