"""Connectionist temporal classification: the probability of all the paths that spell a transcript, and its gradient.

After each step, a path is on label i of the transcript or on blank i, which lies before that label. Blank i is reached
from itself or from label i - 1. Label i is reached from itself, from blank i and, unless the two labels are
equal, from label i - 1.

The forward sweep adds up these paths in log space, a vector of states at a time. It keeps the best state near 0, so
that long sequences lose no digits, and notes what share of each state's probability stayed from the step before. The
backward sweep hands a probability of 1 back from the end by those shares, which takes no logarithms.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffelite.ir.dtypes import F32, F64
from caffelite.jit import (
    Index,
    Int,
    Pointer,
    Task,
    Var,
    Vec,
    View,
    Words,
    across_lanes,
    current_target,
    lane_count,
    loop,
    maximum,
    team,
    using,
    vectors,
    when,
)
from caffelite.jit.direct import call_together
from caffelite.jit.elementary import exp, log
from caffelite.jit.words import pointer_to

Floats = NDArray[np.floating[Any]]
Whole = NDArray[np.int64]

_NEVER = -1e30
"""The logarithm of 0. It is finite, so that the difference of two is no NaN."""
_NEGLIGIBLE = 1e-18
"""A smaller share or probability is dropped, so that no product of two is subnormal, which is slow."""
_TASKS_PER_THREAD = 4
_STATE_ROWS = 6
"""The rows of a task's scratch memory that come before the two for each step."""


