"""Noticing that a solver's databases number their classes differently."""

from collections.abc import Iterable

from caffelite.data.label_map import warn_of_disagreement
from caffelite.net import Net


def check_label_maps(train: Net, tests: Iterable[Net]) -> None:
    """Warn of each test database whose label map differs from that of the training database for the same labels."""
    learned = _label_sources(train)
    for tested in map(_label_sources, tests):
        if len(learned) == len(tested) == 1:
            pairs = list(zip(learned.values(), tested.values(), strict=True))
        else:  # each task has its own classes
            pairs = [(learned[top], tested[top]) for top in learned if top in tested]
        for pair in pairs:
            warn_of_disagreement(*pair)


def _label_sources(net: Net) -> dict[str, str]:
    """The database that fills each blob of labels."""
    params = [layer.layer_param for layer in net.layers]
    readers = [param for param in params if param.type in ("Data", "AnnotatedData") and len(param.top) > 1]
    return {param.top[1]: param.data_param.source for param in readers}
