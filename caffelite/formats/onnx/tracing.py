"""A net at one set of input shapes, as a graph of ONNX's operators."""

from collections import Counter
from collections.abc import Mapping

from caffelite.engine import Graph, Role, Shape, Tensor, Traced, full
from caffelite.errors import DefinitionError, blaming
from caffelite.formats.onnx import detection  # noqa: F401  (it registers its rules)
from caffelite.formats.onnx.lowering import lower
from caffelite.formats.onnx.patterns import recognise
from caffelite.formats.onnx.rules import Setting, express
from caffelite.ir.ops.leaves import Noise, Source
from caffelite.ir.tensor import rewrite, topological
from caffelite.net import Net
from caffelite.net.site import Site


class Trace:
    """The tensors of each layer's bottoms and tops. `lowered` says what became of those that the outputs need."""

    def __init__(self, net: Net, shapes: Mapping[str, Shape], setting: Setting) -> None:
        self.graph = graph = Graph()
        self.inputs: dict[str, Tensor] = {}
        for name, blob in net.wiring.fed.items():
            graph.reshape(blob, shapes[name])
            self.inputs[name] = graph.read(blob)
            with graph.part(name, ""):  # so that a blob which shares its memory is a reshape of it
                graph.write(blob, self.inputs[name])
        self.bottoms: dict[Site, list[Tensor]] = {}
        self.tops: dict[Site, list[Tensor]] = {}
        for site in net.wiring.sites:
            self.bottoms[site] = [graph.read(blob) for blob in site.bottom]
            if not site.is_source:
                self._trace(site, setting)
            self.tops[site] = [graph.read(blob) for blob in site.top]
        self.outputs = {name: graph.read(net.blobs[name]) for name in net.outputs}
        self.lowered = self._lower()

    def _trace(self, site: Site, setting: Setting) -> None:
        with self.graph.part(site.layer.name, site.place):
            if (tops := express(site.layer, setting, *self.bottoms[site])) is not None:
                for blob, y in zip(site.top, tops, strict=False):
                    self.graph.write(blob, y)
                return
            for action in site.forward(lambda blob: Role.RESULT):
                if not isinstance(action, Traced):
                    raise DefinitionError(f"a {site.layer.type} layer runs in NumPy, and has no rule for ONNX")
                action.trace(self.graph)

    def _lower(self) -> dict[Tensor, Tensor]:
        """It goes layer by layer so that an error can name one."""
        outputs = self.outputs.values()
        readers = Counter([*outputs, *(x for y in topological(outputs) for x in y.inputs)])
        # A model remembers nothing, so a recurrent layer's state is zeros in every run.
        seeds = {x for y in readers if isinstance(y.op, Noise) for x in y.inputs}
        states = {x for x in readers if isinstance(x.op, Source)} - {*self.inputs.values()} - seeds
        lowered = {x: full(x.shape, 0) for x in states if not x.learned}
        for site, tensors in self.tops.items():
            with blaming(site.place):
                for y in topological(tensors, stop=lowered):
                    if y in readers:
                        (lowered[y],) = rewrite([recognise(y, readers)], lowered, lower)
        return lowered
