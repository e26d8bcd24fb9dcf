"""Graphs made with onnx.helper, against ONNX Runtime on signed inputs, and what the importer refuses."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import caffelite
from caffelite.cli import main
from caffelite.errors import CaffeError, FileError, FormatError, ShapeError
from caffelite.formats import import_onnx, translate_onnx
from caffelite.testing.comparison import WHOLE_NET, assert_close

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper = onnx.helper

SHAPE = 2, 4, 6, 5
examples = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def node(op, inputs="x", outputs="y", **attributes):
    names = [name.replace("_", "") for name in inputs.split()]  # a lone underscore is an input left out
    return helper.make_node(op, names, outputs.split(), **attributes)


def noise(*shape):
    return np.asarray(np.random.default_rng(shape).normal(size=shape), np.float32)


def model_of(*nodes, inputs=None, outputs="y", opset=20, **constants):
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in (inputs or {"x": SHAPE}).items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [onnx.numpy_helper.from_array(a.astype("f") if a.dtype.kind == "f" else a, name) for name, a in arrays.items()],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("vendor", 1)]
    model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=imports, ir_version=10))
    for port in model.graph.output:
        if not port.type.tensor_type.HasField("shape"):
            port.CopyFrom(helper.make_tensor_value_info(port.name, onnx.TensorProto.FLOAT, ["n"]))
        for dim in port.type.tensor_type.shape.dim:
            dim.Clear()
    del model.graph.value_info[:]
    return model


@pytest.fixture(scope="module")
def agrees(tmp_path_factory):
    """Checks a model, and gives the types of its layers after the inputs."""
    path = tmp_path_factory.mktemp("models") / "net.onnx"

    def check(*nodes, **options):
        onnx.save(model_of(*nodes, **options), path)
        session = onnxruntime.InferenceSession(path)
        feed = {port.name: np.asarray(2 * noise(*port.shape) + n) for n, port in enumerate(session.get_inputs())}
        definition = translate_onnx(path)
        net = caffelite.Net(definition)
        actual, names = net.forward(**feed), [port.name for port in session.get_outputs()]
        assert sorted(net.outputs) == sorted(names)
        for name, expected in zip(names, session.run(None, feed), strict=True):
            assert_close(actual[name], expected.astype("f"), WHOLE_NET)
        return " ".join(layer.type for layer in definition.layer[len(feed) :])

    return check


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / name for name in ("net.onnx", "net.prototxt", "net.caffemodel")]


def lengths(low, high, count):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@st.composite
def windows(draw):
    """The shape of an input, and the attributes of a window that fits it."""
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    kernel = draw(lengths(1, 3, rank))
    attributes = {"kernel_shape": kernel, "strides": draw(lengths(1, 3, rank))}
    if draw(st.integers(0, 3)):
        attributes["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
        attributes["dilations"] = draw(st.just([1] * rank) | lengths(1, 2, rank))
    else:
        attributes["auto_pad"] = draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        assume(all(stride <= size for stride, size in zip(attributes["strides"], kernel, strict=True)))
    return (2, 4, *draw(lengths(5, 8, rank))), attributes


@examples
@given(windows(), st.sampled_from(["Conv", "ConvTranspose"]), st.sampled_from([1, 2, 4]), st.booleans())
def test_convolutions(agrees, window, op, group, longer):
    shape, attributes = window
    if op == "ConvTranspose" and longer and "pads" in attributes:
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    weights = noise(4, 4 // group, *attributes["kernel_shape"])
    agrees(node(op, "x w b", group=group, **attributes), inputs={"x": shape}, w=weights, b=noise(4))


@settings(examples, max_examples=80)
@given(windows(), st.sampled_from([None, 0, 1]), st.booleans())
def test_pools(agrees, window, count_include_pad, rounds_up):
    shape, attributes = window
    op = "MaxPool" if count_include_pad is None else "AveragePool"
    attributes |= {"count_include_pad": count_include_pad, "ceil_mode": int(rounds_up and "pads" in attributes)}
    if op == "AveragePool":
        attributes.pop("dilations", None)
    agrees(node(op, **attributes), inputs={"x": shape})


@st.composite
def operand_shapes(draw):
    return tuple(draw(st.sampled_from([size, 1])) for size in SHAPE[draw(st.integers(0, 4)) :])


@settings(examples, max_examples=100)
@given(
    st.sampled_from(["Add", "Sub", "Mul", "Div", "Max", "Min", "Greater", "LessOrEqual"]),
    operand_shapes(),
    operand_shapes(),
    st.booleans(),
    st.sampled_from(["x z", "z x"]),
)
def test_broadcast_arithmetic(agrees, op, first, second, is_constant, order):
    if is_constant:
        agrees(node(op, order), inputs={"x": first}, z=noise(*second))
    else:
        agrees(node(op, order), inputs={"x": first, "z": second})


@examples
@given(
    st.sampled_from(["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare"]), st.sets(st.integers(-4, -1)), st.booleans()
)
def test_reductions(agrees, kind, axes, keepdims):
    agrees(node(f"Reduce{kind}", "x axes", keepdims=int(keepdims)), axes=np.array(sorted(axes), np.int64))


@examples
@given(st.integers(0, 3), st.integers(-7, 7), st.integers(-8, 8), st.sampled_from([1, 1, 2, 3, -1, -2]))
def test_slices(agrees, axis, start, stop, step):
    assume(range(SHAPE[axis])[start:stop:step])
    agrees(node("Slice", "x start stop axis step"), start=[start], stop=[stop], axis=[axis], step=[step])


@examples
@given(st.data())
def test_reshapes(agrees, data):
    def shape():
        factors = data.draw(st.permutations([2, 3, 2, 1, 1]))
        points = sorted(data.draw(st.sets(st.integers(1, 4))))
        return [int(part.prod()) for part in np.split(np.array(factors), points)]

    agrees(node("Reshape", "x shape"), inputs={"x": shape()}, shape=shape())


@examples
@given(st.sampled_from(["constant", "reflect", "edge", "wrap"]), lengths(0, 3, 6), st.sampled_from([0.0, 1.5]))
def test_pads(agrees, mode, ends, value):
    agrees(node("Pad", "x pads value axes", mode=mode), pads=ends, value=value, axes=[1, -2, 3])


@settings(examples, max_examples=80)
@given(
    st.sampled_from([("nearest", "floor"), ("nearest", "round_prefer_floor"), ("linear", None), ("cubic", None)]),
    st.sampled_from(["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]),
    st.sampled_from([(2, 2), (3, 3), (2, 4), (0.5, 0.6), (1.5, 1.25), (12, 10), (7, 13)]),
)
def test_resizing(agrees, method, places, target):
    attributes = {"mode": method[0], "nearest_mode": method[1], "coordinate_transformation_mode": places}
    if max(target) > 5:
        agrees(node("Resize", "x _ _ sizes", **attributes), sizes=[*SHAPE[:2], *target])
    else:
        agrees(node("Resize", "x _ scales", **attributes), scales=[1.0, 1.0, *target])


def graph(types, *nodes, **options):
    return types, nodes, options


GRAPHS = {
    "gemm": graph(
        "InnerProduct",
        node("Gemm", "x w b", alpha=2.0, beta=0.5),
        inputs={"x": (2, 3)},
        w=noise(3, 4),
        b=noise(1, 4),
    ),
    "gemm with one bias": graph(
        "InnerProduct Power", node("Gemm", "x w b"), inputs={"x": (2, 3)}, w=noise(3, 4), b=2.0
    ),
    "outputs that are read": graph("ReLU TanH Split", node("Relu", "x", "z"), node("Tanh", "z"), outputs="y z"),
    "one value twice": graph("ReLU Split", node("Relu"), node("Identity", "y", "z"), outputs="y z"),
    "an output by another name": graph("ReLU", node("Relu", "x", "z"), node("Identity", "z")),
    "the input": graph("Split", node("Identity")),
    "unread parts": graph("Slice Silence", node("Split", "x", "y z", axis=1, num_outputs=2)),
    "an empty part": graph(
        "ReLU",
        node("Slice", "x zero zero one", "none"),
        node("Concat", "x none", "all", axis=1),
        node("Relu", "all"),
        zero=[0],
        one=[1],
    ),
    "a branch on the shape": graph(
        "Sigmoid",
        node("Size", "x", "size"),
        node("Greater", "size few", "many"),
        node(
            "If",
            "many",
            **{
                f"{side}_branch": helper.make_graph(
                    [node(op, "x", side)], side, [], [helper.make_tensor_value_info(side, 1, SHAPE)]
                )
                for side, op in (("then", "Sigmoid"), ("else", "Sin"))
            },
        ),
        few=10,
    ),
    "old softmax": graph(None, node("Softmax", axis=1), opset=9),
    "old upsample": graph("Upsample", node("Upsample", "x scales"), scales=[1.0, 1, 2, 2], opset=9),
    "old clip": graph("ReLU6", node("Clip", min=0.0, max=6.0), opset=9),
    "padded max pool": graph(
        "Pooling",
        node("Pad", "x pads low", "z"),
        node("MaxPool", "z", kernel_shape=[3, 3], strides=[2, 2]),
        pads=[0, 0, 0, 1, 0, 0, 1, 1],
        low=-np.inf,
    ),
    "zeros before a max pool": graph(
        "Padding Pooling",
        node("Pad", "x pads", "z"),
        node("MaxPool", "z", kernel_shape=[2, 2]),
        pads=[0, 0, 1, 1] * 2,
    ),
    "negative pads": graph("Slice Pad Silence", node("Pad", "x pads"), pads=[0, 0, -1, 0, 0, 0, 2, 0]),
    "gather": graph(None, node("Gather", "x places", axis=2), places=[[0, -1], [3, 3]]),
    "coordinates": graph(None, node("GatherND", "x places"), places=[[[0, -1], [1, 2], [1, 0]]]),
    "quick gelu": graph("Swish", node("Mul", "beta x", "a"), node("Sigmoid", "a", "b"), node("Mul", "b x"), beta=1.702),
    "either": graph(
        None, node("Less", "x low", "a"), node("Less", "b x", "c"), node("Or", "a c"), low=-1.0, b=noise(5)
    ),
    "a constant mask": graph(None, node("Where", "mask b x"), mask=noise(6, 1) > 0, b=noise(5)),
    "a mask between two": graph(None, node("Neg", "x", "z"), node("Where", "mask x z"), mask=noise(5) > 0),
    "where": graph(None, node("Greater", "x b", "c"), node("Where", "c x b"), b=noise(5)),
    "prelu by row": graph(None, node("PRelu", "x slope"), slope=noise(6, 1)),
    "power of two": graph("Exp", node("Pow", "base x"), base=2.0),
    "expand": graph("Reshape Tile", node("Expand", "x shape"), shape=[3, 1, 1, 1, 1]),
    "depth to space": graph(None, node("DepthToSpace", blocksize=2)),
    "space to depth": graph(None, node("SpaceToDepth", blocksize=2), inputs={"x": (2, 3, 4, 6)}),
    "first of equal maxima": graph(None, node("Sign", "x", "z"), node("ArgMax", "z", axis=1, keepdims=0)),
    "celu": graph("Power ELU Power", node("Celu", alpha=2.0)),
    "lrn": graph("LRN", node("LRN", size=3, alpha=0.5, bias=2.0)),
    "group norm": graph(
        "GroupNorm", node("GroupNormalization", "x w b", num_groups=2), w=noise(4), b=1 - noise(4), opset=21
    ),
}


@pytest.mark.parametrize("case", GRAPHS)
def test_a_graph(agrees, case):
    types, nodes, options = GRAPHS[case]
    actual = agrees(*nodes, **options)
    assert types in (None, actual)


def test_one_error_lists_every_unsupported_node_and_where_to_cut(paths):
    nodes = [
        node("Conv", "x w", "features"),
        node("Sin", "features", "a", name="wave"),
        node("AveragePool", "a", "b", name="holes", kernel_shape=[2, 2], dilations=[2, 2]),
        node("Secret", "b", "c", name="custom", domain="vendor"),
        node("Relu", "c", "d", name="innocent"),
        node("Cos", "d", name="late"),
    ]
    onnx.save(model_of(*nodes, w=noise(3, 4, 1, 1)), paths[0])
    expected = r"(?s)4 of its nodes.*Sin 'wave'.*'holes': .*no dilation.*'vendor'.*Cos 'late'.*-outputs features$"
    with pytest.raises(FormatError, match=expected):
        import_onnx(*paths)
    assert list(paths[0].parent.iterdir()) == paths[:1]
    assert import_onnx(*paths, outputs=["features"]).outputs == {"features": (2, 3, 6, 5)}
    with pytest.raises(FormatError, match=r"no node computes 'feature'.*features"):
        import_onnx(*paths, outputs=["feature"])


@pytest.fixture
def convolution():
    return model_of(node("Conv", "x w"), inputs={"x": ("batch", 4, "height", 5)}, w=noise(80, 4, 1, 1))


def test_dynamic_axes_take_a_flag(convolution, paths, capsys):
    onnx.save(convolution, paths[0])
    with pytest.raises(ShapeError, match="-shape x=batch,4,height,5"):
        import_onnx(*paths)
    for shapes, message in ((1, 3, 2, 5), "which 1,3,2,5 is not"), ({"z": (1,)}, "no input 'z'"):
        with pytest.raises(ShapeError, match=message):
            import_onnx(*paths, shapes=shapes)
    assert main(["import", "-shape", "x=3,4,2,5", "-plain", *map(str, paths)]) == 0
    assert "Outputs: y [3, 80, 2, 5]\nONNX Runtime agrees" in capsys.readouterr().out
    assert caffelite.Net(*paths[1:], caffelite.TEST).blobs["x"].shape == (3, 4, 2, 5)


def test_a_net_that_mixes_the_batch_is_reported(paths):
    onnx.save(model_of(node("Softmax", axis=0)), paths[0])
    assert import_onnx(*paths).any_batch is False


def test_a_net_that_disagrees_is_not_written(paths, monkeypatch):
    monkeypatch.setitem(
        pytest.importorskip("caffelite.formats.onnx_import.rules.activations").SAME_LAYER, "Tanh", "Exp"
    )
    onnx.save(model_of(node("Relu", "x", "a"), node("Tanh", "a", "b"), node("Neg", "b")), paths[0])
    with pytest.raises(CaffeError, match="disagrees with ONNX Runtime, from blob 'b' on"):
        import_onnx(*paths)
    assert list(paths[0].parent.iterdir()) == paths[:1]


def test_neither_file_is_written_if_one_cannot_be(convolution, paths):
    onnx.save(convolution, paths[0])
    for prototxt in paths[0].parent / "missing" / "net.prototxt", paths[0], paths[2]:
        with pytest.raises(FileError):
            import_onnx(paths[0], prototxt, paths[2], shapes=SHAPE)
        assert list(paths[0].parent.iterdir()) == paths[:1]


def test_a_damaged_file_is_refused_or_still_a_model(paths):
    nodes = node("Conv", "x w", "z", pads=[1, 0, 0, 0]), node("MaxPool", "z", kernel_shape=[2, 2])
    content, rng = model_of(*nodes, w=noise(1, 4, 1, 1)).SerializeToString(), np.random.default_rng(0)
    for size in 0, 1, len(content) // 2, len(content) - 1:
        paths[0].write_bytes(content[:size])
        with pytest.raises(FormatError, match=r"net\.onnx"):
            translate_onnx(paths[0])
    refusals = []
    for place in range(len(content)):
        paths[0].write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            translate_onnx(paths[0])
        except CaffeError as error:
            refusals.append(str(error))
    assert len(refusals) > len(content) / 2
    assert all("net.onnx" in refusal for refusal in refusals)


@pytest.mark.parametrize("fault", ["none", "parent", "absolute", "link", "short", "missing", "overwritten"])
def test_external_data_must_be_whole_and_in_the_folder(convolution, paths, fault):
    outside, folder = paths[0].with_name("weights"), paths[0].with_name("model")
    folder.mkdir()
    path, data = folder / "net.onnx", folder / "weights"
    onnx.save(convolution, path, save_as_external_data=True, location=data.name)
    if fault in ("parent", "absolute", "link", "missing"):
        data.rename(outside)
    if fault == "link":
        data.symlink_to(outside)
    if fault == "short":
        data.write_bytes(data.read_bytes()[:-4])
    if location := {"parent": "../weights", "absolute": str(outside)}.get(fault):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
    if fault == "none":
        assert import_onnx(path, *paths[1:], shapes=SHAPE).difference < 1e-5
    else:
        with pytest.raises(CaffeError, match="different files" if fault == "overwritten" else "external data"):
            import_onnx(path, paths[1], data if fault == "overwritten" else paths[2], shapes=SHAPE)
