"""A fused graph, linked and ready to run."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from statistics import median
from time import perf_counter

import numpy as np

from caffelite.engine.backend import Receivers
from caffelite.engine.cpu import arena
from caffelite.engine.cpu.placement import Buffer, Placement
from caffelite.engine.memory import Memory
from caffelite.engine.tensor import Order, Tensor
from caffelite.jit import Routine, Target, team

_address = attrgetter("address")


class Workspace:
    """Memory that plans use while they run and that holds nothing in between. All of a net's plans share one."""

    def __init__(self, double: bool = False) -> None:
        self.double = double
        """Whether they compute in 64-bit floats."""
        self._memory = Memory.zeros(0)

    def reserve(self, size: int) -> int:
        if self._memory.size < size:
            self._memory = Memory.zeros(size)
        return self._memory.address


class Plan:
    def __init__(self, results: Sequence[tuple[Tensor, Order]], given: Sequence[Tensor], target: Target) -> None:
        inputs = {tensor: Buffer.holding(tensor, target) for tensor in given}
        placement = Placement(results, inputs, target)
        bases = {buffer: number for number, buffer in enumerate([*placement.outputs, *inputs.values()], 1)}
        launches = [step.launch for step in placement.steps]
        offsets, self._arena = arena.pack(placement.steps, outside=bases)

        def locate(buffer: Hashable) -> tuple[int, int]:
            assert isinstance(buffer, Buffer)
            return (bases[buffer], 0) if buffer in bases else (0, offsets[buffer])

        self.steps = [step[1:4] for step in placement.steps]
        cycles = [work // target.lanes + 2 * max(x.count for x in made) for _, work, made in self.steps]
        self._routine = Routine(launches, locate, 1 + len(bases), target, cycles)
        self._double = target.double
        self._sizes = [buffer.size for buffer in placement.outputs]
        ends = {buffer: number for number, launch in enumerate(launches, 1) for buffer in launch.buffers}
        self._ends = [ends.get(buffer, 0) for buffer in placement.outputs]

    def bind(self, first: int, inputs: Sequence[Memory]) -> None:
        """Say where the given tensors from number `first` on are. The caller keeps them alive while they are used."""
        self._routine.bind(1 + len(self._sizes) + first, [*map(_address, inputs)])

    def run(self, workspace: Workspace, receivers: Receivers = (), *, together: bool = False) -> list[Memory]:
        outputs = Memory.together(self._sizes) if together else [*map(Memory.empty, self._sizes)]
        scratch = self._bind_outputs(workspace, outputs)
        if receivers:
            self._run_delivering(scratch, outputs, receivers)
        else:
            self._routine.run(scratch)
        return outputs

    def time_steps(self, workspace: Workspace, repeats: int) -> list[float]:
        """Each step's median time. The steps run in their usual order, so that each finds the caches as it would."""
        outputs = [Memory.empty(size) for size in self._sizes]
        scratch, times = self._bind_outputs(workspace, outputs), [[0.0] * repeats for _ in self.steps]
        for repeat in range(repeats):
            for number, samples in enumerate(times):
                with self._routine.only(number, number + 1):
                    start = perf_counter()
                    self._routine.run(scratch)
                    samples[repeat] = perf_counter() - start
        return list(map(median, times))

    def _run_delivering(self, scratch: int, outputs: Sequence[Memory], receivers: Receivers) -> None:
        done = 0
        for result, receive in receivers:
            if done < (end := self._ends[result]):
                with self._routine.only(done, done := end):
                    self._routine.run(scratch)
            receive(np.asarray(outputs[result]).view(np.float64 if self._double else np.float32))
        with self._routine.only(done, len(self.steps)):
            self._routine.run(scratch)

    def _bind_outputs(self, workspace: Workspace, outputs: Sequence[Memory]) -> int:
        """Returns the address of the threads' scratch memory, which follows the arena."""
        start = workspace.reserve(self._arena + self._routine.scratch * team().size)
        self._routine.bind(0, [start, *map(_address, outputs)])
        return start + 4 * self._arena
