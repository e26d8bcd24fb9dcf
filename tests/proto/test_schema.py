import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from caffelite.proto import caffe_pb2


def test_the_generated_module_matches_the_proto_file(tmp_path):
    pytest.importorskip("grpc_tools", reason="protoc comes with the dev extra")
    folder, compiled = Path(__file__).parents[2] / "proto", tmp_path / "caffe.pb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc"]
    subprocess.run([*protoc, f"-I{folder}", f"--descriptor_set_out={compiled}", "caffe.proto"], check=True)
    (expected,) = FileDescriptorSet.FromString(compiled.read_bytes()).file
    assert FileDescriptorProto.FromString(caffe_pb2.DESCRIPTOR.serialized_pb) == expected, "run generate_proto.py"


def test_the_default_pool_is_left_to_other_caffes():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.NetParameter")


def test_messages_survive_text_format_pickle_and_copy():
    net = text_format.Parse("layer { phase: TEST pooling_param { pool: AVE } }", caffe_pb2.NetParameter())
    assert net.layer[0].phase == caffe_pb2.TEST == caffe_pb2.Phase.Value("TEST")
    assert net.layer[0].pooling_param.pool == caffe_pb2.PoolingParameter.AVE
    assert text_format.Parse(str(net), caffe_pb2.NetParameter()) == net
    assert pickle.loads(pickle.dumps(net)) == copy.deepcopy(net) == net
