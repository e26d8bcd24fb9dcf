"""The types that a net can compute in, and where in a net its numbers are rounded to them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from caffelite.engine import Tensor
from caffelite.engine.ops.narrowing import Steps, kept_quantized, narrowed, quantized, widened
from caffelite.errors import DefinitionError
from caffelite.jit.elements import BF16, BIASED8, F16, INT16, UINT8, Element
from caffelite.layers import OpLayer
from caffelite.layers.op_layer import Rounding
from caffelite.net.site import Site, Version
from caffelite.net.wiring import Wiring

PRECISIONS = "f64", "f32", "bf16", "f16", "int8", "int16"
FLOATS = {"bf16": BF16, "f16": F16}
INTEGERS = {"int8": BIASED8, "int16": INT16}


@dataclass(frozen=True)
class Scales:
    """What calibration found out about a net."""

    ranges: Mapping[str, tuple[float, float]]
    """The least and the greatest value to represent, by the name that `round_with` gives a blob."""
    powers_of_two: bool = False
    """Whether steps are powers of two and all integers signed, which makes them fixed-point numbers in Q format."""
    in_float: Collection[str] = field(default_factory=tuple)
    """The layers that stay in float."""

    def format(self, name: str, signed: Element) -> tuple[Element, float]:
        """The integer type of a blob, and the size of its step."""
        if name not in self.ranges:
            raise DefinitionError(f"the scales have none for blob '{name}': run `caffelite quantize` on this net")
        low, high = self.ranges[name]
        element = UINT8 if signed == BIASED8 and low >= 0 and not self.powers_of_two else signed
        assert element.limits
        step = max(-low, high, 1e-30) / element.limits[1]
        return element, 2.0 ** math.ceil(math.log2(step)) if self.powers_of_two else step


class Precision:
    """How a value is stored. Subclasses round it, or watch it."""

    in_float: Collection[str] = ()

    def stored(self, x: Tensor, name: str) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class NarrowFloats(Precision):
    element: Element
    in_float: Collection[str] = ()

    def stored(self, x: Tensor, name: str) -> Tensor:
        return narrowed(x, self.element)


class Integers(Precision):
    def __init__(self, signed: Element, scales: Scales) -> None:
        self._signed, self._scales, self.in_float = signed, scales, scales.in_float

    def stored(self, x: Tensor, name: str) -> Tensor:
        if isinstance(x.op, Steps):
            return x
        return quantized(x, *self._scales.format(name, self._signed), self._scales.powers_of_two)


@dataclass(frozen=True)
class _SiteRounding(Rounding):
    precision: Precision
    names: tuple[Sequence[str | None], Sequence[str | None]]
    """Of the bottoms and of the tops; None for those that stay as they are."""
    in_float: bool

    def bottom(self, number: int, x: Tensor) -> Tensor:
        name = self.names[0][number]
        return widened(x) if self.in_float else x if name is None else self.precision.stored(x, name)

    def top(self, number: int, y: Tensor) -> Tensor:
        name, y = self.names[1][number], kept_quantized(y)
        return y if name is None else self.precision.stored(y, name)


def apply_precision(wiring: Wiring, name: str, scales: Scales | None) -> None:
    """Make a net that has not run yet compute in the precision of this name."""
    if name not in PRECISIONS:
        raise DefinitionError(f"Unknown precision '{name}'. The precisions are {', '.join(PRECISIONS)}.")
    if name == "f64":
        blobs = [blob for site in wiring.sites for v in site.tops for blob in (v.blob, v.kept) if blob is not None]
        for blob in blobs + [blob for site in wiring.sites for blob in site.layer.blobs]:
            blob.data_storage.make_double()
            blob.diff_storage.make_double()
    elif name in FLOATS:
        round_with(wiring.sites, NarrowFloats(FLOATS[name], scales.in_float if scales else ()))
    elif name in INTEGERS:
        if scales is None:
            raise DefinitionError(f"Precision {name} needs scales. Run `caffelite quantize` on this net to make them.")
        round_with(wiring.sites, Integers(INTEGERS[name], scales))


def round_with(sites: Sequence[Site], precision: Precision) -> None:
    """Layers that have a narrow form round what they read and what they write.

    As on a device, a value is not rounded on its way into a layer that runs as an epilogue, such as BatchNorm or ReLU,
    nor on its way into a loss. Labels, indices and boxes, which only other layers read, are never rounded.
    """
    narrow = {
        s for s in sites if isinstance(s.layer, OpLayer) and s.layer.narrows and s.layer.name not in precision.in_float
    }
    written = {top for site in narrow for top in site.tops}
    readers = {bottom: site for site in sites for bottom in site.bottoms}

    def into_losses(version: Version) -> bool:
        reader = readers.get(version)
        if reader is not None and reader.layer.type == "Split":
            return all(map(into_losses, reader.tops))
        return reader is not None and bool(reader.layer.is_loss or reader.layer.labels)

    def passes_through(version: Version) -> bool:
        reader = readers.get(version)
        fused = reader in narrow and isinstance(reader.layer, OpLayer) and reader.layer.narrows == "as an epilogue"
        return version in written and (fused or into_losses(version))

    names = _names(sites)

    def side(site: Site, versions: Sequence[Version]) -> list[str | None]:
        return [names[v] if site in narrow and not passes_through(v) else None for v in versions]

    for site in sites:
        in_float = site not in narrow and bool(site.layer.blobs)  # a product would otherwise take on its input's type
        site.rounding = _SiteRounding(precision, (side(site, site.bottoms), side(site, site.tops)), in_float)


def _names(sites: Sequence[Site]) -> dict[Version, str]:
    """The name of each value's scale. A layer that only picks or joins values has the same on all of its sides."""
    names = {v: v.name if v.kept is None else f"{v.name} after {s.layer.name}" for s in sites for v in s.tops}
    merged: dict[str, str] = {}

    def root(name: str) -> str:
        while name in merged:
            name = merged[name]
        return name

    for site in sites:
        if isinstance(site.layer, OpLayer) and site.layer.only_picks:
            first, *others = dict.fromkeys(root(names[v]) for v in site.bottoms + site.tops)
            merged |= dict.fromkeys(others, first)
    return {version: root(name) for version, name in names.items()}
