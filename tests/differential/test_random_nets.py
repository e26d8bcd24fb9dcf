"""Random nets against BVLC Caffe. CAFFELITE_SEEDS says how many, for a longer search than the default."""

import os
import subprocess

import pytest

from tests.differential.random_nets import RECIPES, RandomNet

SEEDS = range(int(os.environ.get("CAFFELITE_SEEDS", len(RECIPES))))


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients_are_as_in_caffe(seed, compare, tmp_path):
    net = RandomNet(seed)
    print(net.text)
    (tmp_path / "net.prototxt").write_text(net.text)
    compare(definition="net.prototxt", phase=net.phase, passes=2, classes=net.classes)


def test_every_layer_that_computes_has_a_recipe(bvlc):
    listing = subprocess.run(
        [bvlc / "python", "-I", "-c", "import caffe; print(*caffe.layer_type_list())"],
        capture_output=True,
        text=True,
        check=True,
    )
    need_files = {"Data", "HDF5Data", "HDF5Output", "ImageData", "MemoryData", "Python", "WindowData"}
    assert set(listing.stdout.split()) - need_files - {"Input", "Clip", "Swish"} == set(RECIPES)
