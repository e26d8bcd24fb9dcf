import gc
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from caffelite import TEST, TRAIN, Layer, Net
from caffelite.data import array_to_datum
from caffelite.db import open_db
from caffelite.errors import CaffeError, CaffeWarning, DataError, DefinitionError, FileError, ShapeError
from caffelite.jit import launch
from caffelite.layers import Elementwise, base
from caffelite.proto import read_net
from caffelite.testing import ELEMENTWISE, EXACT, WHOLE_NET, assert_close
from tests.net.definitions import FORCED, TWO_LAYERS, fc, given, layer, times, two_layers

GAUSSIAN = 'weight_filler { type: "gaussian" std: 0.3 } bias_filler { type: "gaussian" }'


def convolution(name, bottom):
    return layer(
        name, "Convolution", bottom, more=f"convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 {GAUSSIAN} }}"
    )


CONVNET = (
    given("x", 2, 3, 16, 16)
    + convolution("conv", "x")
    + layer("relu", "ReLU", "conv", "conv")
    + layer("pool", "Pooling", "conv", more="pooling_param { kernel_size: 2 stride: 2 }")
)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def data(net, *names):
    return [net.blobs[name].data.tolist() for name in names]


class TestConstruction:
    @pytest.mark.parametrize(
        "build",
        [
            lambda net, weights: Net(str(net), TEST, weights=str(weights)),
            lambda net, weights: Net(str(net), str(weights), TEST),
            lambda net, weights: Net(net, weights, TRAIN),
            lambda net, weights: Net(network_file=net, phase=np.int64(TEST), weights=weights),
            lambda net, weights: Net(TWO_LAYERS, TEST, weights=weights.read_bytes()),
            lambda net, weights: Net(read_net(net).param, weights.read_bytes(), TEST),
        ],
        ids=["names", "legacy order", "paths", "keywords", "text and bytes", "message"],
    )
    def test_forms(self, build, tmp_path):
        (tmp_path / "net.prototxt").write_text(TWO_LAYERS)
        two_layers().save(tmp_path / "w.caffemodel")
        assert build(tmp_path / "net.prototxt", tmp_path / "w.caffemodel").forward(x=[[1, 1]])["y"] == 10

    def test_a_mistyped_path_is_not_taken_for_text(self):
        with pytest.raises(FileError, match=r"deploy\.prototx"):
            Net("deploy.prototx", TEST)

    def test_a_wrong_phase(self):
        with pytest.raises(DefinitionError, match="TRAIN or TEST, not 2"):
            Net(TWO_LAYERS, 2)

    def test_the_message_is_left_as_it_was(self):
        text = given("x", 2, 2) + layer("bn", "BatchNorm", "x") + layer("loss", "EuclideanLoss", "bn x")
        message = read_net(text).param
        Net(message, TRAIN)
        assert message == read_net(text).param

    def test_what_a_net_tells_of_itself(self):
        net = two_layers('name: "pair"')
        assert (net.inputs, net.outputs, list(net.blobs), list(net.params)) == (["x"], ["y"], list("xhy"), list("ab"))
        assert [each.type for each in net.layers] == ["Input", "InnerProduct", "InnerProduct"]
        assert (net.bottom_names["b"], net.top_names["b"], net.layer_dict["b"]) == (["h"], ["y"], net.layers[2])
        assert repr(net) == "<Net 'pair' in TEST: 3 layers, 6 parameters, (x[1, 2]) -> (y)>"

    def test_outputs_are_sorted_bytewise(self):
        assert Net(given("b", 1) + given("a", 1) + given("B", 1), TEST).outputs == ["B", "a", "b"]

    @pytest.mark.parametrize(
        ("prefix", "state", "expected"),
        [
            ("", {"phase": TRAIN}, "train plain"),
            ("", {"phase": TEST}, "plain"),
            ("", {"phase": TEST, "level": 1}, "deep plain"),
            ("", {"phase": TEST, "stages": ["deploy"]}, "deploy"),
            ("", {"phase": TEST, "stages": "deploy"}, "deploy"),
            ('state { phase: TRAIN stage: "deploy" }', {"phase": TEST}, "deploy"),
        ],
    )
    def test_phases_levels_and_stages(self, prefix, state, expected):
        rules = {
            "train": "include { phase: TRAIN }",
            "deep": "include { min_level: 1 }",
            "deploy": 'include { stage: "deploy" }',
            "plain": 'exclude { stage: "deploy" }',
        }
        net = Net(prefix + "".join(layer(name, "Input", more=rule) for name, rule in rules.items()), **state)
        assert list(net.layer_dict) == expected.split()

    def test_a_layer_may_have_a_phase_of_its_own(self):
        net = Net(given("x", 64) + layer("a", "Dropout", "x") + layer("b", "Dropout", "x", more="phase: TRAIN"), TEST)
        outputs = net.forward(x=np.ones(64))
        assert (set(outputs["a"]), set(outputs["b"])) == ({1}, {0, 2})

    @pytest.mark.parametrize(
        ("mistake", "complaint"),
        [
            (layer("bad", "Relu", "a"), "Unknown layer type: Relu.*'ReLU'"),
            (layer("bad", "InnerProduct", "a", more="inner_product_param { num_ouput: 2 }"), "num_ouput.*num_output"),
            (layer("bad", "Eltwise", "a b"), r"'a.*\(1, 2, 4, 4\), 'b' \(1, 2, 5, 5\)"),
            (layer("bad", "Concat", "a b"), r"'a.*\(1, 2, 4, 4\), 'b' \(1, 2, 5, 5\)"),
            (layer("bad", "ReLU", "aa"), "Unknown bottom blob 'aa'.*Did you mean 'a'"),
            (layer("bad", "ReLU", "a", "b"), "'b' produced by multiple sources"),
            (layer("bad", "ReLU", "a b"), "takes 1 bottom"),
            (layer("bad", "ReLU", "a", more="loss_weight: [1, 2]"), "loss_weight"),
            (layer("bad", "ReLU", "a", more="propagate_down: [true, true]"), "propagate_down"),
            (layer("bad", "ReLU", "a", more="param { lr_mult: 1 }"), "1 param entries, but only 0 blobs"),
            (layer("bad", "ReLU", "a", more="include {} exclude {}"), "not both"),
            (fc("bad", "a", "y", 2, filler='type: "xaver"'), "xaver"),
            (fc("bad", "a", "y", 2**30), "too large"),
        ],
        ids=lambda value: "" if value.startswith("layer") else value,
    )
    def test_a_mistake_names_its_file_line_and_layer(self, mistake, complaint, tmp_path):
        (tmp_path / "net.prototxt").write_text(given("a", 1, 2, 4, 4) + given("b", 1, 2, 5, 5) + mistake)
        with pytest.raises(CaffeError, match=complaint) as caught:
            Net(tmp_path / "net.prototxt", TEST)
        caught.match(r"net\.prototxt:3\b.*'bad'")
        assert two_layers().forward(x=[[1, 1]])["y"] == 10


