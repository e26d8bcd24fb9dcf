import io
import threading
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from google.protobuf.text_format import Parse
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import caffelite
from caffelite.data import array_to_datum, read_image, resize, resizer, workers
from caffelite.data.boxes import Boxes, area
from caffelite.data.distortion import draw_colours
from caffelite.data.samplers import Samplers
from caffelite.db import open_db
from caffelite.errors import CaffeError, CaffeWarning, DefinitionError
from caffelite.layers.data import annotated
from caffelite.proto.caffe_pb2 import AnnotatedDataParameter, AnnotatedDatum, Datum, DistortionParameter

SSD = Path(__file__).parents[1] / "ssd"
SAMPLERS = """
    batch_sampler { max_sample: 1 max_trials: 1 }
    batch_sampler {
      sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 }
      sample_constraint { min_jaccard_overlap: 0.1 } max_sample: 3 max_trials: 50
    }
"""
GEOMETRY = "mirror: true expand_param { prob: 0.5 max_expand_ratio: 2 } emit_constraint { emit_type: CENTER }"
EVERYTHING = f"""{GEOMETRY} crop_h: 20 crop_w: 22 mean_value: 100
    resize_param {{ height: 24 width: 24 interp_mode: [LINEAR, AREA, NEAREST, CUBIC, LANCZOS4] }}
    distort_param {{ brightness_prob: 0.5 brightness_delta: 32 hue_prob: 0.5 hue_delta: 18 random_order_prob: 0.5 }}
    noise_param {{ saltpepper: true saltpepper_param {{ fraction: 0.1 value: 0 }} }}
"""


def png(planes):
    file = io.BytesIO()
    Image.fromarray(planes[::-1].transpose(1, 2, 0).squeeze()).save(file, "PNG")
    return file.getvalue()


def record(image, boxes=(), *, encoded=False):
    """`boxes` has a class and four corners for each."""
    datum = Datum(data=png(image), encoded=True) if encoded else array_to_datum(image)
    result = AnnotatedDatum(datum=datum, type=AnnotatedDatum.BBOX)
    for label, *corners in boxes:
        box = dict(zip(["xmin", "ymin", "xmax", "ymax"], corners, strict=True))
        result.annotation_group.add(group_label=label).annotation.add(bbox=box)
    return result


def scene(number, **named):
    """A white rectangle on black, whose class is `number` + 1."""
    random = np.random.default_rng(number)
    height, width = random.integers(60, 90, 2)
    top, left, rows, columns = random.integers(10, 30, 4)
    image = np.zeros((3, height, width), np.uint8)
    image[:, top : top + rows, left : left + columns] = 255
    box = number + 1, left / width, top / height, (left + columns) / width, (top + rows) / height
    return record(image, [box], **named)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill(records, backend="lmdb"):
    with open_db("db", "new", backend) as db, db.new_transaction() as transaction:
        for number, one in enumerate(records):
            transaction.put(f"{number:02}", one if isinstance(one, bytes) else one.SerializeToString())


def net(
    transform="", own="", data="batch_size: 2", *, kind="AnnotatedData", source="db", phase=caffelite.TRAIN, seed=0
):
    caffelite.set_random_seed(seed)
    block = "image_data_param" if kind == "ImageData" else "data_param"
    return caffelite.Net(
        f'layer {{ name: "d" type: "{kind}" top: "x" top: "l" {block} {{ source: "{source}" {data} }} '
        f"transform_param {{ {transform} }} {own and f'annotated_data_param {{ {own} }}'} }}",
        phase,
    )


def batches(net, count=1):
    return [(tops["x"].copy(), tops["l"].copy()) for tops in (net.forward() for _ in range(count))]


def same(some, others):
    return all(map(np.array_equal, sum(some, ()), sum(others, ())))


def test_the_forks_database_is_read():
    transform = "scale: 0.01 mean_value: 90 resize_param { height: 32 width: 32 }"
    reader = net(transform, data="batch_size: 16", source=(SSD / "test_db").as_posix(), phase=caffelite.TEST)
    ((images, labels),) = batches(reader)
    lines = [line.split() for line in (SSD / "test.txt").read_text().splitlines()]
    assert [name[9:] for name in reader.layers[0].example_names()] == [picture for picture, _ in lines]
    for item, (picture, annotation) in enumerate(lines):
        original = read_image(SSD / picture)
        assert_array_equal(images[item], (resize(original, 32, 32) - np.float32(90)) * np.float32(0.01))
        boxes = ElementTree.parse(SSD / annotation).iter("bndbox")
        corners = [[int(box.findtext(name)) for name in ("xmin", "ymin", "xmax", "ymax")] for box in boxes]
        assert_allclose(labels[labels[..., 0] == item][:, 3:7] * (original.shape[:0:-1] * 2), corners, atol=1e-4)


