import subprocess
import sys
import threading
from itertools import count, islice

import pytest

from caffelite.data import Prefetcher


def test_items_come_in_order_from_any_position():
    numbers = Prefetcher(count, depth=3)
    assert list(islice(numbers, 5)) == [0, 1, 2, 3, 4]
    assert numbers.position == 5
    numbers.seek(2)
    assert list(islice(numbers, 2)) == [2, 3]


def test_a_finite_stream_ends():
    assert list(Prefetcher(lambda first: iter(range(first, 3)), depth=0)) == [0, 1, 2]


def test_the_thread_stays_depth_ahead_and_ends_with_the_prefetcher():
    made, ahead = [], threading.Event()

    def produce(first):
        for number in count(first):
            made.append(number)
            if number == 3:
                ahead.set()
            yield threading.current_thread()

    threads = Prefetcher(produce, depth=3)
    thread = next(threads)
    assert ahead.wait(60)
    del threads
    thread.join(60)
    assert not thread.is_alive()
    assert made == [0, 1, 2, 3]


def test_an_error_comes_in_its_turn_and_nothing_is_skipped():
    divisors = [1, 0, 4]
    quotients = Prefetcher(lambda first: (8 // divisor for divisor in divisors[first:]), depth=4)
    assert next(quotients) == 8
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(quotients)
    divisors[1] = 2
    assert list(quotients) == [4, 2]


def test_a_stuck_thread_does_not_block_exit():
    code = """
import threading
from caffelite.data import Prefetcher
def produce(first):
    yield 7
    threading.Event().wait()
numbers = Prefetcher(produce, 2)
print(next(numbers))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "7\n"


def test_bunches_change_neither_the_items_nor_the_position():
    numbers = Prefetcher(count, depth=1, bunch=4)
    assert [next(numbers) for _ in range(21)] == list(range(21))
    numbers.seek(numbers.position - 2)
    assert next(numbers) == 19
