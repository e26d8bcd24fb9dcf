"""pycaffe's Net."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffelite.engine import Array, Blob, Workspace, schedule
from caffelite.engine.recent import Recent
from caffelite.errors import DefinitionError, ShapeError, did_you_mean
from caffelite.files import StrPath
from caffelite.layers import TEST, TRAIN, Layer
from caffelite.net import weights as stored_weights
from caffelite.net.site import Version
from caffelite.net.wiring import Wiring
from caffelite.proto import NetDefinition, read_net, read_weights, write_binary
from caffelite.proto.caffe_pb2 import NetParameter, NetState, Phase

Weights = StrPath | bytes


class _Run(NamedTuple):
    """A pass, and the in-place chains that it leaves finished or half done."""

    calls: list[Callable[[], None]]
    overwritten: frozenset[Version] = frozenset()
    intact: frozenset[Version] = frozenset()


class Net:
    """A net of layers, built from a prototxt's path, its text or a NetParameter.

        Net(definition, caffelite.TEST, weights="model.caffemodel")
        Net(definition, "model.caffemodel", caffelite.TEST)

    `blobs` and `params` behave as in Caffe, whatever the engine fuses: reads are right, and writes are seen.
    """

    def __init__(
        self,
        network_file: StrPath | NetParameter | NetDefinition,
        phase: int | Weights = TEST,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: Weights | None = None,
        *,
        strict: bool = False,
    ) -> None:
        if isinstance(phase, str | bytes | os.PathLike):
            weights, phase, level = phase, TEST if level is None else level, None
        if phase not in (TRAIN, TEST):
            raise DefinitionError(f"the phase must be TRAIN or TEST, not {phase!r}")
        definition = network_file if isinstance(network_file, NetDefinition) else read_net(network_file)
        state = NetState(phase=Phase.ValueType(phase), level=level or 0)
        state.stage.extend([*definition.param.state.stage, *([stages] if isinstance(stages, str) else stages or ())])

        self.name: str = definition.param.name
        self.phase: int = int(phase)
        self.wiring: Wiring = Wiring(definition, state)
        self.workspace: Workspace = Workspace()
        self.blobs: OrderedDict[str, Blob] = self.wiring.blobs
        self.inputs: list[str] = self.wiring.inputs
        self.outputs: list[str] = self.wiring.outputs
        self.layers: list[Layer] = [site.layer for site in self.wiring.sites]
        self._runs: Recent[tuple[object, ...], _Run] = Recent(4 * len(self.layers) + 8)
        self._intact: frozenset[Version] = frozenset()
        if weights is not None:
            self.copy_from(weights, strict=strict)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}{list(self.blobs[name].shape)}" for name in self.inputs)
        size = sum(parameter.blob.count for parameter in self.wiring.parameters)
        return (
            f"<Net {self.name!r} in {('TRAIN', 'TEST')[self.phase]}: {len(self.layers)} layers, {size:,} parameters, "
            f"({inputs}) -> ({', '.join(self.outputs)})>"
        )

    @cached_property
    def layer_dict(self) -> OrderedDict[str, Layer]:
        return OrderedDict((layer.name, layer) for layer in self.layers)

    @cached_property
    def params(self) -> OrderedDict[str, list[Blob]]:
        """The parameter blobs of each layer that has any."""
        return OrderedDict((layer.name, layer.blobs) for layer in self.layers if layer.blobs)

    @cached_property
    def bottom_names(self) -> OrderedDict[str, list[str]]:
        return OrderedDict((site.layer.name, [v.name for v in site.bottoms]) for site in self.wiring.sites)

    @cached_property
    def top_names(self) -> OrderedDict[str, list[str]]:
        return OrderedDict((site.layer.name, [v.name for v in site.tops]) for site in self.wiring.sites)

    @cached_property
    def blob_loss_weights(self) -> OrderedDict[str, float]:
        return OrderedDict(
            (v.name, w) for site in self.wiring.sites for v, w in zip(site.tops, site.loss_weights, strict=True)
        )

    def forward(
        self, blobs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> dict[str, Array]:
        """Run the layers from `start` to `end`, after copying `inputs` in.

        Returns the net's outputs, or the tops of `end`, and the extra `blobs`. No later pass changes these arrays.
        """
        first, last = 0 if start is None else self._index(start), None if end is None else self._index(end)
        names = self.outputs if last is None else [top.name for top in self.wiring.sites[last].tops]
        wanted = self._named([*names, *blobs] if blobs else names)
        if inputs:
            self._fill(inputs, self.inputs, diff=False)
        self._run_forward(first, last, *wanted.values())
        return {name: blob.data_storage.array(blob.shape, live=False) for name, blob in wanted.items()}

    def backward(
        self, diffs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **seeds: ArrayLike
    ) -> dict[str, Array]:
        """Run the layers from `start` back to `end`, after copying `seeds` into the outputs' diffs.

        Returns the diffs of the net's inputs, or of the bottoms of `end`, and of the extra `diffs`.
        """
        last, first = None if start is None else self._index(start), 0 if end is None else self._index(end)
        names = self.inputs if end is None else [bottom.name for bottom in self.wiring.sites[first].bottoms]
        wanted = self._named([*names, *(diffs or ())])
        if seeds:
            self._fill(seeds, self.outputs, diff=True)
        self._run_backward(first, last, *wanted.values())
        return {name: blob.diff_storage.array(blob.shape, live=False) for name, blob in wanted.items()}

    def reshape(self) -> None:
        """Bring every blob's shape in line with the inputs'. `forward` does that by itself."""
        for site in self.wiring.sites:
            site.reshape()

    def clear_param_diffs(self) -> None:
        for parameter in self.wiring.parameters:
            parameter.blob.diff_storage.assign(parameter.blob.shape, 0)

    def copy_from(self, *sources: Weights, strict: bool = False) -> None:
        """Load the weights of layers with the same names. One that gets none is a warning, or if `strict` an error."""
        files = [("the weights" if isinstance(s, bytes) else os.fspath(s), read_weights(s)) for s in sources]
        stored_weights.load(self.layers, files, strict=strict)

    def share_with(self, other: Net) -> None:
        """Use the very weights of the other net's layers of the same names."""
        stored_weights.share(self.layers, other.layers)

    def to_proto(self, write_diff: bool = False) -> NetParameter:
        return stored_weights.to_proto(self.name, self.layers, diffs=write_diff)

    def save(self, path: StrPath) -> None:
        write_binary(path, self.to_proto())

    def _forward(self, first: int, last: int) -> float:
        """Run layers by their numbers, and return their loss."""
        self._run_forward(first, last)
        sites = self.wiring.sites[first : last + 1]
        return sum(
            float(np.vdot(top.blob.peek(), top.blob.peek(diff=True)))
            for site, top in self.wiring.losses
            if site in sites
        )

    def _backward(self, last: int, first: int) -> None:
        self._run_backward(first, last)

    def _run_forward(self, first: int, last: int | None, *wanted: Blob) -> None:
        key = first, last, wanted
        run = self._runs.find(key)
        if run is None:
            sites = self.wiring.between(first, last)
            overwritten = frozenset(version for site in sites for version in site.overwrites)
            intact = frozenset(top for site in sites for top in site.tops if top.kept is not None) - overwritten
            calls = schedule(self.wiring.forward(first, last, wanted), self.workspace)
            run = self._runs.keep(key, _Run(calls, overwritten, intact))
        for call in run.calls:
            call()
        self._intact = self._intact - run.overwritten | run.intact

    def _run_backward(self, first: int, last: int | None, *wanted: Blob) -> None:
        key = first, last, wanted, self._intact
        run = self._runs.find(key) or self._runs.keep(
            key, _Run(schedule(self.wiring.backward(first, last, wanted, self._intact), self.workspace))
        )
        for call in run.calls:
            call()

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {layer.name: number for number, layer in reversed(list(enumerate(self.layers)))}

    def _index(self, layer: str) -> int:
        if layer not in self._indices:
            raise DefinitionError(f"The net has no layer '{layer}'.{did_you_mean(layer, self._indices)}")
        return self._indices[layer]

    def _named(self, names: Sequence[str]) -> dict[str, Blob]:
        try:
            return {name: self.blobs[name] for name in names}
        except KeyError as error:
            raise DefinitionError(f"The net has no blob {error}.{did_you_mean(error.args[0], self.blobs)}") from None

    def _fill(self, arrays: Mapping[str, ArrayLike], expected: Sequence[str], *, diff: bool) -> None:
        if arrays.keys() != set(expected):
            what = (
                "Top diff arguments do not match net outputs"
                if diff
                else "Input blob arguments do not match net inputs"
            )
            raise DefinitionError(f"{what}: got {list(arrays)} for {list(expected)}")
        for name, values in arrays.items():
            blob, array = self.blobs[name], np.asarray(values)
            if array.shape != blob.shape and not _broadcasts(array.shape, blob.shape):
                batched = (
                    "" if array.shape[:1] == blob.shape[:1] else f"{'Diff' if diff else 'Input'} is not batch sized: "
                )
                advice = "" if diff else f" Call net.blobs[{name!r}].reshape{array.shape} first."
                raise ShapeError(f"{batched}'{name}' has shape {blob.shape}, but was given {array.shape}.{advice}")
            (blob.diff_storage if diff else blob.data_storage).assign(blob.shape, array)


def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """pycaffe's rule: the first sizes are equal, and NumPy can assign the one to the other."""
    pairs = zip(reversed(given), [*reversed(shape), *[1] * len(given)], strict=False)
    return (given[:1] or (1,)) == (shape[:1] or (1,)) and all(size in (1, wanted) for size, wanted in pairs)
