"""What a net has run before changes no bit. Guard pages catch any plan that serves a shape that it should not."""

import numpy as np
import pytest

import caffelite
from caffelite import Net
from caffelite.errors import ShapeError
from tests.hostile.guards import ROUNDS
from tests.hostile.resizable_nets import BLOCKS, ResizableNet

pytestmark = pytest.mark.filterwarnings("ignore::caffelite.errors.CaffeWarning")


def build(text):
    caffelite.set_random_seed(0)
    return Net(text, caffelite.TRAIN)


def observe(net, shape):
    """The bits of every blob and gradient after a pass each way, or the error."""
    random = np.random.default_rng(shape)
    net.blobs["x"].reshape(*shape)
    try:
        outputs = net.forward(x=random.standard_normal(shape))
    except ShapeError as error:
        return {"error": str(error)}
    net.clear_param_diffs()
    net.backward(**{name: random.standard_normal(y.shape) for name, y in outputs.items()})
    arrays = {name: blob.peek() for name, blob in net.blobs.items()}
    arrays |= {f"diff of {name}": blob.peek(diff=True) for name, blob in net.blobs.items()}
    arrays |= {f"{name}[{n}]": b.peek(diff=True) for name, blobs in net.params.items() for n, b in enumerate(blobs)}
    return {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.mark.parametrize("seed", range(len(BLOCKS) * ROUNDS // 4))
def test_every_blob_and_gradient_is_that_of_a_fresh_net(seed):
    recipe = ResizableNet(seed)
    net = build(recipe.text)
    for shape in recipe.shapes(6):
        actual, expected = observe(net, shape), observe(build(recipe.text), shape)
        assert [name for name in expected if actual.get(name) != expected[name]] == [], shape
