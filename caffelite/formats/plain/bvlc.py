"""What release 1.0 of BVLC Caffe has."""

from collections.abc import Iterator

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

TYPES = frozenset({
    "AbsVal", "Accuracy", "ArgMax", "BNLL", "BatchNorm", "BatchReindex", "Bias", "Concat", "ContrastiveLoss",
    "Convolution", "Crop", "Data", "Deconvolution", "Dropout", "DummyData", "ELU", "Eltwise", "Embed", "EuclideanLoss",
    "Exp", "Filter", "Flatten", "HDF5Data", "HDF5Output", "HingeLoss", "Im2col", "ImageData", "InfogainLoss",
    "InnerProduct", "Input", "LRN", "LSTM", "LSTMUnit", "Log", "MVN", "MemoryData", "MultinomialLogisticLoss", "PReLU",
    "Parameter", "Pooling", "Power", "Python", "RNN", "ReLU", "Reduction", "Reshape", "SPP", "Scale", "Sigmoid",
    "SigmoidCrossEntropyLoss", "Silence", "Slice", "Softmax", "SoftmaxWithLoss", "Split", "TanH", "Threshold", "Tile",
    "WindowData",
})  # fmt: skip

IN_PLACE = frozenset({
    "BNLL", "BatchNorm", "Bias", "Dropout", "ELU", "Exp", "Log", "PReLU", "Power", "Python", "ReLU", "Scale", "Sigmoid",
    "TanH", "Threshold",
})  # fmt: skip
"""The types that may overwrite their first bottom. The others then abort, or give wrong values."""

SHARING = frozenset({"Flatten", "Parameter", "Reshape", "Split"})
"""The types whose tops are the memory of their bottom or of their weights."""

AXES = {"LRN": (4,), "MVN": (1, 2, 3, 4), "SPP": (4,)}
"""How many axes a bottom may have, for the types that are stricter there than here."""

FILLERS = frozenset({"bilinear", "constant", "gaussian", "msra", "positive_unitball", "uniform", "xavier"})

_LAST_FIELDS = {
    "AccuracyParameter": 3,
    "BatchNormParameter": 3,
    "FillerParameter": 8,
    "ImageDataParameter": 12,
    "InnerProductParameter": 6,
    "LayerParameter": 146,
    "LossParameter": 3,
    "PoolingParameter": 12,
    "SoftmaxParameter": 2,
    "TransformationParameter": 7,
}
"""The highest field number of each message to which later versions or forks gave low numbers."""
_LAST_FIELD = 4999
"""That of any other message. Our own fields are numbered from 5000."""


def has_field(field: FieldDescriptor) -> bool:
    """For the fields of BVLC's own messages."""
    message = field.full_name.split(".")[-2]
    return bool(field.number <= _LAST_FIELDS.get(message, _LAST_FIELD))


def foreign_fields(message: Message) -> Iterator[tuple[Message, FieldDescriptor]]:
    """The fields that are set and that BVLC lacks, at any depth, each with the message that holds it."""
    for field, value in message.ListFields():
        if not has_field(field):
            yield message, field
        elif field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from foreign_fields(part)
