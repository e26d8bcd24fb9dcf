"""Pausing the cycle collector must not keep cycles alive for good."""

import gc
import weakref

from caffelite import garbage


class Node:
    def __init__(self):
        self.itself = self


def dropped_during_a_pause(count):
    with garbage.uncollected():
        nodes = [Node() for _ in range(count)]
        last = weakref.ref(nodes[-1])
        del nodes
    return last


def test_only_an_allowance_of_objects_skips_the_young_generations(monkeypatch):
    gc.collect()
    count = 4 * garbage._MANY
    monkeypatch.setattr(garbage, "_allowance", 3 * count // 2)
    aged, young = dropped_during_a_pause(count), dropped_during_a_pause(count)
    gc.collect(0)
    assert aged() is not None and young() is None
    gc.collect()
    assert aged() is None