class TestForward:
    def test_results_outlast_later_passes_while_views_stay_live(self):
        net = Net(given("x", 1) + times(2, "y", "x"), TEST)
        view = net.blobs["y"].data
        assert [net.forward(x=np.float32([i]))["y"] for i in (1, 2, 3)] == [2, 4, 6]
        assert view == 6

    def test_a_held_array_outlives_its_memory_and_its_net(self):
        net = Net(given("x", 1, 4), TEST)
        view = net.blobs["x"].data
        net.blobs["x"].reshape(1, 4)
        net.blobs["x"].data[...] = [1, 2, 3, 4]
        net.blobs["x"].reshape(1000, 4)
        net.blobs["x"].data[...] = 9
        del net
        gc.collect()
        assert view.tolist() == [[1, 2, 3, 4]]

    def test_extra_blobs(self):
        outputs = two_layers().forward(blobs=["h"], x=[[1, 1]])
        assert {name: values.tolist() for name, values in outputs.items()} == {"y": [[10]], "h": [[3, 7]]}

    def test_end_stops_and_start_goes_on_from_an_edited_blob(self):
        net = two_layers()
        assert net.forward(x=[[1, 1]], end="a")["h"].tolist() == [[3, 7]]
        assert data(net, "y") == [[[0]]]
        net.blobs["h"].data[0, 0] = 100
        assert net.forward(start="b")["y"] == 107

    def test_end_comes_before_an_in_place_layer(self):
        net = Net(given("x", 2) + times(2, "y", "x") + layer("relu", "ReLU", "y", "y"), TEST)
        assert net.forward(x=[-1, 1], end="y")["y"].tolist() == [-2, 2]
        assert net.forward(start="relu")["y"].tolist() == [0, 2]

    def test_start_does_not_skip_a_hidden_split(self):
        net = Net(given("x", 1) + times(2, "p", "x", "u") + times(3, "q", "x", "v"), TEST)
        net.blobs["x"].data[...] = 1
        assert net.forward(start="p") == {"u": 2, "v": 3}
        net.blobs["x"].reshape(2)
        net.blobs["x"].data[...] = [2, 3]
        assert net.forward(start="p")["v"].tolist() == [6, 9]

    @pytest.mark.parametrize("explicit", [False, True])
    @pytest.mark.parametrize("shape", [(1, 3, 16, 16), (5, 3, 7, 22), (0, 3, 4, 4)])
    def test_a_reshaped_net_acts_like_a_new_one(self, shape, explicit):
        net, new = Net(CONVNET, TEST), Net(CONVNET.replace("[2, 3, 16, 16]", str(list(shape))), TEST)
        new.share_with(net)
        net.forward()
        net.blobs["x"].reshape(*shape)
        if explicit:
            net.reshape()
            assert net.blobs["pool"].shape == new.blobs["pool"].shape
        for each in net, new:
            each.forward(x=noise(*shape))
        for name in net.blobs:
            assert_close(net.blobs[name].data, new.blobs[name].data, EXACT, name)

    @pytest.mark.parametrize(
        ("arguments", "complaint"),
        [
            ({"z": [[1, 1]]}, "do not match net inputs"),
            ({"x": np.ones((3, 2))}, r"not batch sized.*reshape\(3, 2\)"),
            ({"x": np.ones((1, 3))}, r"\(1, 2\), but was given \(1, 3\)"),
            ({"start": "c"}, "no layer 'c'"),
            ({"blobs": ["hh"]}, "no blob 'hh'. Did you mean 'h'"),
        ],
    )
    def test_wrong_arguments(self, arguments, complaint):
        with pytest.raises(CaffeError, match=complaint):
            two_layers().forward(**arguments)

    def test_a_net_survives_a_shape_that_does_not_fit(self):
        net = two_layers()
        net.blobs["x"].reshape(1, 3)
        with pytest.raises(ShapeError, match=r"layer 'a'.*'x' \(1, 3\)"):
            net.forward()
        net.blobs["x"].reshape(1, 2)
        assert net.forward(x=[[1, 1]])["y"] == 10


