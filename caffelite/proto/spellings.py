"""What forks say in their own words, or leave unsaid, written as the settings that our layers read."""

from caffelite.errors import DefinitionError, warn
from caffelite.log import logger
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter

_RCF_NEGATIVE_WEIGHT = 1.1


def rewrite_spellings(net: NetParameter) -> None:
    for layer in net.layer:
        rewrite_layer(layer)
    _rewrite_edge_net(net)


def rewrite_layer(layer: LayerParameter) -> None:
    """What can be told from a layer alone: DeepLab's names for a dilation and for the size of a crop."""
    convolution, transform = layer.convolution_param, layer.transform_param
    if convolution.HasField("hole"):
        if convolution.dilation:
            raise DefinitionError(f"layer '{layer.name}' has both `dilation` and its old name `hole`.")
        convolution.dilation.append(convolution.hole)
        convolution.ClearField("hole")
    for old, new in ("crop_height", "crop_h"), ("crop_width", "crop_w"):
        if transform.HasField(old):  # type: ignore[arg-type]
            if getattr(transform, new):
                raise DefinitionError(f"layer '{layer.name}' has both `{new}` and its other name `{old}`.")
            setattr(transform, new, getattr(transform, old))
            transform.ClearField(old)  # type: ignore[arg-type]


def _rewrite_edge_net(net: NetParameter) -> None:
    """HED and RCF changed SigmoidCrossEntropyLoss and kept its name. Their data layer gives them away.

    DSS has that data layer too, with BVLC's loss, and is known by its `normalize`. RCF is known by its AutoCrop.
    """
    sources = [layer.image_data_param for layer in net.layer if layer.type == "ImageLabelmapData"]
    if not sources or any(source.HasField("normalize") for source in sources):
        return
    is_rcf = any(layer.type == "AutoCrop" for layer in net.layer)
    losses = [layer.loss_param for layer in net.layer if layer.type == "SigmoidCrossEntropyLoss"]
    undecided = [loss for loss in losses if not loss.HasField("balance_classes")]
    for loss in undecided:
        loss.balance_classes = True
        if is_rcf and not loss.HasField("negative_weight"):
            loss.negative_weight = _RCF_NEGATIVE_WEIGHT
    for source in sources:
        if is_rcf and not source.HasField("round_maps"):
            source.round_maps = False
    if undecided:
        logger.info(
            f"ImageLabelmapData{' with AutoCrop marks RCF' if is_rcf else ' marks HED'}'s fork, so "
            f"{len(undecided)} SigmoidCrossEntropyLoss layer(s) get its class-balanced loss. "
            "For BVLC's, write loss_param { balance_classes: false }."
        )
    if bare := [layer.name for layer in net.layer if layer.type == "Crop" and not layer.HasField("crop_param")]:
        warn(
            f"HED's Crop finds its own offset, but Crop layer '{bare[0]}' cuts at 0, as in BVLC Caffe, which may "
            "shift scores against their maps. Give each Crop the crop_param { offset } that caffe.coord_map finds."
        )
