import csv
import re

import pytest
from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from caffelite import layer_type_list
from caffelite.errors import DefinitionError, FileError, FormatError
from caffelite.proto import caffe_pb2, fork_of, read_layer, read_net, read_solver, spellings, write_text
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter
from caffelite.proto.forks import fork_of_field

TEXT = """name: "n"
# layer { name: "commented out" }
layer { name: "a" type: "Input" top: "x { layer {" }

layer {
  name: "b" type: "ReLU"
}
"""
NET = text_format.Parse(TEXT, NetParameter())


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "net.prototxt"


SAVED_AS = {
    "clean": TEXT.encode(),
    "BOM": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace("  ", "\t").encode(),
    "any bytes in a comment": TEXT.encode().replace(b"#", b"# \xb2\xe3\x01\x85\x0c"),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_gives_its_net_and_lines(path, content):
    path.write_bytes(content)
    net = read_net(path)
    assert net.param == NET
    assert [net.where(0), net.where(1)] == [f"{path}:3", f"{path}:5"]


def test_text_and_messages_are_sources_too():
    assert read_net(TEXT).param == read_net(NET).param == NET
    assert (read_net(TEXT).where(1), read_net(NET).where(1)) == ("<text>:5", "<NetParameter>")
    assert read_solver('net: "a.prototxt"') == read_solver(SolverParameter(net="a.prototxt"))


def test_the_callers_message_is_left_alone():
    old = NetParameter(input=["x"], input_dim=[1, 2, 3, 4])
    assert read_net(old).param.layer[0].type == "Input"
    assert old == NetParameter(input=["x"], input_dim=[1, 2, 3, 4])


def test_written_text_reads_back(path):
    write_text(path, NET)
    assert read_net(str(path)).param == NET


@pytest.mark.parametrize("name", ["nope.prototxt", "my nets/{name}.prototxt", r"C:\nets\a.prototxt", "a.prototxt\n"])
def test_a_mistyped_path_is_not_taken_for_text(name):
    with pytest.raises(FileError, match="Could not open file"):
        read_net(name)


def test_all_of_the_cpp_syntax():
    net = read_net("""layer: [<name: 'a' "b"; phase: 1, loss_weight: [.5f, -inf] tile_param: {axis: 0x10 tiles: 010}>,
                              {name: "c"}]""")
    first = net.param.layer[0]
    assert (first.name, first.phase, first.loss_weight) == ("ab", caffe_pb2.TEST, [0.5, float("-inf")])
    assert (first.tile_param.axis, first.tile_param.tiles) == (16, 8)
    assert net.where(1) == "<text>:2"


def test_lines_follow_layers_through_upgrades():
    net = read_net("""input: "x" input_shape { dim: 1 }
        layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "x" top: "p" }
        layers { layer { name: "conv" type: "conv" } bottom: "p" top: "y" }""")
    assert [net.where(0), net.where(1)] == ["<text>", "<text>:3"]


MISTAKES = {
    'layer { inner_product_param {\n num_ouput: 2 } name: "f" }': ":2: layer 'f': unknown field 'num_ouput' in "
    "InnerProductParameter. Did you mean 'num_output'?",
    'layer { param { name: "w" } name: "f" num_output: 2 }': "layer 'f': unknown field 'num_output' in "
    "LayerParameter. It belongs inside convolution_param or",
    "layer { yolov3_param { side: 1 } }": "MobileNet-YOLO",
    "layers { type: VIDEO_DATA }": "C3D",
    "layers { type: CONVOLUTON }": "Did you mean 'CONVOLUTION'?",
    'layers { type: "ReLU" }': "belongs in a `layer` block",
    "layer { type: ReLU }": 'Did you mean "ReLU"?',
    "layer { blobs_lr: 1 }": "lr_mult",
    "layer { pooling_param { pool: max } }": "Write one of MAX, AVE, STOCHASTIC",
    'layer { name: "a"\nlayer { name: "b" }': "layer 'a': unknown field 'layer' in LayerParameter. The layer above",
    'layer { name: "a" } top: "x" }': "check the braces",
    'layer { name: "a" name: "b" }': 'should not have multiple "name" fields',
    '\nlayer { name: "c" clip_param { min: 0 } }': ":2: layer 'c': the required field clip_param.max is missing",
    'input: "x"\ninput_dim: \r\n\ninput_dim: 3': ":2: input_dim has no value",
    'layer { name: "a" top:\n bottom: "x" }': ":1: layer 'a': top has no value",
    'layer { name: "a" pooling_param { pool: } }': "layer 'a': pool has no value",
    "name:": "name has no value",
    "layer { loss_weight: 0,5 }": "a point before its decimals",
    r'layer { data_param { source: "C:\Users" } }': "forward slashes",
    "base_lr: 0.1": "looks like a solver",
    "layer {} layers {}": "both `layer` and the old `layers`",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items())
def test_a_mistake_is_explained(path, text, message):
    path.write_text(text)
    with pytest.raises(DefinitionError, match=rf"^net\.prototxt.*{re.escape(message)}"):
        read_net(path.name)


@pytest.mark.parametrize("opening", ["layer {", "{", "layer: [", "layer { param <"])
def test_absurd_nesting_is_an_error(opening):
    with pytest.raises(DefinitionError, match="<text>:1"):
        read_net('name: "deep" ' + opening * 5000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (NET.SerializeToString(), "is a caffemodel, not a prototxt"),
        (TEXT.encode("utf-16"), "is UTF-16"),
        (b"\n<!DOCTYPE html>", "is an HTML page"),
    ],
)
def test_a_file_of_another_kind_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(FormatError, match=message):
        read_net(path)


