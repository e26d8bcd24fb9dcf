"""Seeded random nets that take images of any size, and random sequences of shapes for them."""

import random

import numpy as np

import caffelite
from tests.differential.random_nets import fields

FILLER = {"type": "'gaussian'", "std": 0.3}


class Regions(caffelite.Layer, type="RegionsBySize", bottoms=1, tops=1):
    """As a proposal layer, it gives a number of regions that is known only in the forward pass, and may be 0."""

    def reshape(self, bottom, top):
        top[0].reshape(1, 5)

    def forward(self, bottom, top):
        batch, _, height, width = bottom[0].shape
        draw = np.random.default_rng(bottom[0].shape)
        count = draw.choice([0, 1, 2, 5, 9, 30])
        corners = np.sort(draw.integers((width, height), size=(count, 2, 2)), axis=1).reshape(count, 4)
        top[0].reshape(count, 5)
        top[0].data[...] = np.column_stack([draw.integers(batch, size=count), corners])


class ResizableNet(random.Random):
    """A chain of blocks after the input "x". Neighbouring seeds take all of the blocks and ends in turn."""

    def __init__(self, seed):
        super().__init__(seed)
        self.channels = {"x": self.choice([1, 3, 8, 16, 24, 33])}
        self.text = f'force_backward: true input: "x" input_shape {{ dim: [2, {self.channels["x"]}, 150, 150] }}\n'
        blocks = [BLOCKS[(2 * seed + n) % len(BLOCKS)] for n in range(2)] + self.sample(BLOCKS, self.randint(0, 1))
        x = self.choice([lambda x: x, self.convolution])("x")
        for block in self.sample(blocks, len(blocks)):
            x = block(self, x)
        self.features = x
        ENDS[(seed + seed // len(ENDS)) % len(ENDS)](self, x)

    def shapes(self, count):
        """Batches and sides of 1 are common, and so are sides that a window barely fits."""
        for _ in range(count):
            sides = (self.choice([self.randint(1, 6), self.randint(5, 24), self.randint(5, 50)]) for _ in "hw")
            yield self.choice([1, 1, 2, 3, 7]), self.channels["x"], *sides

    def add(self, kind, *bottoms, channels=None, tops=1, **settings):
        name = f"{kind}{self.text.count('layer {')}"
        names = [f"{name}.{n}" for n in range(tops)]
        wiring = {"name": repr(name), "type": repr(kind), "bottom": list(bottoms), "top": names}
        self.text += fields({"layer": wiring | settings}) + "\n"
        self.channels |= dict.fromkeys(names, channels or self.channels[bottoms[0]])
        return names[0] if tops == 1 else names

    def convolution(self, x, kind="Convolution", **settings):
        settings = {"num_output": self.choice([2, 5, 16, 32, 40]), "kernel_size": 1} | settings
        settings |= {"weight_filler": FILLER, "bias_filler": FILLER}
        return self.add(kind, x, channels=settings["num_output"], convolution_param=settings)

    def window(self):
        size = self.choice([1, 2, 3, 3, 3, 4, 5])
        return {"kernel_size": size, "stride": self.choice([1, 1, 2, 3]), "pad": self.randrange(size)}

    def inner_product(self, x, outputs, **settings):
        settings |= {"num_output": outputs, "weight_filler": FILLER}
        return self.add("InnerProduct", x, channels=outputs, inner_product_param=settings)

    def reshape(self, x, *dims):
        return self.add("Reshape", x, reshape_param={"shape": {"dim": list(dims)}})

    def permute(self, x, *order):
        return self.add("Permute", x, permute_param={"order": list(order)})

    def global_pooling(self, x, pool="AVE"):
        return self.add("Pooling", x, pooling_param={"global_pooling": True, "pool": pool})

    def same_size(self, x, **settings):
        size = self.choice([1, 3, 3, 5])
        return self.convolution(x, kernel_size=size, pad=size // 2, **settings)


BLOCKS, ENDS = [], []


@BLOCKS.append
def _(net, x):
    return net.convolution(net.add("ReLU", x), **net.window(), dilation=net.choice([1, 1, 1, 2]))


@BLOCKS.append
def _(net, x):
    return net.convolution(x, **net.window(), num_output=net.channels[x], group=net.channels[x])


@BLOCKS.append
def _(net, x):
    window = net.choice([net.window(), {"kernel_size": 8, "stride": 4, "pad": 2}])
    return net.convolution(x, "Deconvolution", **window, num_output=net.choice([2, 9]))


@BLOCKS.append
def _(net, x):
    window = net.window()
    window["stride"] = min(window["stride"], window["kernel_size"])
    settings = {"pool": net.choice(["MAX", "AVE"]), "round_mode": net.choice(["CEIL", "FLOOR"])}
    return net.add("Pooling", x, pooling_param=window | settings)


@BLOCKS.append
def _(net, x):
    return net.add("Pooling", x, tops=2, pooling_param={"kernel_size": net.choice([2, 3]), "stride": 2})[0]


@BLOCKS.append
def _(net, x):
    return net.add("Eltwise", x, net.same_size(net.add("ReLU", net.same_size(x)), num_output=net.channels[x]))


@BLOCKS.append
def _(net, x):
    parts = net.same_size(x), net.add("Pooling", x, pooling_param={"kernel_size": 3, "pad": 1, "pool": "AVE"})
    return net.add("Concat", *parts, channels=sum(map(net.channels.get, parts)))


@BLOCKS.append
def _(net, x):
    y = net.add("BatchNorm", net.choice([lambda x: x, net.same_size])(x))
    return net.add("Scale", y, scale_param={"bias_term": True, "filler": FILLER})


@BLOCKS.append
def _(net, x):
    """Down and up again, as in an FCN. The crop takes something off only at some sizes."""
    y = net.convolution(net.convolution(x, kernel_size=3, stride=2, pad=1), "Deconvolution", kernel_size=2, stride=2)
    return net.add("Scale", net.add("Crop", y, x), scale_param={"bias_term": True, "filler": FILLER})


@BLOCKS.append
def _(net, x):
    """Squeeze and excitation."""
    pooled = net.global_pooling(x, net.choice(["MAX", "AVE"]))
    return net.add("Scale", x, net.add("Flatten", net.add("Sigmoid", pooled)), scale_param={"axis": 0})


@BLOCKS.append
def _(net, x):
    return net.add("LRN", x, lrn_param={"local_size": 3, "norm_region": net.randint(0, 1)})


@BLOCKS.append
def _(net, x):
    return net.add("MVN", x, mvn_param={"across_channels": net.random() < 0.5})


@BLOCKS.append
def _(net, x):
    return net.add("Softmax", x, softmax_param={"axis": net.randint(0, 3)})


@BLOCKS.append
def _(net, x):
    return net.permute(net.add("PReLU", x), 0, 1, 3, 2)


@BLOCKS.append
def _(net, x):
    axis = net.choice([0, 2, 3])
    doubled = net.add("Concat", x, net.add("TanH", x), concat_param={"axis": axis})
    return net.add("Eltwise", *net.add("Slice", doubled, tops=2, slice_param={"axis": axis}))


@BLOCKS.append
def _(net, x):
    return net.add("Normalize", x, norm_param={"across_spatial": net.random() < 0.5})


@BLOCKS.append
def _(net, x):
    return net.add("Upsample", x, upsample_param={"scale": 2})


@BLOCKS.append
def _(net, x):
    """Wide enough for Winograd's algorithm, and for skipping the zeros that a ReLU leaves."""
    wide = net.add("ReLU", net.convolution(x, num_output=net.choice([48, 64, 130])))
    height, width = net.choice([(3, 3), (3, 3), (5, 5), (1, 7), (7, 1), (1, 3), (7, 7), (1, 1)])
    window = {"kernel_size": [height, width], "pad": [height // 2, width // 2], "stride": net.choice([1, 1, 2])}
    return net.convolution(wide, **window, num_output=net.choice([32, 64, 72]), group=net.choice([1, 1, 2]))


@BLOCKS.append
def _(net, x):
    """SegNet's pooling and unpooling."""
    x = net.add("Upsample", x, upsample_param={"scale": 2})
    y, mask = net.add("Pooling", net.same_size(x), tops=2, pooling_param={"kernel_size": 2, "stride": 2})
    return net.add("Upsample", net.add("TanH", y), mask, upsample_param={"scale": 2})


@BLOCKS.append
def _(net, x):
    sizes = net.choice([{"zoom_factor": 2}, {"shrink_factor": 2}, {"height": 5, "width": 12}])
    return net.add("Interp", x, interp_param=sizes)


@BLOCKS.append
def _(net, x):
    y = net.add("Pooling", net.add("Sigmoid", x), pooling_param={"kernel_size": 2, "stride": 2, "pool": "STOCHASTIC"})
    return net.add("Dropout", y)


@BLOCKS.append
def _(net, x):
    shuffle = {"stride": 2, "order": "PIXEL_SHUFFLE"}
    y = net.add("Reorg", net.same_size(x, num_output=16), channels=4, reorg_param=shuffle)
    return net.add("Reorg", y, channels=16, reorg_param={"stride": 2})


@ENDS.append
def _(net, x):
    """The labels come from a layer in NumPy, which cuts the pass in two."""
    scores = net.same_size(x, num_output=net.choice([2, 21]))
    labels = net.add("ArgMax", net.add("Sigmoid", net.add("AbsVal", scores)), argmax_param={"axis": 1})
    net.add("SoftmaxWithLoss", scores, labels, propagate_down=[True, False])
    net.add("Accuracy", scores, labels)


@ENDS.append
def _(net, x):
    net.add("EuclideanLoss", x, net.add("TanH", x))


@ENDS.append
def _(net, x):
    net.inner_product(net.global_pooling(x), 30)


@ENDS.append
def _(net, x):
    """Weights that do not fit into a cache."""
    net.inner_product(net.add("ReLU", net.inner_product(net.global_pooling(x), 1500)), 1500)


@ENDS.append
def _(net, x):
    """The head of an SSD."""
    rows = net.add("Flatten", net.permute(net.same_size(x, num_output=6), 0, 2, 3, 1))
    scores = net.reshape(net.add("Concat", rows, rows), 0, -1, 3)
    priors = net.add("PriorBox", x, "x", prior_box_param={"min_size": 3, "aspect_ratio": 2, "clip": True})
    net.add("Concat", priors, priors, concat_param={"axis": 2})
    net.add("Softmax", scores, softmax_param={"axis": 2})


@ENDS.append
def _(net, x):
    net.add("Reduction", x, reduction_param={"axis": net.randint(0, 3), "operation": net.randint(1, 4)})


@ENDS.append
def _(net, x):
    """The head of a YOLO."""
    cells = net.permute(net.same_size(x, num_output=14), 0, 2, 3, 1)
    net.add("Region", cells, "x", region_param={"classes": 2, "anchor": [1, 2, 3, 4]})


@ENDS.append
def _(net, x):
    """The head of a Faster R-CNN."""
    pooled = net.add("ROIPooling", x, net.add("RegionsBySize", x), roi_pooling_param={"pooled_h": 2, "pooled_w": 3})
    net.add("Softmax", net.inner_product(net.add("ReLU", net.inner_product(pooled, 50)), 4))


@ENDS.append
def _(net, x):
    """Some of the items, or none."""
    selector = net.add("Threshold", net.inner_product(net.global_pooling(x), 1))
    net.same_size(net.add("Filter", x, selector, propagate_down=[True, False]))


@ENDS.append
def _(net, x):
    """Three time steps, with a stream for each pixel."""
    steps = net.reshape(net.permute(net.convolution(x, num_output=3, stride=3), 1, 0), 3, -1)
    bits = net.add("Threshold", steps)
    words = net.add(
        "Embed", bits, embed_param={"input_dim": 2, "num_output": 5, "weight_filler": FILLER}, propagate_down=False
    )
    settings = {"num_output": net.choice([4, 20]), "weight_filler": FILLER}
    inputs = net.add("Scale", words, steps, scale_param={"axis": 0})
    net.add(net.choice(["LSTM", "RNN"]), inputs, bits, recurrent_param=settings, propagate_down=[True, False])


@ENDS.append
def _(net, x):
    """Convolution and pooling along one axis, or along three."""
    channels = {"axis": 1, "num_axes": 1, "shape": {"dim": [3, 4]}}
    volume = net.add("Reshape", net.convolution(x, num_output=12), reshape_param=channels)
    for y in net.reshape(x, 0, 0, -1), volume:
        y = net.convolution(y, kernel_size=3, pad=1, stride=net.randint(1, 2))
        net.add("Pooling", y, pooling_param={"kernel_size": 2, "stride": 2, "pool": net.choice(["MAX", "AVE"])})


@ENDS.append
def _(net, x):
    net.inner_product(net.add("SPP", x, spp_param={"pyramid_height": 2, "pool": net.choice(["MAX", "AVE"])}), 7)