class TestBackward:
    def test_bottom_diffs_are_overwritten_and_parameter_diffs_add_up(self):
        net = two_layers(FORCED)
        net.forward(x=[[1, 1]])
        for passes in 1, 2:
            assert net.backward(y=[[1]])["x"].tolist() == [[4, 6]]
            assert net.params["b"][0].diff.tolist() == [[3 * passes, 7 * passes]]
        net.clear_param_diffs()
        assert not net.params["b"][0].diff.any()

    def test_scale_adds_up_at_batch_1(self):
        net = Net(FORCED + given("x", 1, 2, 1, 2) + layer("y", "Scale", "x"), TRAIN)
        for _ in range(2):
            net.forward(x=[[[[1, 2]], [[3, 4]]]])
            net.backward(y=np.ones((1, 2, 1, 2)))
        assert net.params["y"][0].diff.tolist() == [6, 14]

    def test_end_stops_and_start_goes_on_from_an_edited_diff(self):
        net = two_layers(FORCED)
        net.forward(x=[[1, 1]])
        assert net.backward(y=[[2]], end="b")["h"].tolist() == [[2, 2]]
        assert not net.params["a"][0].diff.any()
        net.blobs["h"].diff[0, 1] = 0
        assert net.backward(start="a")["x"].tolist() == [[2, 4]]

    def test_nothing_runs_without_a_loss_or_force(self):
        net = two_layers()
        net.forward(x=[[1, 1]])
        assert not net.backward(y=[[1]])["x"].any()
        assert not net.params["b"][0].diff.any()

    def test_a_split_sums_its_branches(self):
        net = Net(FORCED + given("x", 1) + times(2, "u", "x") + times(3, "v", "x"), TRAIN)
        net.forward(x=[1])
        assert net.backward(u=[1], v=[10])["x"] == 32
        assert list(net.blobs) == ["x", "x_x_0_split_0", "x_x_0_split_1", "u", "v"]

    @pytest.mark.parametrize(("weight", "expected"), [("", 1), ("loss_weight: 2.5", 2.5), ("loss_weight: 0", 0)])
    @pytest.mark.parametrize("top", ["loss", ""])
    def test_loss_weights(self, top, weight, expected):
        net = Net(
            given("x", 1) + given("t", 1) + times(3, "y", "x") + layer("l", "EuclideanLoss", "y t", top, weight), TRAIN
        )
        net.forward(x=[2], t=[2])
        net.backward()
        name = top or "(automatic)"
        assert (net.blobs[name].data, net.blob_loss_weights[name]) == (8, expected)
        assert net.params["y"][0].diff == 8 * expected

    def test_any_top_can_be_a_loss_even_if_it_is_read(self):
        net = Net(
            given("x", 2) + times(3, "y", "x", more="loss_weight: 1") + times(5, "z", "y", more="loss_weight: 2"), TRAIN
        )
        for passes in 1, 2:
            net.forward(x=[1, 2])
            net.backward()
            assert (net.params["y"][0].diff, net.params["z"][0].diff) == (33 * passes, 18 * passes)

    def test_a_bottom_that_changed_shape_since_forward(self):
        net = two_layers(FORCED)
        net.forward()
        net.blobs["x"].reshape(4, 2)
        with pytest.raises(ShapeError, match=r"layer 'a'.*changed shape"):
            net.backward()


