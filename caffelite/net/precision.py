"""The types that a net can compute in, and where in a net its numbers are rounded to them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from caffelite.engine import Tensor
from caffelite.errors import DefinitionError, WeightsError, blaming, did_you_mean
from caffelite.ir.dtypes import BF16, BIASED8, F16, F64, INT16, SKEWED8, UINT8, DType
from caffelite.ir.ops.narrowing import Dequantize, kept_quantized, narrowed, quantized, widened
from caffelite.layers import OpLayer
from caffelite.layers.op_layer import Rounding
from caffelite.net.site import Site, Version
from caffelite.net.wiring import Wiring

PRECISIONS = "f64", "f32", "bf16", "f16", "int8", "int16"
TRAINABLE = "f32", "f64"
FLOATS = {"bf16": BF16, "f16": F16}
INTEGERS = {"int8": BIASED8, "int16": INT16}
_ADVICE = "Run `caffelite quantize` on this net and its weights."


@dataclass(frozen=True)
class Scales:
    """What calibration found out about a net."""

    ranges: Mapping[str, tuple[float, float]]
    """The least and the greatest value to represent, by the name that `round_with` gives a blob."""
    powers_of_two: bool = False
    """Whether steps are powers of two and all integers signed, which makes them fixed-point numbers in Q format."""
    in_float: Collection[str] = field(default_factory=tuple)
    """The layers that stay in float."""
    weights: Mapping[str, str] = field(default_factory=dict)
    """The `checksums` of the net that was calibrated. Without any, the scales go with all weights."""
    origin: str = field(default="", compare=False)
    """The file that they came from."""
    round_products: bool = False
    """Whether a product is also rounded before a sum or a leaky ReLU, as ONNX Runtime's integer kernels need."""
    asymmetric: bool = False
    """Whether a blob that is mostly positive gets a zero point in int8, and so finer steps."""
    error_diffusion: bool = False
    """Whether each weight's rounding error is carried over to the next tap of its kernel."""
    extremes: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """What int16 takes in place of a range that was narrowed for int8, since it has steps to spare."""

    def format(self, name: str, signed: DType) -> tuple[DType, float]:
        """The integer type of a blob, and the size of its step. In 8 bits, the type's `bias` is the zero point."""
        ranges = self.extremes if signed == INT16 and name in self.extremes else self.ranges
        return self.format_for(*ranges[name], signed)

    def format_for(self, low: float, high: float, signed: DType) -> tuple[DType, float]:
        """The integer type and the step that hold this range."""
        dtype = UINT8 if signed == BIASED8 and low >= 0 and not self.powers_of_two else signed
        assert dtype.limits
        step = max(-low, high, 1e-30) / dtype.limits[1]
        if self.powers_of_two:
            return dtype, 2.0 ** math.ceil(math.log2(step))
        if self.asymmetric and dtype == BIASED8:
            assert SKEWED8.limits
            finer = max(low / SKEWED8.limits[0], high / SKEWED8.limits[1], 1e-30)
            if finer < step:
                return SKEWED8, finer
        return dtype, step

    def check_weights(self, wiring: Wiring) -> None:
        for name, checksum in checksums(wiring).items() if self.weights else ():
            if self.weights.get(name) != checksum:
                with blaming(self.origin):
                    raise WeightsError(f"the scales were made for other weights than layer '{name}' has. {_ADVICE}")


def checksums(wiring: Wiring) -> dict[str, str]:
    """Of each layer's weights. They are by layer so that a deploy net can use the scales of its training net."""
    sums: dict[str, int] = {}
    for layer in wiring.layers:
        for blob in layer.blobs:
            sums[layer.name] = zlib.crc32(blob.peek().data, sums.get(layer.name, 0))
    return {name: f"{total:08x}" for name, total in sums.items()}


class Precision:
    """How a value is stored. Subclasses round it, or watch it."""

    in_float: Collection[str] = ()
    spares_losses = True
    """Whether a value that only losses read stays as it is."""
    round_products = False
    """Whether the only epilogues are those that fold into a product's weights or its saturation."""

    def stored(self, x: Tensor, name: str) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class NarrowFloats(Precision):
    dtype: DType
    in_float: Collection[str] = ()

    def stored(self, x: Tensor, name: str) -> Tensor:
        return narrowed(x, self.dtype)


