"""The update rules against NumPy references, and against BVLC Caffe where one is installed."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.errors import DefinitionError
from caffelite.proto import read_weights

BATCH, STEPS = 4, 20
LR_MULTS, DECAY_MULTS = (1, 2), (1, 0.5)
LEAST_SQUARES = """
    layer { name: "d" type: "Data" top: "x" top: "l" data_param { source: "db" backend: LMDB batch_size: 4 } }
    layer { name: "f" type: "InnerProduct" bottom: "x" top: "y" param {} param { lr_mult: 2 decay_mult: 0.5 }
            inner_product_param { num_output: 1 weight_filler { type: "gaussian" } bias_filler { value: 1 } } }
    layer { name: "fit" type: "EuclideanLoss" bottom: "y" bottom: "l" top: "loss" }
"""
CONVOLUTIONAL = """
    layer { name: "d" type: "Data" top: "x" top: "l" data_param { source: "db" backend: LMDB batch_size: 4 } }
    layer { name: "c" type: "Convolution" bottom: "x" top: "c"
            convolution_param { num_output: 5 kernel_size: 3 pad: 1 bias_term: false weight_filler { type: "msra" } } }
    layer { name: "n" type: "BatchNorm" bottom: "c" top: "c" }
    layer { name: "s" type: "Scale" bottom: "c" top: "c" scale_param { bias_term: true } }
    layer { name: "r" type: "ReLU" bottom: "c" top: "c" }
    layer { name: "p" type: "Pooling" bottom: "c" top: "p" pooling_param { pool: MAX kernel_size: 2 stride: 2 } }
    layer { name: "f" type: "InnerProduct" bottom: "p" top: "y" param {} param { lr_mult: 2 decay_mult: 0 }
            inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
    layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "l" top: "loss" }
