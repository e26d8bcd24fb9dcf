"""What a net is made of, under pycaffe's names."""

from collections import OrderedDict
from collections.abc import Iterable

from caffelite.caching import cached_property
from caffelite.engine import Blob
from caffelite.errors import DefinitionError, did_you_mean
from caffelite.layers import Layer
from caffelite.layers.python import as_shown
from caffelite.net.site import Site, Version
from caffelite.net.wiring import Wiring


class Structure:
    """The half of Net that only looks. Scripts use the names with an underscore, too."""

    wiring: Wiring

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}{list(self.blobs[name].shape)}" for name in self.inputs)
        size = sum(parameter.blob.count for parameter in self.wiring.parameters)
        return (
            f"<Net {self.name!r} in {('TRAIN', 'TEST')[self.phase]}: {len(self.layers)} layers, {size:,} parameters, "
            f"({inputs}) -> ({', '.join(self.outputs)})>"
        )

    @cached_property
    def name(self) -> str:
        return self.wiring.definition.param.name

    @cached_property
    def phase(self) -> int:
        return int(self.wiring.state.phase)

    @cached_property
    def blobs(self) -> OrderedDict[str, Blob]:
        return self.wiring.blobs

    @cached_property
    def inputs(self) -> list[str]:
        return self.wiring.inputs

    @cached_property
    def outputs(self) -> list[str]:
        return self.wiring.outputs

    @cached_property
    def layers(self) -> list[Layer]:
        return list(map(as_shown, self.wiring.layers))

    @cached_property
    def layer_dict(self) -> OrderedDict[str, Layer]:
        return OrderedDict((layer.name, as_shown(layer)) for layer in self.wiring.layers)

    @cached_property
    def params(self) -> OrderedDict[str, list[Blob]]:
        """The parameter blobs of each layer that has any."""
        return self.wiring.params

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

    @property
    def _layer_names(self) -> list[str]:
        return [layer.name for layer in self.wiring.layers]

    @property
    def _blob_names(self) -> list[str]:
        return list(self.blobs)

    @property
    def _blobs(self) -> list[Blob]:
        return list(self.blobs.values())

    @property
    def _blob_loss_weights(self) -> list[float]:
        return list(self.blob_loss_weights.values())

    @property
    def _inputs(self) -> list[int]:
        return self._ids(self.inputs)

    @property
    def _outputs(self) -> list[int]:
        return self._ids(self.outputs)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._ids(bottom.name for bottom in self.wiring.sites[layer].bottoms)

    def _top_ids(self, layer: int) -> list[int]:
        return self._ids(top.name for top in self.wiring.sites[layer].tops)

    def _ids(self, blobs: Iterable[str]) -> list[int]:
        return [self._blob_indices[name] for name in blobs]

    @cached_property
    def _blob_indices(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.blobs)}

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {layer.name: number for number, layer in reversed(list(enumerate(self.wiring.layers)))}

    def _index(self, layer: str) -> int:
        if layer not in self._indices:
            raise DefinitionError(f"The net has no layer '{layer}'.{did_you_mean(layer, self._indices)}")
        return self._indices[layer]

    def _layer_and_top(self, name: str) -> tuple[Site, Version]:
        """The layer of this name with its top, or else the blob of this name with the layer that first makes it."""
        sites = self.wiring.sites
        if name in self.blobs and name not in self._indices:
            site = next(site for site in sites if self.blobs[name] in site.top)
        else:
            site = sites[self._index(name)]
        tops = [top for top in site.tops if top.name == name] or site.tops
        if len(tops) != 1:
            raise DefinitionError(f"Layer '{name}' has the tops {[top.name for top in tops]}, so name one blob")
        return site, tops[0]

    def _named(self, names: Iterable[str]) -> dict[str, Blob]:
        try:
            return {name: self.blobs[name] for name in names}
        except KeyError as error:
            raise DefinitionError(f"The net has no blob {error}.{did_you_mean(error.args[0], self.blobs)}") from None
