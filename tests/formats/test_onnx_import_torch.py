"""Small PyTorch modules, through both of its exporters. The net must match PyTorch at a batch that it never saw."""

from importlib.util import find_spec

import numpy as np
import pytest

import caffelite
from caffelite.formats import import_onnx
from caffelite.testing.comparison import WHOLE_NET, assert_close

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")


class Formula(nn.Module):
    """A function of the input and of some modules."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def shuffled(x):
    batch, channels, height, width = x.shape
    return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)


def channel_norm(x, norm):
    centred = x - x.mean(1, keepdim=True)
    y = centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)
    return norm.weight[:, None, None] * y + norm.bias[:, None, None]


def convnext(x, *parts):
    return x + nn.Sequential(*parts)(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def focus(x):
    return torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1)


def spatial_gate(x, conv):
    return x * conv(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()


def resized(**settings):
    return Formula(lambda x: F.interpolate(x, **settings))


# Each module takes (N, 6, 8, 10). Where layer types are given, the net has just those after its Input.
CASES = {
    "classifier": (
        nn.Sequential(nn.Conv2d(6, 4, 3), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
        "Convolution ReLU6 Pooling InnerProduct",
    ),
    "activations": (
        nn.Sequential(nn.SiLU(), nn.GELU(), nn.Hardswish(), nn.Mish(), nn.GELU("tanh"), nn.Hardsigmoid(), nn.PReLU(6)),
        "Swish GELU HardSwish Mish GELU HardSigmoid PReLU",
    ),
    "rare activations": (nn.Sequential(nn.SELU(), nn.ELU(2), nn.Softsign(), nn.Softplus(), nn.LogSoftmax(1)), None),
    "hard-swish by hand": (Formula(lambda x: x * F.relu6(x + 3) / 6), "HardSwish"),
    "norms": (
        nn.Sequential(nn.BatchNorm2d(6), nn.GroupNorm(2, 6), nn.InstanceNorm2d(6, affine=True), nn.LayerNorm([8, 10])),
        "BatchNorm Scale GroupNorm GroupNorm LayerNorm",
    ),
    "local response norm": (nn.LocalResponseNorm(3, alpha=1), None),
    "unit length": (Formula(F.normalize), None),
    "channel norm by hand": (Formula(channel_norm, nn.LayerNorm(6)), "LayerNorm"),
    "convnext": (
        Formula(convnext, nn.LayerNorm(6), nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6)),
        "LayerNorm Convolution GELU Convolution Eltwise",
    ),
    "channel gate": (
        Formula(lambda x, conv: x * conv(x.mean((2, 3), keepdim=True)).sigmoid(), nn.Conv2d(6, 6, 1)),
        "Pooling Convolution Sigmoid Flatten Scale",
    ),
    "spatial gate": (Formula(spatial_gate, nn.Conv2d(2, 1, 3, padding=1)), None),
    "shuffle": (Formula(lambda x: shuffled(torch.cat(x.chunk(2, 1)[::-1], 1))), "Slice Concat ShuffleChannel"),
    "coordinates": (Formula(lambda x: torch.cat([x, torch.arange(10.0).expand(len(x), 2, 8, 10)], 1)), None),
    "focus": (Formula(focus), None),
    "pixel shuffle": (nn.Sequential(nn.PixelUnshuffle(2), nn.Tanh(), nn.PixelShuffle(2)), None),
    "reflection": (nn.Conv2d(6, 2, 3, padding=1, padding_mode="reflect"), "Pad Convolution"),
    "zero padding": (nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(6, 2, 3)), "Convolution"),
    "transposed": (nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1, groups=2), "Deconvolution"),
    "pools": (nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, 2, 1, ceil_mode=True)), "Pooling Pooling"),
    "nearest": (nn.Upsample(scale_factor=2), "Upsample"),
    "bilinear": (resized(size=(11, 7), mode="bilinear"), "Interp"),
    "bicubic": (resized(scale_factor=1.3, mode="bicubic"), None),
    "sequence": (Formula(lambda x, conv: conv(x.flatten(2)).amax(2), nn.Conv1d(6, 3, 3, dilation=2)), None),
    "squeezed": (Formula(lambda x: F.adaptive_max_pool2d(x, 1).squeeze(3).squeeze(2).softmax(1)), None),
}
EXPORTERS = {
    "script": {"dynamo": False},
    "script, opset 11": {"dynamo": False, "opset_version": 11},
    "dynamo": {"dynamo": True, "verbose": False},
}


def imported(module, exporter, folder):
    if exporter == "dynamo" and not find_spec("onnxscript"):
        pytest.skip("this exporter needs onnxscript")
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1 if tensor.ndim == 1 else -0.5, 0.5)
    paths = [folder / name for name in ("net.onnx", "net.prototxt", "net.caffemodel")]
    ports = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(module.eval(), (torch.randn(1, 6, 8, 10),), paths[0], **ports, **EXPORTERS[exporter])
    return import_onnx(*paths), caffelite.Net(*paths[1:], caffelite.TEST)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("case", CASES)
def test_a_module_gives_pytorchs_results(case, exporter, tmp_path):
    module, types = CASES[case]
    result, net = imported(module, exporter, tmp_path)
    x = 2 * torch.randn(3, 6, 8, 10)
    net.blobs["x"].reshape(*x.shape)
    assert_close(net.forward(x=x.numpy())["y"], module(x).detach().numpy(), WHOLE_NET)
    assert result.any_batch
    assert net.outputs == ["y"]
    if types:
        assert [layer.type for layer in result.net.layer[1:]] == types.split()


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
def test_layers_have_their_modules_names_and_pytorchs_gradients(exporter, tmp_path):
    def twice(x, conv, norm, head):
        return head(conv(F.gelu(norm(conv(x)))).flatten(1))

    module = Formula(twice, nn.Conv2d(6, 6, 3, padding=1), nn.GroupNorm(3, 6), nn.Linear(480, 2))
    result, _ = imported(module, exporter, tmp_path)
    result.net.force_backward = True
    net = caffelite.Net(result.net)
    x = torch.randn(1, 6, 8, 10)
    module(x).sum().backward()
    net.forward(x=x.numpy())
    net.backward(y=np.ones((1, 2)))
    for number, part in enumerate(module.parts):
        for blob, parameter in zip(net.params[f"parts.{number}"], part.parameters(), strict=True):
            assert_close(blob.diff, parameter.grad.numpy(), WHOLE_NET)
