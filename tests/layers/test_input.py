import pytest

from caffelite.errors import DefinitionError
from tests.layers.harness import Alone


def input_layer(shapes, tops):
    return Alone(f'type: "Input" input_param {{ {" ".join(f"shape {{ dim: {s} }}" for s in shapes)} }}', [], tops)


@pytest.mark.parametrize(
    ("shapes", "expected"), [([], [(), ()]), ([[2, 3]], [(2, 3), (2, 3)]), ([[2, 3], [0]], [(2, 3), (0,)])]
)
def test_shapes(shapes, expected):
    assert [blob.shape for blob in input_layer(shapes, 2).top] == expected


def test_a_wrong_number_of_shapes_is_explained():
    with pytest.raises(DefinitionError, match="each of the 3 tops, not 2"):
        input_layer([[1], [2]], 3)
