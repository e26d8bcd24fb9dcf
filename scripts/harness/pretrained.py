"""ImageNet classifiers from Hugging Face as Caffe nets. This needs `huggingface_hub` and `safetensors`.

Like Caffe's own models, they take BGR pixels from 0 to 255 less `MEAN`: the rest is folded into their first layer.
"""

from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path

import numpy as np

import caffelite
from caffelite import layers as L
from caffelite import params as P
from caffelite import to_proto
from caffelite.net_spec import Top
from caffelite.proto import write_text

MEAN = 103.53, 116.28, 123.675
_DEVIATION = 57.375, 57.12, 58.395


class Checkpoint:
    """Makes layers from the tensors of a PyTorch model, and gathers each layer's blobs."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self._tensors = tensors
        self.blobs: dict[str, list[np.ndarray]] = {}

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._tensors)

    def children(self, module: str) -> list[str]:
        """The members of a Sequential."""
        return list(takewhile(self.has, (f"{module}.{number}" for number in count())))

    def convolution(self, x: Top, name: str, norm: str, stride: int = 1) -> Top:
        """With the batch normalization that follows it."""
        weights = self._tensors[f"{name}.weight"]
        outputs, inputs, size, _ = weights.shape
        if not self.blobs:
            weights = weights[:, ::-1] / np.reshape(_DEVIATION, (3, 1, 1))
        mean, variance, scale, bias = (
            self._tensors[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        self.blobs |= {name: [weights], norm: [mean, variance, np.ones(1)], f"{norm}.scale": [scale, bias]}
        window = {"kernel_size": size, "pad": size // 2, "stride": stride, "group": outputs if inputs == 1 else 1}
        x = L.Convolution(x, name=name, num_output=outputs, bias_term=False, **window)
        return L.Scale(L.BatchNorm(x, name=norm, in_place=True), name=f"{norm}.scale", bias_term=True, in_place=True)

    def classifier(self, x: Top, name: str) -> Top:
        weights, _ = self.blobs[name] = [self._tensors[f"{name}.weight"], self._tensors[f"{name}.bias"]]
        return L.InnerProduct(L.Pooling(x, pool=P.Pooling.AVE, global_pooling=True), name=name, num_output=len(weights))


def _relu(x: Top) -> Top:
    return L.ReLU(x, in_place=True)


def _relu6(x: Top) -> Top:
    return L.ReLU6(x, in_place=True)


def _max_pool(x: Top) -> Top:
    return L.Pooling(x, pool=P.Pooling.MAX, kernel_size=3, stride=2, pad=1, round_mode=P.Pooling.FLOOR)


def _resnet50(model: Checkpoint, x: Top) -> Top:
    def unit(x: Top, name: str, stride: int = 1) -> Top:
        return model.convolution(x, f"{name}.convolution", f"{name}.normalization", stride)

    x = _max_pool(_relu(unit(x, "resnet.embedder.embedder", 2)))
    for number, stage in enumerate(model.children("resnet.encoder.stages")):
        for place, block in enumerate(model.children(f"{stage}.layers")):
            stride = 2 if number > 0 and place == 0 else 1
            reduce, middle, expand = model.children(f"{block}.layer")
            residual = unit(_relu(unit(_relu(unit(x, reduce)), middle, stride)), expand)
            x = _relu(L.Eltwise(unit(x, f"{block}.shortcut", stride) if place == 0 else x, residual))
    return model.classifier(x, "classifier.1")


def _resnet18(model: Checkpoint, x: Top) -> Top:
    x = _max_pool(_relu(model.convolution(x, "conv1", "bn1", 2)))
    for block in (block for stage in range(1, 5) for block in model.children(f"layer{stage}")):
        downsample = model.children(f"{block}.downsample")
        residual = _relu(model.convolution(x, f"{block}.conv1", f"{block}.bn1", 2 if downsample else 1))
        residual = model.convolution(residual, f"{block}.conv2", f"{block}.bn2")
        x = _relu(L.Eltwise(model.convolution(x, *downsample, 2) if downsample else x, residual))
    return model.classifier(x, "fc")


def _mobilenet_v2(model: Checkpoint, x: Top) -> Top:
    first, *stages = model.children("blocks")
    x = _relu6(model.convolution(x, "conv_stem", "bn1", 2))
    x = _relu6(model.convolution(x, f"{first}.0.conv_dw", f"{first}.0.bn1"))
    x = model.convolution(x, f"{first}.0.conv_pw", f"{first}.0.bn2")
    for stage, stride in zip(stages, (2, 2, 2, 1, 2, 1), strict=True):
        for place, block in enumerate(model.children(stage)):
            y = _relu6(model.convolution(x, f"{block}.conv_pw", f"{block}.bn1"))
            y = _relu6(model.convolution(y, f"{block}.conv_dw", f"{block}.bn2", stride if place == 0 else 1))
            y = model.convolution(y, f"{block}.conv_pwl", f"{block}.bn3")
            x = y if place == 0 else L.Eltwise(x, y)
    return model.classifier(_relu6(model.convolution(x, "conv_head", "bn2")), "classifier")


NETS: dict[str, Callable[[Checkpoint, Top], Top]] = {
    "microsoft/resnet-50": _resnet50,
    "timm/resnet18.a1_in1k": _resnet18,
    "timm/mobilenetv2_100.ra_in1k": _mobilenet_v2,
}


def converted(name: str, cache: Path) -> Path:
    """The net's prototxt, with its caffemodel beside it. The first call downloads the weights."""
    prototxt = cache / f"{name}.prototxt"
    if not prototxt.exists():
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        model = Checkpoint(load_file(hf_hub_download(name, "model.safetensors")))
        definition = to_proto(NETS[name](model, L.Input(shape={"dim": [1, 3, 224, 224]})))
        net = caffelite.Net(definition, caffelite.TEST)
        for layer, arrays in model.blobs.items():
            for blob, array in zip(net.params[layer], arrays, strict=True):
                blob.assign(array)
        prototxt.parent.mkdir(parents=True, exist_ok=True)
        net.save(prototxt.with_suffix(".caffemodel"))
        write_text(prototxt, definition)
    return prototxt
