"""A Caffe solver and its net, written as a PyTorch user would for speed: channels-last, fused, all data in memory."""

from collections.abc import Iterator
from itertools import cycle
from operator import add

import numpy as np
import torch
from torch import Tensor, nn

from caffelite.proto.caffe_pb2 import LayerParameter, PoolingParameter, SolverParameter

_UNNEEDED = "Data", "AnnotatedData", "DummyData", "PriorBox", "Accuracy", "SoftmaxWithLoss", "MultiBoxLoss"


class Rows(nn.LSTM):
    """An LSTM whose sequences all start with the batch."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(2))[0]


class Translation(nn.Module):
    """From images to scores, with the weights that caffelite starts from."""

    def __init__(self, layers: list[LayerParameter], weights: dict[str, list[Tensor]]) -> None:
        super().__init__()
        self.steps, self.source, known = [], layers[0].top[0], {layers[0].top[0]}
        for layer in layers:
            if layer.type not in _UNNEEDED and (bottoms := [name for name in layer.bottom if name in known]):
                function = _translate(layer, weights.get(layer.name, []), self.steps[-1][0] if self.steps else None)
                self.steps.append((function, bottoms, layer.top[0]))
                known.add(layer.top[0])
        self.learned = nn.ModuleList(function for function, _, _ in self.steps if isinstance(function, nn.Module))

    def forward(self, images: Tensor) -> Tensor:
        return self.maps(images).flatten(1)

    def maps(self, images: Tensor) -> Tensor:
        return self.blobs(images)[self.steps[-1][2]]

    def blobs(self, images: Tensor) -> dict[str, Tensor]:
        blobs = {self.source: images}
        for function, bottoms, top in self.steps:
            blobs[top] = function(*[blobs[name] for name in bottoms])
        return blobs


def _translate(layer: LayerParameter, blobs: list[Tensor], previous: object):
    match layer.type:
        case "Convolution":
            param, (outputs, inputs, *size) = layer.convolution_param, blobs[0].shape
            stride, pad = (param.stride or [1])[0], (param.pad or [(param.pad_h, param.pad_w)])[0]
            options = {"groups": param.group, "bias": param.bias_term}
            return _holding(nn.Conv2d(inputs * param.group, outputs, size, stride, pad, **options), blobs)
        case "Deconvolution":
            param, (inputs, outputs, *size) = layer.convolution_param, blobs[0].shape
            stride, pad = (param.stride or [1])[0], (param.pad or [0])[0]
            options = {"groups": param.group, "bias": param.bias_term}
            return _holding(nn.ConvTranspose2d(inputs, outputs * param.group, size, stride, pad, **options), blobs)
        case "Crop" if layer.crop_param.axis == 2 and len(layer.crop_param.offset) < 2:
            start = (layer.crop_param.offset or [0])[0]
            return lambda x, like: x.narrow(2, start, like.shape[2]).narrow(3, start, like.shape[3])
        case "InnerProduct":
            return _holding(nn.Sequential(nn.Flatten(), nn.Linear(*blobs[0].shape[::-1], bias=len(blobs) > 1)), blobs)
        case "LSTM":
            wx, bias, wh = (blob.unflatten(0, (4, -1))[[0, 1, 3, 2]].flatten(0, 1) for blob in blobs)
            return _holding(Rows(wx.shape[1], wh.shape[1]), [wx, wh, bias, 0 * bias])
        case "BatchNorm":
            param = layer.batch_norm_param
            kind = nn.BatchNorm1d if isinstance(previous, nn.Sequential) else nn.BatchNorm2d
            norm = kind(len(blobs[0]), param.eps, 1 - param.moving_average_fraction)
            if weight := blobs[2].item():
                norm.running_mean, norm.running_var = blobs[0] / weight, blobs[1] / weight
            return norm
        case "Scale" if isinstance(previous, nn.BatchNorm1d | nn.BatchNorm2d):
            _holding(previous, blobs)
            return nn.Identity()
        case "ReLU":
            return nn.ReLU(inplace=True)
        case "Pooling":
            param = layer.pooling_param
            kind = "Max" if param.pool == PoolingParameter.MAX else "Avg"
            if param.global_pooling:
                return getattr(nn, f"Adaptive{kind}Pool2d")(1)
            return getattr(nn, f"{kind}Pool2d")(param.kernel_size, param.stride, param.pad, ceil_mode=True)
        case "LRN" if layer.lrn_param.norm_region == layer.lrn_param.ACROSS_CHANNELS:
            param = layer.lrn_param
            return nn.LocalResponseNorm(param.local_size, param.alpha, param.beta, param.k)
        case "Dropout":
            return nn.Dropout(layer.dropout_param.dropout_ratio)
        case "Softmax":
            return nn.Softmax(layer.softmax_param.axis)
        case "Eltwise":
            return add
        case "Concat":
            return lambda *xs: torch.cat(xs, 1)
        case "Flatten":
            return nn.Flatten(layer.flatten_param.axis, layer.flatten_param.end_axis)
        case "Permute":
            order = list(layer.permute_param.order)
            return lambda x: x.permute(order)
    raise NotImplementedError(f"layer '{layer.name}': this {layer.type} has no translation to PyTorch")


def _holding(module: nn.Module, blobs: list[Tensor]) -> nn.Module:
    for parameter, blob in zip(module.parameters(), blobs, strict=True):
        parameter.data.copy_(blob)
    return module


class Trainer:
    """The part of a caffelite solver that the benchmark uses. It knows SGD and Nesterov, with `fixed` or `poly`."""

    def __init__(self, param: SolverParameter, compiled: bool, device: str = "cpu") -> None:
        self.param, self.iter, layers = param, 0, list(param.net_param.layer)
        self._data, self._device = layers[0], device
        weights: dict[str, list[Tensor]] = {}
        for key, array in np.load("weights.npz").items():
            weights.setdefault(key.rpartition("#")[0], []).append(torch.from_numpy(array))
        self._model = Translation(layers, weights).to(device, memory_format=torch.channels_last)
        self._train = torch.compile(self._loss) if compiled else self._loss
        self._optimizer = torch.optim.SGD(
            self._model.parameters(),
            momentum=param.momentum,
            weight_decay=param.weight_decay,
            nesterov=param.type == "Nesterov",
            fused=True,
        )
        self._batches = self._epochs(*self._load("train"))

    @property
    def loss(self) -> float:
        return self._latest.item()

    def step(self, iterations: int) -> None:
        param = self.param
        for _ in range(iterations):
            self._optimizer.param_groups[0]["lr"] = param.base_lr * (1 - self.iter / param.max_iter) ** param.power
            self._optimizer.zero_grad()
            self._latest = self._train(*next(self._batches))
            self._latest.backward()
            self._optimizer.step()
            self.iter += 1

    @torch.no_grad()
    def test(self) -> dict[str, float]:
        images, labels = self._load("test")
        self._model.eval()
        guesses = torch.cat([self._model(batch).argmax(1) for batch in images.split(100)])
        self._model.train()
        return {"accuracy": (guesses == labels).float().mean().item()}

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self._model(images), labels)

    def _load(self, part: str) -> tuple[Tensor, Tensor]:
        arrays = np.load(f"{part}.npz")
        return self._transform(arrays["images"]), torch.from_numpy(arrays["labels"]).long().to(self._device)

    def _transform(self, pixels: np.ndarray) -> Tensor:
        transform = self._data.transform_param
        images = (torch.from_numpy(pixels).float() - (transform.mean_value or [0])[0]) * transform.scale
        return images.to(self._device, memory_format=torch.channels_last)

    def _epochs(self, images: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        param = self._data.data_param
        torch.manual_seed(self.param.random_seed)
        while True:
            order = torch.randperm(len(images))
            for start in range(0, len(images) - param.batch_size + 1, param.batch_size):
                rows = slice(start, start + param.batch_size)
                yield (images[order[rows]], labels[order[rows]]) if param.shuffle else (images[rows], labels[rows])


class RaggedTrainer(Trainer):
    """It takes one image at a time, each of its own size and with a label for every pixel."""

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self._model.maps(images), labels)

    def _load(self, part: str) -> tuple[list[Tensor], list[Tensor]]:
        images = [self._transform(image[None]) for image in np.load(f"{part}_images.npz").values()]
        return images, [torch.from_numpy(labels).long() for labels in np.load(f"{part}_labels.npz").values()]

    def _epochs(self, images: list[Tensor], labels: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        return cycle(zip(images, labels, strict=True))
