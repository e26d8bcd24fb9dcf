"""Seeded random nets, made of what BVLC Caffe 1.0 runs on a CPU and gets right.

A recipe adds a layer of its type, with random settings, to a blob. It returns the tops that may be built upon.
"""

import random
import warnings
from math import prod

from caffelite import TEST, TRAIN, Net
from caffelite.errors import CaffeWarning, ShapeError


def fields(settings):
    """Prototxt for a dictionary. None leaves a field out."""
    return " ".join(
        f"{name} {{ {fields(value)} }}" if isinstance(value, dict) else f"{name}: {value}"
        for name, value in settings.items()
        if value is not None
    )


class RandomNet(random.Random):
    """Starts with the recipe that its seed numbers. The last few blobs get losses, which start the gradients."""

    def __init__(self, seed):
        super().__init__(seed)
        self.phase, self.text, self.classes, self.usable = self.choice([TRAIN, TEST]), "", {}, []
        self.add_recipe(list(RECIPES)[seed % len(RECIPES)], lambda: self.learned(self.image_shape()))
        for _ in range(self.randint(1, 5)):
            self.add_recipe(self.choice(list(RECIPES)), lambda: self.choice(self.usable[-3:]), tries=3)
        for x in dict.fromkeys(self.usable[-3:]):
            self.add("EuclideanLoss", [x, self.input(self.shape(x))])

    def add_recipe(self, kind, choose_bottom, tries=100):
        """Draws again while the settings do not fit the bottom's shape."""
        for _ in range(tries):
            before = self.text
            try:
                x = choose_bottom()
                tops = RECIPES[kind](self, kind, x)
                with warnings.catch_warnings(action="error", category=CaffeWarning):
                    self.fits(all(0 < prod(self.shape(y)) < 50_000 for y in [x, *tops]))
            except (ShapeError, CaffeWarning):
                self.text = before
            else:
                self.usable += [y for y in tops if 2 <= len(self.shape(y)) <= 4] or [x]
                return
        assert self.usable, f"no {kind} layer fits"

    def add(self, kind, bottoms, tops=1, **settings):
        name = f"{kind}{self.text.count('layer {')}"
        tops = [f"{name}.{n}" for n in range(tops)] if isinstance(tops, int) else tops
        wiring = {"name": repr(name), "type": repr(kind), "bottom": bottoms, "top": tops}
        self.text += fields({"layer": wiring | settings}) + "\n"
        return tops

    def fits(self, condition):
        if not condition:
            raise ShapeError("the recipe does not suit this bottom")

    def shape(self, x):
        return tuple(Net(self.text, self.phase).blobs[x].shape)

    def image(self, x):
        self.fits(len(shape := self.shape(x)) == 4)
        return shape

    def image_shape(self):
        return self.randint(1, 3), self.choice([2, 3, 4, 6, 17, 32]), self.randint(3, 13), self.randint(3, 13)

    def input(self, shape, classes=None):
        (x,) = self.add("Input", [], input_param={"shape": {"dim": list(shape)}})
        self.classes[x] = classes
        return x

    def learned(self, shape):
        return self.jittered(self.input(shape))

    def jittered(self, x):
        """x plus a parameter of its shape, whose gradient shows that of x. The sum has no ties and no zeros."""
        return self.add("Bias", [x], bias_param={"axis": 0, "num_axes": -1})[0]

    def positive(self, x):
        return self.add("Power", self.add("Sigmoid", [x]), power_param={"shift": 0.25})[0]

    def maybe(self, *values):
        return self.choice([None, *values])

    def flag(self):
        return self.choice([True, False])

    def real(self, low=-2, high=2):
        return self.maybe(*(round(self.uniform(low, high), 2) for _ in range(3)))

    def axis(self, x, first=0):
        rank = len(self.shape(x))
        return self.randrange(first, rank) - self.choice([0, rank])


RECIPES = {}


def recipe(*kinds):
    return lambda function: RECIPES.update(dict.fromkeys(kinds, function))


def plain(kind, field=None, settings=None, bottom=lambda net, x: x):
    """The recipe of a layer with one bottom and one top."""
    RECIPES[kind] = lambda net, kind, x: net.add(kind, [bottom(net, x)], **({field: settings(net, x)} if field else {}))


