import pytest

from caffelite.errors import DefinitionError
from caffelite.net.gradient_flow import FlowLayer, gradient_flow


def layer(bottoms, tops, learns=(), loss=0, down=()):
    """Blobs are letters; `l`, the label, cannot be forced."""
    return FlowLayer(bottoms, tops, [loss] * len(tops), down, learns, [name != "l" for name in bottoms])


def summary(flow):
    """`-` for a layer that is skipped; otherwise a digit for each bottom, a slash, and one for each parameter."""
    digits = "/".join("".join(str(int(flag)) for flag in flags) for flags in (flow.bottoms, flow.params))
    assert flow.needed or "1" not in digits
    return digits if flow.needed else "-"


DATA, FIRST, SECOND = layer("", "xl"), layer("x", "h", [True, False]), layer("h", "y", [True])
LOSS = layer("yl", "e", loss=1)
BLOCKING = layer("h", "y", [True], down=[False])

CASES = {
    "training": ([DATA, FIRST, SECOND, LOSS], False, "- 0/10 1/1 10/"),
    "no loss": ([DATA, FIRST, SECOND], False, "- - -"),
    "frozen below": ([DATA, layer("x", "h", [False]), SECOND, LOSS], False, "- - 0/1 10/"),
    "frozen above": ([DATA, FIRST, layer("h", "y", [False]), LOSS], False, "- 0/10 1/0 10/"),
    "in place": ([DATA, FIRST, layer("h", "h"), SECOND, LOSS], False, "- 0/10 1/ 1/1 10/"),
    "a branch without a loss": (
        [DATA, FIRST, layer("h", "yz"), layer("z", "w", [True]), LOSS],
        False,
        "- 0/10 1/ - 10/",
    ),
    "propagate_down false": ([DATA, FIRST, BLOCKING, LOSS], False, "- - 0/1 10/"),
    "propagate_down true": ([DATA, layer("x", "y", [True], down=[True]), LOSS], False, "- 1/1 10/"),
    "forced": ([DATA, FIRST, BLOCKING, LOSS], True, "/ 1/11 1/1 10/"),
}


@pytest.mark.parametrize(("layers", "force", "expected"), CASES.values(), ids=CASES)
def test_flow(layers, force, expected):
    assert " ".join(map(summary, gradient_flow(layers, force))) == expected


def test_propagate_down_is_for_every_bottom_or_none():
    with pytest.raises(DefinitionError, match=r"once for each bottom \(2\)"):
        layer("xy", "z", down=[True])
