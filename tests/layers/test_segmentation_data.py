"""DenseImageData, ImageSegData and ImageLabelmapData, the masks that they read, and their forks' spellings."""

import logging
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import caffelite
from caffelite import TEST, TRAIN
from caffelite.data import read_mask, resize, resize_mask
from caffelite.errors import CaffeError
from caffelite.proto import read_net

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(256, size=(5, 3, 12, 16), dtype=np.uint8)
MASKS = RANDOM.choice(np.uint8([0, 3, 20, 127, 128, 255]), (5, 1, 12, 16))
MEAN = np.float32([10.5, 20.25, 30]).reshape(3, 1, 1)
NORMALIZE = "mean_value: [10.5, 20.25, 30] scale: 0.5"
KINDS = {"DenseImageData": "", "ImageSegData": "label_type: PIXEL", "ImageLabelmapData": "normalize: false"}


def with_palette(numbers):
    picture = Image.fromarray(numbers)
    picture.putpalette(np.random.default_rng(1).bytes(768))
    return picture


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (image, (mask,)) in enumerate(zip(IMAGES, MASKS, strict=True)):
        Image.fromarray(image[::-1].transpose(1, 2, 0)).save(f"{number}.png")
        with_palette(mask).save(f"mask{number}.png")
        Image.fromarray(mask).save(f"gray{number}.png")
    Image.new("L", (3, 2)).save("small.png")
    Image.new("L", (16, 12), 1).save("ones.png")
    Path("pairs").write_text("".join(f"{number}.png mask{number}.png\n" for number in range(5)))
    Path("maps").write_text("".join(f"{number}.png gray{number}.png\n" for number in range(5)))


def build(kind, settings="", transform="", *, source="pairs", batch=2, phase=TEST):
    field = "dense_image_data_param" if kind == "DenseImageData" else "image_data_param"
    tops = ["data", "mask", "size"][: 3 if kind == "ImageSegData" else 2]
    caffelite.set_random_seed(1)
    return caffelite.Net(
        f"layer {{ name: 'd' type: '{kind}' top: {tops} transform_param {{ {transform} }} "
        f"{field} {{ source: '{source}' batch_size: {batch} {settings} }} }}",
        phase,
    )


def take(net, batches):
    passes = [net.forward() and [blob.data.copy() for blob in net.blobs.values()] for _ in range(batches)]
    return [np.concatenate(arrays) for arrays in zip(*passes, strict=True)]