def analytic(net, x):
    return {"base": net.maybe(2, 0.5, 10), "scale": net.real(0.2, 1), "shift": net.real(0, 1)}


for name in "AbsVal", "BNLL", "Sigmoid", "TanH":
    plain(name)
plain("ELU", "elu_param", lambda net, x: {"alpha": net.real(0, 2)})
plain("Exp", "exp_param", analytic, RandomNet.positive)
plain("Log", "log_param", analytic, RandomNet.positive)
plain(
    "Power",
    "power_param",
    lambda net, x: analytic(net, x) | {"base": None, "power": net.choice([0, 1, 2, -1, 0.5, 1.7])},
    RandomNet.positive,
)
plain("PReLU", "prelu_param", lambda net, x: {"channel_shared": net.flag()})
plain("Softmax", "softmax_param", lambda net, x: {"axis": net.axis(x)})
plain("Tile", "tile_param", lambda net, x: {"axis": net.axis(x), "tiles": net.randint(1, 3)})
plain("Flatten", "flatten_param", lambda net, x: {"axis": net.randint(0, 1), "end_axis": net.axis(x, 1)})
plain(
    "Reduction",
    "reduction_param",
    lambda net, x: {"operation": net.randint(1, 4), "axis": net.axis(x), "coeff": net.real()},
    RandomNet.jittered,
)
plain(
    "InnerProduct",
    "inner_product_param",
    lambda net, x: {
        "num_output": net.randint(1, 20),
        "axis": net.axis(x),
        "bias_term": net.flag(),
        "transpose": net.flag(),
    },
)


@recipe("ReLU")
def _(net, kind, x):
    x = net.jittered(x)
    return net.add(kind, [x], net.choice([1, [x]]), relu_param={"negative_slope": net.real(0, 1)})


@recipe("Dropout")
def _(net, kind, x):
    return net.add(kind, [x], phase="TEST", dropout_param={"dropout_ratio": net.real(0, 0.9)})


@recipe("Threshold")
def _(net, kind, x):
    net.add(kind, [net.jittered(x)], threshold_param={"threshold": net.real()})
    return []


@recipe("ArgMax")
def _(net, kind, x):
    settings = {"axis": net.maybe(net.axis(x)), "top_k": net.randint(1, 3), "out_max_val": net.flag()}
    net.add(kind, [net.jittered(x)], argmax_param=settings)
    return []


def window(net, repeated):
    kernel = net.randint(1, 5), net.randint(1, 5)
    drawn = {
        "kernel": kernel,
        "stride": net.choices([1, 1, 2, 2, 3, 4], k=2),
        "pad": [net.randrange(min(kernel)) for _ in "hw"],
    }
    settings = {}
    for name, (h, w) in drawn.items():
        whole = "kernel_size" if name == "kernel" else name
        settings |= net.choice([{whole: h}, {f"{name}_h": h, f"{name}_w": w}, *[{whole: [h, w]}] * repeated])
    return settings


