"""The base of layers that read their batches ahead, on a thread."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from caffelite import rng
from caffelite.data import Prefetcher, transformer
from caffelite.data.order import numbered_batches
from caffelite.device import Share
from caffelite.engine import Array, Blob, Shape
from caffelite.errors import DataError, DefinitionError, FormatError, warn
from caffelite.layers.base import Layer


class Keys(NamedTuple):
    """All that is random in a stream of batches."""

    order: int  # which records come when: skipping and shuffling
    transform: int  # crops and mirroring

    def skipped(self, rand_skip: int) -> int:
        """How many examples the stream leaves out at its start."""
        return int(rng.generator(self.order).integers(rand_skip or 1))

    def listed(self, length: int, param: Any, share: Share, first: int) -> Iterator[Sequence[int]]:
        """Which entries of a list are this share's in each batch from number `first` on.

        `param` has a `batch_size`, a `rand_skip` and a `shuffle`.
        """
        size = param.batch_size * share.solvers
        position = self.skipped(param.rand_skip) + first * size
        return map(share.of, numbered_batches(length, size, position, self.order if param.shuffle else None))


class Feed(ABC):
    """Where a layer's batches come from. It runs on the prefetch thread, so it must not refer to the layer."""

    prefetch = 4  # how many batches to keep ready
    bunch = 1  # how many it makes at a time

    @abstractmethod
    def shapes(self) -> Sequence[Shape]:
        """The shapes that the tops have until the first batch."""

    @abstractmethod
    def batches(self, keys: Keys, share: Share, first: int) -> Iterator[Sequence[Array]]:
        """New C-contiguous arrays for the tops, from batch number `first` on, decided by the arguments alone.

        The solvers' batches of one number together hold the next examples of the stream, which are dealt out in turn.
        """

    def example_names(self) -> Iterator[str]:
        """The key or file name of each example of one epoch, in the order that they have if nothing is shuffled."""
        raise DataError("its batches are drawn at random, so it cannot go through its examples once")


class PrefetchingLayer(Layer):
    """Hands a feed's batches to the tops without a copy. Tops that the definition leaves out are dropped."""

    transforms: tuple[str, ...] = transformer.FIELDS
    """The fields of `transform_param` that it applies. It warns of any others."""

    def open_feed(self) -> Feed:
        raise NotImplementedError

    def check_source(self, param: Any, *outdated: str) -> None:
        """Check what all sources have, and warn of those fields that have moved to `transform_param`."""
        block = next(
            field.name for field in self.layer_param.DESCRIPTOR.fields if field.message_type == param.DESCRIPTOR
        )
        if not param.source or not param.batch_size:
            raise DefinitionError(f"{block} needs a source and a batch_size of at least 1")
        if given := ", ".join(filter(param.HasField, outdated)):
            warn(f"Layer '{self.name}' ignores {given} in {block}, as Caffe does: use transform_param")

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self._feed = self.open_feed()
        given = (field.name for field, value in self.layer_param.transform_param.ListFields() if value != 0)
        if ignored := ", ".join(name for name in given if name not in self.transforms):
            warn(f"Layer '{self.name}' ignores {ignored} in transform_param, which {self.type} does not apply")
        for blob, shape in zip(top, self._feed.shapes(), strict=False):
            blob.reshape(*shape)
        self._shared = self.stream_keys or rng.StreamKeys(rng.new_key())
        self._start(0)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if self._keys != self._current_keys():  # another layer of the net has been restored
            self._start(self._batches.position)
        for blob, array in zip(top, next(self._batches), strict=False):
            blob.adopt(array)

    def example_names(self) -> Iterator[str]:
        """As `Feed.example_names`."""
        return self._feed.example_names()

    def save_state(self) -> list[int]:
        return [*self._current_keys(), self._batches.position]

    def load_state(self, state: Sequence[int]) -> None:
        if len(state) != 3 or min(state) < 0:
            raise FormatError(f"The saved state {list(state)} is not that of a data layer")
        self._shared.order, self._shared.transform, position = state
        self._start(position)

    def skip(self, passes: int) -> None:
        self._batches.seek(passes)

    def _current_keys(self) -> Keys:
        if self._shared.transform is None:
            self._shared.transform = rng.new_key()
        return Keys(self._shared.order, self._shared.transform)

    def _start(self, position: int) -> None:
        self._keys = self._current_keys()
        produce = partial(self._feed.batches, self._keys, self.share)
        self._batches = Prefetcher(produce, self._feed.prefetch, self._feed.bunch)
        self._batches.seek(position)
