import pytest

from caffelite.errors import CaffeWarning, DefinitionError
from caffelite.proto import parse_text, upgrade_net, upgrade_solver
from caffelite.proto.caffe_pb2 import NetParameter, SolverParameter

FROZEN = "param { lr_mult: 0 decay_mult: 0 }"

CASES = {
    "input_dim": (
        'input: ["a", "b"] input_dim: [1, 2, 3, 4, 5, 6, 7, 8] layer { name: "l" }',
        """layer { name: "input" type: "Input" top: ["a", "b"]
                   input_param { shape { dim: [1, 2, 3, 4] } shape { dim: [5, 6, 7, 8] } } }
           layer { name: "l" }""",
    ),
    "input_shape": (
        'input: "a" input_shape { dim: 7 }',
        'layer { name: "input" type: "Input" top: "a" input_param { shape { dim: 7 } } }',
    ),
    "input without a shape": ('input: "a"', ""),
    "BatchNorm": (
        'layer { type: "BatchNorm" param { lr_mult: 1 } param {} param {} }',
        f'layer {{ type: "BatchNorm" {FROZEN * 3} }}',
    ),
    "V1 parameters": (
        """layers { type: INNER_PRODUCT blobs_lr: [1, 2] weight_decay: 3 param: "w" blob_share_mode: PERMISSIVE
                    blobs { data: 1 } include { phase: TEST } inner_product_param { num_output: 4 } }""",
        """layer { type: "InnerProduct" param { name: "w" share_mode: PERMISSIVE lr_mult: 1 decay_mult: 3 }
                   param { lr_mult: 2 } blobs { data: 1 } include { phase: TEST }
                   inner_product_param { num_output: 4 } }""",
    ),
    "V1 transforms": (
        'layers { type: DATA data_param { source: "db" scale: 2 mirror: true } }',
        'layer { type: "Data" data_param { source: "db" } transform_param { scale: 2 mirror: true } }',
    ),
    **{
        old: (f"layers {{ type: {old} }}", f'layer {{ type: "{new}" }}')
        for old, new in [("SOFTMAX_LOSS", "SoftmaxWithLoss"), ("IM2COL", "Im2col"), ("HDF5_DATA", "HDF5Data")]
    },
    "V0 padding": (
        """layers { layer { name: "p" type: "padding" pad: 2 } bottom: "x" top: "p" }
           layers { layer { name: "c" type: "conv" kernelsize: 5 biasterm: false blobs_lr: 1 } bottom: "p" }""",
        """layer { name: "c" type: "Convolution" bottom: "x" param { lr_mult: 1 }
                   convolution_param { pad: 2 kernel_size: 5 bias_term: false } }""",
    ),
    "V0 data": (
        """layers { layer { type: "images" batchsize: 2 shuffle_images: true cropsize: 3 meanfile: "m" } }
           layers { layer { type: "window_data" det_context_pad: 4 } }""",
        """layer { type: "ImageData" image_data_param { batch_size: 2 shuffle: true }
                   transform_param { crop_size: 3 mean_file: "m" } }
           layer { type: "WindowData" window_data_param { context_pad: 4 } }""",
    ),
}


@pytest.mark.parametrize(("old", "new"), CASES.values(), ids=CASES)
def test_upgrade(old, new):
    net, expected = parse_text(old, NetParameter), parse_text(new, NetParameter)
    assert upgrade_net(net) == upgrade_net(expected) == expected
    assert net == parse_text(old, NetParameter)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('input: "a" input_dim: [1, 2]', "2 `input_dim` entries.* take 4"),
        ('input: ["a", "b"] input_shape { dim: 1 }', "1 `input_shape` entries.* take 2"),
        ('layers { layer { type: "cnv" } }', "Did you mean 'conv'"),
        (
            'layers { layer { type: "padding" } bottom: "x" top: "p" } layers { layer { type: "relu" } bottom: "p" }',
            "to a conv or pool layer",
        ),
    ],
)
def test_what_cannot_be_upgraded(text, message):
    with pytest.raises(DefinitionError, match=message):
        upgrade_net(parse_text(text, NetParameter))


@pytest.mark.parametrize("text", ['input: "a" input_dim: [1, 2, 3, 4, 5]', 'layers { layer { type: "relu" pad: 1 } }'])
def test_what_is_dropped_is_warned_of(text):
    with pytest.warns(CaffeWarning, match="ignored"):
        upgrade_net(parse_text(text, NetParameter))


@pytest.mark.parametrize("name", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_solver_type(name):
    assert upgrade_solver(SolverParameter(solver_type=name.upper())) == SolverParameter(type=name)
    with pytest.raises(DefinitionError, match="both"):
        upgrade_solver(SolverParameter(solver_type=name.upper(), type=name))
