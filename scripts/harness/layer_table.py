"""A net for each layer type, at a size that real nets use."""

from typing import NamedTuple


class Whole(NamedTuple):
    """A bottom of whole numbers below a limit."""

    shape: tuple[int, ...]
    limit: int


class Row(NamedTuple):
    bottoms: list[tuple[int, ...] | Whole]
    settings: str = ""
    tops: int = 1
    backward: bool = True
    forced: bool = True
    """False where BVLC refuses force_backward. The layer is then made a loss, and its first bottom a parameter."""


MAPS, SMALL_MAPS = (8, 64, 56, 56), (8, 256, 14, 14)
SCORES, LABELS = (256, 1000), Whole((256,), 1000)
SEQUENCES = [(50, 32, 256), Whole((50, 32), 2)]
FILLED = 'weight_filler { type: "xavier" }'
_PLAIN = "AbsVal", "BatchNorm", "Bias", "BNLL", "Dropout", "ELU", "Exp", "Flatten", "Log", "LRN", "MVN", "PReLU"

ROWS = {
    **{name: Row([MAPS]) for name in (*_PLAIN, "ReLU", "ReLU6", "Sigmoid", "Swish", "TanH")},
    "Accuracy": Row([SCORES, LABELS], backward=False),
    "ArgMax": Row([SCORES], backward=False),
    "ArgMax (top 5)": Row([SCORES], "argmax_param { top_k: 5 }", backward=False),
    "BatchReindex": Row([(64, 256, 7, 7), Whole((128,), 64)], forced=False),
    "Clip": Row([MAPS], "clip_param { min: 0 max: 0.5 }"),
    "Concat": Row([SMALL_MAPS] * 4),
    "ContrastiveLoss": Row([(256, 128), (256, 128), Whole((256,), 2)]),
    "Convolution": Row([SMALL_MAPS], f"convolution_param {{ num_output: 256 kernel_size: 3 pad: 1 {FILLED} }}"),
    "Crop": Row([MAPS, (8, 64, 48, 48)], "crop_param { offset: 4 }"),
    "Deconvolution": Row([SMALL_MAPS], f"convolution_param {{ num_output: 64 kernel_size: 4 stride: 2 {FILLED} }}"),
    "DummyData": Row(
        [], 'dummy_data_param { shape { dim: [64, 3, 32, 32] } data_filler { type: "gaussian" } }', backward=False
    ),
    "Eltwise": Row([MAPS, MAPS]),
    "Embed": Row(
        [Whole((50, 32), 10000)], f"embed_param {{ input_dim: 10000 num_output: 256 {FILLED} }}", forced=False
    ),
    "EuclideanLoss": Row([SCORES, SCORES]),
    "Filter": Row([(64, 256, 7, 7), Whole((64,), 2)], forced=False),
    "HingeLoss": Row([SCORES, LABELS]),
    "Im2col": Row([SMALL_MAPS], "convolution_param { kernel_size: 3 pad: 1 }"),
    "InfogainLoss": Row([SCORES, LABELS, (1, 1, 1000, 1000)], forced=False),
    "InnerProduct": Row([(64, 4096)], f"inner_product_param {{ num_output: 1000 {FILLED} }}"),
    "LSTM": Row(SEQUENCES, f"recurrent_param {{ num_output: 256 {FILLED} }}"),
    "LSTMUnit": Row([(1, 64, 512), (1, 64, 2048), Whole((1, 64), 2)], tops=2),
    "MemoryData": Row([], "memory_data_param { batch_size: 64 channels: 3 height: 32 width: 32 }", 2, backward=False),
    "MultinomialLogisticLoss": Row([SCORES, LABELS]),
    "Parameter": Row([], "parameter_param { shape { dim: [256, 1000] } }", forced=False),
    "Pooling (average)": Row([MAPS], "pooling_param { pool: AVE kernel_size: 3 stride: 2 }"),
    "Pooling (max)": Row([MAPS], "pooling_param { kernel_size: 3 stride: 2 }"),
    "Power": Row([MAPS], "power_param { power: 2 scale: 0.5 shift: 1 }"),
    "Python (doubling)": Row([(1, 10)], 'python_param { module: "__main__" layer: "Doubling" }'),
    "Python (idle)": Row([(1, 10)], 'python_param { module: "__main__" layer: "Idle" }'),
    "Reduction": Row([MAPS], "reduction_param { axis: 1 }"),
    "Reshape": Row([MAPS], "reshape_param { shape { dim: [0, 2, -1, 0] } }"),
    "RNN": Row(SEQUENCES, f"recurrent_param {{ num_output: 256 {FILLED} }}"),
    "Scale": Row([MAPS], "scale_param { bias_term: true }"),
    "SigmoidCrossEntropyLoss": Row([SCORES, Whole(SCORES, 2)]),
    "Silence": Row([MAPS], tops=0),
    "Slice": Row([MAPS], tops=2),
    "Softmax": Row([SCORES]),
    "SoftmaxWithLoss": Row([SCORES, LABELS]),
    "Split": Row([MAPS], tops=2),
    "SPP": Row([SMALL_MAPS], "spp_param { pyramid_height: 3 }"),
    "Threshold": Row([MAPS], backward=False),
    "Tile": Row([SMALL_MAPS], "tile_param { tiles: 4 }"),
}
NOT_IN_BVLC = "Clip", "ReLU6", "Swish"
"""They came after its release 1.0, or from a fork."""
PYTHON_CHAIN = 50
"""A Python layer is timed in a chain of this many, so that the cost of the net's own call does not count."""


def limits(row: Row) -> dict[str, int]:
    return {f"x{n}": bottom.limit for n, bottom in enumerate(row.bottoms) if isinstance(bottom, Whole)}


def copies(name: str) -> int:
    return PYTHON_CHAIN if name.startswith("Python") else 1


def definition(name: str, direction: str) -> str:
    row = ROWS[name]
    as_loss = direction == "backward" and not row.forced
    lines = ["force_backward: true"] * (direction == "backward" and row.forced)
    for n, bottom in enumerate(row.bottoms):
        shape = f"shape {{ dim: {list(bottom.shape if isinstance(bottom, Whole) else bottom)} }}"
        kind = "Parameter" if as_loss and n == 0 and not isinstance(bottom, Whole) else "Input"
        lines.append(f'layer {{ name: "x{n}" type: "{kind}" top: "x{n}" {kind.lower()}_param {{ {shape} }} }}')
    bottoms = [f"x{n}" for n in range(len(row.bottoms))]
    for copy in range(copies(name)):
        tops = [f"y{copy + n}" for n in range(row.tops)]
        blobs = " ".join([*(f'bottom: "{blob}"' for blob in bottoms), *(f'top: "{blob}"' for blob in tops)])
        weight = "loss_weight: 1" * as_loss
        lines.append(f'layer {{ name: "it{copy}" type: "{name.split()[0]}" {blobs} {weight} {row.settings} }}')
        bottoms = tops
    return "\n".join(lines)
