"""What only the GPU back end has: choosing it, and values on a device. The other suites run on it as well."""

import gc
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import caffelite
from caffelite import CaffeError, device, dnn
from caffelite.cli import main
from caffelite.engine import Convolution, TransposedConvolution, Window, uniform
from caffelite.errors import CaffeWarning
from caffelite.ir.dtypes import BF16, BIASED8, F16, INT16, NARROW_DTYPES, SKEWED8
from caffelite.ir.ops import pointwise
from caffelite.ir.ops.narrowing import narrowed, quantized
from caffelite.kernels import formula
from caffelite.testing.fixtures import GPU_DEVICES, on_torch
from tests.engine.running import assert_near, evaluate, with_gradients
from tests.engine.test_promise import NET, new_net

SOLVER = """
base_lr: 0.05 lr_policy: "fixed" momentum: 0.9 random_seed: 1 max_iter: 4 snapshot_prefix: "it"
net_param {
  layer { name: "d" type: "DummyData" top: "x" top: "l" dummy_data_param {
    shape { dim: [4, 3, 5, 5] } shape { dim: 4 } data_filler { type: "gaussian" } data_filler { value: 1 } } }
  layer { name: "c" type: "Convolution" bottom: "x" top: "c"
          convolution_param { num_output: 4 kernel_size: 3 weight_filler { type: "xavier" } } }
  layer { name: "drop" type: "Dropout" bottom: "c" top: "c" }
  layer { name: "f" type: "InnerProduct" bottom: "c" top: "f"
          inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "f" bottom: "l" top: "loss" }
}
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="the GPU back end needs PyTorch, from the gpu extra")


@pytest.fixture(params=["torch-cpu", *GPU_DEVICES])
def gpu(request, monkeypatch):
    """GPUs 0 and 1 are both this device. The mode is still the CPU."""
    with on_torch(request.param):
        name = device.current_gpu()
    monkeypatch.setenv("CAFFELITE_GPUS", f"{name},{name}")
    return name


@pytest.fixture
def two_cuda_devices(torch, monkeypatch):
    monkeypatch.delenv("CAFFELITE_GPUS")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(device, "_chosen", "")


@pytest.fixture
def transfers(gpu, monkeypatch):
    """The size of each array that goes to the device or comes from it, in GPU mode."""
    from caffelite.engine.gpu import values

    sizes, on_host = [], values._on_host

    def noting(memory, floats, layout):
        sizes.append(memory.size // floats.itemsize)
        return on_host(memory, floats, layout)

    monkeypatch.setattr(values, "_on_host", noting)
    caffelite.set_mode_gpu()
    return sizes


def held_tensor(blob):
    return getattr(blob.data_storage._state, "tensor", None)


def on_both(gpu, function, *arrays):
    with device.using_gpu(gpu):
        ours = evaluate(function, *arrays)
    return ours, evaluate(function, *arrays)


def command(*words, folder):
    line = [sys.executable, "-m", "caffelite", *words]
    return subprocess.run(line, cwd=folder, check=True, capture_output=True, text=True, timeout=120).stderr


class TestChoosing:
    def test_the_cpu_never_imports_torch(self):
        script = f"import sys, caffelite as c; c.set_mode_cpu(); c.get_solver({SOLVER!r}).step(1); print(*sys.modules)"
        assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()

    def test_a_missing_extra_is_named(self, monkeypatch):
        monkeypatch.delenv("CAFFELITE_GPUS")
        monkeypatch.setitem(sys.modules, "torch", None)
        with pytest.warns(CaffeWarning, match=r"extra is missing.*caffelite\[gpu\].*running on the CPU"):
            caffelite.set_mode_gpu()
        assert device.current_gpu() is None

    def test_a_missing_gpu_is_named(self, torch, monkeypatch):
        monkeypatch.delenv("CAFFELITE_GPUS")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        with pytest.warns(CaffeWarning, match="finds no GPU.*running on the CPU"):
            caffelite.set_mode_gpu()
        assert device.current_gpu() is None

    def test_the_device_and_the_mode_are_apart(self, two_cuda_devices):
        caffelite.set_device(1)
        assert device.current_gpu() is None
        caffelite.set_mode_gpu()
        assert device.current_gpu() == "cuda:1"
        with pytest.raises(CaffeError, match=r"no GPU 2\. The GPUs are: 0, 1"):
            caffelite.set_device(2)

    def test_a_solver_chooses(self, two_cuda_devices):
        caffelite.get_solver(SOLVER + "solver_mode: GPU device_id: 1")
        assert device.current_gpu() == "cuda:1"

    @pytest.mark.parametrize(("rank", "name"), [(0, "cuda:1"), (1, "cuda:0"), (2, "cuda:1")])
    def test_ranks_take_the_listed_gpus_in_turn(self, two_cuda_devices, monkeypatch, rank, name):
        from caffelite.cli import flags

        monkeypatch.setattr(device, "_solver_rank", rank)
        flags.start_as_caffe(SimpleNamespace(gpu=["1", "0"]))
        assert device.current_gpu() == name

    def test_device_query(self, two_cuda_devices, torch, monkeypatch, capsys):
        def properties(name):
            return SimpleNamespace(name=name, major=9, minor=0, total_memory=8, warp_size=32, multi_processor_count=2)

        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        assert main(["device_query", "-gpu", "ALL"]) == 0
        assert [line.split()[-1] for line in capsys.readouterr().err.splitlines() if "Name:" in line] == [
            "cuda:0",
            "cuda:1",
        ]
        assert main(["device_query", "-gpu", "0, 2"]) == 1
        with pytest.raises(SystemExit):
            main(["device_query", "-gpu", "first"])

    def test_the_mode_may_change_at_any_time(self, gpu):
        net, expected = new_net(), new_net().forward(["c"])
        for mode in [caffelite.set_mode_gpu, caffelite.set_mode_cpu] * 2:
            net.forward(end="sum")
            mode()
            assert_near(net.blobs["c"].data, expected["c"])  # pending from the other back end
            net.runner.forward(list(net._layer_names).index("gate"), None)
            assert (held_tensor(net.blobs["y"]) is not None) == (mode is caffelite.set_mode_gpu)
            assert_near(net.blobs["y"].data, expected["y"])

    def test_training_goes_on_across_changes_of_mode(self, gpu):
        still, moved = caffelite.get_solver(SOLVER), caffelite.get_solver(SOLVER)
        still.step(6)
        for mode in caffelite.set_mode_gpu, caffelite.set_mode_cpu, caffelite.set_mode_gpu:
            mode()
            moved.step(2)
        assert_near(moved.net.params["c"][0].data, still.net.params["c"][0].data)

    @pytest.mark.parametrize(("target", "rounds"), [(dnn.DNN_TARGET_CUDA, False), (dnn.DNN_TARGET_CUDA_FP16, True)])
    def test_dnn_puts_one_net_on_the_gpu(self, gpu, target, rounds, tmp_path):
        original, files = new_net(), (tmp_path / "net.prototxt", tmp_path / "net.caffemodel")
        files[0].write_text(NET)
        original.save(files[1])
        net = dnn.readNetFromCaffe(*files)
        net.setPreferableTarget(target)
        net.setInput(original.blobs["x"].data)
        y = net.forward()
        assert_near(y, original.forward()["y"], 1e-2 if rounds else 1e-5)
        assert np.array_equal(y, y.astype(np.float16)) == rounds
        assert device.current_gpu() is None
        assert "gpu" in type(net._net.blobs["b"].data_storage.pending._program).__module__

    def test_two_gpus_train_as_two_ranks(self, gpu, tmp_path):
        pytest.importorskip("mpi4py")
        (tmp_path / "solver.prototxt").write_text(SOLVER)
        weights = []
        for flags in ("-workers", "2"), ("-gpu", "all"):
            log = command("train", "-solver", "solver.prototxt", *flags, folder=tmp_path)
            net = caffelite.get_solver(SOLVER).net
            net.copy_from(tmp_path / "it_iter_4.caffemodel")
            weights.append(net.params["c"][0].data)
        assert "Using GPUs 0, 1" in log
        assert_near(*weights)

    def test_time_gives_each_layers_steps(self, gpu):
        from caffelite.net.timing import time_net

        caffelite.set_mode_gpu()
        forward, backward = time_net(new_net(), 2)
        assert (("b",), "Convolution", 2 * 8 * 36 * 8 * 9) in [step[:3] for step in forward.steps]
        assert (("b",), "ConvolutionGradients", 2 * (2 * 8 * 36 * 8 * 9)) in [step[:3] for step in backward.steps]


class TestOnTheDevice:
    def test_only_inputs_and_outputs_travel(self, transfers):
        net, x = new_net(), np.ones((2, 3, 6, 6))
        net.forward(x=x)
        transfers.clear()
        net.forward(x=x)
        assert transfers == [x.size, 8]

    def test_weights_stay_while_they_learn(self, transfers):
        solver = caffelite.get_solver(SOLVER)
        solver.step(2)
        transfers.clear()
        solver.step(1)
        assert sum(size for size in transfers if size > 4) == 4 * 3 * 5 * 5  # the batch

    def test_products_get_channels_last_and_what_is_dead_is_freed(self, gpu, torch, monkeypatch):
        inputs, seen, convolution = [], [], torch.convolution

        def watched(x, weights, *settings):
            laid_out = all(t.is_contiguous(memory_format=torch.channels_last) for t in (x, weights))
            seen.append((laid_out, [earlier() is not None for earlier in inputs[:1]]))
            inputs.append(weakref.ref(x))
            return convolution(x, weights, *settings)

        monkeypatch.setattr(torch, "convolution", watched)
        with device.using_gpu(gpu):
            new_net().forward()
        assert seen == [(True, []), (True, [False]), (True, [False])]

    def test_a_nets_tensors_go_with_it(self, gpu):
        solver = caffelite.get_solver(SOLVER + "solver_mode: GPU")
        solver.step(2)
        weights = weakref.ref(held_tensor(solver.net.params["c"][0]))
        del solver
        gc.collect()
        assert weights() is None

    def test_running_out_of_memory_names_the_layer_and_loses_nothing(self, gpu, torch, monkeypatch):
        def refuse(*_):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        caffelite.set_mode_gpu()
        net = new_net()
        y = net.forward()["y"]
        with monkeypatch.context() as patch:
            patch.setattr(torch, "convolution", refuse)
            with pytest.raises(CaffeError, match=r"layer 'a': out of memory on .*smaller batch"):
                net.forward()
        assert_array_equal(net.blobs["y"].data, y)
        assert_array_equal(net.forward()["y"], y)

    @pytest.mark.parametrize(
        "setting",
        ["pass", "torch.set_float32_matmul_precision('high')", "torch.backends.fp32_precision = 'tf32'"],
    )
    def test_tf32_is_off_only_for_us(self, torch, setting):
        """In a process of its own, since PyTorch has no way back to its first settings."""
        script = f"""