class Integers(Precision):
    def __init__(self, signed: DType, scales: Scales) -> None:
        self._signed, self._scales, self.in_float = signed, scales, scales.in_float
        self.round_products = scales.round_products

    def stored(self, x: Tensor, name: str) -> Tensor:
        if isinstance(x.op, Dequantize):
            return x
        scales = self._scales
        return quantized(x, *scales.format(name, self._signed), scales.powers_of_two, scales.error_diffusion)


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
        for site in wiring.sites:
            with blaming(site.place):
                for blob in [b for v in site.tops for b in (v.blob, v.kept) if b is not None] + list(site.layer.blobs):
                    blob.promote(F64)
    elif name in FLOATS:
        _check_layers(wiring, scales)
        round_with(wiring.sites, NarrowFloats(FLOATS[name], scales.in_float if scales else ()))
    elif name in INTEGERS:
        if scales is None:
            raise DefinitionError(f"Precision {name} needs scales. {_ADVICE}")
        _check_layers(wiring, scales)
        names = scale_names(wiring.sites)  # a net that was calibrated with its loss had no Softmax
        chances = {names[site.tops[0]]: (0.0, 1.0) for site in wiring.sites if site.layer.type == "Softmax"}
        scales = replace(scales, ranges={**chances, **scales.ranges})
        for needed in round_with(wiring.sites, Integers(INTEGERS[name], scales)):
            if needed not in scales.ranges:
                with blaming(scales.origin):
                    raise DefinitionError(f"the scales are another net's: they have none for '{needed}'. {_ADVICE}")


def _check_layers(wiring: Wiring, scales: Scales | None) -> None:
    if scales:
        known = {*scales.weights, *(layer.name for layer in wiring.definition.param.layer)}
        for name in set(scales.in_float) - known:
            with blaming(scales.origin):
                raise DefinitionError(f"the net has no layer '{name}' to keep in float.{did_you_mean(name, known)}")


def _folds(site: Site) -> bool:
    """Whether the layer scales and shifts each channel, or clips."""
    if site.layer.type in ("ReLU", "ReLU6"):
        return not site.layer.param.negative_slope
    return site.layer.type in ("BatchNorm", "BN", "Scale", "Bias", "Clip") and len(site.bottoms) == 1


def round_with(sites: Sequence[Site], precision: Precision) -> list[str]:
    """Layers that have a narrow form round what they read and what they write. Returns the names of those values.

    As on a device, a value is not rounded on its way into a layer that runs as an epilogue, such as BatchNorm or ReLU,
    nor on its way into a loss. Labels, indices and boxes, which only other layers read, are never rounded. Keeping a
    layer in float only leaves roundings out, so it needs no new calibration.
    """
    forms = {site: narrows(site) for site in sites if narrows(site)}
    written = {top for site in forms for top in site.tops}
    readers = {bottom: site for site in sites for bottom in site.bottoms}
    into_losses: set[Version] = set()
    for site in reversed(sites):
        splits_for_losses = site.layer.type == "Split" and into_losses.issuperset(site.tops)
        if site.layer.is_loss or site.layer.labels or splits_for_losses:
            into_losses.update(site.bottoms)

    def passes_through(version: Version) -> bool:
        fused = version in readers and forms.get(readers[version]) == "as an epilogue"
        fused = fused and (not precision.round_products or _folds(readers[version]))
        return version in written and (fused or (precision.spares_losses and version in into_losses))

    names, rounded = scale_names(sites), list[str]()
    for site in sites:
        narrow = site in forms and site.layer.name not in precision.in_float
        bottoms, tops = (
            [names[v] if narrow and not passes_through(v) else None for v in side] for side in (site.bottoms, site.tops)
        )
        # The others get floats, or a product among their ops would take on the type of its input.
        site.rounding = _SiteRounding(precision, (bottoms, tops), in_float=not narrow and not only_picks(site))
        rounded += filter(None, bottoms + tops)
    return rounded


def narrows(site: Site) -> str:
    """How a layer works on rounded numbers. It is empty for one that always stays in float."""
    return site.layer.narrows if isinstance(site.layer, OpLayer) else ""


def only_picks(site: Site) -> bool:
    """Whether every element that a layer writes is one that it read."""
    return isinstance(site.layer, OpLayer) and site.layer.only_picks


def scale_names(sites: Sequence[Site]) -> dict[Version, str]:
    """The name of each value's scale. A layer that only picks or joins values has the same on all of its sides."""
    names = {v: v.name if v.kept is None else f"{v.name} after {s.layer.name}" for s in sites for v in s.tops}
    merged: dict[str, str] = {}

    def root(name: str) -> str:
        while name in merged:
            name = merged[name]
        return name

    for site in sites:
        if only_picks(site):
            first, *others = dict.fromkeys(root(names[v]) for v in site.bottoms + site.tops)
            merged |= dict.fromkeys(others, first)
    return {version: root(name) for version, name in names.items()}