def test_a_net_is_no_solver():
    with pytest.raises(DefinitionError, match="looks like a net"):
        read_solver(TEXT)
    with pytest.raises(DefinitionError, match="expected a SolverParameter, but got a NetParameter"):
        read_solver(NET)


@pytest.mark.parametrize(
    "source", ['type: "ReLU"', 'layer { type: "ReLU" }', "layers { type: RELU }", LayerParameter(type="ReLU")]
)
def test_read_layer(source):
    assert read_layer(source) == LayerParameter(type="ReLU")


def test_read_layer_of_a_python_layer():
    assert read_layer('python_param { module: "m" layer: "L" }').python_param.layer == "L"


def test_a_foreign_message_is_read_by_field_name():
    schema = FileDescriptorProto.FromString(caffe_pb2.DESCRIPTOR.serialized_pb)
    (pooling,) = (message for message in schema.message_type if message.name == "PoolingParameter")
    fields = {field.name: field for field in pooling.field}
    fields["ceil_mode"].number, fields["round_mode"].number = 13, 40  # as OpenCV numbers ceil_mode
    fields["round_mode"].name = "torch_pooling"
    fork = descriptor_pool.DescriptorPool().AddSerializedFile(schema.SerializeToString())
    foreign = message_factory.GetMessageClass(fork.message_types_by_name["NetParameter"])

    text = 'layer { top: "y" blobs { data: 1 } relu_param {} pooling_param { pool: AVE ceil_mode: true } }'
    assert read_net(text_format.Parse(text, foreign())).param == read_net(text).param
    with pytest.raises(DefinitionError, match=r"torch_pooling.*NVCaffe"):
        read_net(text_format.Parse("layer { pooling_param { torch_pooling: 1 } }", foreign()))


def test_the_table_of_forks_lists_nothing_that_is_supported():
    types = {*layer_type_list(), *spellings.table.TYPES, *caffe_pb2.V1LayerParameter.LayerType.keys()}
    assert [name for name in types if fork_of(name)] == []
    messages = caffe_pb2.DESCRIPTOR.message_types_by_name.values()
    fields = [(field, message.name) for message in messages for field in message.fields_by_name]
    assert [name for name, owner in fields if fork_of_field(name, owner)] == ["norm_param"]  # SSD's, and a Norm's


def test_fork_of():
    assert fork_of("Yolov3") == "MobileNet-YOLO (eric612/MobileNet-YOLO)"
    assert re.match("MNC", fork_of("MaskPooling"))
    assert fork_of("Convolution") is None


def test_the_corpus_definitions_that_bvlc_reads(corpus, monkeypatch):
    monkeypatch.setenv("CAFFELITE_FORK", "bvlc")
    with (corpus / "manifest.tsv").open() as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if row["loads_in_bvlc"] != "no"]
    nets = [read_net(corpus / row["path"]).param for row in rows if row["kind"] in ("deploy", "train")]
    solvers = [read_solver(corpus / row["path"]) for row in rows if row["kind"] == "solver"]
    assert nets and all(net.layer and not net.layers and not net.input for net in nets)
    assert solvers and all(solver.HasField("base_lr") for solver in solvers)
