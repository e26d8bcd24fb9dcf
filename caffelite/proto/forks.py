"""Which fork of Caffe a layer type or a field comes from, so that an error can say so."""

from typing import NamedTuple


class _Fork(NamedTuple):
    name: str
    types: str
    fields: str


_FORKS = (
    _Fork(
        "SSD (weiliu89/caffe)",
        "AnnotatedData DetectionEvaluate DetectionOutput MultiBoxLoss Normalize Permute PriorBox",
        "annotated_data_param detection_evaluate_param detection_output_param multibox_loss_param norm_param "
        "permute_param prior_box_param resize_param noise_param emit_constraint distort_param expand_param "
        "eval_type ap_version",
    ),
    _Fork(
        "Fast R-CNN (rbgirshick/caffe-fast-rcnn)",
        "ROIPooling SmoothL1Loss",
        "roi_pooling_param smooth_l1_loss_param scale_train",
    ),
    _Fork("R-FCN", "PSROIPooling", "psroi_pooling_param"),
    _Fork("PVANet (sanghoon/caffe)", "Proposal", "proposal_param plateau_winsize"),
    _Fork(
        "SegNet (alexgkendall/caffe-segnet)",
        "BN DenseImageData Upsample",
        "bn_param dense_image_data_param upsample_param sample_weights_test weight_by_label_freqs class_weighting",
    ),
    _Fork(
        "PSPNet (hszhao/PSPNet)",
        "BN Interp",
        "bn_param interp_param seg_accuracy_param scale_factors crop_width crop_height",
    ),
    _Fork(
        "NVCaffe (NVIDIA/caffe)",
        "",
        "default_forward_type default_backward_type default_forward_math default_backward_math forward_type "
        "backward_type forward_math backward_math scale_bias torch_pooling rampup_interval rampup_lr",
    ),
    _Fork(
        "MobileNet-YOLO (eric612/MobileNet-YOLO)",
        "Upsample Yolov3DetectionOutput",
        "upsample_param reorg_param yolov3_detection_output_param",
    ),
    _Fork("MobileNet ports", "ConvolutionDepthwise DepthwiseConvolution", ""),
    _Fork("ShuffleNet (farmingyard/ShuffleNet)", "ShuffleChannel", "shuffle_channel_param"),
    _Fork("SENet (hujie-frank/SENet)", "Axpy", ""),
    _Fork("waifu2x (lltcggie/caffe)", "CropCenter", "crop_center_param"),
    _Fork("HED", "ImageLabelmapData", ""),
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