class TestSharedParameters:
    def test_data_is_one_and_diffs_add_up(self):
        shared = 'param { name: "w" }'
        net = Net(FORCED + given("x", 1) + times(3, "a", "x", more=shared) + times(9, "b", "a", more=shared), TRAIN)
        assert net.forward(x=[1])["b"] == 9
        net.params["b"][0].data[...] = 5
        assert net.forward(x=[1])["b"] == 25
        net.backward(b=[1])
        assert net.params["a"][0].diff == net.params["b"][0].diff == 10

    def pair(self, spec):
        first = fc("a", "x", "h", 3, 'param { name: "w" lr_mult: 1 }')
        return Net(given("x", 1, 2) + first + fc("b", "h", "y", 2, f'param {{ name: "w" {spec} }}'), TEST)

    def test_permissive_sharing_needs_only_equal_counts(self):
        net, weights = self.pair("share_mode: PERMISSIVE"), np.arange(6)
        net.params["a"][0].data.flat = weights
        assert_close(net.forward(x=[[1, 1]])["y"], [weights.reshape(2, 3) @ weights.reshape(3, 2).sum(1)], EXACT)

    @pytest.mark.parametrize(
        ("spec", "complaint"),
        [("", r"\(3, 2\) there and \(2, 3\) here"), ("share_mode: PERMISSIVE lr_mult: 2", "lr_mult")],
    )
    def test_mismatches(self, spec, complaint):
        with pytest.raises(DefinitionError, match=f"layer 'b'.*'w' with layer 'a'.*{complaint}"):
            self.pair(spec)


