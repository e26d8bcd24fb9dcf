from pathlib import Path

import numpy as np
import pytest

SAMPLE = Path(__file__).parents[2] / "data" / "fashion_mnist_sample.npz"


@pytest.mark.parametrize(("part", "per_class"), [("train", 800), ("test", 100)])
def test_the_sample_is_small_and_balanced(part, per_class):
    assert SAMPLE.stat().st_size <= 4_000_000
    with np.load(SAMPLE) as sample:
        assert sample[f"{part}_images"].shape == (10 * per_class, 1, 28, 28)
        assert np.bincount(sample[f"{part}_labels"]).tolist() == [per_class] * len(sample["classes"])
