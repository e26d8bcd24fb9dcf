import numpy as np
import pytest

from caffelite.errors import CaffeError, DataError, DefinitionError
from tests.layers.harness import Alone


def dummy(settings, tops=1):
    return Alone(f'type: "DummyData" dummy_data_param {{ {settings} }}', [], tops)


def memory():
    return Alone('type: "MemoryData" memory_data_param { batch_size: 2 channels: 3 height: 1 width: 1 }', [], 2)


@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ("shape { dim: 2 dim: 3 }", [(2, 3), (2, 3)]),
        ("shape { dim: 2 } shape { }", [(2,), ()]),
        ("num: 5 channels: 3 channels: 1 height: 2 width: 1", [(5, 3, 2, 1), (5, 1, 2, 1)]),
    ],
)
def test_dummy_shapes(settings, shapes):
    assert [top.shape for top in dummy(settings, 2).forward()] == shapes


def test_constants_are_filled_once_and_noise_in_every_pass():
    run = dummy('shape { dim: 4 } data_filler { value: 7 } data_filler { type: "gaussian" }', 2)
    run.top[0].data[0] = 1
    first, state, second = run.forward(), run.layer.save_state(), run.forward()
    assert second[0].tolist() == [1, 7, 7, 7]
    assert (first[1] != second[1]).all()
    run.layer.load_state(state)
    assert (run.forward()[1] == second[1]).all()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [("", "give shape once"), ("num: 1", "give channels once"), ("num: 1 shape { }", "not both")],
)
def test_a_dummy_mistake_is_explained(settings, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        dummy(settings)


def test_memory_data_cycles_through_the_callers_arrays():
    run, data = memory(), np.zeros((4, 3, 1, 1), np.float32)
    assert run.top[1].shape == (2,)
    with pytest.raises(DataError, match="set_input_arrays"):
        run.forward()
    run.layer.reset(data, np.arange(4))
    data[...] = np.arange(12).reshape(data.shape)
    for start in 0, 2, 0:
        images, labels = run.forward()
        assert (images == data[start : start + 2]).all()
        assert labels.tolist() == [[[[start]]], [[[start + 1]]]]


def test_memory_data_resumes_where_it_was():
    first, second = memory(), memory()
    for run in first, second:
        run.layer.reset(np.zeros((6, 3, 1, 1)), np.arange(6))
    first.forward()
    second.layer.load_state(first.layer.save_state())
    assert second.forward()[1].ravel().tolist() == [2, 3]


@pytest.mark.parametrize(
    ("data", "labels", "complaint"),
    [((4, 3), 4, "rows of shape"), ((4, 3, 1, 1), 2, "one label"), ((3, 3, 1, 1), 3, "multiple of the batch size")],
)
def test_arrays_that_do_not_fit_are_explained(data, labels, complaint):
    with pytest.raises(CaffeError, match=complaint):
        memory().layer.reset(np.zeros(data), np.zeros(labels))
