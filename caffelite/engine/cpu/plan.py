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
        self._idle: Memory | None = None

    def take(self, size: int) -> Memory:
        """Memory for one run alone. A run that begins during another gets new memory, and need not wait."""
        memory, self._idle = self._idle, None
        return memory if memory is not None and memory.size >= size else Memory.zeros(size)

    def give_back(self, memory: Memory) -> None:
        if self._idle is None or self._idle.size < memory.size:
            self._idle = memory


class Plan:
    """It never changes, so any number of threads may run it. `given` are addresses, which the caller keeps alive."""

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
        self._routine = Routine(launches, locate, target, cycles)
        self._double = target.double
        self._sizes = [buffer.size for buffer in placement.outputs]
        ends = {buffer: number for number, launch in enumerate(launches, 1) for buffer in launch.buffers}
        self._ends = [ends.get(buffer, 0) for buffer in placement.outputs]

    def run(
        self, given: list[int], workspace: Workspace, receivers: Receivers = (), *, together: bool = False
    ) -> list[Memory]:
        outputs = Memory.together(self._sizes) if together else [*map(Memory.empty, self._sizes)]
        memory, bases, scratch = self._lay_out(given, workspace, outputs)
        done = 0
        for result, receive in receivers:
            if done < (end := self._ends[result]):
                self._routine.run(bases, scratch, done, end)
                done = end
            receive(np.asarray(outputs[result]).view(np.float64 if self._double else np.float32))
        self._routine.run(bases, scratch, done)
        workspace.give_back(memory)
        return outputs

    def time_steps(self, given: list[int], workspace: Workspace, repeats: int) -> list[float]:
        """Each step's median time. The steps run in their usual order, so that each finds the caches as it would."""
        outputs = [Memory.empty(size) for size in self._sizes]
        memory, bases, scratch = self._lay_out(given, workspace, outputs)
        times = [[0.0] * repeats for _ in self.steps]
        for repeat in range(repeats):
            for number, samples in enumerate(times):
                start = perf_counter()
                self._routine.run(bases, scratch, number, number + 1)
                samples[repeat] = perf_counter() - start
        workspace.give_back(memory)
        return list(map(median, times))

    def _lay_out(self, given: list[int], workspace: Workspace, outputs: list[Memory]) -> tuple[Memory, list[int], int]:
        """A run's own memory, its buffers' addresses, and that of the threads' scratch, which follows the arena."""
        memory = workspace.take(self._arena + self._routine.scratch * team().size)
        return memory, [memory.address, *map(_address, outputs), *given], memory.address + 4 * self._arena
