"""From a traced function to the address of its machine code, by way of the caches in memory and on disk."""

import os
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import source_hash
from typing import Any

from caffelite import debug, provenance
from caffelite.jit import cache as disk
from caffelite.jit.target import Target, available_targets

_addresses: dict[tuple[str, Target], int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of another thread's call
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def function_address(signature: str, module: str, assembly: Callable[[str, Target], str], target: Target) -> int:
    """Where a function can be called. `assembly(name, target)` is asked for only if no cache knows the signature.

    `module` is where the function is defined.
    """
    if address := _addresses.get((signature, target)):
        return address
    with _lock:
        if (signature, target) not in _addresses:
            # Where we cannot tell which Python code would be traced, only tracing tells what the function is.
            author = provenance.digest(module, "caffelite.jit") or assembly("unnamed", target)
            identity = signature, target, author, _llvm().llvm_version_info
            name = f"k{source_hash(repr(identity).encode()).hex()}"
            if debug.wanted("asm"):
                debug.show("asm", signature, listing(assembly(name, target), target).splitlines())
            code = disk.load(name)
            if code is None:
                code = object_code(assembly(name, target), target)
                disk.store(name, code)
            _engine().add_object_file(_llvm().ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[signature, target] = _engine().get_function_address(name)
        return _addresses[signature, target]


def loaded_functions() -> int:
    """How many functions this process has compiled or taken from the disk."""
    return len(_addresses)


def object_code(assembly: str, target: Target) -> bytes:
    return bytes(_machine(target).emit_object(_optimized(assembly, target)))


def listing(assembly: str, target: Target) -> str:
    """The machine code, as text."""
    return str(_machine(target).emit_assembly(_optimized(assembly, target)))


def _optimized(assembly: str, target: Target) -> Any:
    llvm, machine = _llvm(), _machine(target)
    module = llvm.parse_assembly(assembly)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()  # kernels are scheduled by hand, so a few cheap passes do
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def _new_machine(target: Target) -> Any:
    if target.triple != available_targets()[0].triple:  # the other back ends take 10 MB
        _llvm().initialize_all_targets()
        _llvm().initialize_all_asmprinters()
    return _llvm().Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    """What links object files into this process."""
    empty = _llvm().parse_assembly("")
    engine = _llvm().create_mcjit_compiler(empty, _new_machine(available_targets()[0]))
    engine.remove_module(empty)  # compiling it would page in 5 MB of LLVM, which cached code does not need
    return engine
