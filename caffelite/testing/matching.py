"""Which blob of one model stands for which of another, when layers were folded or made to work in place."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelite.net import Net


@dataclass(frozen=True)
class Recording:
    """What a model computed in one pass."""

    arrays: Mapping[str, NDArray[Any]]
    """By name, in the order in which they got their last values."""
    outputs: Sequence[str] = ()
    successors: Mapping[str, str] = field(default_factory=dict)
    """For an array whose only reader reads nothing else, such as a BatchNorm or a ReLU: what that makes of it."""

    @staticmethod
    def of(net: Net) -> "Recording":
        """The net's last pass."""
        sites = [site for site in net.wiring.sites if not site.is_source]
        last_writers = {top.name: n for n, site in enumerate(sites) if site.layer.type != "Split" for top in site.tops}
        arrays = {name: net.blobs[name].peek() for name in sorted(last_writers, key=last_writers.__getitem__)}
        steps = [([bottom.name for bottom in site.bottoms], [top.name for top in site.tops]) for site in sites]
        return Recording(arrays, [name for name in net.outputs if name in arrays], successors_in(steps))

    def chain(self, name: str, taken: Container[str]) -> Iterator[str]:
        """This name, and its successors up to one that is `taken`."""
        yield name
        while (name := self.successors.get(name, "")) in self.arrays and name not in taken:
            yield name


def successors_in(steps: Sequence[tuple[Sequence[str], Sequence[str]]]) -> dict[str, str]:
    """`Recording.successors`, from the names that each layer reads and writes."""
    steps = [(reads, writes) for reads, writes in steps if reads[:1] != writes[:1]]
    readers = Counter(name for reads, _ in steps for name in reads)
    return {reads[0]: writes[0] for reads, writes in steps if len(reads) == len(writes) == readers[reads[0]] == 1}


def match(ours: Recording, theirs: Recording) -> dict[str, str]:
    """For each of our arrays that has a counterpart, the name of that.

    Arrays are matched by name. But `conv1` may be taken before its BatchNorm or ReLU on one side, and after it on the
    other. So the successors that only one side has are candidates too, and the closest pair is taken.
    If each side is left with one output, those two are matched whatever their names.
    """
    pairs: dict[str, str] = {}
    for name in filter(theirs.arrays.__contains__, ours.arrays):
        candidates = [(name, other) for other in theirs.chain(name, ours.arrays)]
        candidates += [(other, name) for other in ours.chain(name, theirs.arrays) if other != name]
        if len(candidates) > 1:
            candidates.sort(key=lambda pair: _distance(ours.arrays[pair[0]], theirs.arrays[pair[1]]))
        pairs.update(candidates[:1])
    our_rest = [name for name in ours.outputs if name not in pairs]
    their_rest = [name for name in theirs.outputs if name not in pairs.values()]
    if len(our_rest) == len(their_rest) == 1 and is_same_shape(ours.arrays[our_rest[0]], theirs.arrays[their_rest[0]]):
        pairs[our_rest[0]] = their_rest[0]
    return {name: pairs[name] for name in ours.arrays if name in pairs}


def is_same_shape(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Axes of size 1 do not count: (1, 1000, 1, 1) is (1, 1000)."""
    return one.squeeze().shape == other.squeeze().shape


def _distance(one: NDArray[Any], other: NDArray[Any]) -> float:
    if not is_same_shape(one, other):
        return np.inf
    with np.errstate(invalid="ignore"):
        return float(np.nan_to_num(np.linalg.norm(one.ravel() - other.astype(np.float64).ravel()), nan=np.inf))
