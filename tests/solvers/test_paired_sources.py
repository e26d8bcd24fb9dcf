"""Databases that belong together: images and their masks, or training and test data."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import caffelite as caffe
from caffelite.data import writing
from caffelite.errors import CaffeWarning

PICTURES = np.random.default_rng(0).integers(256, size=(12, 1, 9, 9), dtype=np.uint8)
SOURCES = {
    "Data": 'data_param { source: "db" batch_size: 5 shuffle: true }',
    "ImageData": 'image_data_param { source: "list.txt" batch_size: 5 shuffle: true is_color: false }',
}
FIT = """
    layer { name: "s" type: "Scale" bottom: "x" top: "y" }
    layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "mask" top: "loss" }
"""


def solver_of(layers, fields=""):
    return caffe.get_solver(f'net_param {{ {layers} }} base_lr: 0 lr_policy: "fixed" snapshot_prefix: "s" {fields}')


class TestImagesAndMasks:
    @pytest.fixture(autouse=True)
    def pictures(self, write_db):
        write_db(PICTURES, range(12))
        for number, picture in enumerate(PICTURES):
            Image.fromarray(picture[0]).save(f"{number}.png")
        Path("list.txt").write_text("".join(f"{number}.png 0\n" for number in range(12)))

    def solver(self, kind="Data", name="masks"):
        transform = "transform_param { crop_size: 4 mirror: true }"
        images = f'layer {{ name: "images" type: "Data" top: "x" {transform} {SOURCES["Data"]} }}'
        return solver_of(
            f'{images} layer {{ name: "{name}" type: "{kind}" top: "mask" {transform} {SOURCES[kind]} }} {FIT}'
        )

    def aligned_batches(self, solver):
        batches = []
        for _ in range(4):
            solver.step(1)
            batches.append(solver.net.blobs["x"].data.copy())
            assert_array_equal(solver.net.blobs["mask"].data, batches[-1])
        return batches

    @pytest.mark.parametrize("name", ["masks", "renamed, so without a saved state"])
    @pytest.mark.parametrize("kind", SOURCES)
    def test_they_stay_aligned_when_training_resumes(self, kind, name):
        straight, resumed = self.solver(kind), self.solver(kind, name)
        assert not np.array_equal(self.aligned_batches(straight), self.aligned_batches(resumed))
        straight.snapshot()
        resumed.restore("s_iter_4.solverstate")
        assert_array_equal(self.aligned_batches(resumed), self.aligned_batches(straight))

    def test_states_with_a_key_for_each_layer_come_into_step(self):
        solver = self.solver()
        for transform, layer in enumerate(solver.net.layers[:2]):
            layer.load_state([7, transform, 2])
        self.aligned_batches(solver)


class TestLabelMaps:
    def source(self, name, phase, classes, top="label"):
        with writing(name) as db:
            db.append(PICTURES[0], 0)
        if classes:
            Path(name, "labels.txt").write_text("\n".join(classes.split()))
        return f"""layer {{ name: "{name}" type: "Data" top: "x {top}" top: "{top}" include {{ phase: {phase} }}
                           data_param {{ source: "{name}" batch_size: 1 }} }}"""

    def solver(self, *sources):
        fit = """
            layer { name: "f" type: "InnerProduct" bottom: "x label" top: "y" inner_product_param { num_output: 3 } }
            layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }"""
        return solver_of("".join(sources) + fit, "test_iter: 1 test_interval: 1")

    def test_a_class_that_the_test_images_lack_shifts_their_labels(self):
        with pytest.warns(CaffeWarning, match="label 1 is 'cat' in train, but 'dog' in test"):
            self.solver(self.source("train", "TRAIN", "ant cat dog"), self.source("test", "TEST", "ant dog"))

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("classes", ["ant cat dog", "ant cat", ""])
    def test_maps_that_agree_and_those_of_other_tasks_are_no_warning(self, classes):
        self.solver(
            self.source("train", "TRAIN", "ant cat dog"),
            self.source("colors", "TRAIN", "red green", top="color"),
            self.source("test", "TEST", classes),
        )
