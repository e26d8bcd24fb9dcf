"""Saving blobs for MATLAB, from which DeepLab's CRF reads its scores."""

from collections.abc import Sequence

from caffelite.engine import Blob
from caffelite.errors import DataError, DefinitionError
from caffelite.extras import require
from caffelite.files import replacing
from caffelite.layers.base import Layer
from caffelite.proto.caffe_pb2 import MatWriteParameter
from caffelite.proto.text import read_text


class MatWrite(Layer, type="MatWrite", bottoms=(1, None), tops=0):
    """At every `period`-th pass, saves bottom i as PREFIX + NAME + `_blob_i.mat`. It needs the `matlab` extra.

    NAME is the first word of that pass's line in `source`, or else `iter_N`. The variable `data` has the axes reversed.
    """

    param: MatWriteParameter

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.check_counts(bottom, top)
        if self.param.period < 1 or self.param.strip < 0:
            raise DefinitionError("period must be at least 1, and strip must not be negative")
        self._passes = 0
        self._names: list[str] | None = None

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if self._passes % self.param.period == 0:
            for number, blob in enumerate(bottom):
                with replacing(f"{self.param.prefix}{self._name()}_blob_{number}.mat") as draft:
                    require("scipy.io", "matlab").savemat(draft, {"data": blob.peek().T}, appendmat=False)
        self._passes += 1

    def skip(self, passes: int) -> None:
        self._passes = passes

    def _name(self) -> str:
        source = self.param.source
        if not source:
            return f"iter_{self._passes}"
        if self._names is None:
            self._names = [line.split()[0] for line in read_text(source).splitlines() if line.strip()]
        if self._passes >= len(self._names):
            raise DataError(f"{source} has {len(self._names)} name(s), but this is pass {self._passes + 1}")
        name = self._names[self._passes]
        if len(name) <= self.param.strip:
            raise DataError(f"strip: {self.param.strip} leaves nothing of '{name}' in {source}")
        return name[: len(name) - self.param.strip]