@pytest.mark.parametrize("encoded", [False, True])
def test_rows_come_by_item_group_and_annotation(backend, encoded):
    image = np.arange(48, dtype=np.uint8).reshape(3, 4, 4)
    first = record(image, [(7, 0, 0.25, 0.5, 1), (3, -1, 0, 2, 0.5), (4, 0.5, 0.5, 0.5, 1)], encoded=encoded)
    first.annotation_group[0].annotation.add(instance_id=1, bbox={"xmax": 1, "ymax": 1, "difficult": True})
    fill([record(image, encoded=encoded), first, record(image), record(image)], backend)
    (images, labels), (_, nothing) = batches(net(), 2)
    assert_array_equal(images, [image, image])
    assert labels.tolist() == [[[[1, 7, 0, 0, 0.25, 0.5, 1, 0], [1, 7, 1, 0, 0, 1, 1, 1], [1, 3, 0, 0, 0, 1, 0.5, 0]]]]
    assert nothing.tolist() == [[[[-1] * 8]]]


def test_records_without_a_type_give_their_labels():
    fill(AnnotatedDatum(datum=array_to_datum(np.full((2, 3, 3), n / 2), n)) for n in (4, 5))
    ((images, labels),) = batches(net("crop_size: 2"))
    assert_array_equal(images[1], np.full((2, 2, 2), 2.5))
    assert labels.tolist() == [[[[4]]], [[[5]]]]
    assert batches(net(own="anno_type: BBOX"))[0][1].tolist() == [[[[-1] * 8]]]


