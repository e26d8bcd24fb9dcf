"""Data that fillers make up."""

from collections.abc import Sequence
from typing import TypeVar

from caffelite import rng
from caffelite.engine import Blob
from caffelite.errors import DefinitionError, FormatError
from caffelite.layers import fillers
from caffelite.layers.base import Layer
from caffelite.proto.caffe_pb2 import DummyDataParameter, FillerParameter

T = TypeVar("T")


class DummyData(Layer, type="DummyData", bottoms=0, tops=(1, None)):
    """Random tops are drawn anew in each pass. Constant ones are filled once, so what is written to them stays."""

    param: DummyDataParameter

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        self._key, self._draws = rng.new_key(), 0
        self._fillers = _for_each(self.param.data_filler or [FillerParameter()], len(top), "data_filler")
        for blob, shape, filler in zip(top, self._shapes(len(top)), self._fillers, strict=True):
            blob.reshape(shape)
            fillers.check(blob.shape, filler)
            if filler.type == "constant":
                blob.assign(filler.value)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._draws += 1
        key = self._key + self.share.draw(self._draws) * len(top)
        for number, (blob, filler) in enumerate(zip(top, self._fillers, strict=True)):
            if filler.type != "constant":
                blob.adopt(fillers.fill(blob.shape, filler, key + number))

    def save_state(self) -> list[int]:
        return [self._key, self._draws]

    def load_state(self, state: Sequence[int]) -> None:
        if len(state) != 2 or min(state) < 0:
            raise FormatError(f"the saved state {list(state)} is not that of a DummyData layer")
        self._key, self._draws = state

    def skip(self, passes: int) -> None:
        self._draws = passes

    def _shapes(self, tops: int) -> list[tuple[int, ...]]:
        legacy = {name: getattr(self.param, name) for name in ("num", "channels", "height", "width")}
        if not any(legacy.values()):
            return [tuple(shape.dim) for shape in _for_each(self.param.shape, tops, "shape")]
        if self.param.shape:
            raise DefinitionError("give either shape, or num, channels, height and width, but not both")
        return list(zip(*(_for_each(sizes, tops, name) for name, sizes in legacy.items()), strict=True))


def _for_each(values: Sequence[T], tops: int, field: str) -> list[T]:
    if len(values) not in (1, tops):
        raise DefinitionError(f"give {field} once, or once for each of the {tops} top(s), not {len(values)} times")
    return list(values) * (tops // len(values))
