"""Shorthand for the small nets in these tests. Each layer is one line."""

from caffelite import TEST, Net

FORCED = "force_backward: true\n"


def layer(name, type, bottoms="", tops=None, more=""):
    """Blob names are separated by spaces. By default the top has the layer's name."""
    blobs = [f'bottom: "{blob}"' for blob in bottoms.split()]
    blobs += [f'top: "{blob}"' for blob in (name if tops is None else tops).split()]
    return f'layer {{ name: "{name}" type: "{type}" {" ".join(blobs)} {more} }}\n'


def given(name, *shape):
    return layer(name, "Input", more=f"input_param {{ shape {{ dim: {list(shape)} }} }}")


def fc(name, bottom, top, outputs, more="", filler="value: 0"):
    settings = f"inner_product_param {{ num_output: {outputs} bias_term: false weight_filler {{ {filler} }} }}"
    return layer(name, "InnerProduct", bottom, top, f"{settings} {more}")


def times(factor, name, bottom, top=None, more=""):
    return layer(name, "Scale", bottom, top, f"scale_param {{ num_axes: 0 filler {{ value: {factor} }} }} {more}")


TWO_LAYERS = given("x", 1, 2) + fc("a", "x", "h", 2) + fc("b", "h", "y", 1)


def two_layers(prefix=""):
    """x = [[1, 1]] gives h = [[3, 7]] and y = [[10]]."""
    net = Net(prefix + TWO_LAYERS, TEST)
    net.params["a"][0].data[...] = [[1, 2], [3, 4]]
    net.params["b"][0].data[...] = [[1, 1]]
    return net
