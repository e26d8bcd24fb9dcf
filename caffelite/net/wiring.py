"""Building a net from its definition, and composing its passes."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from weakref import WeakMethod, WeakSet

from caffelite import rng
from caffelite.engine import Action, Blob, Graph, Role, Shape, Tensor, full
from caffelite.errors import DefinitionError, blaming
from caffelite.garbage import uncollected
from caffelite.layers import Layer, OpLayer, create_layer
from caffelite.layers.data.input import Input
from caffelite.layers.extensible import Extensible
from caffelite.locks import new_lock
from caffelite.net import report
from caffelite.net.filtering import is_included
from caffelite.net.gradient_flow import FlowLayer, gradient_flow
from caffelite.net.hooks import NO_HOOKS, Hooks
from caffelite.net.inputs import InputBlob
from caffelite.net.parameters import Parameters
from caffelite.net.site import BackwardStep, Site, Version
from caffelite.net.splits import insert_splits
from caffelite.proto import NetDefinition
from caffelite.proto.caffe_pb2 import LayerParameter, NetState

MOST_LAYERS = 100_000
_UNNAMED = "(automatic)"
"""Caffe's name for the top of a loss layer that is given none."""


class Wiring:
    """The layers in order, and the blobs between them."""

    @uncollected()
    def __init__(self, definition: NetDefinition, state: NetState) -> None:
        if (count := len(definition.param.layer)) > MOST_LAYERS:
            raise DefinitionError(f"{definition.origin}: a net has at most {MOST_LAYERS:,} layers, not {count:,}")
        self.definition, self.state = definition, state
        self.lock = new_lock()
        """Held by whoever runs the layers, or changes what they run on."""
        self.update_lock = new_lock()
        """Held by the thread that updates weights in place. A signal handler runs beside it, within `lock`."""
        self.sites: list[Site] = []
        self.blobs: OrderedDict[str, Blob] = OrderedDict()
        self.parameters = Parameters()
        self.params: OrderedDict[str, list[Blob]] = OrderedDict()
        """The parameter blobs of each layer that has any."""
        self.partners: WeakSet[Wiring] = WeakSet()
        """The nets with which it shares weights, whichever had them first."""
        self._watchers: list[WeakMethod[Callable[[], None]]] = []
        self._latest: dict[str, Version] = {}
        self._unread: set[str] = set()
        self._views: dict[Version, Site] = {}
        """The layers whose tops are all their bottom's memory, by those tops."""
        self._stream_keys = rng.StreamKeys(rng.new_key())

        included = [n for n, layer in enumerate(definition.param.layer) if self._includes(n, layer)]
        layers = insert_splits([definition.param.layer[n] for n in included], lambda n: definition.where(included[n]))
        self._overwritten = {b for layer, _ in layers for b, t in zip(layer.bottom, layer.top, strict=False) if b == t}
        """The names of the blobs that a layer works on in place."""
        self._route([self._enrol(self._add(layer, _place(definition, included[n], layer))) for layer, n in layers])

        self.layers = [site.layer for site in self.sites]
        self.inputs = [top.name for site in self.sites if isinstance(site.layer, Input) for top in site.tops]
        self.fed = {top.name: top.blob for site in self.sites if site.is_source for top in site.tops}
        """The inputs, and the tops of data layers."""
        self.outputs = sorted(self._unread, key=str.encode)
        self.losses = [
            (site, top) for site in self.sites for top, w in zip(site.tops, site.loss_weights, strict=True) if w
        ]
        self._choose_layouts()
        self.choose_algorithms(winograd=True)
        report.describe(self.sites, self.outputs)

    def extend(self, shapes: Mapping[Layer, Sequence[Shape]]) -> list[Layer]:
        """Give each layer that is to have more blobs than it has these shapes. Returns the layers that changed."""
        extended: list[Layer] = []
        for site in self.sites:
            if isinstance(layer := site.layer, Extensible) and len(shapes.get(layer, ())) > len(layer.blobs):
                layer.extend(shapes[layer])
                extended.append(layer)
                for blob in layer.blobs:
                    blob.promote(site.top[0].data_storage.dtype)
        if extended:
            self.parameters = Parameters()
            self._route([self._enrol(site) for site in self.sites])
            for watcher in filter(None, [reference() for reference in self._watchers]):
                watcher()
        return extended

    def after_extending(self, method: Callable[[], None]) -> None:
        """Call a method whenever the net has gained parameters. This does not keep the method's object alive."""
        self._watchers.append(WeakMethod(method))

    def forward(
        self, first: int = 0, last: int | None = None, wanted: Iterable[Blob] = (), hooks: Hooks = NO_HOOKS
    ) -> list[Action]:
        """The pass through these layers, both included. It stores the `wanted` blobs besides outputs and losses."""
        results = self._for_python | {blob.data_storage for blob in wanted}

        def role(blob: Blob) -> Role:
            return Role.RESULT if blob.data_storage in results else Role.DATA

        actions = [action for site in self._views_before(self.between(first, last)) for action in site.forward(role)]
        for number, site in enumerate(self.between(first, last), first):
            actions += hooks.around(number, site.forward(role))
        return actions

    def backward(
        self,
        first: int = 0,
        last: int | None = None,
        wanted: Iterable[Blob] = (),
        intact: Container[Version] = (),
        hooks: Hooks = NO_HOOKS,
        step: BackwardStep = Site.backward,
    ) -> list[Action]:
        """The pass from layer `last` down to `first`."""
        results = {blob.diff_storage for blob in (*wanted, *self._python_tops)}

        def role(blob: Blob) -> Role:
            return Role.RESULT if blob.diff_storage in results else Role.DIFF

        numbered = reversed(list(enumerate(self.between(first, last), first)))
        return [action for number, site in numbered for action in hooks.around(number, step(site, role, intact))]

    def weighted_losses(self, graph: Graph) -> list[tuple[Site, Tensor]]:
        """Each loss top's share of the total. As in Caffe, its weight is whatever its diff holds."""
        return [(site, (graph.read(top.blob) * graph.read_diff(top.blob)).sum().reshape()) for site, top in self.losses]

    def clear_diffs(self, graph: Graph) -> None:
        for parameter in self.parameters:
            graph.write_diff(parameter.blob, full(graph.shape(parameter.blob), 0))

    def choose_algorithms(self, *, winograd: bool) -> None:
        """Allow Winograd's algorithm or not. What feeds a pooling mask never uses it, so that equal windows tie."""
        feeding: set[Version] = set()
        for site in reversed(self.sites):
            layer = site.layer
            if feeds_mask := layer.shows_ties or not feeding.isdisjoint(site.tops):
                feeding.update(site.bottoms)
            layer.direct = feeds_mask or not winograd

    def between(self, first: int, last: int | None) -> list[Site]:
        return self.sites[first : None if last is None else last + 1]

    def _views_before(self, sites: Sequence[Site]) -> list[Site]:
        """The earlier views that these layers read through, in order. They must still follow their bottoms' shapes."""
        own, views = set(sites), []
        for version in (version for site in sites for version in site.bottoms):
            while (view := self._views.get(version)) and view not in own:
                views.append(view)
                version = view.bottoms[0]
        return list(dict.fromkeys(reversed(views)))

    def _includes(self, number: int, layer: LayerParameter) -> bool:
        with blaming(_place(self.definition, number, layer)):
            return is_included(layer, self.state)

    def _add(self, param: LayerParameter, place: str) -> Site:
        if not param.HasField("phase"):
            param.phase = self.state.phase
        with blaming(place):
            layer = create_layer(param)
            bottoms = [self._latest[name] for name in param.bottom]
            self._unread.difference_update(param.bottom)
            tops = [self._new_version(name, bottoms[n : n + 1], layer) for n, name in enumerate(param.top)]
            if layer.is_loss and not tops:
                self.blobs[_UNNAMED] = Blob()
                tops.append(Version(_UNNAMED, self.blobs[_UNNAMED]))
            site = Site(layer, place, bottoms, tops, _loss_weights(layer, len(tops)))
        layer.stream_keys = self._stream_keys
        layer.first_blob = next(iter(self.blobs.values()), None)
        site.setup()
        self._share_views(site)
        for blob, weight in zip(site.top, site.loss_weights, strict=True):
            if weight:
                blob.diff_storage.assign(blob.shape, weight)
        self.sites.append(site)
        return site

    def _enrol(self, site: Site) -> FlowLayer:
        """Take in a layer's parameters."""
        layer, bottoms, tops = site.layer, [v.name for v in site.bottoms], [v.name for v in site.tops]
        with blaming(site.place):
            learns = [spec.lr_mult != 0 for spec in self.parameters.add(layer)]
            forcible = [number not in layer.labels for number in range(len(bottoms))]
            return FlowLayer(bottoms, tops, site.loss_weights, layer.layer_param.propagate_down, learns, forcible)

    def _route(self, flows: Sequence[FlowLayer]) -> None:
        """Once all parameters are known: list them, and decide where gradients go."""
        self.params.clear()
        self.params.update((site.layer.name, site.layer.blobs) for site in self.sites if site.layer.blobs)
        for site, flow in zip(self.sites, gradient_flow(flows, self.definition.param.force_backward), strict=True):
            site.flow = flow

    def _new_version(self, name: str, opposite: list[Version], layer: Layer) -> Version:
        """A top. It is in place if the bottom in the same position has its name."""
        if name not in self.blobs:
            self.blobs[name] = InputBlob(self.lock) if isinstance(layer, Input) else Blob()
        elif opposite and opposite[0].name == name:
            opposite[0].kept = kept = Blob(self.blobs[name].shape)
            kept.share_diff(self.blobs[name])
        else:
            raise DefinitionError(
                f"Top blob '{name}' produced by multiple sources. A layer can work in place only on the bottom in the "
                "same position, and only if no other layer reads that blob."
            )
        self._latest[name] = Version(name, self.blobs[name])
        self._unread.add(name)
        return self._latest[name]

    def _share_views(self, site: Site) -> None:
        """Let the tops of Reshape and the like be their bottom's memory, before a later layer takes an array of them.

        A top that is changed in place keeps its own data, so that the bottom's stays as it was.
        """
        layer = site.layer
        if not isinstance(layer, OpLayer) or not layer.shares_data or site.overwrites:
            return
        intact = [top.blob for top in site.tops if top.name not in self._overwritten]
        for blob in intact:
            blob.share_data(site.bottom[0])
        if intact == site.top:
            self._views |= dict.fromkeys(site.tops, site)
        if layer.shares_diff and all(layer.layer_param.propagate_down):
            site.top[0].share_diff(site.bottom[0])

    def _choose_layouts(self) -> None:
        in_python = [
            blob for site in self.sites if not isinstance(site.layer, OpLayer) for blob in site.bottom + site.top
        ]
        self._python_tops = [top for site in self.sites if not isinstance(site.layer, OpLayer) for top in site.top]
        ends = [self.blobs[name] for name in self.outputs] + [top.blob for _, top in self.losses]
        self._for_python = {blob.data_storage for blob in in_python + ends}
        for version in (version for site in self.sites for version in site.tops):
            version.blob.channels_last = version.blob.data_storage not in self._for_python
            if version.kept is not None:
                version.kept.channels_last = version.blob.channels_last


def _place(definition: NetDefinition, number: int, layer: LayerParameter) -> str:
    return f"{definition.where(number)}: layer '{layer.name}'"


def _loss_weights(layer: Layer, tops: int) -> list[float]:
    weights = layer.layer_param.loss_weight
    if layer.is_loss and not weights:
        weights.extend([1] + [0] * (tops - 1))
    if len(weights) not in (0, tops):
        raise DefinitionError(f"loss_weight must be given once for each of the {tops} tops, or not at all")
    return list(weights) or [0.0] * tops
