import numpy as np
import pytest

import caffelite
from caffelite.errors import DefinitionError


class Times(caffelite.Layer):
    def setup(self, bottom, top):
        self.calls = [f"setup in phase {self.phase}"]
        self.blobs.add_blob(1)
        self.blobs[0].data[0] = float(self.param_str)
        assert self.param_str_ == self.param_str

    def reshape(self, bottom, top):
        self.calls.append("reshape")
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        self.calls.append("forward")
        top[0].data[...] = self.blobs[0].data * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.calls.append(f"backward {list(propagate_down)}")
        self.blobs[0].diff[0] += np.vdot(top[0].diff, bottom[0].data)
        bottom[0].diff[...] = self.blobs[0].data * top[0].diff


class Squatter(Times):
    """Takes every name that the base class has a use for."""

    name = property(lambda self: "mine")
    is_loss = True

    def __init__(self, param):
        self.param = self.top = self.labels = self.layer_param = self.skip = self.save_state = self.self_sufficient = 7


class Failing(Times):
    error = KeyError("mine")

    def forward(self, bottom, top):
        raise self.error


def definition(layer, module=__name__, top="y"):
    return f"""force_backward: true
        layer {{ name: "in" type: "Input" top: "x" input_param {{ shape {{ dim: 1 dim: 2 }} }} }}
        layer {{ name: "it" type: "Python" bottom: "x" top: "{top}"
                 python_param {{ module: "{module}" layer: "{layer}" param_str: "3" }} }}"""


@pytest.mark.parametrize("kind", [Times, Squatter])
@pytest.mark.parametrize("top", ["y", "x"])
def test_the_users_object_is_called_as_in_pycaffe(kind, top):
    net = caffelite.Net(definition(kind.__name__, top=top), caffelite.TEST)
    assert net.forward(x=[[1, 2]])[top].tolist() == [[3, 6]]
    assert net.backward(**{top: [[1, 1]]})["x"].tolist() == [[3, 3]]
    assert net.params["it"][0].diff.tolist() == [3]
    layer = net.layers[1]
    assert (type(layer), layer.type, layer) == (kind, "Python", net.layer_dict["it"])
    assert layer.calls == ["setup in phase TEST", "reshape", "reshape", "forward", "backward [True]"]
    assert not any(net.blob_loss_weights.values())


def test_its_blobs_are_saved_and_loaded(tmp_path):
    net = caffelite.Net(definition("Squatter"))
    net.params["it"][0].data[0] = 5
    net.save(tmp_path / "w.caffemodel")
    again = caffelite.Net(definition("Squatter"), weights=tmp_path / "w.caffemodel")
    assert again.forward(x=[[1, 2]])["y"].tolist() == [[5, 10]]


def test_its_exceptions_reach_the_caller_unchanged():
    with pytest.raises(KeyError) as caught:
        caffelite.Net(definition("Failing")).forward()
    assert caught.value is Failing.error
    assert caught.value.args == ("mine",)


@pytest.mark.parametrize(
    ("layer", "module", "complaint"),
    [
        ("Times", "no_such.module", "No module named 'no_such.module'. Add its folder"),
        ("Times", "json.py", "Leave out '.py'"),
        ("times", __name__, "has no class 'times'. Did you mean 'Times'"),
        ("definition", __name__, "not a subclass of caffe.Layer"),
        ("Times", "", "must give the full name of a module"),
    ],
)
def test_a_class_that_cannot_be_found_is_explained(layer, module, complaint):
    with pytest.raises(DefinitionError, match=f"layer 'it'.*{complaint}"):
        caffelite.Net(definition(layer, module))


def test_a_failed_import_inside_the_module_is_not_blamed_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import its_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="its_missing_dependency"):
        caffelite.Net(definition("Any", "needy"))
