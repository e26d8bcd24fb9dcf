"""Cross-layer equalisation: other weights for the same function, under which a blob's channels have like ranges.

A blob has one step for all of its channels, so a faint channel gets few of them. But a ReLU commutes with a positive
factor: the layer before it can amplify a channel, if the convolution behind it attenuates that channel as much.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from caffelite.engine import Array
from caffelite.errors import DataError
from caffelite.layers.vision.convolution import Convolution, Deconvolution
from caffelite.net import Net
from caffelite.net.calibration import Batch, fill
from caffelite.net.site import Site

_HOMOGENEOUS = "ReLU", "PReLU", "Dropout", "Pooling"
"""The layers for which f(a x) = a f(x) in each channel, for any positive a."""
_MOST_GAIN = 16
"""A channel that is nearly dead on the calibration data may come alive on other data."""


class _Pair(NamedTuple):
    """A layer with weights for each output channel, and the one convolution that its result reaches."""

    writer: Site
    reader: Site


def equalize(net: Net, batches: Iterable[Batch]) -> list[str]:
    """Rescale an f32 net's weights in place. Returns the blobs that change. The outputs stay, up to rounding."""
    pairs = list(_pairs(net))
    blobs = [pair.reader.bottoms[0] for pair in pairs]
    peaks = [np.zeros(version.blob.shape[1], np.float32) for version in blobs]
    for batch in batches:
        fill(net, batch)
        net.forward([version.name for version in blobs])
        for peak, version in zip(peaks, blobs, strict=True):
            values = np.abs(version.blob.peek())
            np.maximum(peak, values.max((0, *range(2, values.ndim)), initial=0), out=peak)
    for peak, version in zip(peaks, blobs, strict=True):
        if not np.isfinite(peak).all():
            raise DataError(f"blob '{version.name}' is not finite on the calibration data, so no scale can hold it")
    for pair, peak in zip(pairs, peaks, strict=True):
        if peak.any():
            _amplify(pair, peak.max() / np.maximum(peak, peak.max() / _MOST_GAIN))
    return [version.name for version in blobs]


def _amplify(pair: _Pair, gains: Array) -> None:
    """The reader's weights have a step for each output, so a dense one pays for the gains. It gets their roots."""
    weights = pair.reader.layer.blobs[0].data
    outputs, channels, *taps = weights.shape
    if channels > 1:
        gains = np.sqrt(gains)
    for blob in pair.writer.layer.blobs:
        blob.data[...] *= gains.reshape(-1, *[1] * (len(blob.shape) - 1))
    by_group = gains.reshape(-1, channels)
    weights /= by_group.repeat(outputs // len(by_group), axis=0).reshape(outputs, channels, *[1] * len(taps))


def _pairs(net: Net) -> Iterator[_Pair]:
    """Splits are layers here, so a value that has a second reader, or is a loss, ends the search."""
    sites = net.wiring.sites
    writers = {top: site for site in sites for top in site.tops}
    users = Counter(blob.data_storage for site in sites for blob in site.layer.blobs)

    def is_plain(site: Site) -> bool:
        shares_weights = any(users[blob.data_storage] > 1 for blob in site.layer.blobs)
        return len(site.bottoms) == len(site.tops) == 1 and not shares_weights and not any(site.loss_weights)

    for reader in sites:
        if _is_convolution(reader) and is_plain(reader) and reader.bottoms[0].kept is None:
            writer = writers[reader.bottoms[0]]
            while writer.layer.type in _HOMOGENEOUS and is_plain(writer):
                writer = writers[writer.bottoms[0]]
            if is_plain(writer) and (_is_convolution(writer) or _scales_channels(writer)):
                yield _Pair(writer, reader)


def _is_convolution(site: Site) -> bool:
    layer = site.layer
    return isinstance(layer, Convolution) and not isinstance(layer, Deconvolution) and layer.param.axis == 1


def _scales_channels(site: Site) -> bool:
    param = site.layer.layer_param.scale_param
    return site.layer.type == "Scale" and (param.axis, param.num_axes) == (1, 1)