IN_PLACE = {
    "ReLU": "relu_param { negative_slope: -0.5 }",
    "Sigmoid": "",
    "BatchNorm": "",
    "Scale": 'scale_param { filler { type: "gaussian" } bias_term: true }',
    "LRN": "",
    "Softmax": "",
    "Flatten": "flatten_param { axis: 3 }",
    "Pooling": "pooling_param { kernel_size: 3 pad: 1 }",
    "Convolution": f"convolution_param {{ num_output: 4 kernel_size: 1 {GAUSSIAN} }}",
}


class TestInPlace:
    @pytest.mark.parametrize(("operation", "top", "expected"), [("SUM", "a", [11, 22, 33]), ("MAX", "b", [10, 20, 30])])
    def test_eltwise(self, operation, top, expected):
        bottoms, settings = "a b" if top == "a" else "b a", f"eltwise_param {{ operation: {operation} }}"
        net = Net(given("a", 3) + given("b", 3) + layer("e", "Eltwise", bottoms, top, settings), TEST)
        assert net.forward(a=[1, 2, 3], b=[10, 20, 30])[top].tolist() == expected

    def test_backward_gets_the_values_that_were_overwritten(self):
        net = Net(FORCED + given("x", 2) + layer("y", "Sigmoid", "x") + layer("t", "TanH", "y", "y"), TRAIN)
        net.forward(x=[0, 1])
        assert_close(net.backward(y=[1, 1])["x"], [0.196612, 0.120126], ELEMENTWISE)

    @pytest.mark.parametrize("type", IN_PLACE)
    def test_no_value_or_gradient_changes(self, type):
        start = FORCED + given("x", 2, 3, 4, 5) + convolution("c", "x")
        apart, in_place = (
            Net(
                start + layer("t", "TanH", "c", a) + layer("l", type, a, b, IN_PLACE[type]) + layer("y", "TanH", b, c),
                TRAIN,
            )
            for a, b, c in ("tly", "ccc")
        )
        in_place.copy_from(apart.to_proto().SerializeToString())
        results = []
        for net, top in (apart, "y"), (in_place, "c"):
            y, dx = net.forward(x=noise(2, 3, 4, 5))[top], net.backward(**{top: noise(2, 4, 4, 5)})["x"]
            results.append([y, dx, *(blob.diff for blobs in net.params.values() for blob in blobs)])
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected, WHOLE_NET)

    def test_a_branch_does_not_change_its_sibling(self):
        branches = layer("s", "Split", "x", "a b") + layer("relu", "ReLU", "a", "a")
        net = Net(given("x", 2) + branches, TEST)
        net.forward(x=[-1, 1])
        assert data(net, "x", "a", "b") == [[-1, 1], [0, 1], [-1, 1]]


class TestLabels:
    def net(self, type, more=""):
        return Net(given("x", 2, 3) + given("l", 2) + layer("y", type, "x l", more=more), TEST)

    @pytest.mark.parametrize("label", [3, -1])
    def test_a_label_out_of_range_stops_only_its_pass(self, label):
        net = self.net("SoftmaxWithLoss")
        with pytest.raises(DataError, match=rf"layer 'y'.*label {label} .*0\.\.2"):
            net.forward(x=np.zeros((2, 3)), l=[label, 2])
        assert_close(net.forward(x=np.zeros((2, 3)), l=[0, 2])["y"], np.log(3), ELEMENTWISE)

    def test_an_ignored_label_may_be_out_of_range(self):
        net = self.net("SoftmaxWithLoss", "loss_param { ignore_label: 3 }")
        assert_close(net.forward(x=[[1, 2, 3], [3, 2, 1]], l=[3, 2])["y"], 2.407606, ELEMENTWISE)

    @pytest.mark.parametrize("label", [0, 2])
    def test_a_tie_counts_against_the_label(self, label):
        assert self.net("Accuracy").forward(x=np.zeros((2, 3)), l=[label, label])["y"] == 0