def ctc(logits: Floats, durations: Whole, labels: Whole, lengths: Whole, blank: int, gradient: Floats) -> Floats:
    """Each item's -log P(labels), which is infinite if no path spells them. `gradient` receives that of their sum.

    The logits and the gradient are (steps, items, classes), and all arrays are contiguous. An item has as many steps as
    its duration, and the rest of its gradient is not written. It has as many of its row's labels as its length.
    """
    steps, items, classes = logits.shape
    if not items:
        return np.zeros(0)
    with using(current_target().computing_in(F64 if logits.dtype == np.float64 else F32)) as target:
        tasks = min(items, _TASKS_PER_THREAD * team().size)
        width = (int(lengths.max()) // target.lanes + 2) * target.lanes
        scratch = np.empty((tasks, _STATE_ROWS + 2 * steps, width), logits.dtype)
        terms = np.zeros((items, steps + 1), logits.dtype)
        sizes = tasks, steps, items, classes, blank, labels.shape[1], width
        addresses = (array.ctypes.data for array in (logits, gradient, durations, labels, lengths, terms, scratch))
        call_together(_ctc, (), tasks, *sizes, *addresses)
    costs = -terms.sum(axis=1, dtype=np.float64)
    return np.where(costs > -_NEVER / 2, np.inf, costs)


class _Item(NamedTuple):
    """In a kernel: one sequence."""

    logits: View
    gradient: View
    """Both are (steps, classes)."""
    steps: Int
    labels: Words
    length: Int
    blank: Int
    terms: View
    """They add up to log P(labels): one for each step, and one for the end."""


class _Lattice:
    """In a kernel: a task's scratch memory. Each row has room for the states in whole vectors, and one more vector."""

    def __init__(self, rows: View) -> None:
        self._rows = rows
        self.blanks, self.may_skip, self.by_label = rows[0], rows[1], rows[2]
        self.leaving = rows[3]
        """Going back, the probability that goes from blank or label i to label i - 1."""

    def labels(self, step: Index) -> View:
        """The labels' states before this step. Label -1 exists too, and is never reached."""
        return self._rows[4 + step % 2].shifted(1)

    def stayed(self, step: Index) -> tuple[View, View]:
        """For the blanks and for the labels, the share of the probability that came from the same state."""
        return self._rows[_STATE_ROWS + 2 * step], self._rows[_STATE_ROWS + 2 * step + 1]


def _ctc(task: Task, arguments: Pointer) -> None:
    tasks, steps, items, classes, blank, longest, width, *addresses = (Words(arguments)[n] for n in range(14))
    logits, gradient, durations, labels, lengths, terms, scratch = map(pointer_to, addresses)
    rows = _STATE_ROWS + 2 * steps
    lattice = _Lattice(View(scratch, (tasks, rows, width), (rows * width, width, 1))[task.number])
    by_item = (items, steps, classes), (classes, items * classes, 1)
    for n in loop(task.number * items // tasks, (task.number + 1) * items // tasks):
        item = _Item(
            View(logits, *by_item)[n],
            View(gradient, *by_item)[n],
            Words(durations)[n],
            Words(labels).at(n * longest),
            Words(lengths)[n],
            blank,
            View(terms, (items, steps + 1), (steps + 1, 1))[n],
        )
        _start(item, lattice)
        _sweep_backward(item, lattice, _sweep_forward(item, lattice))


def _states(item: _Item) -> Index:
    """How many blanks there are, in whole vectors."""
    return (item.length // lane_count() + 1) * lane_count()


def _start(item: _Item, lattice: _Lattice) -> None:
    """Before the first step, every path is on the first blank."""
    for lanes in vectors(0, _states(item), whole=True):
        for row in lattice.blanks, lattice.labels(0), lattice.by_label:
            row.store(lanes, Vec.of(_NEVER))
        lattice.may_skip.store(lanes, Vec.of(1.0))
    for step in range(2):
        lattice.labels(step)[-1].put(Vec.of(_NEVER))
    lattice.blanks.put(Vec.of(0.0))
    for i in loop(1, item.length):
        with when(item.labels[i].equals(item.labels[i - 1])):
            lattice.may_skip[i].put(Vec.of(0.0))


def _sweep_forward(item: _Item, lattice: _Lattice) -> Vec:
    """Returns the share of the paths that end on the last blank. The others end on the last label."""
    steps, best = item.steps, Var(Vec.of(0.0))
    for step in loop(steps):
        logits = item.logits[step]
        largest, log_total = _softmax(logits, item.gradient[step])
        item.terms[step].put(best.value - log_total)
        for i in loop(item.length):
            lattice.by_label[i].put(logits[item.labels[i]].splat() - largest)
        best.value = _advance(item, lattice, step, logits[item.blank].splat() - largest, best.value)
    total, on_blank = _log_sum(lattice.blanks[item.length].splat(), lattice.labels(steps)[item.length - 1].splat())
    item.terms[steps].put(total)
    return on_blank


def _advance(item: _Item, lattice: _Lattice, step: Index, by_blank: Vec, shift: Vec) -> Vec:
    """Take one step, lower all states by `shift`, and return the best of them."""
    before, after, best = lattice.labels(step), lattice.labels(step + 1), Var(Vec.of(_NEVER))
    blanks_stayed, labels_stayed = lattice.stayed(step)
    for lanes in vectors(0, _states(item), whole=True):
        blank, label, previous = (row.load(lanes) - shift for row in (lattice.blanks, before, before.shifted(-1)))
        to_blank, blank_stayed = _log_sum(blank, previous)
        to_label, label_stayed = _log_sum(label, (lattice.may_skip.load(lanes) > 0).select(to_blank, blank))
        blanks_stayed.store(lanes, blank_stayed)
        labels_stayed.store(lanes, label_stayed)
        blank = maximum(to_blank + by_blank, _NEVER)
        label = maximum(to_label + lattice.by_label.load(lanes), _NEVER)
        lattice.blanks.store(lanes, blank)
        after.store(lanes, label)
        best.value = maximum(best.value, maximum(blank, label))
    return across_lanes(maximum, best.value)


def _sweep_backward(item: _Item, lattice: _Lattice, ends_on_blank: Vec) -> None:
    """Subtract from the softmax the probability that the path has each class at each step."""
    steps, blanks, labels, leaving = item.steps, lattice.blanks, lattice.labels(0), lattice.leaving
    for lanes in vectors(0, _states(item), whole=True):
        blanks.store(lanes, Vec.of(0.0))
        labels.store(lanes, Vec.of(0.0))
    leaving[_states(item)].put(Vec.of(0.0))
    blanks[item.length].put(ends_on_blank)
    labels[item.length - 1].put(1.0 - ends_on_blank)
    for back in loop(steps):
        step = steps - 1 - back
        gradient, (blanks_stayed, labels_stayed) = item.gradient[step], lattice.stayed(step)
        for i in loop(item.length):
            _subtract(gradient[item.labels[i]], labels[i].splat())
        on_blanks = Var(Vec.of(0.0))
        for lanes in vectors(0, _states(item), whole=True):
            blank, label, may_skip = blanks.load(lanes), labels.load(lanes), lattice.may_skip.load(lanes) > 0
            on_blanks.value += blank
            stayed = label * labels_stayed.load(lanes)
            entered = label - stayed
            arrived = blank + may_skip.select(entered, 0.0)
            waited = arrived * blanks_stayed.load(lanes)
            blanks.store(lanes, _unless_negligible(waited + may_skip.select(0.0, entered)))
            labels.store(lanes, stayed)
            leaving.store(lanes, arrived - waited)
        for lanes in vectors(0, _states(item), whole=True):
            labels.store(lanes, _unless_negligible(labels.load(lanes) + leaving.shifted(1).load(lanes)))
        _subtract(gradient[item.blank], across_lanes(Vec.__add__, on_blanks.value))


def _softmax(logits: View, out: View) -> tuple[Vec, Vec]:
    """Write the softmax. Its logarithm is a logit less both of the numbers that are returned."""
    classes, most, sums = logits.shape[0], Var(Vec.of(-np.inf)), Var(Vec.of(0.0))
    for lanes in vectors(0, classes):
        most.value = maximum(most.value, lanes.mask.select(logits.load(lanes), -np.inf))
    largest = across_lanes(maximum, most.value)
    for lanes in vectors(0, classes):
        powers = lanes.mask.select(exp(logits.load(lanes) - largest), 0.0)
        out.store(lanes, powers)
        sums.value += powers
    total = across_lanes(Vec.__add__, sums.value)
    scale = 1.0 / total
    for lanes in vectors(0, classes):
        out.store(lanes, out.load(lanes) * scale)
    return largest, log(total)


def _log_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """log(exp(a) + exp(b)), and the share of a in that sum."""
    ratio = _unless_negligible(exp(maximum(-abs(a - b), -64.0)))
    return maximum(a, b) + log(1.0 + ratio), (a < b).select(ratio, 1.0) / (1.0 + ratio)


def _unless_negligible(x: Vec) -> Vec:
    return (x < _NEGLIGIBLE).select(0.0, x)


def _subtract(element: View, amount: Vec) -> None:
    element.put(element.splat() - amount)
