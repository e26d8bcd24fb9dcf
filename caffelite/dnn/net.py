"""cv2.dnn's Net, on top of caffelite's."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter_ns
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

import caffelite.net
from caffelite import device
from caffelite.dnn.constants import DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16
from caffelite.dnn.images import Scalar, per_channel
from caffelite.dnn.importer import Imported, import_layers
from caffelite.dnn.layer import Layer, separate_tops, squeezed, unique
from caffelite.dnn.rewrites import OPENCV_TYPES, Draft, rewrite
from caffelite.dnn.settings import Settings
from caffelite.engine import Array, Blob, Shape
from caffelite.errors import DataError, DefinitionError, ShapeError, WeightsError, blaming, did_you_mean
from caffelite.layers import TEST
from caffelite.layers.extensible import Extensible
from caffelite.locks import new_lock
from caffelite.net import weights
from caffelite.net.site import Site
from caffelite.proto import NetDefinition, StoredBlob, StoredLayer
from caffelite.proto.caffe_pb2 import NetParameter

LayerKey = int | str
"""A layer's number or its name."""
Shapes = tuple[tuple[NDArray[np.int32], ...], ...]


class Net:
    """What the `readNet` functions give.

    It is built at the first `forward`, for the inputs that it has by then. Up to that moment a program can register
    layers and supply weights.
    """

    _winograd = True

    def __init__(
        self,
        definition: NetDefinition,
        stored: Sequence[StoredLayer],
        origin: str,
        unknown: Mapping[int, Settings] | None = None,
    ) -> None:
        """`stored` are weights from the file `origin`. The definition is used up.

        `unknown` has, by the numbers of the layers, the settings for which the schema has no field.
        """
        self._origin = origin
        self._source = definition
        self._lock = new_lock()
        self._definitions: dict[Layer, Imported] = {}
        self._inputs: dict[str, Blob | None] = {}
        self._layers = {"_input": Layer("_input", "", [])}
        self._net: caffelite.net.Net | None = None
        self._positions: dict[Layer, int] = {}
        """Each layer's number in the built net."""
        self._gpu: str | None = None
        self._precision = "f32"
        self._last_run = 0, self._layers["_input"]
        self.declared_shapes: list[Shape] = []
        """Those that the definition gives its inputs."""

        self._unused = [source for source in stored if source.blobs]
        imported = import_layers(definition.param, self._unused, unknown or {})
        params = [entry.param for entry in imported]
        for param in params:
            if not param.top and param.type in OPENCV_TYPES - {"Input", "Silence"}:
                param.top.append(f"{param.name}#top")
        separate_tops(params)
        for entry, param in zip(imported, params, strict=True):
            if param.type == "Input":
                self._inputs.update(dict.fromkeys(param.top))
                self.declared_shapes += [tuple(shape.dim) for shape in param.input_param.shape if shape.dim]
                continue
            layer = Layer(unique(entry.name, self._layers), entry.type, param.top or param.bottom, entry.stored)
            self._layers[layer.name], self._definitions[layer] = layer, replace(entry, stored=())
        read = {name for param in params for name in param.bottom}
        if not self._inputs:
            made = {name for param in params for name in param.top}
            self._inputs = {name: None for param in params for name in param.bottom if name not in made}
        self._layers["_input"].outputs = list(self._inputs)
        self._unconnected = tuple(k.name for k, entry in self._definitions.items() if read.isdisjoint(entry.param.top))

    def __getstate__(self) -> dict[str, object]:
        """A copy has the weights, and is built anew for its own inputs."""
        return vars(self) | {"_net": None, "_lock": None, "_inputs": dict.fromkeys(self._inputs)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=new_lock())

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: Scalar | None = None) -> None:
        """Let an input, by default the first, be a copy of `(blob - mean) * scalefactor`, of any shape."""
        name = name or next(iter(self._inputs), "")
        if name not in self._inputs:
            raise DefinitionError(f"The net has no input '{name}'. Its inputs are {list(self._inputs)}.")
        array = np.asarray(blob)
        if not array.ndim or not array.size or array.dtype.kind not in "buif":
            raise DataError(f"input '{name}' must be an array of numbers, not {array.dtype} of shape {array.shape}")
        if mean is not None and array.ndim > 1:
            array = array - per_channel(mean, array.shape[1]).reshape(-1, *[1] * (array.ndim - 2))
        with self._lock:
            target = self._inputs[name] = self._inputs[name] or Blob()
            target.reshape(array.shape)
            target.assign(array if scalefactor == 1 else array * np.float32(scalefactor))

    @overload
    def forward(self, outputName: str | None = "") -> Array: ...
    @overload
    def forward(self, outputName: Sequence[str] = ..., *, outBlobNames: Sequence[str] = ...) -> tuple[Array, ...]: ...
    def forward(
        self, outputName: str | Sequence[str] | None = "", *, outBlobNames: Sequence[str] = ()
    ) -> Array | tuple[Array, ...]:
        """The first output of the last layer, of the named layer, or of each of a list of layers."""
        names = outBlobNames or outputName
        if names is None or isinstance(names, str):
            return self.forward([names or next(reversed(self._layers))])[0]
        layers = [self.getLayer(name) for name in names]
        return self._run(layers, [name for layer in layers for name in layer.outputs[:1]])

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All outputs of each of these layers."""
        layers = [self.getLayer(name) for name in outBlobNames]
        arrays = iter(self._run(layers, [name for layer in layers for name in layer.outputs]))
        return tuple(tuple(next(arrays) for _ in layer.outputs) for layer in layers)

    def empty(self) -> bool:
        return not self._definitions

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self._layers)[1:]

    def getLayerId(self, layer: str) -> int:
        return list(self._layers).index(layer) if layer in self._layers else -1

    def getLayer(self, layerId: LayerKey) -> Layer:
        if not isinstance(layerId, str):
            if not 0 <= layerId < len(self._layers):
                raise DefinitionError(f"The net has no layer {layerId}: the last is {len(self._layers) - 1}.")
            return list(self._layers.values())[layerId]
        if layerId not in self._layers:
            writers = [layer.name for layer in self._definitions if layerId in layer.outputs]
            hint = f" It is a blob of layer '{writers[0]}'." if writers else did_you_mean(layerId, self._layers)
            raise DefinitionError(f"The net has no layer '{layerId}'.{hint}")
        return self._layers[layerId]

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._layers.values()}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(layer.type == layerType for layer in self._definitions)

    def getLayersShapes(self, netInputShapes: ArrayLike) -> tuple[NDArray[np.int32], Shapes, Shapes]:
        """The layers' numbers, and the shapes of each one's inputs and outputs, for one input shape or one for each."""
        given: Any = netInputShapes
        shapes = [tuple(shape) for shape in (given if np.ndim(given[0]) else [given])]
        if len(shapes) != len(self._inputs):
            raise ShapeError(f"the inputs {list(self._inputs)} need a shape each, not {shapes}")
        _, sites = self._assemble(dict(zip(self._inputs, shapes, strict=True)), self._rewritten())
        ends = [(shapes, shapes), *([[blob.shape for blob in side] for side in (s.bottom, s.top)] for s in sites)]
        ins, outs = (tuple(tuple(np.array(shape, np.int32) for shape in end[n]) for end in ends) for n in (0, 1))
        return np.arange(len(ends), dtype=np.int32), ins, outs

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        """The layers of which no top is read."""
        return self._unconnected

    def getUnconnectedOutLayers(self) -> NDArray[np.int32]:
        return np.array([self.getLayerId(name) for name in self.getUnconnectedOutLayersNames()], np.int32)

    def getParam(self, layer: LayerKey, numParam: int = 0) -> Array:
        blobs = self.getLayer(layer).blobs
        if not 0 <= numParam < len(blobs):
            raise WeightsError(f"layer {layer!r} has {len(blobs)} blobs, and so no blob {numParam}")
        return blobs[numParam]

    def setParam(self, layer: LayerKey, numParam: int, blob: ArrayLike) -> None:
        self.getParam(layer, numParam)
        found = self.getLayer(layer)
        found.blobs = [blob if number == numParam else old for number, old in enumerate(found.blobs)]

    def getPerfProfile(self) -> tuple[int, NDArray[np.float64]]:
        """The last forward pass's nanoseconds, in all and by layer. Layers run fused, so its last one has them all."""
        total, last = self._last_run
        return total, np.array([total * (layer is last) for layer in self._definitions], np.float64)

    def setPreferableTarget(self, targetId: int) -> None:
        """A CUDA target puts this net on the GPU, whatever the mode. The first `forward` fixes the precision."""
        self._gpu = device.chosen_gpu() if targetId in (DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16) else None
        self._precision = "f16" if self._gpu and targetId == DNN_TARGET_CUDA_FP16 else "f32"

    def enableWinograd(self, useWinograd: bool) -> None:
        """With False, every convolution is a direct sum."""
        if self._net and self._winograd != useWinograd:
            self._net.wiring.choose_algorithms(winograd=useWinograd)
            self._net.runner.forget_runs()
        self._winograd = useWinograd

    def before_suppression(self, head: Layer) -> Layer:
        """The layer that gives a YOLO head's rows before any non-maximum suppression. OpenCV has no such method."""
        return self.getLayer(self.getLayerId(head.name) - 1) if head.type == "RegionNMS" else head

    def _leave_to_the_engine(self, *choice: Any, **named: Any) -> None:
        """Accepted, and without effect."""

    setPreferableBackend = enableFusion = _leave_to_the_engine

    def _run(self, layers: Sequence[Layer], names: Sequence[str]) -> tuple[Array, ...]:
        if not layers or not all(layer.outputs and layer.type for layer in layers):
            raise DefinitionError(f"forward needs layers that have outputs, not {[layer.name for layer in layers]}")
        with self._lock:
            net = self._net or self._build()
            start, last = perf_counter_ns(), max(layers, key=self._positions.__getitem__)
            blobs = [net.blobs[name] for name in names]
            with device.using_gpu(self._gpu) if self._gpu else nullcontext():
                net.runner.forward(0, self._positions[last], *blobs)
                device.synchronize()
            self._last_run = perf_counter_ns() - start, last
            arrays = [blob.data_storage.array(blob, live=False) for blob in blobs]
        return tuple(array if array.ndim > 1 else array.reshape(-1, 1) for array in arrays)

    def _build(self) -> caffelite.net.Net:
        given = {name: blob for name, blob in self._inputs.items() if blob}
        if missing := [name for name in self._inputs if name not in given]:
            raise DefinitionError(f"Call setInput before forward: nothing was given for {missing}.")
        drafts, shapes = self._rewritten(), {name: blob.shape for name, blob in given.items()}
        try:
            net, sites = self._assemble(shapes, drafts)
            stored = list(map(_fitted, drafts, sites))
        except ShapeError as error:
            raise ShapeError(f"{error}. {self._about_inputs(shapes)}") from None
        net.wiring.choose_algorithms(winograd=self._winograd)
        built = {layer: site.layer for layer, site in zip(self._definitions, sites, strict=True)}
        weights.load(net.wiring, [(self._origin, stored + self._unused)], strict=True)

        numbers = {site: number for number, site in enumerate(net.wiring.sites)}
        self._positions = {layer: numbers[site] for layer, site in zip(self._definitions, sites, strict=True)}
        for layer, new in built.items():
            layer.built, layer.stored = new, []
        for name, blob in given.items():
            self._inputs[name] = net.blobs[name]
            net.blobs[name].copy_from(blob)
        self._net, self._unused = net, []
        return net

    def _about_inputs(self, shapes: Mapping[str, Shape]) -> str:
        """For the message of a shape that does not fit, since a wrong input is the likeliest cause."""
        given = ", ".join(f"{shape} for '{name}'" for name, shape in shapes.items())
        if self.declared_shapes in ([], list(shapes.values())):
            return f"The net was given {given}."
        return f"The net was given {given}, where its definition has {', '.join(map(str, self.declared_shapes))}."

    def _rewritten(self) -> list[Draft]:
        drafts = []
        for layer, entry in self._definitions.items():
            with blaming(f"{self._source.where(entry.index)}: layer '{entry.param.name}'"):
                drafts.append(rewrite(entry.param, entry.settings, layer.stored or layer.in_use))
        return drafts

    def _assemble(self, shapes: Mapping[str, Shape], drafts: Sequence[Draft]) -> tuple[caffelite.net.Net, list[Site]]:
        """A net without weights for inputs of these shapes, and where each of our layers is in it."""
        whole = NetParameter(name=self._source.param.name, state=self._source.param.state)
        for name, shape in shapes.items():
            whole.layer.add(name=name, type="Input", top=[name]).input_param.shape.add(dim=shape)
        lines: list[int | None] = [None] * len(shapes)
        for entry, draft in zip(self._definitions.values(), drafts, strict=True):
            whole.layer.append(draft.param)
            lines += self._source.lines[entry.index : entry.index + 1]
        net = caffelite.net.Net(NetDefinition(whole, self._source.origin, lines), TEST, precision=self._precision)
        tops = {name for param in whole.layer for name in param.top}
        written = [site for site in net.wiring.sites if site.layer.type != "Split" or site.tops[0].name in tops]
        return net, written[len(shapes) :]


def _fitted(draft: Draft, site: Site) -> StoredLayer:
    """A layer's weights in the shapes that it needs. As OpenCV does, this overlooks axes of size 1."""
    layer, fitted = site.layer, draft.stored.copy()
    for number, (stored, blob) in enumerate(zip(fitted, layer.blobs, strict=False)):
        if squeezed(stored.data.shape) == squeezed(blob.shape):
            fitted[number] = StoredBlob(stored.data.reshape(blob.shape))
    arranged = layer.arranged(fitted) if isinstance(layer, Extensible) else fitted
    shapes = [blob.data.shape for blob in arranged]
    needed = len(layer.shapes_for(shapes) if isinstance(layer, Extensible) else layer.blobs)
    if shapes and needed not in (0, len(shapes)):
        raise WeightsError(f"{site.place}: it needs {needed} blob(s) of weights, but was given {len(shapes)}")
    for number, (stored, blob) in enumerate(zip(arranged, layer.blobs, strict=False)):
        if stored.data.size != blob.count:
            raise ShapeError(
                f"{site.place}: its blob {number} has shape {stored.data.shape}, but bottoms of shapes "
                f"{[bottom.shape for bottom in site.bottom]} need {blob.shape}"
            )
    return StoredLayer(layer.name, fitted)
