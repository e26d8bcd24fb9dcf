"""Scheduling a kernel only once for the steps that differ in nothing but their buffers, as a net's blocks often do."""

from collections.abc import Callable, Hashable, Sequence

from caffelite.engine.recent import Recent
from caffelite.jit import Launch
from caffelite.kernels.region import Region

_REMEMBERED = 256


class Launches:
    def __init__(self, *, shared: bool) -> None:
        """Launches with Sizes cannot be `shared`, since looking a Size up would pin it."""
        self._known = Recent[Hashable, Launch](_REMEMBERED) if shared else None

    def of(self, kind: Hashable, regions: Sequence[Region], launch: Callable[..., Launch]) -> Launch:
        """`launch(*regions)`. `kind` stands for all else that the launch depends on."""
        if self._known is None:
            return launch(*regions)
        buffers = list(dict.fromkeys([region.buffer for region in regions]))
        numbered = [(buffers.index(region.buffer), *region[1:]) for region in regions]
        key = kind, *numbered
        known = self._known.find(key) or self._known.keep(key, launch(*map(Region._make, numbered)))
        return known.on(buffers)
