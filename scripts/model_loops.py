"""Model the kernels' hot loops on other CPUs with llvm-mca, and print a Markdown table. No kernel is run.

A cell is the cycles that the loop's floating-point arithmetic alone would take, over those of the whole loop. In
brackets are its instructions that move vectors to or from the stack. llvm-mca assumes that all data is in the first
cache and that all branches are predicted. It gives Ice Lake one 512-bit FMA unit, and the M1 an older core's units.
"""

import argparse
import logging
import re
import subprocess
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

from harness.tables import heading, row

import caffelite
from caffelite import layers as L
from caffelite.engine.cpu import Planning
from caffelite.jit import Target, compiler, routine
from caffelite.kernels.costs import Caches
from caffelite.kernels.machine import Machine

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
KIB = 256  # floats
MACHINES = {
    "Skylake, AVX2": Machine(Target(8, 16, X86, "skylake"), 1, Caches(32 * KIB, 256 * KIB)),
    "Skylake, AVX-512": Machine(Target(16, 32, X86, "skylake-avx512"), 1, Caches(32 * KIB, 1024 * KIB)),
    "Ice Lake": Machine(Target(16, 32, X86, "icelake-server"), 1, Caches(48 * KIB, 1280 * KIB)),
    "Neoverse N1": Machine(Target(4, 32, ARM, "neoverse-n1"), 1, Caches(64 * KIB, 1024 * KIB)),
    "Neoverse V1": Machine(Target(4, 32, ARM, "neoverse-v1"), 1, Caches(64 * KIB, 1024 * KIB)),
    "Apple M1": Machine(Target(4, 32, ARM, "apple-m1"), 1),
}

ARITHMETIC = re.compile(r"^(vfn?m(add|sub)\d+|v(add|sub|mul|max|min))ps\s|^f(mla|mls|add|sub|mul|max|min)\w*\s+v")
STORE = re.compile(r"^vmov\w+\s+%[xyz]mm\d+, .*\(|^stu?[rp]\s+q")
NEXT_BIT = re.compile(r"^(tzcnt|rbit)")
STACK = re.compile(r"\(%rsp\).*%[xyz]mm|%[xyz]mm.*\(%rsp\)|\sq\d+, \[(sp|x29)")

Loop = list[str]


def matching(pattern: re.Pattern[str], loop: Loop) -> Loop:
    return [line for line in loop if pattern.search(line)]


def results(loop: Loop) -> int:
    """How many vectors it stores, besides spills."""
    return sum(1 + line.startswith("stp") for line in matching(STORE, loop) if not STACK.search(line))


class Case(NamedTuple):
    """A convolution after a ReLU. Of its kernel's innermost loops that are meant, the busiest is modelled."""

    algorithm: str
    kernel: str
    convolution: dict[str, int]
    is_meant: Callable[[Loop], object] = lambda loop: results(loop) == 0


CHANNELS, SIDE = 192, 24
POINTWISE, SQUARE = {"kernel_size": 1}, {"kernel_size": 3, "pad": 1}
WINOGRAD = "winograd F(4x4, 3x3)"
CASES = {
    "Product": Case("product", "_product", POINTWISE),
    "Skipping product": Case("skipping product", "_skipping_product", POINTWISE, lambda loop: matching(NEXT_BIT, loop)),
    "Winograd's products": Case(WINOGRAD, "_winograd", SQUARE),
    "Winograd's input transform": Case(WINOGRAD, "_winograd", SQUARE, lambda loop: results(loop) >= 36),
    "Winograd's output transform": Case(WINOGRAD, "_winograd", SQUARE, lambda loop: 16 <= results(loop) < 36),
    "Depthwise 3x3": Case("depthwise", "_stencil", SQUARE | {"group": CHANNELS}, results),
    "Weight gradient": Case("gradient", "_weight_gradient", POINTWISE),
}


def listing(case: Case, machine: Machine) -> str:
    """The assembly of the case's kernel."""
    listings = []

    def compile_only(signature: str, module: str, assembly: Callable[[str, Target], str], target: Target) -> int:
        if f".{case.kernel}(" in signature:
            listings.append(compiler.listing(assembly("kernel", target), target))
        return 0

    x = L.ReLU(L.Input(shape={"dim": [1, CHANNELS, SIDE, SIDE]}))
    x = L.Pooling(x, kernel_size=3, pad=1)  # it leaves the channels last, as they are inside a net
    y = L.ReLU(L.Convolution(x, num_output=CHANNELS, **case.convolution), loss_weight=1)
    net = caffelite.Net(caffelite.to_proto(y), caffelite.TEST)
    net.runner.workspace.planning = Planning(machine, preferred=(case.algorithm,))
    with mock.patch.object(routine, "function_address", compile_only), mock.patch.object(routine.SizedRoutine, "run"):
        net.forward()
        if not listings:
            net.backward()
    return listings[-1]


def innermost_loops(assembly: str) -> Iterator[Loop]:
    """The instructions from a label to a branch back to it, with no other label between."""
    for loop in re.finditer(r"^(\.LBB\w+):\n((?:\t.*\n)*\t.*\s\1)$", assembly, re.MULTILINE):
        yield [line.strip() for line in loop[2].splitlines()]


def modelled(mca: str, loop: Loop, target: Target, figure: str) -> float:
    command = [mca, f"-mtriple={target.triple}", f"-mcpu={target.cpu}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(loop), stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(re.search(rf"{figure}:\s*([\d.]+)", report)[1])


def cell(mca: str, case: Case, machine: Machine) -> str:
    loops = [loop for loop in innermost_loops(listing(case, machine)) if case.is_meant(loop)]
    loop = max(loops, key=lambda loop: len(matching(ARITHMETIC, loop)))
    least = modelled(mca, matching(ARITHMETIC, loop), machine.target, "Block RThroughput")
    cycles = modelled(mca, loop, machine.target, "Total Cycles") / 100
    spills = len(matching(STACK, loop))
    return f"{least / cycles:.0%}" + (f" ({spills})" if spills else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="the program, of LLVM 19 or later (default: %(default)s)")
    mca = parser.parse_args().mca
    logging.disable(logging.INFO)
    heading("Modelled share of the arithmetic's peak (and spills and reloads in a trip)", "Loop", *MACHINES)
    for title, case in CASES.items():
        row(title, *(cell(mca, case, machine) for machine in MACHINES.values()))


if __name__ == "__main__":
    main()
