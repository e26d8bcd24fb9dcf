"""Every kernel compiles for aarch64, in every precision. None is run."""

import re
from collections import defaultdict
from pathlib import Path
from weakref import WeakKeyDictionary

import pytest

import caffelite
from caffelite import kernels
from caffelite.engine import prepared
from caffelite.engine.memory import Memory
from caffelite.ir.dtypes import F16
from caffelite.jit import Target, routine, team, using
from caffelite.jit.compiler import object_code
from caffelite.kernels.costs import Caches
from caffelite.net.precision import PRECISIONS, Scales

ARM = Target(4, 32, "aarch64-unknown-linux-gnu", "generic", converts=(F16,))
LAYERS = [
    ("Convolution", "image", "convolution_param { num_output: 32 kernel_size: 3 pad: 1 }"),
    ("Convolution", "", "convolution_param { num_output: 32 kernel_size: 3 pad: 1 }"),
    ("ReLU", "", ""),
    ("Convolution", "", "convolution_param { num_output: 64 kernel_size: 1 }"),
    ("Convolution", "", "convolution_param { num_output: 64 kernel_size: 3 group: 64 }"),
    ("LRN", "", ""),
    ("Pooling", "", "pooling_param { kernel_size: 2 stride: 2 }"),
    ("Pooling", "", "pooling_param { kernel_size: 8 }"),
    ("Dropout", "", ""),
    ("Softmax", "", ""),
    ("Reduction", "", "reduction_param { operation: MEAN }"),
    ("InnerProduct", "row", "inner_product_param { num_output: 1024 }"),
    ("Softmax", "", ""),
    ("ReLU", "large", ""),
    ("Embed", "words", "embed_param { num_output: 8 input_dim: 4 }"),
]
NET = f"""force_backward: true
    layer {{ name: "in" type: "Input" top: ["image", "row", "words", "large"] input_param {{
      shape {{ dim: [1, 3, 24, 24] }} shape {{ dim: [1, {9 * Caches.here().room // 1024}] }} shape {{ dim: 3 }}
      shape {{ dim: {Caches.here().l3} }} }} }}
    """ + "".join(
    f'layer {{ name: "{n}" type: "{kind}" bottom: "{bottom or n - 1}" top: "{n}" {settings} }}'
    for n, (kind, bottom, settings) in enumerate(LAYERS)
)


@pytest.fixture
def compiled(monkeypatch):
    """The object code of each launch from now on, by its signature."""
    codes = {}

    def compile_only(signature, module, assembly, target):
        if signature not in codes:
            codes[signature] = object_code(assembly("kernel", target), target)
        return 0

    team()
    monkeypatch.setattr(routine, "function_address", compile_only)
    monkeypatch.setattr(routine.SizedRoutine, "run", lambda *arguments: None)
    monkeypatch.setattr(Memory, "empty", Memory.zeros)
    monkeypatch.setattr(prepared, "_entries", defaultdict(WeakKeyDictionary))  # what did not run must not be kept
    with using(ARM):
        yield codes


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_net_of_every_kernel_compiles(precision, compiled):
    ranges = dict.fromkeys(caffelite.Net(NET).blobs, (-1, 1))
    net = caffelite.Net(
        NET, caffelite.TRAIN, precision=precision, scales=Scales(ranges, powers_of_two=precision == "int16")
    )
    net.forward()
    if precision in ("f32", "f64"):
        net.backward()
    net.blobs["image"].reshape(1, 3, 25, 27)
    net.forward()
    assert compiled
    for signature, code in compiled.items():
        assert code[:4] == b"\x7fELF" and code[18] == 183, signature  # EM_AARCH64
        assert not re.search(rb"\0__[a-z]\w+\0", code), f"{signature} calls the compiler's run-time library"
    if precision == "f32":
        sources = "".join(path.read_text(encoding="utf-8") for path in Path(kernels.__file__).parent.glob("*.py"))
        used = {signature.partition("(")[0].rpartition(".")[2] for signature in compiled}
        assert used >= set(re.findall(r"\bLaunch\(\s*(\w+)", sources))
