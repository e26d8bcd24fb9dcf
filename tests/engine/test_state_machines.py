"""Storages and bindings beside naive models, in which every blob is a plain array and every pass is NumPy."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from caffelite.engine import Blob, Pass, Role, Traced, Workspace
from caffelite.ir.dtypes import F32
from tests.engine.interruptions import interrupted, time_out

SETTINGS = settings(max_examples=100, stateful_step_count=40, derandomize=True, database=None, deadline=None)
SHAPES = st.sampled_from([(1, 2, 2, 1), (1, 2, 1, 2), (2, 2, 2, 2)])
NUMBERS = st.integers(-9, 9)


def ramp(shape, start):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


class StorageMachine(RuleBasedStateMachine):
    """The model is one flat array, which is replaced by zeros when the blob outgrows it."""

    def __init__(self):
        super().__init__()
        self.blob, self.flat = Blob(1, 2, 2, 1), np.zeros(4, np.float32)
        self.following, self.frozen, self.values = [], [], []

    @property
    def expected(self):
        return self.flat[: self.blob.count].reshape(self.blob.shape)

    @rule(shape=SHAPES)
    def reshape(self, shape):
        """What lies beyond a blob's present count may be lost, so the test writes it anew."""
        grows = np.prod(shape) > self.blob.count
        self.blob.reshape(shape)
        if grows:
            self.following, self.flat = [], ramp(self.blob.count, 0)
            self.blob.assign(self.expected)

    @rule(start=NUMBERS, how=st.sampled_from(["assign", "adopt", "defer", "copy", "write"]))
    def overwrite(self, start, how):
        new = self.expected[...] = ramp(self.blob.shape, start)
        if how == "defer":
            self.blob.defer(new.copy)
        elif how == "copy":
            other = Blob()
            other.adopt(new.copy())
            self.blob.copy_from(other)
            other.data[...] = 99
        elif how == "write":
            self.blob.data[...] = new
        else:
            getattr(self.blob, how)(new.copy())

    @rule()
    def hold(self):
        self.following.append(self.blob.data.reshape(-1)[:4])

    @rule()
    def take_a_result(self):
        self.frozen.append((self.blob.data_storage.array(self.blob, live=False), self.expected.copy()))

    @precondition(lambda self: self.following)
    @rule(number=NUMBERS)
    def write_through_a_held_array(self, number):
        self.following[-1][1] = self.flat[1] = number

    @rule(what=st.sampled_from(["following", "frozen", "values"]))
    def drop(self, what):
        getattr(self, what).clear()

    @rule()
    def read_as_weights(self):
        value = self.blob.data_storage.value(self.blob.count, None)
        value.steady = True
        np.testing.assert_array_equal(value.memory.shaped(self.blob.shape, F32), self.expected)

    @rule(channels_last=st.booleans())
    def read_as_a_pass_does(self, channels_last):
        layout = self.blob.shape if channels_last else None
        value = self.blob.data_storage.value(self.blob.count, layout)
        expected = np.moveaxis(self.expected, 1, -1) if channels_last else self.expected
        assert value.layout == layout
        self.values.append((value, expected.flatten()))

    @rule(peek=st.booleans())
    def read(self, peek):
        np.testing.assert_array_equal(self.blob.peek() if peek else self.blob.data, self.expected)

    @invariant()
    def held_arrays_follow_and_nothing_else_changes(self):
        for array in self.following:
            np.testing.assert_array_equal(array, self.flat[:4])
        for array, expected in self.frozen:
            np.testing.assert_array_equal(array, expected)
        for value, expected in self.values:
            np.testing.assert_array_equal(value.memory.shaped((expected.size,), F32), expected)


class BindingMachine(RuleBasedStateMachine):
    """One pass: a = x w and b = a + 1 are pending, y = 2 b is a result, and n counts the runs."""

    NAMES = st.sampled_from("xwabyn")

    def __init__(self):
        super().__init__()
        self.blobs = blobs = {name: Blob(1) for name in "xwabyn"}
        self.model, self.held = {name: np.zeros(1, np.float32) for name in blobs}, {}
        for name in "ab":
            blobs[name].channels_last = True

        def trace(graph):
            a = graph.read(blobs["x"]) * (graph.read(blobs["w"], learned=True) + 1)
            graph.write(blobs["a"], a, Role.DATA)
            graph.write(blobs["b"], a + 1, Role.DATA)
            graph.write(blobs["y"], (a + 1) * 2)
            graph.write(blobs["n"], graph.read(blobs["n"]) + 1)

        self.run = Pass([Traced("all", "", trace)], Workspace())

    def after_a_run(self):
        a = self.model["x"] * (self.model["w"] + 1)
        return self.model | {"a": a, "b": a + 1, "y": (a + 1) * 2, "n": self.model["n"] + 1}

    @rule(times=st.integers(1, 4), reading=st.none() | NAMES)
    def run_the_pass(self, times, reading):
        for _ in range(times):
            self.run()
            self.model = self.after_a_run()
            if reading:
                self.read(reading)

    @rule(moment=st.integers(0, 120), name=NAMES)
    def run_while_somebody_reads(self, moment, name):
        seen, after = [], self.after_a_run()
        with interrupted(moment, lambda: seen.append(self.blobs[name].data.copy())):
            self.run()
        assert all(np.array_equal(array, self.model[name]) or np.array_equal(array, after[name]) for array in seen)
        self.model = after

    @rule(moment=st.integers(0, 120))
    def run_into_a_timeout(self, moment):
        """It changes all blobs or none."""
        with interrupted(moment, time_out):
            self.run()
        if self.blobs["n"].peek() != self.model["n"]:
            self.model = self.after_a_run()

    @rule(shape=SHAPES, start=NUMBERS)
    def feed(self, shape, start):
        if shape != self.blobs["x"].shape:
            self.held.clear()
        self.model["x"] = ramp(shape, start)
        self.blobs["x"].adopt(ramp(shape, start))
        self.run_the_pass(1, None)

    @rule(name=NAMES)
    def read(self, name):
        np.testing.assert_array_equal(self.blobs[name].data, self.model[name], strict=True)

    @rule(name=NAMES, number=NUMBERS)
    def write(self, name, number):
        array = self.held[name] if name in self.held else self.blobs[name].data
        array.flat[0] = self.model[name].flat[0] = number

    @rule(name=NAMES)
    def hold_or_drop(self, name):
        if self.held.pop(name, None) is None:
            self.held[name] = self.blobs[name].data

    @invariant()
    def held_arrays_follow(self):
        for name, array in self.held.items():
            np.testing.assert_array_equal(array, self.model[name])

    def teardown(self):
        for name in self.blobs:
            self.read(name)


TestStorage, TestBinding = StorageMachine.TestCase, BindingMachine.TestCase
TestStorage.settings = TestBinding.settings = SETTINGS
