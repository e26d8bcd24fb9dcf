"""pycaffe's Net."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffelite.caching import cached_property
from caffelite.encoding import to_text
from caffelite.engine import Array, Blob, Workspace
from caffelite.errors import DefinitionError, ShapeError, WeightsError, blaming, warn
from caffelite.files import StrPath
from caffelite.ir.dtypes import F32, F64
from caffelite.layers import TEST, TRAIN
from caffelite.layers.data.memory import MemoryData
from caffelite.net import weights as stored_weights
from caffelite.net.batches import Batches
from caffelite.net.deconv import DECONVNET, backward_step
from caffelite.net.hooks import Hook, Hooks
from caffelite.net.inputs import InputBlob
from caffelite.net.modes import Modes
from caffelite.net.pickling import Pickled
from caffelite.net.precision import INTEGERS, TRAINABLE, Scales, apply_precision
from caffelite.net.runner import Runner
from caffelite.net.scales_file import default_scales, read_scales
from caffelite.net.segments import Segments
from caffelite.net.site import BackwardStep, Site
from caffelite.net.wiring import Wiring
from caffelite.proto import NetDefinition, hdf5, read_net, read_weights, write_binary
from caffelite.proto.caffe_pb2 import NetParameter, NetState, Phase

Weights = StrPath | bytes
"""A caffemodel's path, which may be bytes too, or its content."""

_PATH = re.compile(rb"[^\x00-\x1f]{1,4096}")


