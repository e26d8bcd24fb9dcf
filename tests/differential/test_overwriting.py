"""A write between the forward and the backward pass reaches the gradients just where it does in Caffe."""

import json
import subprocess

import numpy as np
import pytest

import caffelite
from caffelite.io import array_to_blobproto
from tests.differential import overwrite

IMAGE, SCORES, LABELS = [2, 3, 4, 4], [6, 3], [6]
STEPS = {"a": [3, 2, 4], "label": [3, 2]}
ONE, TWO, CLASSIFIED = {"a": IMAGE}, {"a": IMAGE, "b": IMAGE}, {"a": SCORES, "label": LABELS}
PAIRS = {"a": SCORES, "b": SCORES, "label": LABELS}

# The layer, its inputs, and the blobs or parameters whose later writes its gradient ignores. Its top is y.
CASES = [
    ("EuclideanLoss", "", TWO, ["a", "b", "y"]),
    ("ContrastiveLoss", "contrastive_loss_param { margin: 3 }", PAIRS, ["a", "b", "y"]),
    ("HingeLoss", "", CLASSIFIED, ["a", "y"]),
    ("InfogainLoss", 'infogain_loss_param { source: "gains" }', CLASSIFIED, ["a", "y"]),
    ("MultinomialLogisticLoss", "", CLASSIFIED, ["y"]),
    ("SigmoidCrossEntropyLoss", "", {"a": IMAGE, "label": IMAGE}, ["a", "y"]),
    ("SoftmaxWithLoss", "", CLASSIFIED, ["a", "y"]),
    ("Softmax", "", ONE, ["a"]),
    ("BatchNorm", "", ONE, ["a", "y", 0, 1, 2]),
    ("BatchNorm", "batch_norm_param { use_global_stats: true }", ONE, ["a", "y", 0, 1, 2]),
    ("MVN", "", ONE, ["a"]),
    ("LRN", "lrn_param { local_size: 3 }", ONE, []),
    ("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }", ONE, ["y"]),
    ("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", ONE, ["a", "y"]),
    ("SPP", "spp_param { pyramid_height: 2 }", ONE, ["a", "y"]),
    ("Eltwise", "eltwise_param { operation: MAX }", TWO, ["a", "b", "y"]),
    ("Eltwise", "eltwise_param { operation: PROD }", TWO, ["y"]),
    ("ReLU", "", ONE, ["y"]),
    ("PReLU", "", ONE, ["y"]),
    ("Sigmoid", "", ONE, ["a"]),
    ("Scale", "scale_param { bias_term: true }", ONE, ["y", 1]),
    ("InnerProduct", "inner_product_param { num_output: 2 }", ONE, ["y", 1]),
    ("Convolution", "convolution_param { num_output: 2 kernel_size: 3 }", ONE, ["y", 1]),
    ("LSTM", "recurrent_param { num_output: 2 }", STEPS, ["label", "y", 1]),
    ("RNN", "recurrent_param { num_output: 2 }", STEPS, ["label", "y", 1, 4]),
]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gains").write_bytes(array_to_blobproto(np.arange(9.0).reshape(1, 1, 3, 3)).SerializeToString())


def jobs(path, kind, fields, inputs):
    """The arguments of `gradients` for each blob of a net of this layer, after those for no write at all."""
    text = "force_backward: true"
    for name, shape in inputs.items():
        text += f' layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ shape {{ dim: {shape} }} }} }}'
    path.write_text(f'{text} layer {{ name: "it" type: "{kind}" bottom: {list(inputs)} top: "y" {fields} }}')
    parameters = range(len(caffelite.Net(path, caffelite.TRAIN).params.get("it", [])))
    blobs = [name for name in ("", *inputs, "y", *parameters) if (kind, name) != ("HingeLoss", "label")]
    return [(str(path), ["label"], blob) for blob in blobs]


@pytest.mark.parametrize(("kind", "fields", "inputs", "ignored"), CASES, ids=[case[0] for case in CASES])
def test_which_writes_a_gradient_ignores(kind, fields, inputs, ignored, tmp_path):
    found = {job[-1]: overwrite.gradients(caffelite, *job) for job in jobs(tmp_path / "net", kind, fields, inputs)}
    untouched = found.pop("")
    assert [blob for blob, gradients in found.items() if np.array_equal(gradients, untouched)] == ignored


def test_the_gradients_are_those_of_bvlc(bvlc, tmp_path):
    every = [job for n, case in enumerate(CASES) for job in jobs(tmp_path / f"net{n}", *case[:3])]
    command = [bvlc / "python", "-I", overwrite.__file__]
    theirs = subprocess.run(command, input=json.dumps(every), capture_output=True, text=True, check=True).stdout
    for job, expected in zip(every, json.loads(theirs), strict=True):
        np.testing.assert_allclose(overwrite.gradients(caffelite, *job), expected, 1e-4, 1e-5, err_msg=str(job))
