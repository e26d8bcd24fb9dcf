"""Regenerate caffelite/proto/caffe_pb2.py and its type stub from proto/caffe.proto. Needs the `dev` extra.

protoc's own Python module would register itself in the process-wide descriptor pool, where it clashes with any other
caffe.proto, and would refuse a protobuf runtime older than protoc. So only the compiled schema is taken from protoc.
"""

import base64
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import zlib
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "caffelite" / "proto"

MODULE = '''\
"""Caffe's messages. Generated from proto/caffe.proto by scripts/generate_proto.py: do not edit."""

import base64 as _base64
import zlib as _zlib

from google.protobuf import descriptor_pool as _descriptor_pool
from google.protobuf import message_factory as _message_factory
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper

_SCHEMA = """
{schema}
"""

# A pool of its own, so that another caffe.proto can live in the same process.
DESCRIPTOR = _descriptor_pool.DescriptorPool().AddSerializedFile(_zlib.decompress(_base64.b64decode(_SCHEMA)))

for _name, _message in DESCRIPTOR.message_types_by_name.items():
    globals()[_name] = _message_factory.GetMessageClass(_message)
    globals()[_name].__module__ = __name__  # where pickle looks for the class

for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals()[_name] = _enum_type_wrapper.EnumTypeWrapper(_enum)
    globals().update(globals()[_name].items())
'''

# Parts of the stub that say nothing: names as bytes, linter notes, oneofs (there are none) and unused aliases.
CLUTTER = re.compile(r', b"\w+"|  # noqa: \w+|^ *(def WhichOneof|V: _TypeAlias).*\n', re.MULTILINE)


def protoc(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *arguments, "caffe.proto"], check=True)


def main() -> None:
    plugin = shutil.which("protoc-gen-mypy", path=sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder, "caffe.pb")
        protoc(f"--proto_path={ROOT / 'proto'}", f"--descriptor_set_out={compiled}")
        # Made from the compiled schema, the stub repeats none of the comments.
        protoc(f"--descriptor_set_in={compiled}", f"--plugin=protoc-gen-mypy={plugin}", f"--mypy_out=quiet:{PACKAGE}")
        (schema,) = FileDescriptorSet.FromString(compiled.read_bytes()).file
    packed = base64.b64encode(zlib.compress(schema.SerializeToString(), level=9)).decode()
    (PACKAGE / "caffe_pb2.py").write_text(MODULE.format(schema=textwrap.fill(packed, 120)))
    stub = PACKAGE / "caffe_pb2.pyi"
    stub.write_text(CLUTTER.sub("", stub.read_text()))


if __name__ == "__main__":
    main()