class Net(Modes):
    """A net of layers, built from a prototxt's path, its text or a NetParameter.

        Net(definition, caffelite.TEST, weights="model.caffemodel")
        Net(definition, "model.caffemodel", caffelite.TEST)

    `blobs` and `params` behave as in Caffe, whatever the engine fuses: reads are right, and writes are seen.
    Threads that share a net take turns at its passes. Reading a blob never waits for one.

    `precision` is one of f64, f32, bf16, f16, int8 and int16. The last two need `scales` from `caffelite quantize`,
    which by default are in the file beside the weights.
    """

    def __init__(
        self,
        network_file: StrPath | bytes | NetParameter | NetDefinition,
        phase: int | Weights = TEST,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: Weights | None = None,
        *,
        strict: bool = False,
        precision: str = "f32",
        scales: Scales | StrPath | None = None,
    ) -> None:
        if isinstance(phase, str | bytes | os.PathLike):
            weights, phase, level = phase, TEST if level is None else level, None
        if phase not in (TRAIN, TEST):
            raise DefinitionError(f"the phase must be TRAIN or TEST, not {phase!r}")
        definition = network_file if isinstance(network_file, NetDefinition) else read_net(network_file)
        state = NetState(phase=Phase.ValueType(phase), level=level or 0)
        stages = [stages] if isinstance(stages, str) else stages or ()
        state.stage.extend([*definition.param.state.stage, *map(to_text, stages)])
        weights = None if weights is None else _path_or_content(weights)

        self.precision, scales = precision, scales or default_scales(precision, weights)
        self.scales = read_scales(scales) if isinstance(scales, str | os.PathLike) else scales
        self._start(Wiring(definition, state))
        if weights is not None:
            self.copy_from(weights, strict=strict)
        elif any(layer.blobs for layer in definition.param.layer):
            self._check_scales()

    @property
    def is_narrow(self) -> bool:
        """Whether it computes in fewer than 32 bits, and so only forward."""
        return self.precision not in TRAINABLE

    @cached_property
    def lock(self) -> threading.RLock:
        """Each pass holds it. Within `with net.lock:`, no other thread's pass comes between this one's calls."""
        return self.wiring.lock

    def __getstate__(self) -> tuple[Pickled, dict[str, Any]]:
        """For pickle and deepcopy. Attributes that a subclass or a user added go along, but hooks do not."""
        added = {k: v for k, v in vars(self).items() if k not in ("wiring", "runner") and not hasattr(Net, k)}
        return Pickled.of(self.wiring), added

    def __setstate__(self, state: tuple[Pickled, dict[str, Any]]) -> None:
        pickled, added = state
        vars(self).update(added)
        self._start(Wiring(pickled.definition, pickled.state))
        pickled.restore(self.wiring)

    def _start(self, wiring: Wiring) -> None:
        apply_precision(wiring, self.precision, self.scales)
        segments = Segments(wiring.sites, cut=not self.is_narrow)  # a blob in between would hold floats
        self.wiring, self.runner = wiring, Runner(wiring, segments, Workspace(F64 if self.precision == "f64" else F32))

    def _check_scales(self) -> None:
        if self.scales and self.precision in INTEGERS:
            self.scales.check_weights(self.wiring)

    def _check_differentiable(self) -> None:
        if self.is_narrow:
            raise DefinitionError(f"A net in {self.precision} has no backward pass. Gradients need f32 or f64.")

    def forward(
        self, blobs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **inputs: ArrayLike
    ) -> dict[str, Array]:
        """Run the layers from `start` to `end`, after copying `inputs` in.

        Returns the net's outputs, or the tops of `end`, and the extra `blobs`. No later pass changes these arrays.
        """
        first, last = 0 if start is None else self._index(start), None if end is None else self._index(end)
        wanted = self._output_blobs if last is None else {top.name: top.blob for top in self.wiring.sites[last].tops}
        if blobs:
            wanted = wanted | self._named(blobs)
        with self.wiring.lock:
            if inputs:
                self._fill(inputs, self._input_blobs, diff=False)
            self.runner.forward(first, last, *wanted.values())
            results = {}
            for name, blob in wanted.items():
                results[name] = blob.data_storage.array(blob, live=False)
            return results

    def backward(
        self, diffs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **seeds: ArrayLike
    ) -> dict[str, Array]:
        """Run the layers from `start` back to `end`, after copying `seeds` into the outputs' diffs.

        Returns the diffs of the net's inputs, or of the bottoms of `end`, and of the extra `diffs`.
        """
        return self._run_backward(Site.backward, diffs, start, end, seeds)

    def deconv(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        deconv_type: str = DECONVNET,
        **seeds: ArrayLike,
    ) -> dict[str, Array]:
        """Like `backward`, but as the deconvnet of "Zeiler & Fergus", or as "Guided Backprop"."""
        return self._run_backward(backward_step(deconv_type), diffs, start, end, seeds)

    def backward_from_layer(
        self, start_name: str, start_diff: ArrayLike, diffs: Iterable[str] | None = None, zero_higher: bool = False
    ) -> dict[str, Array]:
        """Give a layer's top this diff, and run `backward` from that layer. `zero_higher` clears later blobs' diffs."""
        with self.wiring.lock:
            return self.backward(diffs, start=self._seed_layer(start_name, start_diff, zero_higher))

    def deconv_from_layer(
        self,
        start_name: str,
        start_diff: ArrayLike,
        diffs: Iterable[str] | None = None,
        zero_higher: bool = False,
        deconv_type: str = DECONVNET,
    ) -> dict[str, Array]:
        """Like `backward_from_layer`, with `deconv` as the pass."""
        with self.wiring.lock:
            return self.deconv(diffs, self._seed_layer(start_name, start_diff, zero_higher), None, deconv_type)

    def zero(self, zero_param_diffs: bool = True) -> None:
        """Clear the data and the diff of every blob, and by default the parameters' diffs."""
        with self.wiring.lock:
            for blob in self.blobs.values():
                blob.assign(0)
                blob.diff_storage.assign(blob.shape, 0)
            if zero_param_diffs:
                self.clear_param_diffs()

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: ArrayLike) -> dict[str, Array]:
        """`forward` for inputs of any length, a batch at a time."""
        _check_names(inputs, self._input_blobs, diff=False)
        with self.wiring.lock:
            batches = self._batches(inputs)
            return batches.join([self.forward(blobs, None, None, **batch) for batch in batches])

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **arrays: ArrayLike
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """`forward` and `backward` for arrays of any length: the inputs' data and the outputs' diffs."""
        if strangers := sorted(arrays.keys() - {*self.inputs, *self.outputs}):
            raise DefinitionError(f"{strangers} are neither inputs {self.inputs} nor outputs {self.outputs}")
        with self.wiring.lock:
            batches, results, gradients = self._batches(arrays), [], []
            for batch in batches:
                inputs, seeds = ({n: batch[n] for n in names if n in batch} for names in (self.inputs, self.outputs))
                results.append(self.forward(blobs, None, None, **inputs))
                gradients.append(self.backward(diffs, None, None, **seeds))
        return batches.join(results), batches.join(gradients)

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the net's first MemoryData layer the arrays to take its batches from."""
        for site in self.wiring.sites:
            if isinstance(site.layer, MemoryData):
                with self.wiring.lock, blaming(site.place):
                    site.layer.reset(data, labels)
                return
        raise DefinitionError("set_input_arrays needs a net with a MemoryData layer")

    _set_input_arrays = set_input_arrays

    def before_forward(self, hook: Hook) -> None:
        """From now on, call `hook` with each layer's number before its forward step. The other three are alike."""
        self.runner.forward_hooks += Hooks(before=(hook,))

    def after_forward(self, hook: Hook) -> None:
        self.runner.forward_hooks += Hooks(after=(hook,))

    def before_backward(self, hook: Hook) -> None:
        self.runner.backward_hooks += Hooks(before=(hook,))

    def after_backward(self, hook: Hook) -> None:
        self.runner.backward_hooks += Hooks(after=(hook,))

    def reshape(self) -> None:
        """Bring every blob's shape in line with the inputs'. `forward` does that by itself."""
        with self.wiring.lock:
            self.runner.reshape()

    def clear_param_diffs(self) -> None:
        with self.wiring.lock:
            for parameter in self.wiring.parameters:
                parameter.blob.diff_storage.assign(parameter.blob.shape, 0)

    def copy_from(self, *sources: Weights, strict: bool = False) -> None:
        """Load the weights of layers with the same names. One that gets none is a warning, or if `strict` an error."""
        given = map(_path_or_content, sources)
        files = [("the weights" if isinstance(s, bytes) else os.fspath(s), read_weights(s)) for s in given]
        with self.wiring.lock:
            tied = [parameter.blob for parameter in self.wiring.parameters] if self.scales else []
            before = {blob: blob.peek() for blob in tied if not blob.data_storage.pending}
            stored_weights.load(self.wiring, files, strict=strict, adopt=True)
            try:
                self._check_scales()
            except WeightsError:
                for blob, values in before.items():
                    blob.assign(values)
                raise

    def share_with(self, other: Net, *, quiet: bool = False) -> None:
        """Use the very weights of the other net's layers of the same names. One that gets none is a warning."""
        with self.wiring.lock:
            stored_weights.share(self.wiring, other.wiring, quiet=quiet)
        self._check_scales()

    def to_proto(self, write_diff: bool = False) -> NetParameter:
        with self.wiring.update_lock:
            return stored_weights.to_proto(self.name, self.wiring.layers, diffs=write_diff)

    def save(self, path: StrPath) -> None:
        write_binary(path, self.to_proto())

    def save_hdf5(self, path: StrPath, write_diff: bool = False) -> None:
        with self.wiring.update_lock:
            layers = stored_weights.to_stored(self.wiring.layers, diffs=write_diff)
        hdf5.write_weights(path, layers)

    def load_hdf5(self, path: StrPath) -> None:
        """The same as `copy_from`, which tells the formats apart by content."""
        self.copy_from(path)

    @cached_property
    def _input_blobs(self) -> dict[str, Blob]:
        return self._named(self.inputs)

    @cached_property
    def _output_blobs(self) -> dict[str, Blob]:
        return self._named(self.outputs)

    def _forward(self, first: int, last: int) -> float:
        """Run layers by their numbers, and return their loss."""
        sites = self.wiring.between(first, last)
        tops = [top.blob for site, top in self.wiring.losses if site in sites]
        with self.wiring.lock:
            self.runner.forward(first, last)
            return float(sum(np.vdot(top.peek(), top.peek(diff=True)) for top in tops))

    def _backward(self, last: int, first: int) -> None:
        self._check_differentiable()
        with self.wiring.lock:
            self.runner.backward(first, last)

    def _run_backward(
        self,
        step: BackwardStep,
        diffs: Iterable[str] | None,
        start: str | None,
        end: str | None,
        seeds: Mapping[str, ArrayLike],
    ) -> dict[str, Array]:
        self._check_differentiable()
        last, first = None if start is None else self._index(start), 0 if end is None else self._index(end)
        wanted = self._input_blobs if end is None else {v.name: v.blob for v in self.wiring.sites[first].bottoms}
        if diffs:
            wanted = wanted | self._named(diffs)
        with self.wiring.lock:
            if seeds:
                self._fill(seeds, self._output_blobs, diff=True)
            self.runner.backward(first, last, *wanted.values(), step=step)
            return {name: blob.diff_storage.array(blob, live=False) for name, blob in wanted.items()}

    def _seed_layer(self, name: str, diff: ArrayLike, zero_higher: bool) -> str:
        """Set the diff of the blob of this name, or else of this layer's top. Returns the layer to start from."""
        self._check_differentiable()
        site, top = self._layer_and_top(name)
        if np.shape(diff) != top.blob.shape:
            raise ShapeError(f"'{top.name}' has shape {top.blob.shape}, but start_diff has shape {np.shape(diff)}")
        if not site.flow.needed:
            warn(f"Layer '{site.layer.name}' does not run backward. Write force_backward: true in the prototxt.")
        diff = np.array(diff)  # it may be a view of a diff that is about to be cleared
        if zero_higher:
            for blob in self._blobs[self._blob_indices[top.name] + 1 :]:
                blob.diff_storage.assign(blob.shape, 0)
        top.blob.diff_storage.assign(top.blob.shape, diff)
        return site.layer.name

    def _batch(self, blobs: Mapping[str, ArrayLike]) -> Iterator[dict[str, Array]]:
        """pycaffe's generator of padded batches, on which scripts build loops of their own."""
        return iter(self._batches(blobs))

    def _batches(self, arrays: Mapping[str, ArrayLike]) -> Batches:
        for name, array in arrays.items():
            if isinstance(blob := self.blobs[name], InputBlob):
                blob.reclaim(np.shape(array), first_axis=1)
        return Batches(arrays, self.blobs)

    def _fill(self, arrays: Mapping[str, ArrayLike], expected: Mapping[str, Blob], *, diff: bool) -> None:
        if arrays.keys() != expected.keys():
            _check_names(arrays, expected, diff=diff)
        for name, values in arrays.items():
            blob, array = expected[name], np.asarray(values)
            if array.shape != blob.shape:
                _fit(blob, name, array.shape, diff=diff)
            (blob.diff_storage if diff else blob.data_storage).assign(blob.shape, array)


