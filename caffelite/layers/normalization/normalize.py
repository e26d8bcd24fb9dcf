"""Scaling to unit length."""

from collections.abc import Iterator, Sequence
from math import prod

from caffelite.engine import Blob, Shape, Tensor, sqrt, without_gradient
from caffelite.errors import DefinitionError, ShapeError, warn
from caffelite.layers.extensible import Extensible
from caffelite.layers.normalization.unit_length import face_norm
from caffelite.layers.op_layer import Learned
from caffelite.proto import StoredBlob
from caffelite.proto.caffe_pb2 import FillerParameter, NormalizeParameter


class Normalize(Extensible, type="Normalize", bottoms=1, tops=(1, 2)):
    """Two layers have this name.

    The face forks' has no blob: y = x / sqrt(sum(x²) + 1e-6) over each pixel's channels. A second top is the divisor.
    With a `normalize_param`, or a `normalize_type` in `softmax_param`, the tops have at least four axes. With
    `across_spatial` in that block, the sum is over a whole item instead, and the shape stays.

    SSD's is y = scale * x / sqrt(sum(x²) + eps), summed over an item or, without `across_spatial`, a pixel's channels.
    It is meant if there is a `norm_param` or a `param`, or once weights bring a scale.
    """

    param: NormalizeParameter
    also_reads = ("normalize_param", "softmax_param")
    narrows = "by itself"

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        super().setup(bottom, top)
        if (written := self.layer_param.normalize_param.assumed_for) and prod(bottom[0].shape[2:]) > 1:
            warn(
                f"{written} layer '{self.name}' normalises each whole item, as in most forks. A few normalise each "
                "pixel, and nothing in the net tells which is meant: write normalize_param { across_spatial: true }, "
                "or false for pixels."
            )

    def parameters(self, *shapes: Shape) -> Iterator[Learned]:
        definition, self._channels = self.layer_param, shapes[0][1:2]
        if definition.softmax_param.HasField("normalize_type") and not definition.HasField("normalize_param"):
            definition.normalize_param.normalize_type = definition.softmax_param.normalize_type  # its older place
        if (kind := definition.normalize_param.normalize_type) not in ("L1", "L2"):
            raise DefinitionError(f'normalize_type must be "L1" or "L2", not "{kind}"')
        if definition.HasField("norm_param") or definition.param or self.blobs:
            if self._is_of_faces:
                raise DefinitionError("SSD's scale or norm_param cannot go with a normalize_param or a second top")
            filler = self.param.scale_filler if self.param.HasField("scale_filler") else FillerParameter(value=1)
            yield Learned(() if self.param.channel_shared else self._channels, filler)

    def arranged(self, stored: Sequence[StoredBlob]) -> list[StoredBlob]:
        return list(stored) if self.blobs else [StoredBlob(blob.data.squeeze()) for blob in stored]

    def shapes_for(self, offered: Sequence[Shape]) -> list[Shape]:
        if not self.blobs and not self._is_of_faces and list(offered) in ([()], [self._channels]):
            return list(offered)
        return [blob.shape for blob in self.blobs]

    def amend(self, shapes: Sequence[Shape]) -> None:
        self.param.channel_shared = not shapes[0]

    def value(self, x: Tensor, *scale: Tensor) -> list[Tensor]:
        if x.ndim < 2:
            raise ShapeError("the bottom must have a batch axis and channels")
        return [self._as_in_ssd(x, *scale)] if scale else self._as_for_faces(x)

    @property
    def _is_of_faces(self) -> bool:
        """Whether the definition rules SSD's layer out."""
        return self.layer_param.HasField("normalize_param") or self.top_count > 1

    def _as_in_ssd(self, x: Tensor, scale: Tensor) -> Tensor:
        if scale.count not in (1, x.shape[1]):
            raise ShapeError(f"the scales are for {scale.count} channels")
        squares = (x * x).sum(range(1, x.ndim) if self.param.across_spatial else [1])
        return x * (1 / sqrt(squares + self.param.eps)) * scale.aligned(1, x.ndim)

    def _as_for_faces(self, x: Tensor) -> list[Tensor]:
        param = self.layer_param.normalize_param
        if param.across_spatial:
            norm = face_norm(x.reshape(x.shape[0], prod(x.shape[1:])), 1, param.normalize_type).aligned(0, x.ndim)
        else:
            if self.layer_param.HasField("normalize_param"):
                x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
            norm = face_norm(x, 1, param.normalize_type)
        y = x * (1 / norm)
        return [y, norm if param.bp_norm else without_gradient(norm)]
