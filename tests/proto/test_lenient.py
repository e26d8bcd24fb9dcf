"""Reading a prototxt past its unknown fields and values."""

import pytest

from caffelite.errors import DefinitionError
from caffelite.proto import parse_text
from caffelite.proto.caffe_pb2 import NetParameter
from caffelite.proto.lenient import parse_leniently

NET = """name: "n" name: "again"
odd_param { a: 1 inner < b: "}" > } # }
layer {
  name: "pool" type: "Pooling" colour: [1, 2], bottom: "a" "b"
  pooling_param: { pool: MEDIAN kernel_size: $SIZE stride: 2; pad: ${PAD} }
  extras [{ a: 1 }, { a: 2 }]
  param [{ lr_mult: 1 }, { lr_mult: 2 speed: 3 }]
}
"""


def test_all_that_is_refused_is_listed_with_its_line():
    net, skipped = parse_leniently(NET, NetParameter)
    assert [(skip.kind, skip.field.name, skip.field.line) for skip in skipped] == [
        ("repeat", "name", 1),
        ("field", "odd_param", 2),
        ("field", "colour", 4),
        ("value", "pool", 5),
        ("value", "kernel_size", 5),
        ("value", "pad", 5),
        ("field", "extras", 6),
        ("field", "extras", 6),
        ("field", "speed", 7),
    ]
    assert skipped[3].layer.text_of("name") == "pool"
    assert "MEDIAN is not a value" in skipped[3].complaint
    rest = 'type: "Pooling" bottom: "ab" pooling_param { stride: 2 } param { lr_mult: 1 } param { lr_mult: 2 }'
    assert net == parse_text(f'name: "n" layer {{ name: "pool" {rest} }}', NetParameter)


@pytest.mark.parametrize("broken", ["layer { name: }", 'layer { name: "a }', "}", "layer {", "a {" * 5000], ids=len)
def test_broken_syntax_still_raises_at_its_line(broken):
    with pytest.raises(DefinitionError, match=r"^net:[23]"):
        parse_leniently(f"odd: 1\n{broken}", NetParameter, "net")