class TestWindows:
    def pooled(self, shape, settings):
        net = Net(given("x", 1, 1, *shape) + layer("y", "Pooling", "x", more=f"pooling_param {{ {settings} }}"), TEST)
        return net.forward(x=np.arange(np.prod(shape)).reshape(1, 1, *shape))["y"][0, 0].tolist()

    @pytest.mark.parametrize(
        ("shape", "settings", "expected"),
        [
            ((4, 4), "kernel_size: 3", [[10, 11], [14, 15]]),
            ((4, 4), "kernel_size: 3 round_mode: FLOOR", [[10]]),
            ((4, 4), "kernel_size: 3 ceil_mode: false", [[10]]),
            ((4, 4), "kernel_size: 1 round_mode: FLOOR", [[0, 2], [8, 10]]),
            ((2, 2, 2), "kernel_size: 2", [[[7]]]),
            ((2, 2, 2), "kernel_size: 2 pool: AVE", [[[3.5]]]),
            ((4,), "kernel_size: 2", [1, 3]),
        ],
    )
    def test_pooling(self, shape, settings, expected):
        assert self.pooled(shape, f"stride: 2 {settings}") == expected

    @pytest.mark.parametrize(("pool", "empty"), [("MAX", float(np.finfo(np.float32).min)), ("AVE", 0)])
    def test_a_window_wholly_outside(self, pool, empty, target):
        with pytest.warns(CaffeWarning, match="'y'.*round_mode: FLOOR") as warnings:
            y = self.pooled((4, 4), f"pool: {pool} kernel_size: 1 stride: 2")
        assert y == [[0, 2, empty], [8, 10, empty], [empty] * 3]
        assert len(warnings) == 1

    def test_xavier_in_three_dimensions(self):
        settings = 'convolution_param { num_output: 50 kernel_size: 3 weight_filler { type: "xavier" } }'
        net = Net(given("x", 1, 1, 3, 3, 3) + layer("y", "Convolution", "x", more=settings), TEST)
        assert 0.33 < abs(net.params["y"][0].data).max() <= 1 / 3


class TestUsersLayers:
    @pytest.fixture(autouse=True)
    def register(self, monkeypatch):
        monkeypatch.setattr(base, "_registry", {name: base._registry[name] for name in base.layer_type_list()})

        class InNumPy(Layer, type="SquareInNumPy"):
            def reshape(self, bottom, top):
                top[0].reshape(*bottom[0].shape)

            def forward(self, bottom, top):
                top[0].data[...] = bottom[0].data ** 2

            def backward(self, top, propagate_down, bottom):
                bottom[0].diff[...] = 2 * bottom[0].data * top[0].diff

        class InOps(Elementwise, type="SquareInOps"):
            def formula(self, x):
                return x * x

        class Failing(Layer, type="Failing"):
            def forward(self, bottom, top):
                raise KeyError("mine")

    @pytest.mark.parametrize("top", ["square", "c"], ids=["apart", "in place"])
    @pytest.mark.parametrize("type", ["SquareInNumPy", "SquareInOps"])
    def test_between_built_in_layers(self, type, top):
        before, after = FORCED + given("x", 1, 3, 4, 5) + convolution("c", "x"), convolution("y", top)
        net = Net(before + layer("square", type, "c", top) + after, TRAIN)
        product = layer("square", "Eltwise", "c c", more="eltwise_param { operation: PROD }")
        built_in = Net(before + product + convolution("y", "square"), TRAIN)
        built_in.share_with(net)
        for batch in 1, 3, 3:
            x, dy = noise(batch, 3, 4, 5, seed=batch), noise(batch, 4, 4, 5)
            for each in net, built_in:
                each.blobs["x"].reshape(*x.shape)
            assert_close(net.forward(x=x)["y"], built_in.forward(x=x)["y"], WHOLE_NET)
            assert_close(net.backward(y=dy)["x"], built_in.backward(y=dy)["x"], WHOLE_NET)
            assert_close(net.params["c"][0].diff, built_in.params["c"][0].diff, WHOLE_NET)

    def test_their_own_exceptions_come_through(self):
        with pytest.raises(KeyError, match="mine"):
            Net(layer("f", "Failing"), TEST).forward()


