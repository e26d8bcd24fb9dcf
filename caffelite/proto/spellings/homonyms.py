"""Layers that a fork changed without changing their names. The rest of the net tells which is meant, or the user."""

import os
from collections.abc import Callable

from caffelite.errors import DefinitionError, blaming, warn
from caffelite.log import logger
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter, PoolingParameter, PriorBoxParameter
from caffelite.proto.spellings.table import users_types

FORKS = "bvlc", "darknet2caffe", "hed", "liteflownet", "pwc-net"
"""What CAFFELITE_FORK may name."""

_RCF_NEGATIVE_WEIGHT = 1.1


def named_fork() -> str:
    """The fork that the user says the nets were written for, or an empty string."""
    name = os.environ.get("CAFFELITE_FORK", "").strip().lower()
    if name and name not in FORKS:
        raise DefinitionError(f"CAFFELITE_FORK is '{name}', but must be one of {', '.join(FORKS)}, or be empty.")
    return name


def resolve_homonyms(net: NetParameter, where: Callable[[int], str]) -> None:
    fork, types = named_fork(), {layer.type for layer in net.layer}
    edge_fork = _edge_fork(net) if "ImageLabelmapData" in types else ""
    if edge_fork:
        _balance_losses(net, edge_fork)
    if types & {"AutoCrop", "Crop"}:
        _align_crops(net, fork or edge_fork.lower(), where)
    if "PriorBox" in types:
        _double_text_priors(net)
    if "Warp" in types and "Warp" not in users_types:
        _choose_warps(net, fork, types)
    if "Pooling" in types and fork != "bvlc":
        _pad_darknet_pools(net, fork)


def _edge_fork(net: NetParameter) -> str:
    """HED and RCF share a data layer, and RCF has AutoCrop. DSS has that data layer too, but with a `normalize`."""
    if any(layer.type == "ImageLabelmapData" and layer.image_data_param.HasField("normalize") for layer in net.layer):
        return ""
    return "RCF" if any(layer.type == "AutoCrop" for layer in net.layer) else "HED"


def _balance_losses(net: NetParameter, fork: str) -> None:
    """HED and RCF changed SigmoidCrossEntropyLoss, and RCF keeps the fractions in its maps."""
    losses = [layer.loss_param for layer in net.layer if layer.type == "SigmoidCrossEntropyLoss"]
    undecided = [loss for loss in losses if not loss.HasField("balance_classes")]
    for loss in undecided:
        loss.balance_classes = True
        if fork == "RCF" and not loss.HasField("negative_weight"):
            loss.negative_weight = _RCF_NEGATIVE_WEIGHT
    for source in (layer.image_data_param for layer in net.layer if layer.type == "ImageLabelmapData"):
        if fork == "RCF" and not source.HasField("round_maps"):
            source.round_maps = False
    if undecided:
        logger.info(
            f"ImageLabelmapData{' with AutoCrop' * (fork == 'RCF')} marks {fork}'s fork, so "
            f"{len(undecided)} SigmoidCrossEntropyLoss layer(s) get its class-balanced loss. "
            "For BVLC's, write loss_param { balance_classes: false }."
        )


def _align_crops(net: NetParameter, fork: str, where: Callable[[int], str]) -> None:
    """AutoCrop aligns its bottoms, and so does a Crop without settings in HED. BVLC's cuts at 0."""
    from caffelite.proto.spellings.crops import aligning_offsets, crops_with_grids  # its fractions are slow to import

    doubts = []
    for number, grids in crops_with_grids(net):
        layer = net.layer[number]
        if layer.type in users_types:
            continue
        if layer.type == "AutoCrop" or fork == "hed":
            with blaming(where(number)), blaming(f"layer '{layer.name}'"):
                layer.crop_param.offset[:] = aligning_offsets(grids)
            layer.type = "Crop"
        elif fork != "bvlc":
            try:
                offsets = aligning_offsets(grids)
            except DefinitionError:
                continue  # HED would refuse it, so it is BVLC's
            if any(offsets):
                doubts.append((layer.name, offsets))
    if doubts:
        name, (row, column) = doubts[0]
        warn(
            f"Crop layer '{name}' has no crop_param, so it cuts at 0, as in BVLC Caffe. In HED's fork and the first "
            f"FCNs it would align its bottoms, by cutting at row {row} and column {column}. Nothing in the net tells "
            "which is meant: set the environment variable CAFFELITE_FORK to hed or to bvlc."
        )