@recipe("Convolution", "Deconvolution", "Im2col")
def _(net, kind, x):
    shape = net.image(x)
    settings = window(net, repeated=True) | {"dilation": net.maybe(1, 2, [1, 2]), "force_nd_im2col": net.flag()}
    if kind == "Im2col":
        return net.add(kind, [x], convolution_param=settings)
    if net.random() < 0.25:  # one or three spatial axes
        settings = {
            "axis": net.choice([0, 2]),
            "kernel_size": net.randint(1, 3),
            "stride": net.maybe(2, 3),
            "pad": net.maybe(1),
        }
    channels = shape[settings.get("axis", 1)]
    group = net.choice([1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    settings |= {"group": group, "num_output": group * net.choice([1, 2, 1 + 20 // group]), "bias_term": net.flag()}
    bottoms = [x, net.learned(shape)] if net.random() < 0.2 else [x]
    return net.add(kind, bottoms, len(bottoms), convolution_param=settings)


@recipe("Pooling")
def _(net, kind, x):
    net.image(x)
    pool, settings = net.choice(["MAX", "AVE"]), {"global_pooling": True} if net.random() < 0.2 else window(net, False)
    if pool == "MAX":
        return net.add(kind, [net.jittered(x)], net.randint(1, 2), pooling_param=settings)[:1]
    return net.add(kind, [x], pooling_param=settings | {"pool": pool})


@recipe("SPP")
def _(net, kind, x):
    net.image(x)
    return net.add(kind, [net.jittered(x)], spp_param={"pyramid_height": net.randint(1, 3), "pool": net.maybe("AVE")})


@recipe("LRN")
def _(net, kind, x):
    settings = {"alpha": net.real(0, 2), "beta": net.real(0, 1), "k": net.real(1, 2), "norm_region": net.randint(0, 1)}
    return net.add(kind, [x], lrn_param=settings | {"local_size": net.maybe(1, 3, 7)})


@recipe("MVN")
def _(net, kind, x):
    net.fits(prod(net.image(x)[2:]) > 3)
    settings = {"normalize_variance": net.flag(), "across_channels": net.flag(), "eps": net.real(0, 0.5)}
    return net.add(kind, [net.jittered(x)], mvn_param=settings)


@recipe("BatchNorm")
def _(net, kind, x):
    net.fits(prod(net.shape(x)) > 3 * net.shape(x)[1])
    settings = {
        "use_global_stats": net.maybe(True, False),
        "moving_average_fraction": net.real(0, 1),
        "eps": net.real(0, 0.5),
    }
    x = net.jittered(x)
    return net.add(kind, [x], net.choice([1, [x]]), batch_norm_param=settings)


@recipe("Scale", "Bias")
def _(net, kind, x):
    axis = net.axis(x)
    trailing = net.shape(x)[axis:]
    count = net.randint(0, len(trailing))
    settings = {"axis": axis, "num_axes": net.choice([count, -1]), "bias_term": net.flag() if kind == "Scale" else None}
    bottoms = [x, net.learned(trailing[:count])] if count and net.flag() else [x]
    return net.add(kind, bottoms, **{f"{kind.lower()}_param": settings})


@recipe("Eltwise")
def _(net, kind, x):
    operation = net.choice(["SUM", "PROD", "MAX"])
    bottoms = [net.jittered(x), *(net.learned(net.shape(x)) for _ in range(net.randint(1, 2)))]
    coeff = net.maybe([net.choice([1, -1, 0.3]) for _ in bottoms]) if operation == "SUM" else None
    return net.add(
        kind, bottoms, eltwise_param={"operation": operation, "coeff": coeff, "stable_prod_grad": net.flag()}
    )


@recipe("Concat")
def _(net, kind, x):
    shape, axis = list(net.shape(x)), net.axis(x)
    shape[axis] = net.randint(1, 5)
    return net.add(kind, [x, net.learned(shape), x], concat_param={"axis" if axis < 0 else "concat_dim": axis})


@recipe("Slice")
def _(net, kind, x):
    axis, parts = net.axis(x), net.randint(2, 3)
    net.fits((size := net.shape(x)[axis]) >= parts)
    points = net.maybe(sorted(net.sample(range(1, size), parts - 1)))
    return net.add(kind, [x], parts, slice_param={"axis" if axis < 0 else "slice_dim": axis, "slice_point": points})


@recipe("Crop")
def _(net, kind, x):
    shape, axis = net.shape(x), net.axis(x)
    like = [net.randint(1, size) for size in shape]
    offsets = [net.randint(0, size - kept) for size, kept in zip(shape, like, strict=True)][axis:]
    return net.add(kind, [x, net.input(like)], crop_param={"axis": axis, "offset": net.maybe(min(offsets), offsets)})


@recipe("Reshape")
def _(net, kind, x):
    dims = net.sample([-1, 0, 0, 1, 2, 3], net.randint(1, 3))
    settings = {"shape": {"dim": dims}, "axis": net.randint(-3, 2), "num_axes": net.maybe(0, 1, 2)}
    return net.add(kind, [x], reshape_param=settings)


@recipe("Split", "Silence")
def _(net, kind, x):
    return net.add(kind, [x], 2 if kind == "Split" else 0)


@recipe("Parameter", "DummyData")
def _(net, kind, x):
    shape = {"shape": {"dim": list(net.shape(x))}}
    given = (
        {"parameter_param": shape}
        if kind == "Parameter"
        else {"dummy_data_param": shape | {"data_filler": {"value": net.real()}}}
    )
    return net.add("Eltwise", [x, *net.add(kind, [], **given)])


@recipe("Filter")
def _(net, kind, x):
    (y,) = net.add(kind, [x, net.input(net.shape(x)[:1], classes=3)], propagate_down=[True, False])
    net.add("Reduction", [y], loss_weight=0.1, reduction_param={"operation": "SUMSQ"})
    return []


@recipe("BatchReindex")
def _(net, kind, x):
    return net.add(kind, [x, net.input([net.randint(1, 5)], classes=net.shape(x)[0])])


@recipe("Embed")
def _(net, kind, x):
    settings = {"input_dim": net.randint(1, 9), "num_output": net.randint(1, 20), "bias_term": net.flag()}
    return net.add(kind, [net.input(net.shape(x)[:3], classes=settings["input_dim"])], embed_param=settings)


@recipe("RNN", "LSTM")
def _(net, kind, x):
    steps, streams, *_ = shape = net.shape(x)
    net.fits(len(shape) > 2 and steps < 6)
    size, states = net.randint(1, 9), net.choice([0, 1 + (kind == "LSTM")])
    bottoms = [x, net.input([steps, streams], classes=2), *[net.learned([streams, 3]) for _ in range(net.flag())]]
    bottoms += [net.input([1, streams, size]) for _ in range(states)]
    return net.add(kind, bottoms, 1 + states, recurrent_param={"num_output": size, "expose_hidden": states > 0})[:1]


@recipe("LSTMUnit")
def _(net, kind, x):
    (state,) = net.add("Reshape", [x], reshape_param={"shape": {"dim": [1, net.shape(x)[0], -1]}})
    _, streams, size = net.shape(state)
    return net.add(kind, [state, net.learned([1, streams, 4 * size]), net.input([1, streams], classes=2)], 2)


def loss(net, kind, bottoms, **settings):
    net.add(kind, bottoms, loss_weight=net.real(0.1, 2), **settings)
    return []


def labels(net, x, axis):
    shape = list(net.shape(x))
    classes = shape.pop(axis)
    net.fits(classes > 1)
    return net.input(shape, classes)


def averaging(net):
    return {"normalization": net.maybe(0, 1, 2, 3), "ignore_label": net.maybe(0, 1)}


@recipe("SoftmaxWithLoss")
def _(net, kind, x):
    axis, settings = net.axis(x, 1), averaging(net) | {"normalize": net.maybe(True, False)}
    return loss(net, kind, [x, labels(net, x, axis)], softmax_param={"axis": axis}, loss_param=settings)


@recipe("InfogainLoss")
def _(net, kind, x):
    axis = net.axis(x, 1)
    net.fits((classes := net.shape(x)[axis]) < 100)
    bottoms = [x, labels(net, x, axis), net.input([classes, classes], classes=3)]
    return loss(net, kind, bottoms, infogain_loss_param={"axis": axis}, loss_param=averaging(net))


@recipe("SigmoidCrossEntropyLoss")
def _(net, kind, x):
    return loss(net, kind, [x, net.input(net.shape(x), classes=2)], loss_param=averaging(net))


@recipe("EuclideanLoss")
def _(net, kind, x):
    return loss(net, kind, [x, net.learned(net.shape(x))])


@recipe("HingeLoss", "MultinomialLogisticLoss")
def _(net, kind, x):
    (rows,) = net.add("Flatten", [x])
    if kind == "HingeLoss":
        return loss(net, kind, [net.jittered(rows), labels(net, rows, 1)], hinge_loss_param={"norm": net.randint(1, 2)})
    return loss(net, kind, [net.positive(rows), labels(net, rows, 1)])


@recipe("ContrastiveLoss")
def _(net, kind, x):
    (a,) = net.add("InnerProduct", [x], inner_product_param={"num_output": net.randint(1, 4)})
    bottoms = [a, net.learned(net.shape(a)), net.input(net.shape(a)[:1], classes=2)]
    return loss(net, kind, bottoms, contrastive_loss_param={"margin": net.real(1, 9), "legacy_version": net.flag()})


@recipe("Accuracy")
def _(net, kind, x):
    axis = net.axis(x)
    settings = {"axis": axis, "top_k": net.randint(1, 2), "ignore_label": net.maybe(0)}
    net.add(kind, [net.jittered(x), labels(net, x, axis)], net.randint(1, 2), accuracy_param=settings)
    return []