@pytest.mark.parametrize(
    ("batch", "transform"),
    [
        (8, "resize_param { height: 50 width: 70 }"),
        (8, "resize_param { height: 50 width: 70 interp_mode: [CUBIC, LANCZOS4] } crop_h: 40 crop_w: 50"),
        (8, "resize_param { height: 64 width: 64 resize_mode: FIT_LARGE_SIZE_AND_PAD }"),
        (8, "resize_param { height: 64 width: 64 resize_mode: FIT_SMALL_SIZE } crop_size: 60"),
        (1, ""),
    ],
)
def test_boxes_follow_their_objects(batch, transform):
    fill(map(scene, range(8)))
    seen = 0
    for images, labels in batches(net(GEOMETRY + transform, SAMPLERS, f"batch_size: {batch}"), 64 // batch):
        for item, _, _, *corners, _ in labels[labels[..., 0] >= 0]:
            rows, columns = np.nonzero(images[int(item), 0] > 127)
            extent = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            assert_allclose(np.multiply(corners, images.shape[:1:-1] * 2), extent, atol=0.75)
            seen += 1
    assert seen > 40


def test_the_canvas_has_the_mean_colour():
    fill([record(np.full((3, 10, 20), 200, np.uint8), [(1, 0, 0, 1, 1)])])
    results = batches(
        net("mean_value: [1, 2, 3] expand_param { prob: 0.75 max_expand_ratio: 3 }", data="batch_size: 1"), 200
    )
    for (image,), labels in results:
        left, top, right, bottom = np.rint(labels.ravel()[3:7] * (image.shape[:0:-1] * 2)).astype(int)
        assert (bottom - top, right - left) == (10, 20)
        assert (image[:, top:bottom, left:right].T == [199, 198, 197]).all()
        assert np.count_nonzero(image) == 600
    widths = np.array([images.shape[3] for images, _ in results])
    assert 0.15 < np.mean(widths == 20) < 0.35
    assert 55 < widths.max() < 60


def test_boxes_can_be_fractions_of_another_size():
    fill([record(np.zeros((1, 10, 20), np.uint8), [(1, 0, 0, 0.5, 1)])])
    transform = "resize_param { resize_mode: FIT_SMALL_SIZE height: 20 width: 20 height_scale: 40 width_scale: 10 }"
    ((images, labels),) = batches(net(transform, data="batch_size: 1"))
    assert images.shape == (1, 1, 20, 40)
    assert labels.ravel()[3:7].tolist() == [0, 0, 2, 0.5]


@pytest.mark.parametrize(
    ("constraint", "classes"),
    [
        ("", [1, 2, 3, 4]),
        ("emit_constraint {}", [1, 2]),
        ("emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.25 }", [1, 2, 3]),
    ],
)
def test_which_boxes_stay_in_a_crop(constraint, classes):
    spans = (0.25, 0.75), (0, 0.5), (0, 0.375), (0.6875, 1), (0, 0.25)
    fill([record(np.zeros((1, 8, 8), np.uint8), [(n, a, 0, b, 1) for n, (a, b) in enumerate(spans, 1)])])
    ((_, labels),) = batches(net(f"crop_h: 8 crop_w: 4 {constraint}", data="batch_size: 1", phase=caffelite.TEST))
    assert labels[0, 0, :, 1].tolist() == classes


class TestSamplers:
    BOX = np.array([0.2, 0.3, 0.7, 0.9])

    def draw(self, text, count=2000, boxes=(BOX,)):
        rows = np.array([[item, 1, 0, *box, 0] for item in range(count) for box in boxes]).reshape(-1, 8)
        samplers = Samplers(Parse(text, AnnotatedDataParameter()).batch_sampler)
        return samplers.draw(Boxes(rows), count, np.random.default_rng(0))

    def test_sizes_and_places_are_uniform(self):
        crops = self.draw("batch_sampler { sampler { min_scale: 0.3 min_aspect_ratio: 0.5 max_aspect_ratio: 2 } }")
        width, height = crops[2:] - crops[:2]
        scale, quartiles = np.sqrt(width * height), [0, 0.25, 0.5, 0.75, 1]
        assert crops.min() >= 0
        assert crops.max() <= 1 + 1e-6
        assert_allclose(np.quantile(scale, quartiles), np.linspace(0.3, 1, 5), atol=0.03)
        small = scale < 0.7
        assert_allclose(np.quantile((width / height)[small], quartiles), np.linspace(0.5, 2, 5), atol=0.06)
        assert_allclose(np.quantile(crops[0, small] / (1 - width[small]), quartiles), quartiles, atol=0.04)

    @pytest.mark.parametrize("measure", ["jaccard_overlap", "sample_coverage", "object_coverage"])
    def test_some_box_meets_the_bounds(self, measure):
        bounds = f"sample_constraint {{ min_{measure}: 0.3 max_{measure}: 0.5 }}"
        elsewhere = 2, 2, 3, 3
        crops = self.draw(f"batch_sampler {{ sampler {{ min_scale: 0.3 }} {bounds} }}", 300, [elsewhere, self.BOX])
        box = self.BOX[:, np.newaxis]
        common = area(np.vstack([np.maximum(crops, box)[:2], np.minimum(crops, box)[2:]]))
        whole = {"j": area(crops) + area(box) - common, "s": area(crops), "o": area(box)}[measure[0]]
        assert_allclose([min(common / whole), max(common / whole)], [0.3, 0.5], atol=0.01)

    @pytest.mark.parametrize(
        ("constraint", "boxes"),
        [("min_jaccard_overlap: 0.1 min_object_coverage: 0.9", [BOX]), ("max_jaccard_overlap: 1", [])],
    )
    def test_without_a_success_the_whole_image_is_taken(self, constraint, boxes):
        text = f"batch_sampler {{ sampler {{ min_scale: 0.4 max_scale: 0.4 }} sample_constraint {{ {constraint} }} }}"
        assert self.draw(text, 20, boxes).T.tolist() == [[0, 0, 1, 1]] * 20

    def test_each_success_is_equally_likely(self):
        limits = "max_sample: 1", "max_sample: 3", "max_trials: 6", "use_original_image: false", "max_sample: 0"
        text = "".join(
            f"batch_sampler {{ sampler {{ min_scale: 0.{n} max_scale: 0.{n} }} {limit} }}"
            for n, limit in enumerate(limits, 1)
        )
        crops = self.draw(text)
        assert_allclose(
            np.bincount(np.rint(10 * (crops[2] - crops[0])).astype(int)) / 2000, [0, 0.1, 0.3, 0.6], atol=0.03
        )


def test_each_distortion_has_its_own_coin_and_range():
    param = DistortionParameter(
        brightness_prob=0.2, brightness_delta=32, contrast_prob=0.8, contrast_lower=0.5, contrast_upper=1.5,
        saturation_prob=0.6, saturation_lower=0.7, saturation_upper=1.1, hue_prob=0.5, hue_delta=18,
        random_order_prob=0.6,
    )  # fmt: skip
    drawn = draw_colours(param, 5000, np.random.default_rng(0))
    drawn[:, 3] = (drawn[:, 3] + 0.5) % 1 - 0.5
    assert_allclose((drawn != [0, 1, 1, 0, 1, 0, 1, 2]).mean(0), [0.2, 0.4, 0.6, 0.5, 0.4, 0.4, 0.4, 0.4], atol=0.03)
    assert_allclose(drawn[:, :5].min(0), [-32, 0.5, 0.7, -0.1, 0.5], rtol=0.02)
    assert_allclose(drawn[:, :5].max(0), [32, 1.5, 1.1, 0.1, 1.5], rtol=0.02)


@pytest.mark.parametrize("channels", [1, 3])
def test_raw_records_are_distorted_too(channels):
    fill([record(np.full((channels, 2, 2), 100, np.uint8))])
    ((images, _),) = batches(net("distort_param { contrast_prob: 1 contrast_lower: 1.5 contrast_upper: 1.5 }"))
    assert (images == 150).all()


class TestTheStream:
    @pytest.fixture(autouse=True)
    def scenes(self, in_scratch_folder, backend):
        fill((scene(n, encoded=True) for n in range(11)), backend)

    def augmenting(self, **named):
        return net(EVERYTHING, SAMPLERS, "batch_size: 4 shuffle: true rand_skip: 5", **named)

    def test_the_seed_decides(self):
        first = batches(self.augmenting(), 4)
        assert same(first, batches(self.augmenting(), 4))
        assert not same(first, batches(self.augmenting(seed=1), 4))

    def test_it_resumes_exactly(self):
        first, resumed = self.augmenting(), self.augmenting(seed=1)
        batches(first, 5)
        resumed.layers[0].load_state(first.layers[0].save_state())
        assert same(batches(first, 4), batches(resumed, 4))

    def test_threads_change_nothing(self, monkeypatch):
        monkeypatch.setattr(workers, "thread_count", lambda: 3)
        monkeypatch.setattr(workers, "SMALL_IMAGE", 0)
        shared = batches(self.augmenting(), 4)
        monkeypatch.setattr(workers, "thread_count", lambda: 1)
        assert same(shared, batches(self.augmenting(), 4))

    def test_ranks_take_records_in_turn_and_augment_them_differently(self, monkeypatch):
        def classes(batch):
            reader = net("resize_param { height: 4 width: 4 }", data=f"batch_size: {batch} shuffle: true")
            return [label for _, labels in batches(reader, 11) for label in labels[0, 0, :, 1]]

        stream, mirrors = classes(6), set()
        assert sorted(stream[:11]) == sorted(stream[11:22]) == list(range(1, 12))
        assert stream[:11] != stream[11:22]
        monkeypatch.setattr("caffelite.device._solver_count", 3)
        for rank in range(3):
            monkeypatch.setattr("caffelite.device._solver_rank", rank)
            assert classes(2) == stream[rank::3]
            ((_, labels),) = batches(net("mirror: true resize_param { height: 4 width: 4 }", data="batch_size: 33"))
            by_class = {row[1]: row[3] for row in labels[0, 0, :11]}
            originals = [scene(int(n) - 1).annotation_group[0].annotation[0].bbox.xmin for n in by_class]
            mirrors.add(tuple(np.not_equal(list(by_class.values()), originals)))
        assert len(mirrors) == 3


@pytest.mark.parametrize("kind", ["Data", "raw Data", "ImageData"])
def test_other_layers_resize_filter_and_crop(kind):
    images = [np.random.default_rng(n).integers(256, size=(3, 9 + n, 14), dtype=np.uint8) for n in range(2)]
    fill(array_to_datum(image) if "raw" in kind else Datum(data=png(image), encoded=True) for image in images)
    for number, image in enumerate(images):
        Path(f"{number}.png").write_bytes(png(image))
    Path("list").write_text("0.png 0\n1.png 0\n")
    named = {"kind": kind.split()[-1], "source": "list" if kind == "ImageData" else "db"}
    transform = "resize_param { height: 6 width: 8 } noise_param { inverse: true } crop_h: 2 crop_w: 4"
    reader = net(transform, phase=caffelite.TEST, **named)
    assert reader.blobs["x"].data.shape == (2, 3, 2, 4)
    assert_array_equal(batches(reader)[0][0], [255 - resize(image, 6, 8)[:, 2:4, 2:6] for image in images])

    transform = "resize_param { height: 6 width: 8 interp_mode: [NEAREST, CUBIC] }"
    stream, resumed = batches(net(transform, **named), 40), net(transform, **named)
    assert len({images.tobytes() for images, _ in stream}) == 4
    resumed.layers[0].skip(35)
    assert same(batches(resumed, 5), stream[35:])

    with pytest.warns(CaffeWarning, match="ignores emit_constraint, distort_param, expand_param in transform_param"):
        net("emit_constraint {} distort_param {} expand_param {}", **named)


@pytest.mark.parametrize(
    ("transform", "own", "complaint"),
    [
        ("resize_param { height: 3 }", "", "needs a height and a width"),
        ("resize_param { height: 99999 width: 99999 }", "", "would grow to 99999 x 99999"),
        ("crop_h: 3", "", "both crop_h and crop_w"),
        ("crop_h: 3 crop_w: 3 crop_size: 3", "", "both crop_size and crop_h"),
        ("crop_h: 3 crop_w: 300", "", "key '00': crop_h is 3 and crop_w 300"),
        ("expand_param { max_expand_ratio: 0.5 }", "", "expand_param: max_expand_ratio must be from 1 to 100"),
        ("distort_param { hue_prob: nan }", "", "distort_param: hue_prob must be from 0 to 1"),
        ("distort_param { contrast_prob: 1 contrast_lower: 2 }", "", "contrast_lower is 2, which is above"),
        ("noise_param { saltpepper: true }", "", "needs a value"),
        ("", "batch_sampler {} batch_sampler { sampler { min_scale: 0 } }", "batch_sampler 2: min_scale must be"),
        ("", "batch_sampler { max_trials: 4000000000 }", "the limit is 10,000"),
    ],
)
def test_bad_settings_are_refused_at_once(transform, own, complaint):
    fill([scene(0)])
    with pytest.raises(CaffeError, match=f"layer 'd'.*{complaint}"):
        net(transform, own)


def test_the_source_is_asked_for_where_it_belongs():
    with pytest.raises(DefinitionError, match=r"\bdata_param needs a source"):
        net(source="")


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (array_to_datum(np.zeros((3, 4, 4), np.uint8)), "not an AnnotatedDatum"),
        (b"\x0a\xff", "not an AnnotatedDatum"),
        (AnnotatedDatum(datum=scene(0).datum), "has no type"),
        (AnnotatedDatum(datum=Datum(data=b"junk", encoded=True), type=0), "not an image"),
        (record(np.zeros((3, 4, 4))), "holds floats"),
        (record(np.zeros((1, 4, 4), np.uint8), encoded=True), "force_color"),
        (record(np.zeros((3, 4, 4), np.uint8), [(1, 0, 0, np.nan, 1)]), "not a finite number"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_named(bad, complaint):
    fill([scene(0), bad])
    with pytest.raises(CaffeError, match=f"Database db.*, key '01': .*{complaint}"):
        net("resize_param { height: 8 width: 8 }").forward()


def test_large_images_are_decoded_and_resized_on_the_workers(monkeypatch):
    threads = {}

    def noting(name, function):
        def noted(*arguments):
            threads[name] = threading.current_thread().name
            return function(*arguments)

        return noted

    fill([record(np.zeros((3, 128, 128), np.uint8), encoded=True)])
    reader = net("resize_param { height: 8 width: 8 }")
    monkeypatch.setattr(workers, "thread_count", lambda: 2)
    monkeypatch.setattr(annotated, "decode_datum", noting("decode", annotated.decode_datum))
    monkeypatch.setattr(resizer, "resample", noting("resize", resizer.resample))
    reader.forward()
    assert threads == {"decode": "caffelite-decode", "resize": "caffelite-decode"}


@pytest.mark.parametrize(
    ("block", "settings", "field"),
    [
        ("window_data", 'source: "windows" fg_fraction: 1', "resize_param { height: 2 width: 2 }"),
        ("image_data", 'source: "list"', "force_gray: true"),
    ],
)
def test_no_field_is_ignored_in_silence(block, settings, field):
    Image.new("RGB", (4, 4)).save("a.png")
    Path("list").write_text("a.png 0")
    Path("windows").write_text("# 0\na.png\n3 4 4\n1\n1 1 0 0 3 3\n")
    kind = block.title().replace("_", "")
    text = f'type: "{kind}" top: "x" top: "l" {block}_param {{ batch_size: 1 {settings} }}'
    with pytest.warns(CaffeWarning, match=f"ignores {field[:10]}.*, which {kind} does not apply"):
        caffelite.Net(f'layer {{ name: "d" {text} transform_param {{ crop_size: 2 {field} }} }}', caffelite.TRAIN)
