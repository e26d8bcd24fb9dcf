"""convert_annoset and its companions, and the `db` commands on what it makes."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from caffelite import Net, datasets
from caffelite.data import Dataset, array_to_datum, read_image, writing
from caffelite.data.annotated import parse_annotated
from caffelite.data.label_map import class_names, disagreement, read_label_map
from caffelite.db import open_db
from caffelite.errors import CaffeError, CaffeWarning
from caffelite.proto.caffe_pb2 import AnnotatedDatum
from caffelite.solvers.label_maps import check_label_maps
from caffelite.tools.annotations.plain import read_classes, read_yolo_set
from caffelite.tools.drawing import class_colour

SSD = Path(__file__).parents[1] / "ssd"
DOG, CAT = ("dog", 10, 5, 30, 15), ("cat", 2.5, 0, 40, 20)  # on 40 x 20 pixels
EXPECTED = {"a": [("dog", 0.25, 0.25, 0.75, 0.75), ("cat", 0.0625, 0, 1, 1)], "b": []}
YOLO = "1 0.5 0.5 0.5 0.5\n0 0.53125 0.5 0.9375 1\n"
SIZE = "<size><width>40</width><height>20</height></size>"


def voc(*objects, size=SIZE):
    """An object on each line, from line 2."""
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    return "\n".join([f"<annotation>{size}", *(template.format(*one) for one in objects), "</annotation>"])


def coco(extra=(), **changes):
    """The first annotation is on line 2."""
    images = [{"id": n, "file_name": f"{name}.png", "width": 40, "height": 20} for n, name in enumerate("ab")]
    categories = [*extra, {"id": 10, "name": "dog", "supercategory": "pets"}, {"id": 9, "name": "cat"}]
    dog = {"id": 7, "image_id": 0, "category_id": 10, "bbox": [10, 5, 20, 10], "note": '"}{\\'} | changes
    cat = {"image_id": "0", "category_id": 9, "bbox": [2.5, 0, 37.5, 20], "segmentation": {"counts": "{"}}
    head = json.dumps({"images": images, "categories": categories})[:-1]
    return f'{head}, "annotations": [\n{json.dumps(dog)},\n{json.dumps(cat)}]}}'


def make(files, folder="set"):
    """None stands for an image of 40 x 20 pixels."""
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 40, 3), dtype=np.uint8)).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def boxes(path="db"):
    """By the stem of each image."""
    names = class_names(path)
    with open_db(path) as db:
        stems = [Path(key.decode()[9:]).stem for key in db.keys()]  # noqa: SIM118
    return {
        stem: [(names[label], *corners) for label, corners in zip(found.labels, found.corners.tolist(), strict=True)]
        for stem, (_, found) in zip(stems, Dataset(path), strict=True)
    }


def refused(run, line):
    message = run(f"convert_annoset {line} db", status=1)
    assert not list(Path().glob("*db*"))
    return message


@pytest.mark.parametrize(
    "flags",
    [
        f"-anno_type=detection -label_map_file={SSD}/labels.prototxt -encoded -encode_type=png",
        # As the fork's create_annoset.py passes them
        f"--anno_type=detection --label_type=xml --label_map_file={SSD}/labels.prototxt --check_label=True --min_dim=0 "
        "--max_dim=0 --resize_height=0 --resize_width=0 --backend=lmdb --shuffle=False --check_size=False "
        "--encode_type=png --encoded=True --gray=False",
    ],
)
def test_the_records_are_those_of_the_fork(run, flags):
    run(f"convert_annoset {flags} {SSD}/ {SSD}/test.txt db")
    with open_db("db") as ours, open_db(SSD / "test_db") as theirs:
        assert list(ours) == list(theirs) and len(theirs) == 16
    assert class_names("db") == {0: "none_of_the_above", 1: "red", 2: "blue"}


def test_the_forks_database_is_read(run):
    image, found = Dataset(SSD / "test_db")[0]
    assert_array_equal(image, read_image(SSD / "test/0.png"))
    assert found.labels.tolist() == [1]
    assert_allclose(found.corners * [50, 49, 50, 49], [[14, 1, 35, 24]], rtol=1e-6)
    assert "All 16 records are sound" in run(f"db check {SSD}/test_db")
    assert "Boxes    16, of which" in run(f"db inspect {SSD}/test_db")


PAIR = {"a.png": None, "b.png": None}
ROBOFLOW_ROOT = [{"id": 0, "name": "pets", "supercategory": "none"}]
LAYOUTS = {
    "LabelImg's VOC": ("set", PAIR | {"a.xml": voc(DOG, CAT), "b.xml": voc()}),
    "LabelImg's YOLO": ("set", PAIR | {"a.txt": YOLO, "b.txt": "", "classes.txt": "cat\ndog\n"}),
    "two folders": (
        "set/in set/out",
        {"in/a.png": None, "in/b.png": None, "out/a.xml": voc(DOG, CAT), "out/b.xml": voc()},
    ),
    "VOC's own, with a list": (
        "set set/ImageSets/Main/val.txt",
        dict.fromkeys(["JPEGImages/a.png", "JPEGImages/b.png", "JPEGImages/c.png", "SegmentationClass/a.png"])
        | {"Annotations/a.xml": voc(DOG, CAT), "Annotations/b.xml": voc(), "ImageSets/Main/val.txt": "a\nb\n"},
    ),
    "CVAT's VOC": (
        "set",
        {
            "JPEGImages/a.png": None,
            "JPEGImages/b.png": None,
            "Annotations/a.xml": voc(DOG, CAT),
            "Annotations/b.xml": voc(),
        }
        | {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::\ndog:::\n"},
    ),
    "CVAT's COCO": (
        "set",
        {"images/default/a.png": None, "images/default/b.png": None, "annotations/instances_default.json": coco()},
    ),
    "CVAT's YOLO": (
        "set set/train.txt",
        {f"obj_train_data/{name}": text for name, text in (PAIR | {"a.txt": YOLO, "b.txt": ""}).items()}
        | {"obj.names": "cat\ndog", "train.txt": "data/obj_train_data/a.png\ndata/obj_train_data/b.png\n"},
    ),
    "Ultralytics": (
        "set/images/val set/labels/val",
        {"images/val/a.png": None, "images/val/b.png": None, "labels/val/a.txt": YOLO, "labels/val/b.txt": "\n"}
        | {"data.yaml": "path: ./\nnames:\n  0: cat\n  1: dog\ntrain: train.txt\n"},
    ),
    "Roboflow's COCO": ("set", PAIR | {"_annotations.coco.json": coco(extra=ROBOFLOW_ROOT)}),
    "Roboflow's YOLO, with a polygon": (
        "set/valid",
        {"valid/images/a.png": None, "valid/images/b.png": None, "valid/labels/b.txt": ""}
        | {"valid/labels/a.txt": "1 0.25 0.25 0.75 0.5 0.5 0.75\n0 0.53125 0.5 0.9375 1"}
        | {"data.yaml": "nc: 2\nnames: ['cat', 'dog']\n\nroboflow:\n  version: 1\n"},
    ),
    "YOLO's poses": (
        "set",
        PAIR
        | {"a.txt": YOLO.replace("\n", " 0 0\n"), "b.txt": "", "data.yaml": "kpt_shape: [1, 2]\nnames: [cat, dog]"},
    ),
    "COCO's own": (
        "set set/annotations/instances_val2017.json",
        {"val2017/a.png": None, "val2017/b.png": None, "annotations/instances_val2017.json": coco()},
    ),
    "a list with spaces": (
        "set set/list.txt",
        PAIR | {"my a.xml": voc(DOG, CAT), "b.xml": voc(), "list.txt": "\ufeffa.png\tmy a.xml\r\n\r\nb.png b.xml"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes(run, layout):
    arguments, files = LAYOUTS[layout]
    make(files)
    assert "warning" not in run(f"convert_annoset {arguments} db")
    assert boxes() == EXPECTED
    assert class_names("db") == {0: "background", 1: "cat", 2: "dog"}


def test_the_forks_json_and_text_files(run):
    entries = [
        {"category_id": 18, "bbox": [10, 5, 20, 10], "iscrowd": 1},
        {"category_id": 17, "bbox": [2.5, 0, 37.5, 20]},
    ]
    make({"a.png": None, "a.json": json.dumps({"image": {"width": 40, "height": 20}, "annotation": entries})})
    make({"a.txt": "2 10 5 30 15\n1 2.5 0 40 20\n", "json.txt": "a.png a.json", "txt.txt": "a.png a.txt"})
    Path("names.txt").write_text("17,1,cat\n18,2,dog\n")
    run("create_label_map -include_background -delimiter=, names.txt map")
    for kind in "json", "txt":
        run(f"convert_annoset -label_type {kind} -label_map_file map set set/{kind}.txt {kind}_db")
        assert boxes(f"{kind}_db") == {"a": EXPECTED["a"]}
    assert Dataset("json_db")[0][1].difficult.tolist() == [True, False]


def test_xml_in_any_order_and_spelling(run):
    text = """<?xml version="1.0" encoding="utf-8"?><!-- no size -->
    <annotation verified="yes"><object>
      <bndbox><ymax> 15.0 </ymax><xmax>3e1</xmax><ymin>5</ymin><xmin>10</xmin></bndbox>
      <part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>
      <difficult>1</difficult><name> R&amp;D é </name>
    </object></annotation>"""
    make({"a.png": None, "a.xml": text.replace("\n", "\r\n").encode("utf-8-sig")})
    run("convert_annoset set db")
    assert boxes() == {"a": [("R&D é", 0.25, 0.25, 0.75, 0.75)]}
    assert Dataset("db")[0][1].difficult.tolist() == [True]


def test_boxes_are_grouped_by_class_in_order_of_appearance(run):
    make({"a.png": None, "a.xml": voc(DOG, CAT, DOG)})
    run("convert_annoset set db")
    found = Dataset("db")[0][1]
    assert (found.labels.tolist(), found.instances.tolist()) == ([2, 2, 1], [0, 1, 0])


LAUGHS = '<!DOCTYPE a [\n<!ENTITY a "ha"><!ENTITY b "&a;&a;&a;&a;">]><annotation>&b;</annotation>'


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("a.xml", voc(DOG)[:-16], "a.xml, line 2: not readable as XML"),
        ("a.xml", "", "a.xml, line 1: not readable as XML: no element found"),
        ("a.xml", LAUGHS, "a.xml, line 2: not readable as XML: it declares the entity 'a'"),
        ("a.xml", '<?xml version="1.0" encoding="GBK"?><annotation/>', "a.xml, line 1: not readable as XML"),
        ("a.xml", "<annotations/>", "From CVAT, export as Pascal VOC"),
        ("a.xml", voc(DOG, ("cat", "1,5", 0, 9, 9)), "a.xml, line 3: bad <xmin>: '1,5' is not a number"),
        ("a.xml", voc(("cat", "nan", 0, 9, 9)), "a.xml, line 2: bad <xmin>"),
        ("a.xml", voc(("", 1, 0, 9, 9)), "a.xml, line 2: <name> is empty"),
        ("a.xml", voc(DOG).replace("<ymin>5</ymin>", ""), "line 2: <bndbox> needs one <ymin>, but has 0"),
        ("a.xml", voc(DOG).replace("<name>", "<difficult>2</difficult><name>"), "line 2: <difficult> is 0 or 1"),
        (
            "a.xml",
            voc(DOG, ("cat", 5, 5, 42, 9)),
            "a.xml, line 3: the box of 'cat' from (5, 5) to (42, 9) lies outside",
        ),
        ("a.xml", voc(("cat", 9, 5, 5, 9)), "line 2: the box of 'cat' from (9, 5) to (5, 9) has its corners the wrong"),
        ("a.xml", voc(("cat", 5, 5, 5, 9)), "line 2: the box of 'cat' from (5, 5) to (5, 9) has no area"),
        ("a.xml", voc(DOG, ("Dog", 1, 1, 5, 5)), "a.xml, line 3: 'Dog' and 'dog' look alike"),
        (
            "a.xml",
            voc(DOG).replace("40", "90"),
            "line 1: the size is given as 90 x 20 pixels, but the image is 40 x 20",
        ),
        ("a.txt", "\n0 0.5 0.5 0.5", "a.txt, line 2: a box is `class x y width height`, not 4 numbers"),
        ("a.txt", "cat 0.5 0.5 0.5 0.5", "a.txt, line 1: 'cat' is not a number"),
        ("a.txt", "-1 0.5 0.5 0.5 0.5", "a.txt, line 1: -1 is not the number of a class"),
        ("a.txt", "0 10 5 30 15", "-label_type txt"),
        ("a.txt", "0 0.9 0.5 0.5 0.5", "a.txt, line 1: the box of '0' from (26, 5) to (46, 15) lies outside"),
        ("x.json", coco()[:-5], "x.json, line 3, column"),
        ("x.json", "[]", "x.json is not in COCO's format"),
        ("x.json", "[" * 100_000, "x.json is nested too deeply"),
        ("x.json", "{}", "x.json, line 1: COCO's format needs a list of objects named 'categories'"),
        ("x.json", coco(image_id=5), "x.json, line 2 (id 7): no image has the id 5"),
        ("x.json", coco(category_id=5), "x.json, line 2 (id 7): no category has the id 5"),
        ("x.json", coco(category_id=[1]), "line 2 (id 7): 'category_id' must be a name or a whole number"),
        ("x.json", coco(bbox=[]), "x.json, line 2 (id 7): 'bbox' must be 4 numbers, but is []"),
        ("x.json", coco(bbox=[1, 2, 3, float("nan")]), "x.json, line 2 (id 7): 'bbox' must be 4 numbers"),
        (
            "x.json",
            coco(bbox=[30, 5, 20, 10]),
            "x.json, line 2: the box of 'dog' from (30, 5) to (50, 15) lies outside",
        ),
        ("x.json", coco(extra=[{"id": 9, "name": "cow"}]), "(id 9): two categories have this id"),
        ("x.json", coco().replace("b.png", "c.png"), "x.json, line 1: Could not open file set/c.png"),
        ("x.json", coco(extra=[{"id": 3, "name": "\ud800"}]), "(id 3): the name '\\ud800' has characters"),
        ("a.md", "", "has no annotation files"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_annotation_is_an_error_with_its_place(run, file, content, expected):
    make({"a.png": None, file: content} | (PAIR if file == "x.json" else {}))
    assert expected in refused(run, "set")


def test_an_unknown_class(run):
    make({"a.png": None, "a.xml": voc(CAT, DOG), "names": "cat\ndogs\n"})
    assert "a.xml, line 3: the class 'dog' is not in the label map. Did you mean 'dogs'?" in refused(
        run, "-labels set/names set"
    )
    make({"a.png": None, "a.txt": YOLO, "classes.txt": "cat"}, "yolo")
    assert "a.txt, line 1: class 1 has no name" in refused(run, "yolo")


def test_yolo_without_names_keeps_its_numbers(run):
    make({"a.png": None, "a.txt": "4 0.5 0.5 1 1"})
    run("convert_annoset set db")
    assert class_names("db") == {0: "background", 5: "4"}


@pytest.mark.parametrize(
    "names",
    [
        "names: ['a b', \"c, d\", 'it''s'] # three",
        "names: [a b,\n  'c, d',  # a comment\n  it's\n]\nnc: 3",
        "names:\n- a b\n- 'c, d'\n\n- it's\nnc: 3",
        "names:\n  2: it's\n  # 3: no\n  0: a b  # first\n  1: 'c, d'\ndownload: x",
        "names:\n  0: a b\n  '1': c, d\n  2: \"it's\" # last",
        "names: {0: a b, 1: 'c, d', 2: it's}",
    ],
)
def test_names_in_yaml(tmp_path, names):
    (tmp_path / "data.yaml").write_text(f"train: images\n{names}\n")
    assert read_yolo_set(tmp_path / "data.yaml").names == {0: "a b", 1: "c, d", 2: "it's"}


def test_names_in_yaml_are_text_as_it_was_meant(tmp_path):
    (tmp_path / "data.yaml").write_text('{"names": ["caf\\xE9", no, 007, two\n  lines]}')
    assert list(read_yolo_set(tmp_path / "data.yaml").names.values()) == ["café", "no", "007", "two lines"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nc: 2\nnames: [cat, 'dog", "line 2: not readable as YAML"),
        ("names: " + "[" * 5000, "nested too deeply"),
        ("names: [cat, [dog]]", "'1' is not so"),
        ("names: {first: cat}", "'first' is not so"),
    ],
    ids=["unclosed", "deep", "nested", "unnumbered"],
)
def test_bad_names_in_yaml(tmp_path, text, cause):
    (tmp_path / "data.yaml").write_text(text)
    with pytest.raises(CaffeError, match=f"data.yaml.*{cause}"):
        read_yolo_set(tmp_path / "data.yaml")


def test_labels_may_be_a_yaml_file_of_any_name(run):
    make(PAIR | {"a.txt": YOLO, "b.txt": "", "pets.YML": "nc: 2\nnames: [cat, dog]"})
    run("convert_annoset -labels set/pets.YML set db")
    assert boxes() == EXPECTED


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("map.prototxt", 'item { name: "cat" label: 1 }', "as -label_map_file"),
        ("gap.yaml", "names: {0: cat, 2: dog}", "no name for class 1"),
        ("none.yaml", "nc: 2", "no name for class 0"),
    ],
)
def test_labels_that_are_no_list_of_names(tmp_path, file, text, cause):
    (tmp_path / file).write_text(text)
    with pytest.raises(CaffeError, match=cause):
        read_classes(tmp_path / file)


def test_objects_in_an_element_of_their_own_are_found(run):
    grouped = voc(DOG, CAT).replace("<object>", "<objects><object>").replace("</object>", "</object></objects>")
    assert "<objects>" in grouped
    make(PAIR | {"a.xml": grouped, "b.xml": voc()})
    run("convert_annoset set db")
    assert boxes() == EXPECTED


@pytest.mark.usefixtures("run")
def test_fractions_are_not_taken_for_pixels():
    make({"a.png": None, "a.xml": voc(("cat", 0.1, 0.2, 0.6, 1))})
    with pytest.raises(CaffeError, match=r"a.xml, line \d+: the boxes look like fractions"):
        datasets.convert_annoset("set", None, "db")
    assert not Path("db").exists()


def test_a_pixel_beyond_the_edge_is_cut_off_in_silence(run):
    make({"a.png": None, "a.xml": voc(("cat", -1, -0.3, 41, 21))})
    assert "warning" not in run("convert_annoset set db")
    assert boxes() == {"a": [("cat", 0, 0, 1, 1)]}


def test_clipping_cuts_boxes_and_drops_empty_ones(run):
    make({"a.png": None, "a.xml": voc(("cat", 50, 0, 60, 9), ("dog", 10, 5, 70, 15), ("cat", 5, 5, 5, 9))})
    output = run("convert_annoset -clip_boxes set db")
    assert "cut to the image" in output and "left out" in output
    assert boxes() == {"a": [("dog", 0.25, 0.25, 1, 0.75)]}


@pytest.mark.parametrize(
    ("size", "flag", "expected"),
    [
        ((0, 0), "", (0.25, 0.25, 0.75, 0.75)),
        ((80, 40), "", (0.125, 0.125, 0.375, 0.375)),
        ((80, 20), "-trust_size annotation", (0.125, 0.25, 0.375, 0.75)),
        ((80, 20), "-trust_size image", (0.25, 0.25, 0.75, 0.75)),
    ],
)
def test_a_stated_size_that_is_not_the_images(run, size, flag, expected):
    make({"a.png": None, "a.xml": voc(DOG, size="<size><width>{}</width><height>{}</height></size>".format(*size))})
    run(f"convert_annoset {flag} set db")
    assert boxes() == {"a": [("dog", *expected)]}


@pytest.mark.parametrize("ending", ["xml", "txt"])
def test_a_missing_annotation_takes_a_decision(run, ending):
    make(PAIR | {f"a.{ending}": voc(DOG, CAT) if ending == "xml" else YOLO, "classes.txt": "cat\ndog"})
    assert "'b.png' has no annotation file, as is so for 1 of the 2 images" in refused(run, "set")
    run("convert_annoset -unannotated background set db")
    assert "Skipped 1 of 2" in run("convert_annoset -unannotated skip set less")
    assert (boxes(), boxes("less")) == (EXPECTED, {"a": EXPECTED["a"]})


def test_a_listed_annotation_that_is_missing(run):
    make(PAIR | {"a.xml": voc(DOG), "list": "a.png a.xml\nb.png b.xml"})
    assert "list, line 2: 'b.png' has no annotation file set/b.xml" in refused(run, "set set/list")


def test_a_listed_name_without_an_image(run):
    make({"a.png": None, "a.xml": voc(DOG), "list": "a\nlost"})
    assert "list, line 2: there is no image named 'lost'" in refused(run, "set set/list")
    assert "Wrote 1 record" in run("convert_annoset -skip_bad set set/list db")


def test_skipping_bad_images(run):
    make(PAIR | {"a.xml": voc(DOG, CAT), "b.xml": "<", "c.png": "", "c.xml": voc(), "d.png": None})
    make({"d.xml": voc(("cat", 9, 9, 99, 99))})
    assert "Wrote 1 record" in run("convert_annoset -skip_bad set db")
    assert boxes() == {"a": EXPECTED["a"]}


def test_skipping_an_image_with_a_bad_box_in_coco(run):
    make(PAIR | {"x.json": coco(bbox=[])})
    assert "Skipped 1 of 2" in run("convert_annoset -skip_bad set db")
    assert boxes() == {"b": []}


def test_every_list_of_a_folder_gets_the_same_map(run):
    make(PAIR | {"a.xml": voc(CAT), "b.xml": voc(DOG), "c.xml": "broken", "val.lst": "b"})
    run("convert_annoset set set/val.lst db")
    assert class_names("db") == {0: "background", 1: "cat", 2: "dog"}


def test_names_that_look_the_same_are_one_class(run):
    make({"a.png": None, "a.xml": voc(("th\xe9 vert", 1, 1, 5, 5), ("the\u0301\xa0vert", 1, 1, 5, 5))})
    run("convert_annoset set db")
    assert class_names("db") == {0: "background", 1: "th\xe9 vert"}


def test_folders_that_are_ambiguous_or_mixed(run):
    make({"a.png": None, "a.xml": voc(DOG), "a.txt": YOLO})
    assert "in xml and yolo. Choose one with -label_type" in refused(run, "set")
    make({"a.jpg": None})
    assert "'a.jpg' and 'a.png' in set cannot be told apart" in refused(run, "set")
    make({"train/a.png": None, "train/a.xml": voc(DOG), "valid/a.png": None, "valid/a.xml": voc()}, "all")
    make({"train/lost.xml": voc()}, "all")
    output = run("convert_annoset all db")
    assert "The train and valid folders in all become one set" in output and "lost.xml" in output


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("drawn", ["upright", "stored"])
@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
def test_boxes_stay_on_their_objects_in_a_turned_photo(run, orientation, drawn, ending):
    def extent(bright):
        rows, columns = np.nonzero(bright)
        return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]

    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[8:16, 8:24], exif[0x112] = 255, orientation
    Path("set").mkdir()
    Image.fromarray(stored).save(f"set/a.{ending}", exif=exif)
    upright = read_image(f"set/a.{ending}")[0]
    seen = upright if drawn == "upright" else stored[..., 0]
    size = "<size><height>{}</height><width>{}</width></size>".format(*seen.shape)
    make({"a.xml": voc(("lamp", *extent(seen > 127)), size=size)})
    # The stated size tells a quarter turn.
    output = run(f"convert_annoset -encoded -unturned={drawn == 'stored' and orientation < 5} set db")
    assert ("EXIF" in output) == (orientation > 1)
    for color in None, True:
        image, found = Dataset("db", color)[0]
        assert image.shape[1:] == upright.shape
        assert_allclose(found.corners[0] * (upright.shape[::-1] * 2), extent(image[0] > 127))


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("-min_dim 30", (3, 30, 60)),
        ("-min_dim 30 -max_dim 50 -encoded", (3, 25, 50)),
        ("-max_dim 100 -resize_height 5 -resize_width 5", (3, 20, 40)),
        ("-resize_height 5 -resize_width 7 -gray -encode_type jpg", (1, 5, 7)),
        ("-gray -encoded", (1, 20, 40)),
    ],
)
def test_resizing_leaves_the_boxes_alone(run, flags, shape):
    make({"a.png": None, "a.xml": voc(DOG, CAT)})
    run(f"convert_annoset {flags} set db")
    with open_db("db") as db:
        datum = parse_annotated(next(iter(db))[1]).datum
    assert Dataset("db")[0][0].shape == shape == (datum.channels, datum.height, datum.width)
    assert boxes() == {"a": EXPECTED["a"]}


@pytest.mark.parametrize("mode", ["L", "RGBA", "P"])
def test_every_encoded_record_has_three_channels(run, mode):
    make({"a.xml": voc(DOG)})
    Image.new(mode, (40, 20)).save("set/a.png")
    run("convert_annoset -encoded set db")
    assert Dataset("db")[0][0].shape == (3, 20, 40)


@pytest.mark.parametrize("flag", ["", "--anno_type=classification"])
def test_classification(run, flag):
    run(f"convert_annoset {flag} ./ list.txt db")
    with open_db("db") as db:
        assert not any(parse_annotated(value).HasField("type") for _, value in db)
    assert [label for _, label in Dataset("db")] == [3, 1]
    assert "Labels   2" in run("db inspect db")


def test_a_split_shares_its_map_and_its_rare_classes(run):
    for number in range(10):
        make({f"{number}.png": None, f"{number}.xml": voc(DOG, CAT) if number < 2 else voc(DOG)})
    run("convert_annoset set train -test_db test -test_fraction 0.5")
    assert class_names("train") == class_names("test")
    assert datasets.survey("train").boxes == datasets.survey("test").boxes == {1: 1, 2: 5}


def test_two_databases_do_not_differ_in_silence(run):
    make({"a.png": None, "a.xml": voc(DOG, CAT)}, "many")
    make({"a.png": None, "a.xml": voc(DOG)}, "few")
    run("convert_annoset many train")
    assert "'dog' has label 1 in test, but 2 in train" in run("convert_annoset few test")
    assert disagreement("train", "test") == "label 1 is 'cat' in train, but 'dog' in test"
    assert "warning" not in run("convert_annoset -label_map_file train/labelmap.prototxt few again")
    assert disagreement("train", "again") is None
    Path("test/labelmap.prototxt").write_text('item { name: "none" label: 0 } item { name: "dog" label: 3 }')
    assert disagreement("train", "test") == "'dog' has label 2 in train, but 3 in test"


def test_training_warns_of_databases_that_differ(run):
    nets = []
    for name, objects in {"train": (DOG, CAT), "test": (DOG,)}.items():
        make({"a.png": None, "a.xml": voc(*objects)}, f"{name}_set")
        run(f"convert_annoset {name}_set {name}")
        source = f'data_param {{ source: "{name}" batch_size: 1 }}'
        nets.append(Net(f'layer {{ name: "in" type: "AnnotatedData" top: "data" top: "label" {source} }}'))
    with pytest.warns(CaffeWarning, match="label 1 is 'cat' in train, but 'dog' in test"):
        check_label_maps(nets[0], nets[1:])


def test_a_repeated_name_in_a_map(run):
    make({"a.png": None, "a.xml": voc(DOG), "map": 'item { name: "dog" label: 1 } item { name: "dog" label: 2 }'})
    assert "the name 'dog' is there twice" in refused(run, "-check_label -label_map_file set/map set")
    run("convert_annoset -label_map_file set/map set db")
    assert Dataset("db")[0][1].labels.tolist() == [2]


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("cat\r\n\r\ndog\r\n", "", [("cat", 0, "cat"), ("dog", 1, "dog")]),
        ("cat", "--include_background=true", [("none_of_the_above", 0, "background"), ("cat", 1, "cat")]),
        ("cat  7\ndog\t3", "", [("cat", 7, "cat"), ("dog", 3, "dog")]),
        ("n01;5, hot dog", "-delimiter ',;'", [("n01", 5, "hot dog")]),
        ("cat\nhot dog", "", "names, line 2: 'hot dog' has 2 fields"),
        ("hot dog", "", "names, line 1: bad label (if names hold spaces, pass another -delimiter)"),
        ("cat 0", "-include_background", "names, line 1: 'cat' has label 0"),
        ("\n", "", "names lists no classes"),
    ],
)
def test_create_label_map(run, text, flags, expected):
    Path("names").write_bytes(text.encode())
    if isinstance(expected, str):
        assert expected in run(f"create_label_map {flags} names map", status=1) and not Path("map").exists()
    else:
        run(f"create_label_map {flags} names map")
        assert [(item.name, item.label, item.display_name) for item in read_label_map("map").item] == expected


def test_get_image_size(run):
    Path("pairs.txt").write_text("a.png mask.png\nmy a.png 3\nb.png\n")
    run("get_image_size . pairs.txt out")
    assert Path("out").read_text() == "a 9 12\nmy a 9 12\nb 9 12\n"
    Path("ids").write_text("b 7\na 5\n")
    assert datasets.get_image_size(".", "list.txt", name_id_file="ids") == [("5", 9, 12), ("7", 9, 12)]
    assert "pairs.txt, line 2: ids has no id for 'my a'" in run("get_image_size -name_id_file ids . pairs.txt x", 1)


@pytest.fixture
def db(run):
    make(PAIR | {"a.xml": voc(DOG, CAT, DOG).replace("<name>", "<difficult>1</difficult><name>", 1), "b.xml": voc()})
    Path("names").write_text("cat\ndog\nyak\n")
    run("convert_annoset -noshuffle -labels names set db")


def test_inspect_counts_boxes(run, db):
    assert [" ".join(line.split()).rstrip("# ") for line in run("db inspect db").splitlines()][4:10] == [
        "Boxes 3, of which 1 are difficult",
        "0 to 3 in an image; 1 without any",
        "Classes 2, for a num_classes of 4",
        "1 cat 1",
        "2 dog 2",
        "3 yak 0",
    ]


def test_the_sheet_outlines_boxes(run, db):
    run("db sheet db sheet.png")
    first = Image.open("sheet.png").crop((8, 8, 8 + 224, 8 + 112))
    assert first.getpixel((168, 84)) == class_colour(2)  # the dog's lower right corner


def test_an_export_a_copy_and_the_mean(run, db):
    run("db export db out")
    run("convert_annoset -noshuffle -label_map_file out/labelmap.prototxt out again")
    run("db copy db copy")
    for name in "again", "copy":
        with open_db(name) as other, open_db("db") as first:
            assert [value for _, value in other] == [value for _, value in first]
        assert class_names(name) == class_names("db")
    assert_array_equal(datasets.compute_image_mean("db", "mean"), read_image("set/a.png"))


def test_the_mean_colour_of_images_of_several_sizes(run):
    make({"a.xml": voc(DOG), "b.xml": voc(DOG, size="")})
    Image.new("RGB", (40, 20), (10, 20, 30)).save("set/a.png")
    Image.new("RGB", (50, 50), (30, 40, 50)).save("set/b.png")
    run("convert_annoset set db")
    assert datasets.compute_image_mean("db").ravel().tolist() == [40, 30, 20]


def test_check_names_boxes_that_cannot_be_used(run):
    with writing("db") as writer:
        for key, right in {"beyond": 1.1, "inverted": 0.1, "nan": np.nan, "infinite": np.inf}.items():
            record = AnnotatedDatum(datum=array_to_datum(np.zeros((3, 4, 4), np.uint8)), type=AnnotatedDatum.BBOX)
            record.annotation_group.add(group_label=1).annotation.add(bbox={"xmin": 0.5, "xmax": right, "ymax": 1})
            writer.put(key, record.SerializeToString())
    output = run("db check db", status=1)
    assert "3 of the 4 records" in output and "beyond" not in output
    run("db sheet db sheet.png")
