"""Modern architectures in PyTorch, with random weights. This needs `torchvision` and `timm`."""

from functools import partial
from itertools import pairwise

import timm
import torch
from torch import Tensor, nn
from torchvision import models


def _double_convolution(inputs: int, outputs: int) -> nn.Module:
    layers = []
    for channels in inputs, outputs:
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_convolution(a, b) for a, b in pairwise((3, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.join = nn.ModuleList(_double_convolution(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, join in zip(self.up, self.join, strict=True):
            x = join(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    """Half of the channels pass through bottlenecks, and half go around them."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, *, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.through, self.around, self.join = _unit(inputs, half), _unit(inputs, half), _unit(outputs, outputs)
        self.blocks = nn.ModuleList(nn.Sequential(_unit(half, half), _unit(half, half, 3)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        y = self.through(x)
        for block in self.blocks:
            y = y + block(y) if self.residual else block(y)
        return self.join(torch.cat([y, self.around(x)], 1))


class PoolPyramid(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce, self.join = _unit(channels, channels // 2), _unit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.reduce(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.join(torch.cat(levels, 1))


class Detector(nn.Module):
    """In the style of YOLOv5n. It gives a decoded box, an objectness and 80 scores for each anchor of each cell."""

    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> list[nn.Module]:
            return [_unit(width // 2, width, 3, 2), CrossStage(width, width, depth, residual=True)]

        self.fine = nn.Sequential(_unit(3, 16, 6, 2), *stage(32, 1), *stage(64, 2))
        self.middle = nn.Sequential(*stage(128, 3))
        self.coarse = nn.Sequential(*stage(256, 1), PoolPyramid(256), _unit(256, 128))
        self.up = nn.Upsample(scale_factor=2)
        self.top_down = nn.ModuleList([nn.Sequential(CrossStage(256, 128), _unit(128, 64)), CrossStage(128, 64)])
        self.down, self.bottom_up = nn.ModuleList(), nn.ModuleList()
        for width in 64, 128:
            self.down.append(_unit(width, width, 3, 2))
            self.bottom_up.append(CrossStage(2 * width, 2 * width))
        self.heads = nn.ModuleList(nn.Conv2d(width, 3 * 85, 1) for width in (64, 128, 256))
        anchors = [10.0, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]
        self.register_buffer("anchors", torch.tensor(anchors).view(3, 1, 3, 1, 1, 2))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.top_down[0](torch.cat([self.up(coarse), middle], 1))
        maps = [self.top_down[1](torch.cat([self.up(middle), fine], 1))]
        for down, join, lateral in zip(self.down, self.bottom_up, (middle, coarse), strict=True):
            maps.append(join(torch.cat([down(maps[-1]), lateral], 1)))
        return torch.cat([self._decoded(level, x) for level, x in enumerate(maps)], 1)

    def _decoded(self, level: int, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        y = self.heads[level](x).view(batch, 3, 85, height, width).permute(0, 1, 3, 4, 2)
        centres, sizes, scores = y.sigmoid().split((2, 2, 81), 4)
        rows, columns = torch.meshgrid(torch.arange(height).float(), torch.arange(width).float(), indexing="ij")
        grid = torch.stack((columns, rows), 2).expand(1, 3, height, width, 2) - 0.5
        boxes = (centres * 2 + grid) * (8 << level), (sizes * 2) ** 2 * self.anchors[level]
        return torch.cat((*boxes, scores), 4).view(batch, 3 * height * width, 85)


class DeepLab(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.m = models.segmentation.deeplabv3_mobilenet_v3_large(weights=None, weights_backbone=None)

    def forward(self, x: Tensor) -> Tensor:
        return self.m(x)["out"]


MAKERS = {
    "resnet18": models.resnet18,
    "resnext50": models.resnext50_32x4d,
    "mobilenet_v2": models.mobilenet_v2,
    "mobilenet_v3_large": models.mobilenet_v3_large,
    "mobilenet_v3_small": models.mobilenet_v3_small,
    "efficientnet_b0": models.efficientnet_b0,
    "tf_efficientnet_lite0": partial(timm.create_model, "tf_efficientnet_lite0"),
    "ghostnet": partial(timm.create_model, "ghostnet_100"),
    "shufflenet_v2": models.shufflenet_v2_x1_0,
    "squeezenet1_1": models.squeezenet1_1,
    "regnet_y_400mf": models.regnet_y_400mf,
    "densenet121": models.densenet121,
    "convnext_tiny": models.convnext_tiny,
    "deeplabv3_mobilenet": DeepLab,
    "unet": UNet,
    "yolov5n": Detector,
}
_SIDES = {"unet": 128, "yolov5n": 320}


@torch.no_grad()
def build(name: str) -> tuple[nn.Module, Tensor]:
    """The model and an input. Its norms have the statistics of noise, so that no signal dies out on the way."""
    torch.manual_seed(0)
    model, side = MAKERS[name](), _SIDES.get(name, 224)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            module.reset_running_stats()
            module.weight.uniform_(0.5, 1)
            module.bias.normal_(0, 0.1)
        if hasattr(module, "layer_scale"):
            module.layer_scale.uniform_(0.1, 0.5)
    model.train()(torch.randn(2 if name in _SIDES else 4, 3, side, side))
    return model.eval(), torch.randn(1, 3, side, side)
