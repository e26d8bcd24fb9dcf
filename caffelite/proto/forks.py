"""Which fork of Caffe an unsupported layer type or field comes from, so that an error can say so."""

from typing import NamedTuple


class _Fork(NamedTuple):
    name: str
    types: str
    fields: str = ""
    """As Message.field, without the message's "Parameter". A block that is named after its type need not be listed."""


_FORKS = (
    # Detection
    _Fork("SSD (weiliu89/caffe)", "VideoData"),
    _Fork("MobileNet-SSD (chuanqi305/ssd)", "", "PriorBox.reduce_boxes"),
    _Fork("TextBoxes++ (MhLiao/TextBoxes_plusplus)", "", "DetectionOutput.use_polygon PriorBox.denser_prior_boxes"),
    _Fork("MNC (daijifeng001/MNC)", "MaskPooling ROIWarping"),
    _Fork("RRPN (mjq11302010044/RRPN)", "RotateROIPooling", "Layer.rotate_pooling_param"),
    _Fork(
        "D-X-Y/caffe-faster-rcnn",
        "FrcnnAnchorTarget FrcnnProposal FrcnnProposalTarget FrcnnRoiData",
        "WindowData.config",
    ),
    _Fork(
        "Cascade R-CNN (zhaoweicai/cascade-rcnn)",
        "BboxAccuracy BoxGroupOutput BoxOutput DecodeBBox DetectionLoss ProposalTarget",
        "Layer.bbox_reg_param ROIPooling.pad_ratio",
    ),
    _Fork("MobileNet-YOLO (eric612/MobileNet-YOLO)", "Yolov3", "Yolov3DetectionOutput.gaussian_box"),
    _Fork("yeahkun/caffe-yolo", "BoxData DetectionLoss EvalDetection", "Data.side"),
    _Fork(
        "gklz1982/caffe-yolov2",
        "BoxData EvalDetection RegionLoss",
        "Data.side DetectionOutput.biases DetectionOutput.coords",
    ),
    _Fork("choasup/caffe-yolo9000", "EvalDetection RegionLoss"),
    _Fork("VPGNet (SeokjuLee/VPGNet)", "DriveData"),
    # Faces and embeddings
    _Fork(
        "happynear/caffe-windows",
        "GeneralContrastiveLoss GlobalLSEMargin InnerDistance",
        "Layer.channel_scale_param Parameter.blob_filler",
    ),
    _Fork("xialuxi/arcface-caffe", "AdaCosAddmScale CosinAddm FocalLoss", "Layer.adacos_add_m_scale_param"),
    _Fork("ShuangLI59/person_search", "LabeledMatching UnlabeledMatching"),
    _Fork("xiaolonw/caffe-video_triplet", "Norm RankHardLoss", "ImageData.pair_size"),
    # Segmentation, edges and pose
    _Fork("CRF-RNN (torrvision/crfasrnn)", "MultiStageMeanfield MULTI_STAGE_MEANFIELD"),
    _Fork("tpfister/caffe-heatmap", "DataHeatmap EuclideanLossHeatmap", "Layer.visualise"),
    # Flow and video
    _Fork("LiteFlowNet (twhui/LiteFlowNet)", "NegReLU", "Layer.expmax_param"),
    _Fork(
        "FlowNet (lmb-freiburg/flownet2)",
        "Correlation1D CustomData FlowAugmentation GenerateAugmentationParameters",
        "Augmentation.chromatic_eigvec Augmentation.max_multiplier Augmentation.rotate Augmentation.squeeze "
        "Augmentation.translate Augmentation.zoom Correlation.do_abs Correlation.single_direction",
    ),
    _Fork("C3D", "VideoData VIDEO_DATA", "ImageData.new_length ImageData.show_data ImageData.use_image"),
    _Fork("chuckcho/video-caffe", "VideoData"),
    _Fork(
        "TSN (yjxiong/caffe)",
        "Gather SegData VideoData",
        "Transformation.fix_crop Transformation.is_flow Transformation.max_distort Transformation.more_fix_crop "
        "Transformation.multi_scale Transformation.scale_ratios Transformation.stride",
    ),
    # Vendors
    _Fork(
        "NVCaffe (NVIDIA/caffe)",
        "DetectNetTransformation",
        "Layer.detectnet_augmentation_param Layer.detectnet_groundtruth_param Pooling.torch_pooling",
    ),
    _Fork(
        "tidsp/caffe-jacinto",
        "ImageLabelData",
        "Solver.display_sparsity Solver.larc Solver.larc_eta Solver.larc_policy Solver.sparse_mode "
        "Transformation.img_rand_resize_lower Transformation.img_rand_resize_upper",
    ),
    _Fork(
        "intel/caffe",
        "",
        "BatchNorm.filler Transformation.random_aspect_ratio_param Transformation.random_resize_param",
    ),
    _Fork("Vitis AI (Xilinx/Vitis-AI)", "DriveData Recall"),
    # Others
    _Fork("thuml/Xlearn", "", "GradientScaler.threshold_iter"),
    _Fork("yihui-he/channel-pruning", "", "ImageData.bicubic ImageData.new_dim Layer.filter_param"),
    _Fork(
        "daerduoCarey/SpatialTransformerLayer",
        "LocLoss PowerFile STLoss SpatialTransformer",
        "Filler.file Layer.st_param",
    ),
)
_FILLERS = {"gaussian_unitball": "happynear/caffe-windows", "file": "daerduoCarey/SpatialTransformerLayer"}


def fork_of(layer_type: str) -> str | None:
    """The fork or forks known to define this layer type, such as "SSD (weiliu89/caffe)"."""
    return " or ".join(fork.name for fork in _FORKS if layer_type in fork.types.split()) or None


def fork_of_field(name: str, message_name: str) -> str | None:
    """The fork or forks in which this message has this field, or has a list where ours has one value."""
    owner = message_name.removesuffix("Parameter")
    is_block = owner.endswith("Layer") and name.endswith("_param")
    layer_type = _letters(name.removesuffix("_param")) if is_block else None
    forks = [f for f in _FORKS if f"{owner}.{name}" in f.fields.split() or layer_type in _letters(f.types).split()]
    return " or ".join(fork.name for fork in forks) or None


def fork_of_filler(filler_type: str) -> str | None:
    return _FILLERS.get(filler_type)


def _letters(names: str) -> str:
    return names.lower().replace("_", "")
