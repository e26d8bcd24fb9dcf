"""What the planner makes of real nets on one fixed machine, and what CAFFELITE_DEBUG shows of that.

A change to a plan is not wrong, but it should be meant. `CAFFELITE_RECORD_PLANS=1` writes the plans anew.
"""

import os
import re
from pathlib import Path

import pytest

from caffelite import TEST, Net, get_solver, to_proto
from caffelite import layers as L
from caffelite.engine.cpu import Planning
from caffelite.errors import CaffeError
from caffelite.jit import Target, compiler, routine
from caffelite.kernels.costs import Caches
from caffelite.kernels.machine import Machine

MACHINE = Machine(Target(16, 32, "x86_64-unknown-linux-gnu", "skylake-avx512"), 4, Caches(12 * 1024, 256 * 1024))
LENET = Path(__file__).parents[2] / "data" / "lenet_deploy.prototxt"


def block(x, outputs, size, stride=1, *, group=1, relu=True):
    x = L.Convolution(x, num_output=outputs, kernel_size=size, stride=stride, pad=size // 2, group=group)
    x = L.Scale(L.BatchNorm(x, in_place=True), bias_term=True, in_place=True)
    return L.ReLU(x, in_place=True) if relu else x


def classifier(features):
    x = L.Pooling(features(L.Input(shape={"dim": [1, 3, 224, 224]})), pool=1, global_pooling=True)
    return to_proto(L.Softmax(L.InnerProduct(x, num_output=1000)))


def resnet18(x):
    x = L.Pooling(block(x, 64, 7, 2), kernel_size=3, stride=2, round_mode=1, pad=1)
    for outputs in 64, 128, 256, 512:
        for stride in 1 if outputs == 64 else 2, 1:
            residual = block(block(x, outputs, 3, stride), outputs, 3, relu=False)
            x = L.ReLU(L.Eltwise(block(x, outputs, 1, 2, relu=False) if stride == 2 else x, residual), in_place=True)
    return x


def mobilenet(x):
    x, channels = block(x, 32, 3, 2), 32
    for outputs in 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024:
        x = block(block(x, channels, 3, 2 if outputs > channels > 32 else 1, group=channels), outputs, 1)
        channels = outputs
    return x


NETS = {"lenet": lambda: LENET, "resnet18": lambda: classifier(resnet18), "mobilenet": lambda: classifier(mobilenet)}


def sections(text, topic):
    return re.findall(rf"^{topic}: .*\n(?:  .*\n)*", text, re.MULTILINE)


@pytest.mark.parametrize("name", NETS)
def test_the_plan_is_the_recorded_one(name, monkeypatch, capsys):
    class Planned(Exception):
        pass

    def stop(*arguments):
        raise Planned

    monkeypatch.setenv("CAFFELITE_DEBUG", "plan")
    monkeypatch.setattr(routine, "function_address", stop)  # this machine may not run that one's code
    net = Net(NETS[name](), TEST)
    net.runner.workspace.planning = Planning(MACHINE)
    with pytest.raises(Planned):
        net.forward()
    (plan,), record = sections(capsys.readouterr().err, "plan"), Path(__file__).with_name("plans") / f"{name}.txt"
    if os.environ.get("CAFFELITE_RECORD_PLANS"):
        record.write_text(plan, encoding="utf-8")
    assert plan == record.read_text(encoding="utf-8")


def test_weights_that_learn_are_packed_just_before_their_product(monkeypatch, capsys):
    x = L.DummyData(shape={"dim": [2, 8, 4, 4]})
    for outputs in 24, 40, 56:
        x = L.Convolution(x, num_output=outputs, kernel_size=1, weight_filler={"type": "xavier"})
    net = to_proto(L.Reduction(x, operation="SUMSQ", loss_weight=1))
    monkeypatch.setenv("CAFFELITE_DEBUG", "plan")
    get_solver(f"base_lr: 0.1 lr_policy: 'fixed' net_param {{ {net} }}").step(1)
    steps = re.findall(r"^  (copy|product) ", max(sections(capsys.readouterr().err, "plan"), key=len), re.MULTILINE)
    assert re.match(r"((copy )+product ){3}", " ".join(steps))


def test_the_debug_setting_shows_every_stage(monkeypatch, capsys):
    net = Net(LENET, TEST)
    net.forward()
    monkeypatch.setenv("CAFFELITE_DEBUG", " Graph, choices,asm")
    monkeypatch.setattr(compiler, "_addresses", {})
    net.blobs["data"].reshape(5, 1, 28, 28)
    net.forward()
    text = capsys.readouterr().err
    traced, lowered, sizes = sections(text, "graph")
    assert re.search(r"Convolution\(windows=.* -> \(s0=5, 20, 24, 24\)  # 'conv1'", traced)
    assert "Stencil(kind='max'" in lowered and "# guard" in sizes
    assert any(
        re.search(r"\d  direct sums", choice) and "winograd F(" in choice for choice in sections(text, "choices")
    )
    assert any("_product" in listing and "ret" in listing for listing in sections(text, "asm"))
    assert not sections(text, "plan")


def test_an_unknown_topic_is_an_error(monkeypatch):
    monkeypatch.setenv("CAFFELITE_DEBUG", "graphs")
    with pytest.raises(CaffeError, match="takes graph, choices, plan, asm or all, not 'graphs'"):
        Net(LENET, TEST).forward()
