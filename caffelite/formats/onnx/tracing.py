"""A net's forward pass, with variables for some axes of its inputs, as a graph of ONNX's operators."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import starmap
from typing import Self

from caffelite.engine import Graph, Role, Shape, Tensor, Traced, full
from caffelite.errors import CaffeWarning, DefinitionError, ShapeError, blaming
from caffelite.formats.onnx import detection  # noqa: F401  (it registers its rules)
from caffelite.formats.onnx.arithmetic import operand
from caffelite.formats.onnx.lowering import ToOperators
from caffelite.formats.onnx.operator import Operator
from caffelite.formats.onnx.patterns import recognise
from caffelite.formats.onnx.quantization import Marking
from caffelite.formats.onnx.rules import Setting, express
from caffelite.ir.expressions import Scope
from caffelite.ir.ops.leaves import Noise, Source
from caffelite.ir.sizes import Size, same
from caffelite.ir.tensor import rewrite, topological
from caffelite.net import Net
from caffelite.net.site import Site

Symbols = Mapping[tuple[str, int], str]
"""The name of each dynamic axis, by its input and its number."""

DEPENDS_ON_SIZE = "what it computes changes with the size"
_ROWS = 17  # the hint for an axis whose length the data decides


def resized(shapes: Mapping[str, Shape], symbols: Symbols, sizes: Mapping[str, int]) -> dict[str, Shape]:
    """The shapes, with these sizes for some of the symbols."""
    return {
        name: tuple(sizes.get(symbols.get((name, axis), ""), size) for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


class Trace:
    """The tensors of each layer's bottoms and tops, for inputs of the net's own shapes or else of the `hints`."""

    def __init__(self, net: Net, symbols: Symbols, hints: Mapping[str, Shape] = {}) -> None:
        self.net, self.symbols, self.graph, self._scope = net, symbols, Graph(), Scope()
        self.shapes = {name: tuple(blob.shape) for name, blob in net.wiring.fed.items()}
        """The net's own."""
        self.hints = dict(hints or self.shapes)
        values = {symbol: hints[name][axis] for (name, axis), symbol in symbols.items()}
        self.variables = {symbol: self._scope.variable(value) for symbol, value in values.items()}
        self.guards: dict[Site, list[Size]] = defaultdict(list)
        self.inputs: dict[str, Tensor] = {}
        self.bottoms: dict[Site, list[Tensor]] = {}
        self.tops: dict[Site, list[Tensor]] = {}
        self.lowered: dict[Tensor, Tensor] = {}
        """What became of the tensors that the outputs need."""

        self._settings = {site: Setting(rows=self._scope.variable(_ROWS)) for site in net.wiring.sites}
        with self._scope.recording(), warnings.catch_warnings(action="ignore", category=CaffeWarning):
            for name, shape in resized(self.hints, symbols, self.variables).items():
                self.graph.reshape(blob := net.wiring.fed[name], shape)
                self.inputs[name] = self.graph.read(blob)
                with self.graph.part(name, ""):  # so that a blob which shares its memory is a reshape of it
                    self.graph.write(blob, self.inputs[name])
            for site in net.wiring.sites:
                with self._within(site):
                    self.bottoms[site] = [self.graph.read(blob) for blob in site.bottom]
                    if not site.is_source:
                        self._trace(site)
                    self.tops[site] = [self.graph.read(blob) for blob in site.top]
            self.outputs = {name: self.graph.read(net.blobs[name]) for name in net.outputs}

    def lower(self) -> Self:
        """Fill in `lowered`. It goes layer by layer, so that an error can name one."""
        outputs = self.outputs.values()
        readers = Counter([*outputs, *(x for y in topological(outputs) for x in y.inputs)])
        # A model remembers nothing, so a recurrent layer's state is zeros in every run.
        seeds = {x for y in readers if isinstance(y.op, Noise) for x in y.inputs}
        states = {x for x in readers if isinstance(x.op, Source)} - {*self.inputs.values()} - seeds
        lowered = self.lowered
        origins = list(self.inputs.values())  # the tensors from which the model can read each variable
        with self._scope.recording():
            lowered |= {x: full(x.shape, 0) for x in states if not x.learned}
            for site, tops in self.tops.items():
                bottoms, rows = [lowered[x] for x in self.bottoms[site] if x in lowered], self._settings[site].rows
                with self._within(site), blaming(site.place):
                    for y in topological(tops, stop=lowered):
                        has_rows = isinstance(y.op, Operator) and any(same(size, rows) for size in y.shape)
                        if y in readers or has_rows:
                            lowering = ToOperators([*bottoms, *origins])
                            (lowered[y],) = rewrite([recognise(y, readers)], lowered, lowering)
                        if has_rows:
                            origins.append(lowered[y])
            lowered |= {y: operand(lowered[y], origins) for y in outputs}
        return self

    def convolutions(self) -> set[str]:
        """Their settings. Caffe lets a kernel hang over a small input, for which ONNX needs padding of its own."""
        operators = (y.op for y in topological(self.lowered[y] for y in self.outputs.values()))
        return {repr(op) for op in operators if isinstance(op, Operator) and op.type == "Conv"}

    def _trace(self, site: Site) -> None:
        marked = copy(site)
        marked.rounding = rounding = Marking(site.rounding, has_weights=bool(site.layer.blobs))
        with self.graph.part(site.layer.name, site.place):
            bottoms = starmap(rounding.bottom, enumerate(self.bottoms[site]))
            if (tops := express(site.layer, self._settings[site], *bottoms)) is not None:
                for number, (blob, y) in enumerate(zip(site.top, tops, strict=False)):
                    self.graph.write(blob, rounding.top(number, y))
                return
            for action in marked.forward(lambda blob: Role.RESULT):
                if not isinstance(action, Traced):
                    raise DefinitionError(f"a {site.layer.type} layer runs in NumPy, and has no rule for ONNX")
                action.trace(self.graph)

    @contextmanager
    def _within(self, site: Site) -> Iterator[None]:
        """The guards of this block are the layer's, and a pin is its error."""
        first = len(self._scope.guards)
        yield
        self.guards[site] += self._scope.guards[first:]
        if self._scope.pinned:
            with blaming(site.place):
                raise ShapeError(DEPENDS_ON_SIZE)