def _path_or_content(weights: Weights) -> Weights:
    """Bytes are a path unless they are empty or hold a control character, as every caffemodel does."""
    return os.fsdecode(weights) if isinstance(weights, bytes) and _PATH.fullmatch(weights) else weights


def _check_names(arrays: Mapping[str, ArrayLike], expected: Mapping[str, Blob], *, diff: bool) -> None:
    if arrays.keys() != expected.keys():
        what = "Top diff arguments do not match net outputs" if diff else "Input blob arguments do not match net inputs"
        raise DefinitionError(f"{what}: got {list(arrays)} for {list(expected)}")


def _fit(blob: Blob, name: str, given: tuple[int, ...], *, diff: bool) -> None:
    """Make sure that an array of another shape than the blob's can be assigned to it."""
    if isinstance(blob, InputBlob):
        blob.reclaim(given)
    if not _broadcasts(given, blob.shape):
        batched = "" if given[:1] == blob.shape[:1] else f"{'Diff' if diff else 'Input'} is not batch sized: "
        advice = "" if diff else f" Call net.blobs[{name!r}].reshape{given} first."
        raise ShapeError(f"{batched}'{name}' has shape {blob.shape}, but was given {given}.{advice}")


def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """pycaffe's rule: the first sizes are equal, and NumPy can assign the one to the other."""
    pairs = zip(reversed(given), [*reversed(shape), *[1] * len(given)], strict=False)
    return (given[:1] or (1,)) == (shape[:1] or (1,)) and all(size in (1, wanted) for size, wanted in pairs)
