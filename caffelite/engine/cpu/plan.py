"""A fused graph, linked and ready to run."""

from collections.abc import Collection, Hashable, Sequence
from operator import attrgetter
from time import perf_counter
from typing import NamedTuple

import numpy as np

from caffelite import debug
from caffelite.engine.backend import Receivers
from caffelite.engine.cpu import arena
from caffelite.engine.cpu.calls import Call
from caffelite.engine.cpu.launches import Launches
from caffelite.engine.cpu.placement import IN_PYTHON, Buffer, Placement
from caffelite.engine.cpu.planning import Planning
from caffelite.engine.memory import Layout, Memory, Value
from caffelite.ir.dtypes import F32, DType
from caffelite.ir.tensor import Order, Tensor, channels_last
from caffelite.jit import Evaluator, Routine, Variables, team
from caffelite.jit.routine import SizedRoutine
from caffelite.kernels.machine import Machine

_address = attrgetter("address")


class Workspace:
    """Memory that plans use while they run and that holds nothing in between. All of a net's plans share one."""

    def __init__(self, dtype: DType = F32, planning: Planning | None = None) -> None:
        self.planning = planning
        """How they are planned, if not for this machine and by cost alone."""
        self.dtype = dtype
        """What they compute in."""
        self.launches = Launches(shared=True)
        """Those of the plans without Sizes."""
        self._idle: Memory | None = None

    def take(self, size: int) -> Memory:
        """Memory for one run alone. A run that begins during another gets new memory, and need not wait."""
        memory, self._idle = self._idle, None
        if memory is None:
            return Memory.zeros(size)
        return memory if memory.size >= size else Memory.zeros(size + size // 4)  # sizes that grow will do so again

    def give_back(self, memory: Memory) -> None:
        if self._idle is None or self._idle.size < memory.size:
            self._idle = memory


class _Sized(NamedTuple):
    """A plan's numbers, for some values of its variables. Sizes are in bytes."""

    variables: Variables
    routine: SizedRoutine
    arena: int
    sizes: Sequence[int]
    layouts: Sequence[Layout]
    """Of the results."""


class Plan:
    """Any number of threads may run it at once. `given` are addresses, which the caller keeps alive."""

    def __init__(
        self,
        results: Sequence[tuple[Tensor, Order]],
        given: Sequence[Tensor],
        machine: Machine,
        shared: Launches,
        expendable: Collection[Tensor] = (),
    ) -> None:
        inputs = {tensor: Buffer.holding(tensor, machine) for tensor in given}
        placement = Placement(results, inputs, machine, shared, expendable)
        bases = {buffer: number for number, buffer in enumerate([*placement.outputs, *inputs.values()], 1)}
        launches = [step.launch for step in placement.steps]
        offsets, arena_size = arena.pack(placement.steps, outside=bases)
        spent = {inputs[x]: x for x in expendable if x in inputs}
        homes = arena.overwritable(placement.steps, set(placement.outputs), spent)
        self.overwritable = {n: spent[homes[y]] for n, y in enumerate(placement.outputs) if y in homes}
        """The results that may be written over an `expendable` tensor, by their numbers."""

        def locate(buffer: Hashable) -> tuple[int, int]:
            assert isinstance(buffer, Buffer)
            return (bases[buffer], 0) if buffer in bases else (0, offsets[buffer])

        debug.show("plan", f"{len(launches)} steps", map(str, placement.steps))
        self.steps = [step[1:4] for step in placement.steps]
        cycles = [work // machine.lanes + 2 * made[0].count for _, work, made in self.steps]
        self._routine = Routine(launches, locate, machine.target, cycles)
        self._calls = {
            number: Call(step, locate, machine.target)
            for number, step in enumerate(placement.steps)
            if step.algorithm == IN_PYTHON
        }
        ends = {buffer: number for number, launch in enumerate(launches, 1) for buffer in launch.buffers}
        self._ends = [ends.get(buffer, 0) for buffer in placement.outputs]

        numbers = [arena_size, *(buffer.size for buffer in placement.outputs)]
        self._layouts: list[slice | None] = [None] * len(results)
        """Where each is among the numbers."""
        for result, (tensor, order) in enumerate(results):
            if tensor.ndim > 3 and order == channels_last(tensor.ndim):
                self._layouts[result] = slice(len(numbers), len(numbers) + tensor.ndim)
                numbers += tensor.shape
        self._evaluate = Evaluator(numbers)
        self._latest: _Sized | None = None

    def run(
        self,
        given: list[int],
        variables: Variables,
        workspace: Workspace,
        receivers: Receivers = (),
        *,
        together: bool = False,
        homes: Sequence[tuple[int, Memory]] = (),
    ) -> list[Value]:
        """`homes` gives some `overwritable` results the memory of their tensors."""
        sized = self._latest
        if sized is None or sized.variables != variables:
            sized = self._latest = self._at(variables)
        if homes:
            reused = {result: memory for result, memory in homes if memory.size == sized.sizes[result]}
            outputs = [reused.get(result) or Memory.empty(size) for result, size in enumerate(sized.sizes)]
        else:
            outputs = Memory.together(sized.sizes) if together else [*map(Memory.empty, sized.sizes)]
        memory, bases, scratch = _lay_out(sized, given, workspace, outputs)
        done = 0
        for result, receive in receivers:
            if done < (end := self._ends[result]):
                self._run_steps(sized, bases, scratch, done, end)
                done = end
            receive(np.asarray(outputs[result]).view(workspace.dtype.typestr))
        self._run_steps(sized, bases, scratch, done, len(self.steps))
        workspace.give_back(memory)
        return [*map(Value, outputs, sized.layouts)]

    def time_steps(self, given: list[int], variables: Variables, workspace: Workspace, repeats: int) -> list[float]:
        """Each step's median time. The steps run in their usual order, so that each finds the caches as it would."""
        sized = self._at(variables)
        outputs = [Memory.empty(size) for size in sized.sizes]
        memory, bases, scratch = _lay_out(sized, given, workspace, outputs)
        times = [[0.0] * repeats for _ in self.steps]
        for repeat in range(repeats):
            for number, samples in enumerate(times):
                start = perf_counter()
                self._run_steps(sized, bases, scratch, number, number + 1)
                samples[repeat] = perf_counter() - start
        workspace.give_back(memory)
        return [float(np.median(samples)) for samples in times]

    def _run_steps(self, sized: _Sized, bases: list[int], scratch: int, first: int, stop: int) -> None:
        for number, call in self._calls.items():
            if first <= number < stop:
                sized.routine.run(bases, scratch, first, number)
                call(bases, sized.variables)
                first = number + 1
        sized.routine.run(bases, scratch, first, stop)

    def _at(self, variables: Variables) -> _Sized:
        numbers = self._evaluate(variables)
        if numbers is None:
            raise MemoryError
        layouts = [place and tuple(numbers[place]) for place in self._layouts]
        return _Sized(variables, self._routine.at(variables), numbers[0], numbers[1 : 1 + len(layouts)], layouts)


def _lay_out(
    sized: _Sized, given: list[int], workspace: Workspace, outputs: list[Memory]
) -> tuple[Memory, list[int], int]:
    """A run's own memory, its buffers' addresses, and that of the threads' scratch, which follows the arena."""
    memory = workspace.take(sized.arena + sized.routine.scratch * team().size)
    return memory, [memory.address, *map(_address, outputs), *given], memory.address + sized.arena
