"""The lines that Caffe logs as it sets a net up."""

import logging
from collections.abc import Sequence

from caffelite.log import logger
from caffelite.net.site import Site


def describe(sites: Sequence[Site], outputs: Sequence[str]) -> None:
    if not logger.isEnabledFor(logging.DEBUG):
        return
    floats = 0
    for site in sites:
        name = site.layer.name
        logger.debug(f"Creating Layer {name}")
        for bottom in site.bottoms:
            logger.debug(f"{name} <- {bottom.name}")
        for top in site.tops:
            logger.debug(f"{name} -> {top.name}{' (in-place)' * (top.blob in site.bottom)}")
        logger.debug(f"Setting up {name}")
        for blob, weight in zip(site.top, site.loss_weights, strict=True):
            logger.debug(f"Top shape: {blob.shape_string()}")
            if weight:
                logger.debug(f"    with loss weight {weight:g}")
            floats += blob.count
        logger.debug(f"Memory required for data: {4 * floats}")
    for site in reversed(sites):
        logger.debug(f"{site.layer.name} {'needs' if site.flow.needed else 'does not need'} backward computation.")
    for name in outputs:
        logger.debug(f"This network produces output {name}")
    logger.debug("Network initialization done.")