import torch, caffelite
{setting}
def state():
    cudnn = torch.backends.cudnn
    print(cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision, cudnn.deterministic)
convolution = torch.convolution
torch.convolution = lambda *given: state() or convolution(*given)
state()
caffelite.get_solver({SOLVER + "solver_mode: GPU"!r}).net.forward()
state()
torch.backends.fp32_precision = "ieee"
print(torch.backends.cudnn.conv.fp32_precision)
"""
        environment = os.environ | {"CAFFELITE_GPUS": "cpu"}
        output = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
        before, during, after, later = output.splitlines()
        assert ("tf32" in before, "tf32" in during, after, later) == (True, False, before, "ieee")

    def test_the_users_autocast_and_default_type_change_nothing(self, gpu, torch):
        caffelite.set_mode_gpu()
        expected = new_net().forward()["y"]
        torch.set_default_dtype(torch.float64)
        try:
            with torch.autocast(torch.device(gpu).type):
                assert_array_equal(new_net().forward()["y"], expected)
        finally:
            torch.set_default_dtype(torch.float32)


class TestAgainstTheCpu:
    def test_every_function_has_a_rule(self, torch):
        from caffelite.engine.gpu.rules import FUNCTIONS

        roundings = {f"to {dtype.name}" for dtype in NARROW_DTYPES}  # a GPU gets `Narrow` itself, or its decomposition
        assert set(formula.FUNCTIONS) == set(pointwise.FUNCTIONS) == {*FUNCTIONS, "copy", "power", *roundings}

    @pytest.mark.parametrize("seed", [(0, 0), (1701, 3), (2**24 - 1, 2**23)])
    def test_noise_is_the_same(self, gpu, seed):
        assert_array_equal(*on_both(gpu, uniform, np.zeros((3, 5, 7, 11)), seed))

    @pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=lambda dtype: dtype.name)
    def test_rounding_is_the_same(self, gpu, dtype):
        x = [np.nan, np.inf, -np.inf, 65520, *np.geomspace(1e-9, 1e6, 999), *np.arange(-300, 300, 0.5)]
        assert_array_equal(*on_both(gpu, lambda x: narrowed(x, dtype) * 2, x))

    @pytest.mark.parametrize("dtype", [BF16, F16, BIASED8, SKEWED8, INT16], ids=lambda dtype: dtype.name)
    @pytest.mark.parametrize(
        ("op", "x", "weights"),
        [
            (Convolution((Window(3, 2, pad=1),) * 2, (3, 3), 2), (2, 4, 5, 5), (6, 2, 3, 3)),
            (TransposedConvolution((Window(3, pad=1),) * 2, (5, 5), 2), (2, 8, 5, 5), (8, 3, 3, 3)),
            (Convolution((Window(3, 2), Window(2, pad=1)), (3, 2)), (2, 3, 6, 5), (4, 3, 3, 2)),
            (TransposedConvolution((Window(3, 2, pad=1),) * 2, (5, 5), 2), (2, 8, 3, 3), (8, 3, 3, 3)),
            (TransposedConvolution((Window(4, 2, pad=1),) * 2, (6, 6), 16), (2, 16, 3, 3), (16, 1, 4, 4)),
            (TransposedConvolution((Window(8, 4, pad=2),) * 2, (12, 12)), (1, 4, 3, 3), (4, 2, 8, 8)),
            (TransposedConvolution((Window(1, 2),) * 2, (5, 5)), (1, 4, 3, 3), (4, 2, 1, 1)),
            (TransposedConvolution(), (2, 9), (9, 5)),
        ],
    )
    def test_narrow_products(self, gpu, op, x, weights, dtype):
        def product(x, w):
            return op(quantized(x, dtype, 0.03, False) if dtype.limits else narrowed(x, dtype), w)

        random = np.random.default_rng(0)
        assert_near(*on_both(gpu, product, random.normal(size=x), random.normal(size=weights)), 1e-5)

    @pytest.mark.parametrize(
        ("op", "x", "weights"),
        [
            (
                Convolution((Window(2, 2, pad=1), *[Window(2)] * 3), (3, 2, 2, 2), 2),
                (2, 4, 4, 3, 3, 3),
                (6, 2, *[2] * 4),
            ),
            (Convolution((Window(3, 2), Window(2, pad=1)), (3, 2)), (2, 3, 6, 5), (4, 3, 3, 2)),
        ],
        ids=["four axes", "uneven padding"],
    )
    def test_convolutions_that_torch_lacks(self, gpu, op, x, weights):
        random = np.random.default_rng(0)
        arrays = [random.normal(size=shape) for shape in ((x[0], weights[0], *op.space), x, weights)]
        for ours, expected in zip(*on_both(gpu, with_gradients(op), *arrays), strict=True):
            assert_near(ours, expected)
