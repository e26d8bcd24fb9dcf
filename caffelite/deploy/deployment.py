"""A finished deploy net, and its files."""

import copy
from dataclasses import dataclass
from pathlib import Path

from caffelite.data.label_map import labels_path
from caffelite.engine import Array, Shape
from caffelite.errors import warn
from caffelite.files import StrPath, as_path, together, write_bytes
from caffelite.formats.writing import write_net
from caffelite.proto import write_binary
from caffelite.proto.caffe_pb2 import BlobProto, NetParameter


@dataclass
class Deployment:
    net: NetParameter
    """Its layers hold their weights, if there were any, so `Net(deployment.net)` runs it."""
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    means: dict[str, Array]
    """The mean images, by the names of their Input layers."""
    notes: list[str]
    """What was left out or folded."""
    error: float | None
    """The largest difference from the original, as a share of its blob's largest value. None if it was not checked."""
    labels: list[str]
    """The names of the classes, if they are known."""

    @property
    def has_weights(self) -> bool:
        return any(layer.blobs for layer in self.net.layer)

    def mean_paths(self, prototxt: StrPath) -> dict[str, Path]:
        """Where `save` puts the mean images."""
        path = as_path(prototxt)
        names = [f"{path.stem}_mean{number or ''}.binaryproto" for number in range(len(self.means))]
        return dict(zip(self.means, map(path.with_name, names), strict=True))

    def save(self, prototxt: StrPath, caffemodel: StrPath | None = None) -> None:
        """Write the definition, the weights, and beside the definition any mean and labels: all of them, or none."""
        means = self.mean_paths(prototxt)
        net = copy.deepcopy(self.net) if means else self.net
        for layer in net.layer:
            if layer.type == "Input" and layer.name in means:
                layer.transform_param.mean_file = means[layer.name].name
        with together():
            for name, path in means.items():
                write_binary(path, _mean_proto(self.means[name]))
            if self.labels:
                write_bytes(labels_path(prototxt), "".join(f"{name}\n" for name in self.labels).encode())
            write_net(net, prototxt, caffemodel)
        if not self.labels and (earlier := labels_path(prototxt)).exists():
            warn(f"{earlier} was there before, and `predict` will name the classes by it. Delete it if it is stale.")


def _mean_proto(mean: Array) -> BlobProto:
    """With the four old axes, as `compute_image_mean` writes it and tool chains read it."""
    channels, height, width = mean.shape
    return BlobProto(num=1, channels=channels, height=height, width=width, data=mean.ravel().tolist())
