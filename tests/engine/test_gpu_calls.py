"""How often the GPU back end calls PyTorch's kernels, beside the same net in eager PyTorch."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import caffelite
from caffelite import layers as L
from caffelite.testing.fixtures import on_torch
from tests.engine.running import assert_near

torch = pytest.importorskip("torch", reason="the GPU back end needs PyTorch, from the gpu extra")

STAGES = 3, 4, 6, 3
WIDTH = 4  # ResNet-50's is 64. It changes no count
SHAPE = 4, 3, 64, 64
CLASSES = 10
NO_KERNELS = "empty", "new_empty", "_to_copy", "lift_fresh", "_unsafe_view"  # allocations, transfers and views


def resnet50(x, convolve, rectify, add, pool):
    x = pool(rectify(convolve(x, WIDTH, 7, 2)))
    for stage, blocks in enumerate(STAGES):
        for block in range(blocks):
            width, stride = WIDTH << stage, 2 if stage and not block else 1
            y = rectify(convolve(rectify(convolve(x, width, 1, stride)), width, 3, 1))
            x = rectify(add(convolve(y, 4 * width, 1, 1), x if block else convolve(x, 4 * width, 1, stride)))
    return x


def definition(training):
    def convolve(x, outputs, size, stride):
        settings = {"kernel_size": size, "stride": stride, "pad": size // 2, "weight_filler": {"type": "msra"}}
        x = L.Convolution(x, num_output=outputs, bias_term=False, **settings)
        return L.Scale(L.BatchNorm(x, in_place=True), bias_term=True, filler={"value": 0.3}, in_place=True)

    net = caffelite.NetSpec()
    net.x, net.label = L.Input(shape=[{"dim": list(SHAPE)}, {"dim": SHAPE[0]}], ntop=2)
    rectify, pool = lambda x: L.ReLU(x, in_place=True), lambda x: L.Pooling(x, kernel_size=3, stride=2)
    features = L.Pooling(resnet50(net.x, convolve, rectify, L.Eltwise, pool), pool=1, global_pooling=True)
    scores = L.InnerProduct(features, num_output=CLASSES, weight_filler={"type": "xavier"})
    net.y = L.SoftmaxWithLoss(scores, net.label) if training else L.Softmax(scores)
    return net.to_proto()


class Eager(torch.nn.Module):
    """It makes its layers in its first pass."""

    def __init__(self):
        super().__init__()
        self.layers, self.head = torch.nn.ModuleList(), torch.nn.Linear(32 * WIDTH, CLASSES)

    def forward(self, x):
        nn, numbers = torch.nn, iter(range(1000))

        def convolve(x, outputs, size, stride):
            if (number := next(numbers)) == len(self.layers):
                convolution = nn.Conv2d(x.shape[1], outputs, size, stride, size // 2, bias=False)
                self.layers.append(nn.Sequential(convolution, nn.BatchNorm2d(outputs)))
            return self.layers[number](x)

        x = resnet50(x, convolve, torch.relu_, torch.add, nn.MaxPool2d(3, 2, ceil_mode=True))
        return self.head(x.mean((2, 3)))


def takes_one_kernel(lists):
    """CUDA's `_foreach` calls loop over their tensors, unless those that meet are dense and lie alike."""

    def layout(x):
        return x.dtype, x.shape, [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]

    def is_dense(x):
        return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()

    return all(is_dense(x) and layout(x) == layout(xs[0]) for xs in zip(*lists, strict=True) for x in xs)


@contextmanager
def counting():
    calls = Counter()

    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            name = function.overloadpacket.__name__
            if name.startswith("_foreach"):
                lists = [argument for argument in arguments if isinstance(argument, list | tuple)]
                calls[name] += 1 if takes_one_kernel(lists) else len(lists[0])
            elif function.namespace == "aten" and not function.is_view and not name.startswith(NO_KERNELS):
                calls[name] += 1
            return function(*arguments, **options or {})

    with Counting():
        yield calls


def calls_of(run):
    """In a pass after the first few."""
    for _ in range(3):
        run()
    with counting() as calls:
        run()
    return calls


@pytest.fixture
def batch():
    random = np.random.default_rng(0)
    return {"x": random.standard_normal(SHAPE, np.float32), "label": random.integers(CLASSES, size=SHAPE[0])}


def new_solver(kind="SGD"):
    settings = f"base_lr: 0.01 lr_policy: 'fixed' momentum: 0.9 weight_decay: 1e-4 random_seed: 1 type: '{kind}'"
    return caffelite.get_solver(f"{settings} net_param {{ {definition(training=True)} }}")


def step(solver, batch):
    for name, values in batch.items():
        solver.net.blobs[name].assign(values)
    solver.step(1)


def test_inference_takes_no_more_calls_than_eager_pytorch(batch):
    model, x = Eager(), torch.from_numpy(batch["x"])
    model(x)
    with torch.no_grad():
        theirs = calls_of(lambda: model.eval()(x).softmax(1))
    with on_torch("torch-cpu"):
        net = caffelite.Net(definition(training=False), caffelite.TEST)
        ours = calls_of(lambda: net.forward(**batch))
    assert ours["convolution"] == theirs["convolution"] == 53
    assert ours.total() <= theirs.total(), (ours, theirs)


def test_a_training_step_takes_no_more_calls_than_eager_pytorch_with_its_fused_optimiser(batch):
    model, x, label = Eager(), torch.from_numpy(batch["x"]), torch.from_numpy(batch["label"])
    model(x)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4, fused=True)

    def eager_step():
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), label).backward()
        optimiser.step()

    theirs = calls_of(eager_step)
    with on_torch("torch-cpu"):
        solver = new_solver()
        ours = calls_of(lambda: step(solver, batch))
    for name in "convolution", "native_batch_norm", "native_batch_norm_backward", "convolution_backward":
        assert ours[name] == theirs[name] == 53
    assert ours.total() <= theirs.total(), (ours, theirs)


@pytest.mark.parametrize("kind", ["Nesterov", "AdaDelta", "Adam"])
def test_other_rules_update_all_weights_at_once_too(batch, kind):
    with on_torch("torch-cpu"):
        plain, other = (calls_of(partial(step, new_solver(name), batch)) for name in ("SGD", kind))
    assert other.total() < plain.total() + 25


def test_the_fused_calls_take_the_step_that_the_cpu_does(batch):
    solvers = [caffelite.get_solver(new_solver().param, precision="f64") for _ in range(2)]
    step(solvers[0], batch)
    with on_torch("torch-cpu"):
        step(solvers[1], batch)
    for blobs in zip(*(solver.net.params.values() for solver in solvers), strict=True):
        for expected, actual in zip(*blobs, strict=True):
            assert_near(actual.data, expected.data, 1e-7)


def waits_in(log):
    return [entry for entry in log if entry.startswith("wait")]


def test_inference_waits_for_the_device_only_to_read_the_output(batch):
    with on_torch("torch-fake") as log:
        net = caffelite.Net(definition(training=False), caffelite.TEST)
        for _ in range(3):
            log.clear()
            net.forward(**batch)
            assert log.count("convolution") == 53
            assert waits_in(log) == log[-1:] == ["wait: download"]


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_training_step_waits_only_for_its_loss_and_has_queued_all_work_by_then(batch, kind):
    with on_torch("torch-fake") as log:
        solver = new_solver(kind)
        for _ in range(3):
            log.clear()
            step(solver, batch)
            assert set(log[log.index(waits_in(log)[0]) :]) == {"wait: event"}
            last_event = max(place for place, entry in enumerate(log) if entry == "record")
            assert log[last_event:].count("convolution_backward") == 53
