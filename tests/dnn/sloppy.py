"""Random nets as people write them who only ever ran them in OpenCV: Caffe would refuse most.

They keep clear of what docs/coming-from-cv2-dnn.md lists as differing.
"""

from math import prod

import numpy as np

from caffelite.proto import encode_blob
from caffelite.proto.caffe_pb2 import NetParameter

SMOOTH = """AbsVal Asinh Atan BNLL Celu Cos Dropout ELU Erf Gelu GeluApproximation HardSigmoid HardSwish Identity Mish
ReLU ReLU6 Selu Sigmoid Sin Softplus Softsign Split Swish TanH""".split()  # noqa: SIM905
CLUTTER = [
    "quantization_param { bits: 8 }",
    "bottom_note { inner { depth: 2 } }",
    "richness: 3",
    'include { stage: "deploy" }',
    "include { phase: TEST }",
    'exclude { not_stage: "deploy" }',
    "include { min_level: 2 }",
    'param { name: "shared" } param { lr_mult: 2 } param { lr_mult: 0 }',
    "propagate_down: [false, true, false]",
    "loss_weight: [1, 2]",
    "hinge_loss_param { norm: L2 }",
]


class SloppyNet:
    """`text` and `weights` are the two files, and `shape` is that of an input that fits."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shape = (self.pick(1, 1, 2, 3), self.pick(2, 4, 6), self.pick(5, 6, 8), self.pick(5, 7, 8))
        self.text = self.pick(
            'input: "x"\n',
            'input: "x" input_dim: [1, 3, 224, 224]\n',
            'input: "x" input_shape { dim: [10, 3, 9, 9] } mem_param { optimize_train: true }\n',
            'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [1, 3, 4, 4] } } }\n',
        )
        self._model, self._count = NetParameter(), 0
        self.top, self.now = "x", self.shape
        for _ in range(self.pick(1, 2, 3, 4)):
            self.pick(*self._IMAGE_STEPS)(self)
        self.pick(*self._LAST_STEPS)(self)
        self.weights = self._model.SerializeToString()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def values(self, *shape):
        return self.rng.normal(size=shape) / np.sqrt(prod(shape[1:]))

    def vector(self, size):
        return self.values(size).reshape(self.pick((size,), (1, size), (1, 1, 1, size), (1, size, 1, 1)))

    def add(self, kind, fields="", blobs=(), bottoms=None, may_be_in_place=False):
        self._count += 1
        name = self.pick(f"layer{self._count}", f"layer{self._count}", "twin")
        top = self.top if may_be_in_place and self.top != "x" and self.pick(0, 1) else f"top{self._count}"
        if name == "twin" and not blobs:
            name = "weightless twin"
        ends = "".join(f'bottom: "{bottom}" ' for bottom in bottoms or [self.top])
        clutter = self.pick("", *CLUTTER)
        self.text += f'layer {{ name: "{name}" type: "{kind}" {ends}top: "{top}" {fields} {clutter} }}\n'
        self._model.layer.add(name=name, blobs=[encode_blob(blob) for blob in blobs])
        self.top = top
        return top

    def convolution(self):
        batch, channels, height, width = self.now
        kind = self.pick("Convolution", "Convolution", "ConvolutionDepthwise", "Deconvolution")
        groups, size, stride = self.pick(1, 2, channels), self.pick(1, 3), self.pick(1, 1, 2)
        outputs, pad = groups * 2, size // 2
        kernel = self.pick(f"kernel_size: {size}", f"kernel_size: 7 kernel_h: {size} kernel_w: {size}")
        written = self.pick("", f"group: {groups}", "group: 2", "bias_term: false", "stride_h: 3", "pad_w: 2")
        fields = f"convolution_param {{ num_output: {outputs} {kernel} stride: {stride} pad: {pad} {written} }}"
        if kind == "Deconvolution":
            kernels, space = (channels, outputs // groups), [(n - 1) * stride + 1 for n in (height, width)]
        else:
            kernels, space = (outputs, channels // groups), [(n - 1) // stride + 1 for n in (height, width)]
        self.add(kind, fields, [self.values(*kernels, size, size), self.vector(outputs)][: self.pick(1, 2)])
        self.now = (batch, outputs, *space)

    def pooling(self):
        method, size, stride = self.pick(("MAX", 1, 2), ("MAX", 2, 2), ("AVE", 2, 2), ("MAX", 3, 1), ("AVE", 3, 2))
        if size > min(self.now[2:]):
            return
        rounds_up = self.pick(True, False)
        kernel = self.pick(f"kernel_size: {size}", f"kernel_size: 9 kernel_h: {size} kernel_w: {size}")
        self.add("Pooling", f"pooling_param {{ pool: {method} {kernel} stride: {stride} ceil_mode: {rounds_up} }}")
        self.now = (*self.now[:2], *((n - size + rounds_up * (stride - 1)) // stride + 1 for n in self.now[2:]))

    def activation(self):
        kind, fields = self.pick(
            *[(self.pick(*SMOOTH), "")] * 6,
            ("ReLU", "negative_slope: 0.25"),
            ("ReLU", "leaky_param { negative_slope: 0.25 }"),
            ("ELU", "lrn_param { alpha: 2 }"),
            ("Power", "exp_param { scale: 2 shift: 1 }"),
            ("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }"),
            ("HardSigmoid", "hard_param { alpha: 0.4 }"),
        )
        self.add(kind, fields, may_be_in_place=kind != "Split")

    def scale(self):
        channels = self.now[1]
        size = self.pick(channels, channels, 1, prod(self.now[1:]))
        kind, fields, count = self.pick(
            ("Scale", "", 1),
            ("Scale", "scale_param { bias_term: true num_axes: 2 }", 2),
            ("Scale", "scale_param { bias_term: true }", 1),
            ("Shift", "", 1),
        )
        if kind == "Shift":  # which starts at the batch's axis
            size = self.pick(1, prod(self.now[:2]))
        self.add(kind, fields, [self.vector(size) for _ in range(count)], may_be_in_place=True)

    def prelu(self):
        fields = self.pick("", "prelu_param { channel_shared: true }")
        self.add(self.pick("PReLU", "ChannelsPReLU"), fields, [self.vector(self.pick(1, self.now[1]))])

    def batch_norm(self):
        blobs = [self.vector(self.now[1]), abs(self.vector(self.now[1])) + 0.5, np.full(1, 2)][: self.pick(2, 3)]
        setting = self.pick("", "use_global_stats: true", "use_global_stats: false eps: 0.1", "eps: 0.01")
        self.add("BatchNorm", f"batch_norm_param {{ {setting} }}", blobs, may_be_in_place=True)

    def normalization(self):
        self.add(
            *self.pick(
                ("MVN", "mvn_param { eps: 0.1 }"),
                ("MVN", "mvn_param { eps: 0.1 across_channels: true }"),
                ("MVN", "mvn_param { normalize_variance: false }"),
                ("LRN", "lrn_param { local_size: 3 alpha: 0.5 }"),
                ("NormalizeBBox", "norm_param { eps: 0.01 }"),
                ("Normalize", "norm_param { across_spatial: false eps: 0.01 }"),
                ("Normalize", "norm_param { across_spatial: false eps: 0.01 }", [self.vector(self.now[1])]),
                ("Softmax", ""),
                ("SoftMax", ""),
            )
        )

    def gate(self):
        image = self.top
        self.add("Pooling", "pooling_param { pool: AVE global_pooling: true }")
        gate = self.add("Sigmoid")
        kind, fields, bottoms = self.pick(
            ("Scale", "scale_param { axis: 0 }", [image, gate]),
            ("Scale", "scale_param { axis: 0 bias_term: true }", [image, gate]),
            ("Eltwise", "eltwise_param { operation: PROD }", [image, gate]),
            ("Eltwise", "eltwise_param { coeff: [2, -1] }", [gate, image]),
            ("Eltwise", "eltwise_param { operation: MAX }", [image, gate]),
        )
        self.add(kind, fields, bottoms=bottoms)

    def concat(self):
        first = self.top
        second = self.add("TanH")
        self.add("Concat", self.pick("", "concat_param { axis: 1 concat_dim: 1 }"), bottoms=[first, second])
        self.now = (self.now[0], 2 * self.now[1], *self.now[2:])

    def reshape(self):
        count = prod(self.now[1:])
        dims = self.pick(
            [1, count], [count], [2, count // 2], [0, -1], [1, 1, prod(self.now[2:])], [self.now[0], count]
        )
        self.add("Reshape", f"reshape_param {{ shape {{ dim: {dims} }} }}")

    def inner_product(self):
        count, biased = prod(self.now[1:]), self.pick(True, False)
        weights = self.values(4, count).reshape(self.pick((4, count), (1, 1, 4, count), (4, *self.now[1:])))
        fields = f"inner_product_param {{ num_output: 4 bias_term: {biased} }}"
        self.add("InnerProduct", fields, [weights, self.vector(4)])

    _IMAGE_STEPS = convolution, convolution, pooling, activation, scale, prelu, batch_norm, normalization, gate, concat
    _LAST_STEPS = reshape, inner_product, activation
