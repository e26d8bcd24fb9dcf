"""What a net's data layers know of its examples: their names, their classes' names, and how they looked."""

from collections.abc import Iterator, Mapping

import numpy as np
from PIL import Image

from caffelite.data import DataTransformer
from caffelite.data.label_map import names_for, read_names
from caffelite.engine import Array
from caffelite.errors import DataError, DefinitionError, blaming
from caffelite.files import StrPath
from caffelite.layers.data.prefetching import PrefetchingLayer
from caffelite.net import Net
from caffelite.tools.sheets import thumbnail


class Source:
    """The first data layer gives the examples. Any others, such as one of masks, must be as long."""

    def __init__(self, net: Net) -> None:
        self._layers: list[PrefetchingLayer] = []
        lengths = {}
        for site in net.wiring.sites:
            if isinstance(layer := site.layer, PrefetchingLayer):
                with blaming(site.place):
                    lengths[layer.name] = sum(1 for _ in layer.example_names()), site.top[0].shape[0]
                layer.load_state([0, 0, 0])  # whatever is still random is the same in every run
                self._layers.append(layer)
        if not lengths:
            raise DefinitionError(f"{net.wiring.definition.origin} has no data layer that can list its examples")
        if len(set(lengths.values())) > 1:
            told = (f"'{name}' has {count} examples in batches of {size}" for name, (count, size) in lengths.items())
            raise DataError(f"the data layers do not keep in step: {', but '.join(told)}")
        param = self._layers[0].layer_param
        self.examples, self.batch_size = lengths[param.name]
        self.blob = param.top[0]
        self._transformer = DataTransformer(param.transform_param, net.phase)

    def example_names(self) -> Iterator[str]:
        return self._layers[0].example_names()

    def class_names(self) -> Mapping[int, str]:
        return names_for(layer.layer_param for layer in self._layers)

    def picture(self, batch: Array, item: int, side: int) -> Image.Image:
        """An example with its scale and mean undone. Values that are then no bytes are stretched to become such."""
        values = np.array(batch[item], np.float32, ndmin=3)
        values = values.reshape(-1, *values.shape[-2:])
        mean, scale = self._transformer.mean, self._transformer.param.scale
        if mean.shape[1:] != (1, 1):
            top, left = np.subtract(mean.shape[1:], values.shape[1:]) // 2
            mean = mean[:, top : top + values.shape[1], left : left + values.shape[2]]
        with np.errstate(all="ignore"):
            values = values / (scale or 1) + mean
        are_bytes = values.min() > -1 and 2 < values.max() < 256
        return thumbnail(np.rint(values.clip(0, 255)).astype(np.uint8) if are_bytes else values, side)


def read_class_names(path: StrPath) -> Mapping[int, str]:
    return {label: name for label, name in enumerate(read_names(path)) if name}
