"""The machine that kernels are traced for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache

from caffelite.errors import CaffeError
from caffelite.ir.dtypes import BF16, F16, F32, FLOAT, UINT8, DType
from caffelite.jit.cores import usable_cores


@dataclass(frozen=True)
class Target:
    """An instruction set. `triple`, `cpu` and `features` are for LLVM; kernels ask it only for the rest."""

    lanes: int
    """Floats in a vector."""
    registers: int
    """Vector registers."""
    triple: str
    cpu: str
    features: str = ""
    converts: tuple[DType, ...] = ()
    """The 16-bit floats that it has instructions to convert."""
    dots: tuple[DType, ...] = ()
    """The narrow types that it has dot-product instructions for."""
    dtype: DType = F32
    """What kernels compute in."""

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize * self.lanes

    def computing_in(self, dtype: DType) -> "Target":
        """The same registers, holding floats of this dtype."""
        return replace(self, lanes=self.bits // (8 * dtype.itemsize), dtype=dtype)

    def stored(self, dtype: DType) -> DType:
        """What a tensor of this dtype is in memory."""
        return self.dtype if dtype == FLOAT else dtype


@cache
def available_targets() -> tuple[Target, ...]:
    """This CPU's own instruction set, and then each narrower one that it can run."""
    import llvmlite.binding as llvm

    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    if not triple.startswith("x86_64"):
        return (Target(4, 32, triple, cpu, features.flatten(), converts=(F16,)),)
    lanes = 16 if features.get("avx512vl") else 8 if features.get("avx2") and features.get("fma") else 4
    converts = _having(features, {F16: "f16c", BF16: "avx512bf16"})
    dots = _having(features, {BF16: "avx512bf16", UINT8: "avx512vnni" if lanes == 16 else "avxvnni"})
    host = Target(lanes, 32 if lanes == 16 else 16, triple, cpu, features.flatten(), converts, dots)
    narrower = (
        Target(8, 16, triple, "x86-64-v3", converts=(F16,)),
        Target(4, 16, triple, "x86-64-v2"),
    )
    return host, *(target for target in narrower if target.lanes < lanes)


def _having(features: Mapping[str, bool], needs: Mapping[DType, str]) -> tuple[DType, ...]:
    return tuple(dtype for dtype, feature in needs.items() if features.get(feature))


_chosen: ContextVar[Target | None] = ContextVar("target", default=None)


def current_target() -> Target:
    """The target of the innermost `using` block, or else the widest that `CAFFELITE_VECTOR_BITS` allows."""
    return _chosen.get() or _default_target()


@contextmanager
def using(target: Target) -> Iterator[Target]:
    token = _chosen.set(target)
    try:
        yield target
    finally:
        _chosen.reset(token)


@cache
def _default_target() -> Target:
    bits = _setting("CAFFELITE_VECTOR_BITS", least=128)
    return next(target for target in available_targets() if bits is None or target.bits <= bits)


def thread_count() -> int:
    return _setting("CAFFELITE_THREADS", least=1) or usable_cores()


def _setting(name: str, least: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and least <= int(text) <= 4096):
        raise CaffeError(f"{name} must be a whole number from {least} to 4096, not '{text}'")
    return int(text) if text else None
