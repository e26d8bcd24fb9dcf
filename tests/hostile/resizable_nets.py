"""Seeded random nets that take images of any size, and random sequences of shapes for them."""

import random

from tests.differential.random_nets import fields

FILLER = {"type": "'gaussian'", "std": 0.3}


class ResizableNet(random.Random):
    """A chain of blocks after the input "x". It starts with the block that its seed numbers."""

    def __init__(self, seed):
        super().__init__(seed)
        self.channels = {"x": self.choice([1, 3, 8, 16, 24, 33])}
        self.text = f'force_backward: true input: "x" input_shape {{ dim: [2, {self.channels["x"]}, 150, 150] }}\n'
        x = BLOCKS[seed % len(BLOCKS)](self, self.choice([lambda x: x, self.convolution])("x"))
        for _ in range(self.randint(1, 3)):
            x = self.choice(BLOCKS)(self, x)
        ENDS[seed % len(ENDS)](self, x)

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
    y = net.add("BatchNorm", x, batch_norm_param={"use_global_stats": False})
    return net.add("Scale", y, scale_param={"bias_term": True, "filler": FILLER})


@BLOCKS.append
def _(net, x):
    """Down and up again, as in an FCN. The crop takes something off only at some sizes."""
    y = net.convolution(net.convolution(x, kernel_size=3, stride=2, pad=1), "Deconvolution", kernel_size=2, stride=2)
    return net.add("Scale", net.add("Crop", y, x), scale_param={"bias_term": True, "filler": FILLER})


@BLOCKS.append
def _(net, x):
    """Squeeze and excitation."""
    pooled = net.add("Pooling", x, pooling_param={"global_pooling": True, "pool": net.choice(["MAX", "AVE"])})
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
    return net.add("Permute", net.add("PReLU", x), permute_param={"order": [0, 1, 3, 2]})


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
    pooled = net.add("Pooling", x, pooling_param={"global_pooling": True, "pool": "AVE"})
    net.add("InnerProduct", pooled, inner_product_param={"num_output": 30, "weight_filler": FILLER})


@ENDS.append
def _(net, x):
    """The scores of a detector."""
    rows = net.add("Flatten", net.add("Permute", net.same_size(x, num_output=6), permute_param={"order": [0, 2, 3, 1]}))
    scores = net.add("Reshape", net.add("Concat", rows, rows), reshape_param={"shape": {"dim": [0, -1, 3]}})
    net.add("Softmax", scores, softmax_param={"axis": 2})


@ENDS.append
def _(net, x):
    net.add("Reduction", x, reduction_param={"axis": net.randint(0, 3), "operation": net.randint(1, 4)})
