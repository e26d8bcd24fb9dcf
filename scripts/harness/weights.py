"""Random weights that behave like trained ones: no engine meets denormals, overflow or maps of zeros."""

import numpy as np

from caffelite import Net


def random_inputs(net: Net) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(1)
    return {name: rng.standard_normal(net.blobs[name].shape, np.float32) for name in net.inputs}


def randomize(net: Net) -> None:
    """Go layer by layer, giving each product unit output variance and each BatchNorm statistics near its input's."""
    rng = np.random.default_rng(0)
    for name, x in random_inputs(net).items():
        net.blobs[name].assign(x)
    for site in net.wiring.sites:
        layer, blobs = site.layer, site.layer.blobs
        is_product = bool(blobs) and len(blobs[0].shape) > 1
        if layer.type == "BatchNorm":
            x, (means, variances, weight) = site.bottom[0].peek(), blobs
            means.assign(rng.normal(x.mean(), 0.1 * x.std(), means.shape))
            variances.assign(rng.uniform(0.7, 1.3, variances.shape) * (x.var() or 1))
            weight.assign(1)
        elif is_product or layer.type == "Scale":
            for blob in blobs:
                blob.assign(0.1 * rng.standard_normal(blob.shape, np.float32))
            if blobs and not is_product:
                blobs[0].data[...] += 1
            elif is_product:
                blobs[0].data[...] *= 10 / np.sqrt(blobs[0].data[0].size)
        layer.reshape(site.bottom, site.top)
        layer.forward(site.bottom, site.top)
        if is_product:
            deviation = site.top[0].peek().std() or 1
            for blob in *blobs, *site.top:
                blob.data[...] /= deviation


def save_for_pytorch(net: Net) -> None:
    """Into the present folder, where `harness.pytorch` looks for them."""
    np.savez("weights", **{f"{name}#{n}": blob.data for name in net.params for n, blob in enumerate(net.params[name])})
