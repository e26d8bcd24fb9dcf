"""The nets whose training is timed. Each reads 8-bit images and labels from `train_lmdb`."""

from collections.abc import Callable
from pathlib import Path

from caffelite import TEST, Net, to_proto
from caffelite import layers as L
from caffelite import params as P
from caffelite.errors import DefinitionError
from caffelite.net_spec import Top
from caffelite.proto import read_net
from caffelite.proto.caffe_pb2 import NetParameter

Shape = tuple[int, ...]

CLASSES = 10
STEPS = 32
"""Of the LSTM, which takes a row of the image in each."""


def convolution(x: Top, outputs: int, size: int, **options: int) -> Top:
    return L.Convolution(x, num_output=outputs, kernel_size=size, weight_filler={"type": "msra"}, **options)


def normalized(x: Top, outputs: int, size: int = 3, stride: int = 1) -> Top:
    x = convolution(x, outputs, size, pad=size // 2, stride=stride, bias_term=False)
    return L.Scale(L.BatchNorm(x, in_place=True), bias_term=True, in_place=True)


def relu(x: Top) -> Top:
    return L.ReLU(x, in_place=True)


def pool(x: Top, size: int = 2, kind: int = P.Pooling.MAX) -> Top:
    return L.Pooling(x, pool=kind, kernel_size=size, stride=2)


def dense(x: Top, outputs: int) -> Top:
    return L.InnerProduct(x, num_output=outputs, weight_filler={"type": "xavier"})


def lenet(x: Top) -> Top:
    return relu(dense(pool(convolution(pool(convolution(x, 20, 5)), 50, 5)), 500))


def cifar10_quick(x: Top) -> Top:
    x = relu(pool(convolution(x, 32, 5, pad=2), 3))
    for outputs in 32, 64:
        x = pool(relu(convolution(x, outputs, 5, pad=2)), 3, P.Pooling.AVE)
    return dense(x, 64)


def vgg(x: Top) -> Top:
    for outputs in 64, 128:
        x = pool(relu(normalized(relu(normalized(x, outputs)), outputs)))
    return relu(dense(x, 256))


def resnet20(x: Top) -> Top:
    x = relu(normalized(x, 16))
    for outputs in 16, 32, 64:
        for stride in 1 + (outputs > 16), 1, 1:
            residual = normalized(relu(normalized(x, outputs, stride=stride)), outputs)
            x = relu(L.Eltwise(normalized(x, outputs, 1, stride) if stride > 1 else x, residual))
    return L.Pooling(x, pool=P.Pooling.AVE, global_pooling=True)


def lstm(x: Top, batch: int) -> Top:
    shapes = [{"dim": [steps, batch]} for steps in (1, STEPS - 1)]
    cont = L.Concat(*L.DummyData(shape=shapes, data_filler=[{"value": 0}, {"value": 1}], ntop=2), axis=0)
    x = L.Permute(x, order=[2, 0, 1, 3])
    for _ in range(2):
        x = L.LSTM(x, cont, recurrent_param={"num_output": 256, "weight_filler": {"type": "xavier"}})
    return L.Permute(x, order=[1, 0, 2])


NETS: dict[str, tuple[Shape, Callable[[Top], Top]]] = {
    "lenet": ((64, 1, 28, 28), lenet),
    "cifar10_quick": ((64, 3, 32, 32), cifar10_quick),
    "vgg": ((64, 1, 28, 28), vgg),
    "resnet20": ((64, 3, 32, 32), resnet20),
    "lstm": ((64, 1, STEPS, 128), lambda x: lstm(x, batch=64)),
}
"""The shape of a batch, and all that comes before the classifier."""


def built_in(name: str) -> tuple[NetParameter, Shape]:
    shape, features = NETS[name]
    images, labels = _data(shape[0])
    return to_proto(L.SoftmaxWithLoss(dense(features(images), CLASSES), labels)), shape


def fine_tuned(prototxt: Path, batch: int) -> tuple[NetParameter, Shape]:
    """A deployed classifier with data, a loss and random weights. Its BatchNorm layers use the batch's statistics."""
    layers = read_net(prototxt).param.layer
    if not layers or layers[0].type != "Input" or len(layers[0].input_param.shape) != 1:
        raise DefinitionError(f"{prototxt} must start with one input that has a shape: use the net's deploy prototxt")
    source, *body = (layer for layer in layers if layer.type != "Softmax")
    net = to_proto(*_data(batch))
    net.layer[0].top[:] = source.top[0], "label"
    for layer in body:
        if layer.type == "BatchNorm":
            layer.batch_norm_param.ClearField("use_global_stats")
        if layer.type in ("Convolution", "InnerProduct"):
            param = layer.convolution_param if layer.type == "Convolution" else layer.inner_product_param
            param.weight_filler.type = "msra"
    net.layer.extend(body)
    net.layer.add(name="loss", type="SoftmaxWithLoss", bottom=[body[-1].top[0], "label"], top=["loss"])
    return net, (batch, *source.input_param.shape[0].dim[1:])


def on_noise(prototxt: Path, batch: int) -> NetParameter:
    """Like `fine_tuned`, but it needs no database, and a net that segments gets a label for each pixel."""
    net, shape = fine_tuned(prototxt, batch)
    _, _, *space = Net(prototxt, TEST).blobs[net.layer[-1].bottom[0]].shape
    shapes = [{"dim": list(shape)}, {"dim": [batch, 1, *space]}]
    (noise,) = to_proto(*L.DummyData(shape=shapes, data_filler=[{"type": "uniform"}, {"value": 0}], ntop=2)).layer
    noise.top[:] = net.layer[0].top
    net.layer[0].CopyFrom(noise)
    return net


def _data(batch: int) -> tuple[Top, Top]:
    return L.Data(source="train_lmdb", batch_size=batch, transform_param={"scale": 1 / 256}, ntop=2)
