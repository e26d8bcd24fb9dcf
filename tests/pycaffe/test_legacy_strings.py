"""To Caffe a string is bytes, in any encoding, and pycaffe takes a path as bytes too."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import caffelite as caffe
from caffelite.cli import main
from caffelite.data import array_to_datum
from caffelite.db import open_db
from caffelite.encoding import to_bytes, to_text
from caffelite.errors import FileError
from caffelite.net_spec import layers
from caffelite.proto import read_net, write_binary, write_text
from caffelite.proto.caffe_pb2 import NetParameter, SolverState

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse names that are not Unicode")

GBK = "数据".encode("gbk")
OCTAL, HEX = b"\\312\\375\\276\\335", b"\\xca\\xfd\\xBE\\xDD"
NET = b"""# @
layer { name: "in" type: "Data" top: "@" data_param { source: "@/db" batch_size: 1 }
        transform_param { mean_file: "@/mean" } }
layer { name: "fc@" type: "InnerProduct" bottom: "@" top: "y"
        inner_product_param { num_output: 1 weight_filler { type: "gaussian" } } }
layer { name: "loss" type: "Reduction" bottom: "y" top: "loss" loss_weight: 1 }
layer { name: "again" type: "ReLU" bottom: "@" top: "z" }
"""
FOLDER = Path(os.fsdecode(GBK))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_db(GBK + b"/db", "new") as db:
        transaction = db.new_transaction()
        transaction.put(b"0", array_to_datum(np.uint8([[[5, 6]]])).SerializeToString())
        transaction.commit()
    write_binary(GBK + b"/mean", caffe.io.array_to_blobproto(np.ones((1, 1, 1, 2))))
    (FOLDER / "net").write_bytes(NET.replace(b"@", GBK))


def weights(net):
    return next(iter(net.params.values()))[0].data.tolist()


@pytest.mark.parametrize("content", [b"", b"plain", "数据".encode(), GBK, bytes(range(256))])
def test_any_bytes_come_back(content):
    assert to_bytes(NetParameter(name=to_text(content)).name) == content


@pytest.mark.parametrize("spelling", [GBK, OCTAL, HEX])
def test_sources_are_found_however_their_bytes_are_spelt(spelling):
    Path("net").write_bytes(NET.replace(b"@", spelling))
    assert caffe.Net(b"net", caffe.TEST).forward()["z"].ravel().tolist() == [4, 5]


def test_an_escaped_backslash_starts_no_escape():
    assert read_net(r'name: "a\\312\346\225\260"').param.name == "a\\312数"


@pytest.mark.parametrize("save", [caffe.Net.save, caffe.Net.save_hdf5])
def test_names_survive_saving(save):
    net = caffe.Net(GBK + b"/net", caffe.TEST)
    save(net, GBK + b"/weights")
    assert b"fc" + GBK in (FOLDER / "weights").read_bytes()
    assert weights(caffe.Net(GBK + b"/net", GBK + b"/weights", caffe.TEST, strict=True)) == weights(net)


def test_weights_load_whose_writer_replaced_the_bytes_of_a_name():
    net, other = caffe.Net(FOLDER / "net"), caffe.Net(FOLDER / "net")
    stored = net.to_proto()
    for layer in stored.layer:
        layer.name = to_bytes(layer.name).decode(errors="replace")
    other.copy_from(stored.SerializeToString(), strict=True)
    assert weights(other) == weights(net)


def test_a_definition_survives_as_text_and_as_a_message():
    param = read_net(FOLDER / "net").param
    write_text("text", param)
    write_binary("binary", param)
    assert b'"%s/db"' % GBK in Path("text").read_bytes()
    message = NetParameter.FromString(Path("binary").read_bytes())
    assert message.layer[0].top == [GBK]
    assert read_net("text").param == read_net(message).param == param


@pytest.mark.parametrize(("kind", "suffix"), [(b"BINARYPROTO", b""), (b"HDF5", b".h5")])
@pytest.mark.parametrize("prefix", [b"", b'snapshot_prefix: "@"', b'snapshot_prefix: "@/solver"'])
def test_a_solver_resumes_below_such_a_folder(kind, suffix, prefix):
    text = b'net: "@/net" base_lr: 0.1 lr_policy: "fixed" snapshot_format: %s %s' % (kind, prefix)
    (FOLDER / "solver").write_bytes(text.replace(b"@", GBK))
    solver, resumed = caffe.SGDSolver(GBK + b"/solver"), caffe.get_solver(GBK + b"/solver")
    solver.step(1)
    model = os.fsencode(solver.snapshot())
    assert model == GBK + b"/solver_iter_1.caffemodel" + suffix
    resumed.restore(state := model.replace(b"caffemodel", b"solverstate"))
    assert weights(resumed.net) == weights(solver.net)
    if not suffix:
        assert SolverState.FromString(Path(os.fsdecode(state)).read_bytes()).learned_net == model


@pytest.mark.parametrize("source", [GBK + b"/db", FOLDER / "db"])
def test_net_spec_writes_the_bytes_as_caffe_does(source):
    spec = caffe.NetSpec()
    spec.x = layers.Data(source=source, batch_size=1)
    text = str(spec.to_proto())
    assert OCTAL.decode() in text
    assert caffe.Net(text).forward()["x"].ravel().tolist() == [5, 6]


def test_doctor_finds_the_files(capsys):
    Path("net.prototxt").write_bytes(NET.replace(b"@", GBK))
    assert main(["doctor", "net.prototxt"]) == 0, capsys.readouterr().out


def test_a_missing_path_in_bytes_is_called_missing():
    with pytest.raises(FileError, match=r"Could not open file nothing\.caffemodel"):
        caffe.Net(FOLDER / "net", b"nothing.caffemodel", caffe.TEST)
