"""The error for layers that have no rewrite, and where to cut them off."""

from collections.abc import Container, Mapping, Sequence

from caffelite.errors import DefinitionError
from caffelite.net import Net
from caffelite.net.site import Site, Version

_REARRANGING = ("Flatten", "Permute", "Reshape", "Split")
"""The types that are better left to whoever computes the rest, if they come just before a cut."""


class NotPlainError(DefinitionError):
    """Some layers have no rewrite."""

    def __init__(self, message: str, cut: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cut = list(cut)
        """The last blobs that can be computed without those layers."""


def refusal(net: Net, reasons: Mapping[Site, str]) -> NotPlainError:
    lines = ["BVLC Caffe 1.0 has no exact form of these layers:"]
    for site, reason in reasons.items():
        lines.append(f"  '{site.layer.name}' ({site.layer.type})" + (f": {reason}" if reason else ""))
    if cut := _cut(net, reasons):
        lines.append(f"To end the net before them, pass -outputs {','.join(cut)} to deploy, or to import with a cfg.")
    return NotPlainError("\n".join(lines), cut)


def _cut(net: Net, refused: Container[Site]) -> list[str]:
    """The blobs that those layers and all after them need, and the outputs that do not depend on them."""
    lost, needed = set[Version](), list[str]()
    sources: dict[Version, str] = {}
    for site in net.wiring.sites:
        is_rearranging = site.layer.type in _REARRANGING
        sources |= {top: sources[site.bottoms[0]] if is_rearranging else top.name for top in site.tops}
        if site in refused or lost.intersection(site.bottoms):
            lost.update(site.tops)
            needed += [sources[bottom] for bottom in site.bottoms if bottom not in lost]
    useless = {version.name for version in lost} | net.wiring.fed.keys()
    return [name for name in dict.fromkeys([*needed, *net.outputs]) if name not in useless]
