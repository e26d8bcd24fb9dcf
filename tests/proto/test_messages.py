"""Errors that name the real cause: a fork, a slip of the hand, a file of another kind, or the input."""

import io
import pickle
import struct
import zipfile

import pytest

import caffelite
from caffelite.errors import CaffeError, WeightsError, did_you_mean
from caffelite.proto import read_net, read_weights
from caffelite.proto.wire import sized_field


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("relu", "ReLU"),
        ("inner_product", "InnerProduct"),
        ("Convolutoin", "Convolution"),
        ("Softmx", "Softmax"),
        ("Pool", "Pooling"),
        ("Slip", None),
        ("Convolution3D", None),
        ("SoftmaxTree", None),
        ("ROIPooling", None),
    ],
)
def test_only_near_misses_are_guessed_at(typed, meant):
    known = ["ReLU", "InnerProduct", "Convolution", "Softmax", "Pooling", "Clip"]
    assert did_you_mean(typed, known) == (f" Did you mean '{meant}'?" if meant else "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('type: "ROIWarping"', "ROIWarping. It belongs to MNC .*, and is not supported.$"),
        ("roi_warping_param {}", "'roi_warping_param' in LayerParameter. It comes from a fork of Caffe: MNC"),
        ("transform_param { stride: 8 }", "fork of Caffe: TSN"),
        ("relu_param { stride: 8 }", "unknown field 'stride' in ReLUParameter.$"),
    ],
)
def test_a_forks_name_is_not_a_typo(settings, message):
    with pytest.raises(CaffeError, match=message):
        caffelite.Net(f"layer {{ {settings} }}")


def sized(number, payload):
    return sized_field(number, memoryview(payload))


def archive(member):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        file.writestr(member, "x")
    return stream.getvalue()


FOREIGN = {
    "an ONNX model": b"\x08\x07" + sized(2, b"pytorch") + sized(3, b"2.1") + sized(7, sized(2, b"g")),
    "a PyTorch file": archive("model/data.pkl"),
    "a NumPy .npz archive": archive("arr_0.npy"),
    "a Python pickle": pickle.dumps({"a": "b"}),
    "a TensorFlow graph": sized(1, sized(1, b"input") + sized(2, b"Placeholder")),
    "a TensorFlow Lite model": b"\x1c\0\0\0TFL3",
    "a TensorFlow text graph": b'node {\n  name: "input"\n}\n',
    "a Darknet cfg": b"# tiny\n[net]\nwidth=2\n",
    "a Darknet weights file": struct.pack("<3iq", 0, 2, 5, 0),
    "a Python script": b"import caffe\nprint(1)\n",
    "a plain list": b"cat\ndog\nbird\n",
    "JSON": b'{"layers": []}',
}


@pytest.mark.parametrize("read", [read_net, read_weights])
@pytest.mark.parametrize("kind", FOREIGN)
def test_a_file_of_another_kind_is_called_what_it_is(tmp_path, kind, read):
    (tmp_path / "f").write_bytes(FOREIGN[kind])
    with pytest.raises(CaffeError, match=f"f is {kind}"):
        read(tmp_path / "f")


@pytest.mark.parametrize("placeholder", ["$WIDTH", "${W}", "{{ w }}", "%d", "<W>", "@W@", "%(w)d"])
def test_a_template_is_called_one(placeholder):
    with pytest.raises(CaffeError, match=r":2: .* is a placeholder: this is a template"):
        read_net(f'input: "x"\ninput_dim: {placeholder}')


def test_a_label_map_is_called_one():
    with pytest.raises(CaffeError, match="looks like a label map"):
        read_net('item { name: "cat" label: 1 }')


def test_a_wrong_input_is_not_the_weights_fault(tmp_path):
    def net(side, outputs=2):
        return caffelite.Net(f"""input: "x" input_shape {{ dim: [1, 1, {side}, {side}] }}
            layer {{ name: "f" type: "InnerProduct" bottom: "x" top: "f"
                     inner_product_param {{ num_output: {outputs} }} }}""")

    net(5).save(tmp_path / "w")
    with pytest.raises(WeightsError, match=r"49 values an item, and it was trained on 25.* input, which is 1x1x7x7"):
        net(7).copy_from(tmp_path / "w")
    with pytest.raises(WeightsError, match=r"needs 3x25\. (?!Its bottom)"):
        net(5, outputs=3).copy_from(tmp_path / "w")