"""
CASES = {
    "plain": "",
    "momentum": "momentum: 0.9",
    "L2": "momentum: 0.5 weight_decay: 0.1",
    "L1": 'momentum: 0.5 weight_decay: 0.1 regularization_type: "L1"',
    "iter_size": "momentum: 0.9 weight_decay: 0.1 iter_size: 3",
    "clipping": "momentum: 0.9 clip_gradients: 2",
    "clipping before iter_size": "weight_decay: 0.1 clip_gradients: 4 iter_size: 2",
}
RULES = {
    "SGD": "momentum: 0.9",
    "Nesterov": "momentum: 0.9",
    "AdaGrad": "delta: 1e-3",
    "RMSProp": "rms_decay: 0.9 delta: 1e-3",
    "AdaDelta": "momentum: 0.9 delta: 1e-2",
    "Adam": "momentum: 0.8 momentum2: 0.95 delta: 1e-3",
}
CASES |= {
    rule: f'type: "{rule}" {fields} weight_decay: 0.1 iter_size: 2 clip_gradients: 4' for rule, fields in RULES.items()
}
each_case = pytest.mark.parametrize("fields", CASES.values(), ids=CASES)


@pytest.fixture
def records(write_db):
    random = np.random.default_rng(0)
    images, labels = random.normal(size=(14, 2, 4, 4)).astype(np.float32), random.integers(3, size=14)
    write_db(images, labels)
    return images.reshape(14, -1).astype(np.float64), labels


def definition(net, fields):
    return f'net_param {{ {net} }} base_lr: 0.01 lr_policy: "step" stepsize: 8 gamma: 0.5 {fields}'


def reference_step(p, g, rate, t, h):
    """The step for gradient g at time t. It updates the two histories in h."""
    m = p.momentum
    if p.type in ("SGD", "Nesterov"):
        h[0] = m * h[0] + rate * g
        return h[0] if p.type == "SGD" else m * h[0] + rate * g
    if p.type in ("AdaGrad", "RMSProp"):
        h[0] += g**2 if p.type == "AdaGrad" else (1 - p.rms_decay) * (g**2 - h[0])
        return rate * g / (np.sqrt(h[0]) + p.delta)
    if p.type == "AdaDelta":
        h[0] += (1 - m) * (g**2 - h[0])
        step = g * np.sqrt((h[1] + p.delta) / (h[0] + p.delta))
        h[1] += (1 - m) * (step**2 - h[1])
        return rate * step
    h += (1 - m) * (g - h[0]), (1 - p.momentum2) * (g**2 - h[1])
    return rate * np.sqrt(1 - p.momentum2**t) / (1 - m**t) * h[0] / (np.sqrt(h[1]) + p.delta)


def reference(param, weights, images, labels):
    """The weights after STEPS iterations, and the last step."""
    steps, histories = [None] * len(weights), [np.zeros((2, *w.shape)) for w in weights]
    for iteration in range(STEPS):
        rows = (np.arange(BATCH * param.iter_size) + iteration * BATCH * param.iter_size) % len(labels)
        error = (images[rows] @ weights[0][0] + weights[1] - labels[rows]) / BATCH
        gradients = [(error @ images[rows])[None], error.sum(keepdims=True)]
        norm = np.sqrt(sum((g**2).sum() for g in gradients))
        scale = (param.clip_gradients / norm if 0 <= param.clip_gradients < norm else 1) / param.iter_size
        for n, w in enumerate(weights):
            decay = param.weight_decay * DECAY_MULTS[n] * (np.sign(w) if param.regularization_type == "L1" else w)
            rate = 0.01 * 0.5 ** (iteration // 8) * LR_MULTS[n]
            steps[n] = reference_step(param, scale * gradients[n] + decay, rate, iteration + 1, histories[n])
            w -= steps[n]
    return weights, steps


@each_case
def test_a_solver_follows_its_formula_and_leaves_the_step_in_the_diff(fields, records):
    solver = caffelite.get_solver(definition(LEAST_SQUARES, fields))
    blobs = solver.net.params["f"]
    weights, steps = reference(solver.param, [blob.data.astype(np.float64) for blob in blobs], *records)
    solver.step(STEPS)
    for blob, w, step in zip(blobs, weights, steps, strict=True):
        np.testing.assert_allclose(blob.data, w, atol=1e-5)
        np.testing.assert_allclose(blob.diff, step, atol=1e-6)


@pytest.fixture
def bvlc_train(bvlc):
    command = [bvlc / "caffe", "train", "-solver", "solver.prototxt"]
    return lambda *flags: subprocess.run([*command, *flags], check=True, capture_output=True)


def assert_same_weights(net, caffemodel):
    stored = {layer.name: layer.blobs for layer in read_weights(caffemodel)}
    for name, blobs in net.params.items():
        for ours, theirs in zip(blobs, stored[name], strict=True):
            np.testing.assert_allclose(ours.data, theirs.data, atol=1e-5 * np.abs(theirs.data).max(), err_msg=name)


@each_case
def test_a_solver_follows_bvlc(fields, records, bvlc_train):
    Path("solver.prototxt").write_text(definition(CONVOLUTIONAL, f'{fields} max_iter: {STEPS} snapshot_prefix: "b"'))
    solver = caffelite.get_solver("solver.prototxt")
    solver.net.save("start.caffemodel")
    bvlc_train("-weights", "start.caffemodel")
    solver.step(STEPS)
    assert_same_weights(solver.net, f"b_iter_{STEPS}.caffemodel")


@pytest.mark.parametrize("rule", ["SGD", "Adam"])
@pytest.mark.parametrize(("form", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_snapshots_go_both_ways_with_bvlc(records, bvlc_train, rule, form, suffix):
    # Seven batches are two epochs, so it does not matter that BVLC starts the data again.
    fields = f'type: "{rule}" {RULES[rule]} max_iter: 21 snapshot: 7 snapshot_prefix: "s" snapshot_format: {form}'
    Path("solver.prototxt").write_text(definition(CONVOLUTIONAL, fields))
    straight, resumed = caffelite.get_solver("solver.prototxt"), caffelite.get_solver("solver.prototxt")
    straight.step(21)
    bvlc_train("-snapshot", f"s_iter_7.solverstate{suffix}")
    assert_same_weights(straight.net, f"s_iter_21.caffemodel{suffix}")
    resumed.restore(f"s_iter_14.solverstate{suffix}")
    resumed.param.snapshot = 0
    resumed.step(7)
    assert_same_weights(resumed.net, f"s_iter_21.caffemodel{suffix}")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ('type: "AdaGrad" momentum: 0.9', "momentum cannot be used with AdaGrad"),
        ('type: "RMSProp" momentum: 0.9', "momentum cannot be used with RMSProp"),
        ('type: "RMSProp" rms_decay: 1', "rms_decay must be .* less than 1"),
        ('type: "Adam" momentum: 1', "momentum must be .* less than 1"),
    ],
)
def test_settings_that_do_not_suit_the_rule(fields, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        caffelite.get_solver(definition(LEAST_SQUARES, fields))


def test_a_frozen_layer_stays_and_a_shared_one_gets_both_gradients():
    def layer(name, bottom, spec):
        return f"""layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{name}" param {{ {spec} }}
                   inner_product_param {{ num_output: 1 bias_term: false weight_filler {{ value: 2 }} }} }}"""

    net = f"""
        layer {{ name: "x" type: "Input" top: "x" top: "l" input_param {{ shape {{ dim: 1 dim: 1 }} }} }}
        {layer("a", "x", 'name: "w"')} {layer("b", "a", 'name: "w"')} {layer("c", "b", "lr_mult: 0")}
        layer {{ name: "fit" type: "EuclideanLoss" bottom: "c" bottom: "l" top: "loss" }}"""
    solver = caffelite.SGDSolver(definition(net, "weight_decay: 1"))
    solver.net.blobs["x"].data[...] = 1
    solver.step(1)
    stepped = 2 - 0.01 * (8 * 8 + 2)  # c = 2 w^2 = 8, and dc/dw = 4 w = 8
    assert [blobs[0].data.item() for blobs in solver.net.params.values()] == pytest.approx([stepped, stepped, 2])
    assert len(solver.history) == 2
