"""Dropout."""

from caffelite.engine import Tensor, where
from caffelite.errors import DefinitionError
from caffelite.layers.base import TRAIN
from caffelite.layers.random_layer import RandomLayer
from caffelite.proto.caffe_pb2 import DropoutParameter


class Dropout(RandomLayer, type="Dropout", bottoms=1, tops=1):
    """In training, zeroes a random `dropout_ratio` of the elements and scales the rest to keep the mean."""

    param: DropoutParameter

    @property
    def is_random(self) -> bool:
        return self.phase == TRAIN or self.param.sample_weights_test

    @property
    def only_picks(self) -> bool:
        return self.param.scale_train and not self.is_random

    def value(self, x: Tensor) -> Tensor:
        ratio, scale_train = self.param.dropout_ratio, self.param.scale_train
        if not self.is_random:
            return x if scale_train else x * (1 - ratio)
        if not 0 <= ratio < 1:
            raise DefinitionError(f"dropout_ratio must be at least 0 and less than 1, not {ratio:g}")
        return where(self.uniform(x) >= ratio, x * (1 / (1 - ratio)) if scale_train else x, 0)
