"""Running a net on many images, which are decoded on all cores and go through it in batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from math import prod

import numpy as np

from caffelite.data.workers import SMALL_IMAGE
from caffelite.engine import Array
from caffelite.errors import CaffeError, blaming
from caffelite.net import Net
from caffelite.net.batches import joined
from caffelite.tools.inputs import InputImage
from caffelite.tools.preprocessing import Prepared, Preprocessing
from caffelite.tools.work import in_parallel

_IMAGES_PER_TASK = 8
_BATCH_FLOATS = 1 << 18  # the size of an input from which a larger batch gains nothing
_LARGEST_BATCH = 64
_FEWEST_BATCHES = 8  # that repay the compilation for another batch size


def prepare(images: Iterable[InputImage], preprocessing: Preprocessing) -> Iterator[Prepared]:
    """The net's inputs, in order. They are made on all cores, a little ahead of their use, once an image is large."""

    def prepared(image: InputImage) -> Prepared:
        pixels = image.read(color=preprocessing.shape[0] != 1)
        with blaming(image.name):
            return preprocessing(pixels)

    remaining = iter(images)
    for result in map(prepared, remaining):
        yield result
        if max(prod(result.image_size), prod(preprocessing.shape[1:])) >= SMALL_IMAGE:
            yield from in_parallel(prepared, remaining, _IMAGES_PER_TASK)


def run_one(net: Net, prepared: Prepared) -> None:
    """Run a batch of this one image, and leave the results in the blobs."""
    _forward(net, prepared.inputs, len(prepared.inputs), [])


def run_all(net: Net, images: Sequence[InputImage], steps: Preprocessing, blobs: Sequence[str]) -> dict[str, Array]:
    """These blobs, with a row for each image, which is the mean over its crops.

    A blob without a row for each item of a batch is kept whole for each batch.
    """
    per_image, size = steps.crops or 1, net.blobs[net.inputs[0]].shape[0] or 1
    crops = (crop for prepared in prepare(images, steps) for crop in prepared.inputs)
    first = list(islice(crops, larger := _batch_for(steps.shape)))
    if size < larger <= len(images) * per_image // _FEWEST_BATCHES and _is_same_in_batch(net, first, size, blobs):
        size = larger
    results = []
    for _, alike in groupby(chain(first, crops), np.shape):
        while batch := list(islice(alike, size)):
            results.append(_forward(net, np.stack(batch), size, blobs))
    outputs = joined(results)
    for name, rows in outputs.items():
        if per_image > 1 and net.blobs[name].shape[:1] == (size,):
            outputs[name] = rows.reshape(len(images), per_image, -1).mean(axis=1)
    return outputs


def _batch_for(shape: Sequence[int]) -> int:
    return min(max(_BATCH_FLOATS // max(prod(shape), 1), 1), _LARGEST_BATCH)


def _is_same_in_batch(net: Net, crops: Sequence[Array], own_size: int, blobs: Sequence[str]) -> bool:
    """Whether the net gives the same for one batch of all these crops as for a batch of its own size.

    It does not if it has that size built into a Reshape, or normalises by the statistics of a batch.
    """
    if len({crop.shape for crop in crops}) > 1:
        return False
    wanted = _forward(net, np.stack(crops[:own_size]), own_size, blobs)
    try:
        results = _forward(net, np.stack(crops), len(crops), blobs)
    except CaffeError:
        return False
    return all(
        results[name].shape == (len(crops), *rows.shape[1:])
        and np.allclose(results[name][:own_size], rows, rtol=0, atol=1e-4 * abs(rows).max(initial=0))
        for name, rows in wanted.items()
    )


def _forward(net: Net, crops: Array, batch_size: int, blobs: Sequence[str]) -> dict[str, Array]:
    """One pass. Zeros fill the batch, and their rows are left out of the results."""
    net.blobs[net.inputs[0]].reshape(batch_size, *crops.shape[1:])
    results = net.forward_all(blobs, **{net.inputs[0]: crops})
    return {name: results[name] for name in blobs}