def _choose_warps(net: NetParameter, fork: str, types: set[str]) -> None:
    """LiteFlowNet's Warp takes points, which a Grid layer gives it. PWC-Net's takes a flow, and feeds a Correlation."""
    if fork not in ("liteflownet", "pwc-net"):
        fork = "liteflownet" if "Grid" in types else "pwc-net" if "Correlation" in types else ""
    for param in (layer.warp_param for layer in net.layer if layer.type == "Warp"):
        if fork and not param.HasField("coordinates"):
            param.coordinates = param.ABSOLUTE if fork == "liteflownet" else param.RELATIVE


def _double_text_priors(net: NetParameter) -> None:
    """TextBoxes repeats each prior half a cell lower. Every map then predicts twice the offsets that SSD's needs."""
    writers = {top: layer for layer in net.layer for top in layer.top if top not in layer.bottom}

    def sources(blob: str) -> list[LayerParameter]:
        """The layers whose tops are flattened and joined into a blob."""
        joined = writers.get(blob, LayerParameter())
        found = [writers.get(name, LayerParameter()) for name in (joined.bottom if joined.type == "Concat" else [blob])]
        for kind in "Flatten", "Permute":
            found = [writers.get(x.bottom[0], x) if x.type == kind and x.bottom else x for x in found]
        return found

    for layer in net.layer:
        settings = layer.detection_output_param if layer.type == "DetectionOutput" else layer.multibox_loss_param
        if (
            layer.type not in ("DetectionOutput", "MultiBoxLoss")
            or len(layer.bottom) < 3
            or not settings.share_location
        ):
            continue
        priors = [source.prior_box_param for source in sources(layer.bottom[2])]
        predicted = [source.convolution_param.num_output for source in sources(layer.bottom[0])]
        is_plain = all(prior.min_size and not prior.offset_h and not prior.HasField("offset") for prior in priors)
        if is_plain and priors and predicted == [2 * 4 * _boxes_in_a_cell(prior) for prior in priors]:
            for prior in priors:
                prior.offset_h[:], prior.offset_w[:] = [0.5, 1], [0.5, 0.5]
            logger.info(f"Layer '{layer.name}' gets two boxes for each prior, so its PriorBox layers are TextBoxes'.")


def _boxes_in_a_cell(prior: PriorBoxParameter) -> int:
    ratios = set(prior.aspect_ratio) - {1}
    return len(prior.min_size) * (1 + len(ratios) * (2 if prior.flip else 1)) + len(prior.max_size)


def _pad_darknet_pools(net: NetParameter, fork: str) -> None:
    """Tiny YOLO has a pooling of size 2 and stride 1, which keeps its map's size in darknet2caffe's Caffe."""
    shrinking = PoolingParameter(kernel_size=2, stride=1)
    pools = [layer for layer in net.layer if layer.type == "Pooling" and _pools_as(layer.pooling_param, shrinking)]
    if fork == "darknet2caffe":
        for layer in pools:
            layer.pooling_param.pad_b = layer.pooling_param.pad_r = 1
    elif pools and any(layer.relu_param.negative_slope for layer in net.layer):  # as Darknet's nets have
        warn(
            f"Pooling layer '{pools[0].name}' makes its map one row and column smaller, as in BVLC Caffe. In a net "
            "converted from Darknet it should keep the size. Nothing in the net tells which is meant: set the "
            "environment variable CAFFELITE_FORK to darknet2caffe or to bvlc."
        )


def _pools_as(param: PoolingParameter, other: PoolingParameter) -> bool:
    fields = "pool", "kernel_size", "stride", "stride_h", "pad", "pad_h", "pad_w", "pad_t", "pad_l", "pad_b", "pad_r"
    return all(getattr(param, field) == getattr(other, field) for field in fields)