def nearest(mask, height, width):
    _, rows, columns = mask.shape
    return np.array(
        [[[mask[0, i * rows // height, j * columns // width] for j in range(width)] for i in range(height)]]
    )


def cut(image, mask, crop, top, left, mirrored):
    """Pad with the mean and 255, crop, mirror, and normalize."""
    padding = [(0, 0), *((0, max(wanted - length, 0)) for wanted, length in zip(crop, image.shape[1:], strict=True))]
    both = np.pad((image - MEAN) / 2, padding), np.pad(mask, padding, constant_values=255)
    return [x[:, top : top + crop[0], left : left + crop[1]][..., :: -1 if mirrored else 1] for x in both]


def choices_behind(data, masks, factors=(1,)):
    """For each example, the factor, top, left and mirroring that give both its image and its mask."""
    crop, found = data.shape[2:], []
    for number, example in enumerate(zip(data, masks, strict=True)):
        fitting = []
        for factor in factors:
            size = int(12 * factor), int(16 * factor)
            image, mask = resize(IMAGES[number % 5], *size), nearest(MASKS[number % 5], *size)
            starts = (range(max(length - wanted, 0) + 1) for length, wanted in zip(size, crop, strict=True))
            for choice in product(*starts, (0, 1)):
                if all(map(np.array_equal, example, cut(image, mask, crop, *choice))):
                    fitting.append((factor, *choice))
        (only,) = fitting
        found.append(only)
    return [set(column) for column in zip(*found, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_pairs_come_in_order_and_only_images_are_normalized(kind):
    net = build(kind, f"{KINDS[kind]} new_height: 24 new_width: 8", NORMALIZE)
    assert [net.blobs[name].shape for name in ("data", "mask")] == [(2, 3, 24, 8), (2, 1, 24, 8)]
    data, masks, *_ = take(net, 3)
    assert_array_equal(data, [(resize(IMAGES[n % 5], 24, 8) - MEAN) / 2 for n in range(6)])
    assert_array_equal(masks, [nearest(MASKS[n % 5], 24, 8) for n in range(6)])
    assert list(net.layers[0].example_names()) == [f"{n}.png" for n in range(5)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("phase", "tops", "lefts"), [(TRAIN, {0, 1, 2}, {0, 1, 2, 3}), (TEST, {1}, {1})])
def test_images_and_masks_share_their_crop_and_mirror(kind, phase, tops, lefts):
    net = build(kind, KINDS[kind], f"{NORMALIZE} crop_height: 10 crop_width: 13 mirror: true", phase=phase)
    assert choices_behind(*take(net, 20)[:2]) == [{1}, tops, lefts, {0, 1}]


def test_segnet_crops_at_random_in_tests_too():
    net = build("DenseImageData", "crop_height: 11 crop_width: 14 mirror: true", NORMALIZE)
    assert choices_behind(*take(net, 15)) == [{1}, {0, 1}, {0, 1, 2}, {0, 1}]


def test_deeplab_scales_and_then_pads():
    transform = f"{NORMALIZE} crop_size: 14 mirror: true scale_factors: [0.5, 1]"
    data, masks, sizes = take(build("ImageSegData", "label_type: PIXEL", transform, phase=TRAIN), 20)
    assert choices_behind(data, masks, (0.5, 1)) == [{0.5, 1}, {0}, {0, 1, 2}, {0, 1}]
    assert sizes.tolist() == [[[[12, 14]]]] * 40


@pytest.mark.parametrize(
    ("settings", "text", "classes"),
    [("", "0.png 7\n1.png 300", [7, 300]), ("label_type: NONE ignore_label: -1", "0.png\n1.png gone.png", [-1, -1])],
)
def test_deeplab_without_masks(settings, text, classes):
    Path("list").write_text(text)
    _, masks, _ = take(build("ImageSegData", settings, source="list"), 1)
    assert_array_equal(masks, np.broadcast_to(np.reshape(classes, (2, 1, 1, 1)), (2, 1, 12, 16)))


@pytest.mark.parametrize(("settings", "expected"), [("", MASKS > 127), ("round_maps: false", MASKS / np.float32(255))])
def test_label_maps_go_from_0_to_1(settings, expected):
    assert_array_equal(take(build("ImageLabelmapData", settings, source="maps", batch=5), 1)[1], expected)


def test_batches_of_one_follow_their_images_sizes():
    Path("list").write_text("0.png gray0.png\nsmall.png small.png")
    net = build("ImageLabelmapData", source="list", batch=1)
    assert [net.forward()["mask"].shape for _ in range(2)] == [(1, 1, 12, 16), (1, 1, 2, 3)]


def test_lists_as_people_write_them():
    Path("0.png").rename("my photo.png")
    Path("mask0.png").rename("my mask.png")
    Path("list").write_bytes(b"\xef\xbb\xbf my photo.png \t my mask.png \r\n\r\n1.png\tmask1.png")
    assert_array_equal(take(build("DenseImageData", source="list"), 1)[1], MASKS[:2])


@pytest.mark.parametrize("kind", KINDS)
class TestTheStream:
    def net(self, kind, batch=2):
        settings = f"{KINDS[kind]} shuffle: true rand_skip: 4"
        return build(kind, settings, "crop_size: 8 mirror: true scale_factors: [1, 1.5]", batch=batch, phase=TRAIN)

    def test_it_depends_on_the_seed_and_not_on_the_threads(self, kind, monkeypatch):
        runs = []
        for threads in 1, 3:
            monkeypatch.setattr("caffelite.data.workers.thread_count", lambda threads=threads: threads)
            runs.append(take(self.net(kind, 7), 3))
        np.testing.assert_equal(*runs)

    def test_it_resumes_exactly(self, kind):
        first, second = self.net(kind), self.net(kind)
        take(first, 4)
        second.layers[0].load_state(first.layers[0].save_state())
        np.testing.assert_equal(take(second, 3), take(first, 3))

    def test_ranks_take_the_examples_in_turn_and_draw_their_own_numbers(self, kind, monkeypatch):
        settings = f"{KINDS[kind]} shuffle: true"
        whole = take(build(kind, settings, batch=6, phase=TRAIN), 3)[1]
        Path("one").write_text("0.png mask0.png")
        monkeypatch.setattr("caffelite.device._solver_count", 3)
        crops = set()
        for rank in range(3):
            monkeypatch.setattr("caffelite.device._solver_rank", rank)
            assert_array_equal(take(build(kind, settings, phase=TRAIN), 3)[1], whole[rank::3])
            net = build(kind, settings, "crop_size: 4", source="one", batch=4, phase=TRAIN)
            crops |= {take(net, 1)[0].tobytes() for _ in range(2)}
        assert len(crops) == 6


@pytest.mark.parametrize(
    ("kind", "settings", "transform", "line", "complaint"),
    [
        *(
            (kind, f"{own} new_height: 4 new_width: 4", "", "1.png small.png", "line 3: The mask 'small.png' has 2 x 3")
            for kind, own in KINDS.items()
        ),
        ("DenseImageData", "", "", "1.png 2.png", "list, line 3: .*2.png.*: The mask has colours"),
        ("DenseImageData", "", "", "1.png gone.png", "list, line 3: .*gone.png"),
        ("DenseImageData", "", "", "1.png", "line 3: '1.png' is not the names of an image and its mask"),
        ("DenseImageData", "", "", "small.png small.png", "line 3: .*crop_size, a new_height and new_width, or"),
        ("DenseImageData", "crop_height: 13 crop_width: 2", "", "", "line 1: The crop is 13 x 2, but the image has 12"),
        ("DenseImageData", "crop_height: 2", "", "", "give both crop_height and crop_width"),
        ("DenseImageData", "", "scale_factors: 0", "", "scale_factors must be finite and above 0"),
        ("ImageSegData", "", "", "", "write label_type: PIXEL"),
        ("ImageSegData", "label_type: PIXEL", "mean_file: 'x'", "", "no mean_file"),
        ("ImageSegData", "label_type: PIXEL", "crop_size: 20 mean_value: [1, 2]", "", "mean_value is given 2 times"),
        ("ImageLabelmapData", "", "", "1.png mask1.png", "line 3: .*mask1.png.* has colours"),
        ("ImageLabelmapData", "", "", "1.png ones.png", "line 3: .*holds only 0 and 1"),
    ],
)
def test_a_mistake_is_explained(kind, settings, transform, line, complaint):
    Path("list").write_text(f"0.png gray0.png\n\n{line}")
    with pytest.raises(CaffeError, match=complaint):
        build(kind, settings, transform, source="list").forward()


MASK = MASKS[0, 0]
DEEP = MASK.astype(np.uint16) * 250


@pytest.mark.parametrize(
    ("name", "picture", "options", "numbers"),
    [
        *((f"a.{end}", with_palette(MASK), {}, MASK) for end in ("png", "bmp", "tif")),
        ("a.gif", with_palette(MASK), {"optimize": False}, MASK),
        ("a.png", with_palette(MASK), {"transparency": 0}, MASK),
        ("a.png", with_palette(MASK % 4), {"bits": 2}, MASK % 4),
        *(("a.png", Image.fromarray(MASK).convert(mode), {}, MASK) for mode in ("L", "LA", "RGB", "RGBA")),
        *((f"a.{end}", Image.fromarray(MASK > 3), {}, MASK > 3) for end in ("png", "tif")),
        *((f"a.{end}", Image.fromarray(DEEP), {}, DEEP) for end in ("png", "tif", "pgm")),
        *(("a.tif", Image.fromarray(DEEP.astype(dtype)), {}, DEEP) for dtype in (np.int32, np.float32)),
    ],
)
def test_a_mask_keeps_its_numbers(name, picture, options, numbers):
    picture.save(name, **options)
    assert_array_equal(read_mask(name), [numbers])


def test_a_pgm_is_not_stretched():
    Path("a.pgm").write_text("P2 3 1 4\n0 1 4\n")
    assert read_mask("a.pgm").tolist() == [[[0, 1, 4]]]


@pytest.mark.parametrize(
    ("name", "values", "complaint"), [("a.jpg", MASK, "JPEG"), ("a.tif", MASK / np.float32(2), "not whole numbers")]
)
def test_files_that_are_no_masks(name, values, complaint):
    Image.fromarray(values).save(name)
    with pytest.raises(CaffeError, match=f"{name}.*{complaint}"):
        read_mask(name)


def test_masks_are_resized_as_in_opencv():
    cv2 = pytest.importorskip("cv2")
    for old, new in product(range(1, 60), repeat=2):
        mask = np.arange(old * 3, dtype=np.uint8).reshape(3, old)
        assert_array_equal(
            resize_mask(mask[None], 5, new)[0], cv2.resize(mask, (new, 5), None, 0, 0, cv2.INTER_NEAREST)
        )


def test_a_solver_resumes_with_its_data_and_its_running_accuracy():
    Path("net").write_text("""
        layer { name: "d" type: "ImageSegData" top: "data" top: "mask" transform_param { crop_size: 14 scale: 0.01 }
                image_data_param { source: "pairs" label_type: PIXEL shuffle: true batch_size: 2 } }
        layer { name: "c" type: "Convolution" bottom: "data" top: "x"
                convolution_param { num_output: 129 kernel_size: 1 weight_filler { type: "xavier" } } }
        layer { name: "l" type: "SoftmaxWithLoss" bottom: ["x", "mask"] top: "loss" loss_param { ignore_label: 255 } }
        layer { name: "a" type: "SegAccuracy" bottom: ["x", "mask"] top: "so_far"
                seg_accuracy_param { ignore_label: 255 reset: false } }""")
    Path("solver").write_text('net: "net" base_lr: 0.5 lr_policy: "fixed" snapshot: 3 snapshot_prefix: "s"')
    first, second = caffelite.get_solver("solver"), caffelite.get_solver("solver")
    counted = 0
    for _ in range(5):
        first.step(1)
        counted += (first.net.blobs["mask"].data != 255).sum()
    second.restore("s_iter_3.solverstate")
    second.step(2)
    assert sum(first.net.layer_dict["a"].save_state()[129:258]) == counted
    for name in "mask", "loss", "so_far":
        assert_array_equal(second.net.blobs[name].data, first.net.blobs[name].data)


def edge_net(source="", loss="", more=""):
    return read_net(
        f"layer {{ type: 'ImageLabelmapData' image_data_param {{ {source} }} }}\n"
        f"layer {{ type: 'SigmoidCrossEntropyLoss' loss_param {{ {loss} }} }} {more}"
    ).param


@pytest.mark.parametrize(
    ("options", "balanced", "weight", "rounded", "logged"),
    [
        ({}, True, 1, True, "HED's fork"),
        ({"more": "layer { type: 'AutoCrop' bottom: ['x', 'x'] }"}, True, 1.1, False, "RCF's fork"),
        ({"source": "normalize: true"}, False, 1, True, None),
        ({"loss": "balance_classes: false"}, False, 1, True, None),
    ],
)
def test_edge_nets_get_their_forks_loss(options, balanced, weight, rounded, logged, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("caffelite"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "caffelite")
    net = edge_net(**options)
    data, loss, *_ = net.layer
    assert (loss.loss_param.balance_classes, data.image_data_param.round_maps) == (balanced, rounded)
    assert loss.loss_param.negative_weight == np.float32(weight)
    assert read_net(net).param == net
    assert [logged in message for message in caplog.messages] == ([True] if logged else [])


def test_deeplabs_old_spellings():
    old = """
        layers { type: IMAGE_SEG_DATA transform_param { crop_height: 3 crop_width: 4 } }
        layers { type: CONVOLUTION convolution_param { hole: 12 } }
        layers { type: INTERP interp_param { shrink_factor: 8 } }
        layers { type: SOFTMAX_LOSS softmaxloss_param { ignore_label: 255 } }
        layers { type: SEG_ACCURACY seg_accuracy_param { ignore_label: 255 } }"""
    new = """
        layer { type: "ImageSegData" transform_param { crop_h: 3 crop_w: 4 } }
        layer { type: "Convolution" convolution_param { dilation: 12 } }
        layer { type: "Interp" interp_param { shrink_factor: 8 } }
        layer { type: "SoftmaxWithLoss" loss_param { ignore_label: 255 } }
        layer { type: "SegAccuracy" seg_accuracy_param { ignore_label: 255 } }"""
    assert read_net(old).param == read_net(new).param
