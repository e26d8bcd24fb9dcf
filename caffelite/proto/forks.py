"""Which fork of Caffe an unsupported layer type or field comes from, so that an error can say so."""

from typing import NamedTuple


class _Fork(NamedTuple):
    name: str
    types: str
    fields: str


_FORKS = (
    _Fork("MobileNet-SSD (chuanqi305/ssd)", "", "reduce_boxes"),
    _Fork("DeepLab", "MatWrite MAT_WRITE PADDING", "mat_write_param padding_param has_label strict_dim hole_h hole_w"),
    _Fork(
        "NVCaffe (NVIDIA/caffe)",
        "",
        "forward_type backward_type forward_math backward_math torch_pooling",
    ),
    _Fork("MobileNet-YOLO (eric612/MobileNet-YOLO)", "Yolov3", "yolov3_param gaussian_box"),
    _Fork("RCF (yun-liu/RCF)", "AutoCrop", ""),
    _Fork(
        "C3D",
        "Convolution3D Pooling3D VideoData CONVOLUTION3D POOLING3D VIDEO_DATA",
        "convolution3d_param pooling3d_param video_data_param kernel_depth temporal_stride temporal_pad",
    ),
)


def fork_of(layer_type: str) -> str | None:
    """The fork or forks known to define this layer type, such as "SSD (weiliu89/caffe)"."""
    return " or ".join(fork.name for fork in _FORKS if layer_type in fork.types.split()) or None


def fork_of_field(name: str) -> str | None:
    return " or ".join(fork.name for fork in _FORKS if name in fork.fields.split()) or None
