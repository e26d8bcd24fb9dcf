"""Layer types that declare their own `..._param` block, and the ways to load them."""

import copy
import os
import pickle
import subprocess
import sys
from enum import IntEnum

import pytest

import caffelite
from caffelite.errors import DefinitionError
from caffelite.layers import Block, Elementwise, base
from caffelite.net_spec import NetSpec, layers
from caffelite.proto import blocks, read_binary, read_net, write_text
from caffelite.proto.caffe_pb2 import FillerParameter, NetParameter
from caffelite.proto.lenient import parse_leniently

INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 2 } } }\n'
MODULE = """
from caffelite.layers import Block, Elementwise

class Settings(Block, name="gain_param"):
    factor: float

class Gain(Elementwise, type="Gain"):
    param: Settings

    def formula(self, x):
        return x * self.param.factor
"""


class Mode(IntEnum):
    PLAIN = 0
    FANCY = 3


class Range(Block):
    low: int
    high: int = 9


class GainParameter(Block, name="gain_param"):
    factor: float
    shift: float = 0.5
    note: str = 'a "b"'
    on: bool = True
    mode: Mode = Mode.FANCY
    ranges: list[Range]
    sizes: list[int]
    filler: FillerParameter


def register(block):
    class Gain(Elementwise, type="Gain"):
        param: block

        def formula(self, x):
            return x * self.param.factor + self.param.shift

    return Gain


@pytest.fixture(autouse=True)
def gain():
    yield register(GainParameter)
    del base._registry["Gain"]
    blocks.by_type.pop("Gain", None)


def text(settings, block="gain_param"):
    return f'{INPUT}layer {{ name: "y" bottom: "x" top: "y"\n{block} {{ {settings} }} type: "Gain" }}\n'


def output(net):
    return net.forward(x=[[1, 2]])["y"].tolist()


def test_every_kind_of_field(gain):
    param = gain('gain_param { factor: 2 sizes: [1, 2] ranges { low: 1 } filler { type: "xavier" } }').param
    assert (param.factor, param.shift, param.note, param.on, param.mode) == (2, 0.5, 'a "b"', True, Mode.FANCY)
    assert (param.sizes, param.ranges[0].high, param.filler.type) == ([1, 2], 9, "xavier")
    assert not param.HasField("shift")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("factr: 2", r":3: layer 'y': unknown field 'factr' in GainParameter. Did you mean 'factor'"),
        ("factor: 2 mode: ODD", r":3: layer 'y': ODD is not a value of Mode. Write one of PLAIN, FANCY"),
        ('factor: "2"', r":3: layer 'y': .*float"),
        ("", r":2: layer 'y': the required field gain_param.factor is missing"),
        ("factor: 1 ranges { }", r":2: layer 'y': the required field gain_param.ranges.low is missing"),
    ],
)
def test_mistakes_give_the_line(settings, message):
    with pytest.raises(DefinitionError, match=message):
        caffelite.Net(text(settings))


def test_a_block_belongs_to_its_type():
    with pytest.raises(DefinitionError, match="It belongs to layers of type Gain"):
        read_net(text("factor: 1").replace('"Gain"', '"ReLU"'))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"__annotations__": {"a": dict}}, "a: <class 'dict'> is not bool"),
        ({"__annotations__": {"a": int}, "a": 1.5}, "a: the default 1.5 is not of type int"),
        ({"__annotations__": {"a": list[int]}, "a": [1]}, "takes no default"),
    ],
)
def test_bad_declarations(body, message):
    with pytest.raises(DefinitionError, match=message):
        type("Bad", (Block,), body, name="bad_param")


def test_it_is_saved_copied_and_written(tmp_path):
    net = caffelite.Net(text("factor: 2"))
    assert output(net) == output(pickle.loads(pickle.dumps(net))) == output(copy.deepcopy(net)) == [[2.5, 4.5]]
    net.save(tmp_path / "w.caffemodel")
    assert output(caffelite.Net(read_binary(tmp_path / "w.caffemodel", NetParameter))) == [[2.5, 4.5]]
    write_text(tmp_path / "net.prototxt", read_net(text("factor: 2")).param)
    assert "\n  gain_param {\n" in (tmp_path / "net.prototxt").read_text()


def test_a_pickle_outlives_a_change_to_its_block():
    pickled = pickle.dumps(caffelite.Net(text("factor: 2")))

    class Revised(Block, name="gain_param"):
        shift: float = 1
        factor: float = 7

    register(Revised)
    assert output(pickle.loads(pickled)) == output(caffelite.Net(text("factor: 2"))) == [[3, 5]]


def test_it_may_take_the_name_of_one_of_caffes_blocks():
    class Power(Block, name="power_param"):
        factor: float
        shift: float = 0

    register(Power)
    after = 'layer { name: "p" type: "Power" bottom: "y" top: "y" power_param { scale: 10 } }'
    assert output(caffelite.Net(text("factor: 2", "power_param") + after)) == [[20, 40]]


@pytest.mark.parametrize("settings", [{"factor": 2}, {"gain_param": {"factor": 2, "ranges": [{"low": 1}]}}])
def test_net_spec(settings):
    spec = NetSpec()
    spec.x = layers.Input(shape={"dim": [1, 2]})
    spec.y = layers.Gain(spec.x, **settings)
    assert output(caffelite.Net(spec.to_proto())) == output(caffelite.Net(str(spec.to_proto()))) == [[2.5, 4.5]]


def test_lenient_reading_keeps_it():
    net, skipped = parse_leniently(text("factor: 2 odd: 1"), NetParameter)
    assert [skip.field.name for skip in skipped] == ["odd"]
    assert output(caffelite.Net(net)) == [[2.5, 4.5]]


def command(folder, *words):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    arguments = [sys.executable, "-m", "caffelite", *words]
    return subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def test_the_flag_serves_training_and_resuming(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    learner = """layer { name: "z" type: "InnerProduct" bottom: "y" top: "z" loss_weight: 1
        inner_product_param { num_output: 1 } }"""
    solver = f'net_param {{ {text("factor: 2")} {learner} }} base_lr: 1 lr_policy: "fixed" max_iter: 2 snapshot: 1'
    (tmp_path / "s.prototxt").write_text(solver)
    train = ["train", "-solver", "s.prototxt"]
    assert command(tmp_path, *train, "-layers", "mine.py").returncode == 0
    assert command(tmp_path, *train, "-layers", "mine", "-snapshot", "s_iter_1.solverstate").returncode == 0
    assert "No module named 'yours'" in command(tmp_path, *train, "-layers", "yours").stderr


def install(folder, module):
    (folder / "mine.py").write_text(module)
    (info := folder / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[caffelite.layers]\nGain = mine\nOther = absent\n")


def test_an_entry_point_is_loaded_when_a_net_has_its_type(tmp_path):
    install(tmp_path, MODULE)
    (tmp_path / "net.prototxt").write_text(text("factor: 2"))
    done = command(tmp_path, "summary", "net.prototxt")
    assert "Gain" in done.stdout, done.stderr


@pytest.mark.parametrize("tail", ["", "layer { name: "], ids=["sound", "broken"])
def test_the_doctor_imports_no_entry_point(tail, tmp_path):
    install(tmp_path, "open('imported', 'w')")
    (tmp_path / "net.prototxt").write_text(text("factor: 2") + tail)
    done = command(tmp_path, "doctor", "net.prototxt")
    assert done.returncode == bool(tail), done.stdout
    assert "gain_param" not in done.stdout
    assert not (tmp_path / "imported").exists()