class TestConcurrency:
    def test_nets_that_share_weights_run_on_several_threads(self):
        owner, inputs = Net(CONVNET, TEST), [noise(2, 3, 16, 16, seed=seed) for seed in range(4)]

        def run(x):
            net = Net(CONVNET, TEST)
            net.share_with(owner)
            return [net.forward(x=x)["pool"] for _ in range(50)]

        with ThreadPoolExecutor(len(inputs)) as threads:
            results = list(threads.map(run, inputs))
        for x, outputs in zip(inputs, results, strict=True):
            assert_close(outputs, [owner.forward(x=x)["pool"]] * 50, EXACT)

    def test_a_net_goes_on_in_a_forked_child(self):
        net, x = Net(CONVNET, TEST), noise(16, 3, 64, 64)
        net.blobs["x"].reshape(*x.shape)
        expected = net.forward(x=x)["pool"]
        net.forward(x=-x)
        on_both_sides_of_a_fork(lambda: assert_close(net.forward(x=x)["pool"], expected, EXACT))

    def test_a_fork_does_not_inherit_another_threads_planning(self, monkeypatch):
        describe, entered, forked = launch._describe, threading.Event(), threading.Event()

        def stall(*arguments):
            if not entered.is_set():
                entered.set()
                forked.wait()
            return describe(*arguments)

        def check():
            assert gc.isenabled()
            assert two_layers().forward(x=[[1, 1]])["y"] == 10

        monkeypatch.setattr(launch, "_describe", stall)
        child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(Net(CONVNET, TEST).forward)
            assert entered.wait(60)
            child.start()
            forked.set()
        child.join(60)
        assert child.exitcode == 0

    def test_spawned_workers_that_race_on_a_cold_cache_agree(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CAFFELITE_CACHE", str(tmp_path / "cache"))
        with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as workers:
            results = [workers.submit(Net.forward, two_layers(), x=[[n, n]]) for n in range(3)]
        assert [result.result()["y"].item() for result in results] == [0, 10, 20]
        assert {path.stat().st_mode & 0o077 for path in tmp_path.glob("**/*")} == {0}

    def test_a_forked_child_reads_on_in_the_database(self, backend, tmp_path):
        with open_db(tmp_path / "db", "new", backend) as db, db.new_transaction() as transaction:
            for i in range(10):
                transaction.put(str(i), array_to_datum(np.full((1, 1, 1), i, np.uint8), i).SerializeToString())
        source = f'data_param {{ source: "{(tmp_path / "db").as_posix()}" batch_size: 2 }}'
        net = Net(layer("data", "Data", "", "x l", source) + times(2, "y", "x"), TRAIN)
        net.forward()
        expected = np.arange(2, 18).reshape(8, 2) % 10 * 2
        on_both_sides_of_a_fork(lambda: assert_close([net.forward()["y"].ravel() for _ in range(8)], expected, EXACT))


def on_both_sides_of_a_fork(check):
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    check()


@pytest.mark.parametrize("order", ["rand_skip: 8", "shuffle: true"])
def test_paired_databases_stay_in_step(order, tmp_path):
    text = ""
    for name in "ab":
        with open_db(tmp_path / name, "new") as db, db.new_transaction() as transaction:
            for i in range(10):
                transaction.put(str(i), array_to_datum(np.full((1, 1, 1), i, np.uint8)).SerializeToString())
        source = f'source: "{(tmp_path / name).as_posix()}" batch_size: 10'
        text += layer(name, "Data", more=f"data_param {{ {source} {order} }}")
    batches = [Net(text, TRAIN).forward() for _ in range(4)]
    assert all(np.array_equal(batch["a"], batch["b"]) for batch in batches)
    assert len({batch["a"].tobytes() for batch in batches}) > 1
