"""`caffelite evaluate`, beside scikit-learn."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import caffelite
from caffelite.data import writing
from caffelite.errors import CaffeError, CaffeWarning
from caffelite.tools.evaluation import evaluate

WEIGHTS = "w.caffemodel"
DATA = 'type: "Data" data_param { source: "db" batch_size: 16 }'
ACCURACY = 'layer { name: "accuracy" type: "Accuracy" bottom: "y" bottom: "label" top: "accuracy" }'


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def define(source=DATA, head=ACCURACY, tops='top: "data" top: "label"'):
    """A net whose scores are its data."""
    Path("net.prototxt").write_text(
        f"""layer {{ name: "source" {tops} {source} }}
            layer {{ name: "same" type: "Scale" bottom: "data" top: "y" }}
            {head}"""
    )
    caffelite.Net("net.prototxt", caffelite.TEST).save(WEIGHTS)
    return "net.prototxt", WEIGHTS


def store(arrays, labels, path="db"):
    with writing(path) as db:
        for array, label in zip(arrays, labels, strict=True):
            db.append(np.reshape(array, (*np.shape(array), 1, 1)[:3]), int(label))


def noisy(count=101, classes=8, path="db"):
    random = np.random.default_rng(count)
    true = random.integers(classes - 1, size=count)  # the last class never occurs
    scores = (random.normal(size=(count, classes)) + 1.5 * np.eye(classes)[true]).astype(np.float32)
    store(scores, true, path)
    return true, scores


def column(result, name):
    return [np.nan if row[name] is None else row[name] for row in result.classes]


def dense(result):
    matrix = np.zeros((len(result.classes),) * 2, int)
    for cell, count in result.confusion.items():
        matrix[cell] = count
    return matrix


@pytest.mark.parametrize("settings", ["batch_size: 16", "batch_size: 250", "batch_size: 7 shuffle: true rand_skip: 50"])
def test_a_classifier_agrees_with_scikit_learn(settings):
    true, scores = noisy()
    result = evaluate(*define(f'type: "Data" data_param {{ source: "db" {settings} }}'), mistakes=5)
    predicted, labels = scores.argmax(axis=1), range(8)
    expected = metrics.precision_recall_fscore_support(true, predicted, labels=labels, zero_division=np.nan)
    for name, values in zip(("precision", "recall", "f1", "examples"), expected, strict=True):
        np.testing.assert_allclose(column(result, name), values)
    assert (result.kind, result.examples) == ("classification", 101)
    assert result.summary == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(true, predicted),
            "top_5_accuracy": metrics.top_k_accuracy_score(true, scores, k=5, labels=labels),
            "mean_recall": metrics.recall_score(true, predicted, average="macro", zero_division=np.nan),
            "mean_f1": metrics.f1_score(true, predicted, average="macro"),
        }
    )
    np.testing.assert_array_equal(dense(result), metrics.confusion_matrix(true, predicted, labels=labels))
    worst = np.argsort(scores[range(101), true] - scores.max(axis=1))[:5]
    assert result.mistakes == [{"example": f"{n:010d}", "true": true[n], "predicted": predicted[n]} for n in worst]


def test_distances_are_ranked_from_the_lowest():
    true, distances = noisy()
    head = 'layer { type: "Accuracy" bottom: ["y", "label"] top: "accuracy" accuracy_param { min_is_better: true } }'
    result = evaluate(*define(head=head))
    assert result.summary["accuracy"] == pytest.approx(metrics.accuracy_score(true, distances.argmin(axis=1)))


def test_a_segmenter_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    true = random.choice([0, 1, 2, 255], (11, 1, 6, 9))
    scores = random.normal(size=(11, 5, 6, 9)).astype(np.float32) + (true == np.arange(5)[:, None, None])
    scores[:, 4] = -9  # a class that neither occurs nor is predicted
    with h5py.File("rows.h5", "w") as file:
        file["data"], file["label"] = scores, true
    Path("rows.txt").write_text("rows.h5")
    loss = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: ["y", "label"] loss_param { ignore_label: 255 } }'
    result = evaluate(
        *define('type: "HDF5Data" hdf5_data_param { source: "rows.txt" batch_size: 4 shuffle: true }', loss)
    )

    counted, best = true[:, 0] != 255, scores.argmax(axis=1)
    pixels = true[:, 0][counted], best[counted]
    np.testing.assert_allclose(column(result, "iou"), [*metrics.jaccard_score(*pixels, average=None), np.nan])
    assert result.summary["mean_iou"] == pytest.approx(metrics.jaccard_score(*pixels, average="macro"))
    assert result.summary["pixel_accuracy"] == pytest.approx(metrics.accuracy_score(*pixels))
    np.testing.assert_array_equal(dense(result), metrics.confusion_matrix(*pixels, labels=range(5)))
    wrong = ((best != true[:, 0]) & counted).sum(axis=(1, 2)) / counted.sum(axis=(1, 2))
    assert result.mistakes[0] == {"example": f"rows.h5, row {wrong.argmax()}", "wrong": wrong.max()}
    assert len(result.save("out")) == 3


def test_images_are_cropped_in_the_centre_and_never_mirrored():
    """The class is the brightest pixel of the crop."""
    lines = []
    for number in range(9):
        image = np.zeros((4, 4), np.uint8)
        image[1 + number % 4 // 2, 1 + number % 2] = 200
        Image.fromarray(image).save(f"{number}.png")
        lines.append(f"{number}.png {number % 4 if number != 6 else 0}")
    Path("list.txt").write_text("\n".join(lines))
    source = """type: "ImageData" image_data_param { source: "list.txt" batch_size: 4 is_color: false shuffle: true }
                transform_param { crop_size: 2 mirror: true mean_value: 50 scale: 0.01 }"""
    head = """layer { name: "flat" type: "Flatten" bottom: "y" top: "flat" }
              layer { name: "prob" type: "Softmax" bottom: "flat" top: "prob" }"""
    result = evaluate(*define(source, head))
    assert result.mistakes == [{"example": "6.png", "true": 0, "predicted": 2}]
    result.save("out")
    with Image.open("out/mistakes.png") as sheet:
        assert (sheet.getpixel((20, 20)), sheet.getpixel((20, 100))) == ((0, 0, 0), (200, 200, 200))


def test_a_segmenters_crops_are_centred_and_all_of_its_ignored_labels_are_left_out():
    """The class is the brightest channel, but only in the middle of each image."""
    random = np.random.default_rng(0)
    masks = random.choice([0, 1, 2, 7, 255], (5, 8, 8)).astype(np.uint8)
    for number, mask in enumerate(masks):
        image = np.zeros((8, 8, 3), np.uint8)
        image[2:6, 1:7] = 200 * (mask[2:6, 1:7, None] == [2, 1, 0])
        Image.fromarray(image).save(f"{number}.png")
        Image.fromarray(mask).save(f"{number}.mask.png")
    Path("pairs.txt").write_text("".join(f"{n}.png {n}.mask.png\n" for n in range(5)))
    source = """type: "DenseImageData" dense_image_data_param {
                  source: "pairs.txt" batch_size: 2 mirror: true shuffle: true crop_height: 4 crop_width: 6 }"""
    head = """layer { name: "a" type: "SegAccuracy" bottom: ["y", "label"] top: "a"
                      seg_accuracy_param { ignore_label: [7, 255] } }"""
    result = evaluate(*define(source, head))
    assert result.confusion == {(label, label): (masks[:, 2:6, 1:7] == label).sum() for label in range(3)}


def test_labels_may_have_a_database_of_their_own():
    true, scores = noisy()
    store(true.astype(np.float32)[:, None], true, "labels")
    store(true.astype(np.float32)[:50, None], true[:50], "fewer")
    labels = 'layer {{ name: "truth" type: "Data" top: "label" data_param {{ source: "{}" batch_size: 16 }} }}'.format
    result = evaluate(*define(head=labels("labels") + ACCURACY, tops='top: "data"'))
    assert result.summary["accuracy"] == metrics.accuracy_score(true, scores.argmax(axis=1))
    with pytest.raises(CaffeError, match=r"101 examples.*50 examples"):
        evaluate(*define(head=labels("fewer") + ACCURACY, tops='top: "data"'))


def test_the_last_accuracy_is_scored_unless_another_is_named():
    true, scores = noisy()
    head = f"""{ACCURACY} layer {{ name: "minus" type: "Power" bottom: "y" top: "z" power_param {{ scale: -1 }} }}
        layer {{ name: "b" type: "Accuracy" bottom: ["z", "label"] top: "b" accuracy_param {{ ignore_label: 2 }} }}
        layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: ["y", "label"] top: "loss" }}"""
    files = define(head=head)
    assert evaluate(*files).summary["accuracy"] == np.mean((scores.argmin(axis=1) == true)[true != 2])
    assert evaluate(*files, layer="accuracy").summary["accuracy"] == np.mean(scores.argmax(axis=1) == true)


def test_the_command_takes_a_solver_and_another_database(run):
    noisy()
    true, scores = noisy(30, path="other")
    Path("other/labels.txt").write_text("[bold]a[/bold]\n\x1b[31mred\n$x$ é猫\n", encoding="utf-8")
    define(head=ACCURACY.replace('top: "accuracy"', 'top: "accuracy" include { stage: "val" }'))
    Path("solver.prototxt").write_text('net: "net.prototxt" test_iter: 1 test_interval: 1 test_state { stage: "val" }')
    output = run(f"evaluate -solver solver.prototxt -weights {WEIGHTS} -database other")
    assert all(text in output for text in ("[bold]a[/bold]", r"\x1b[31mred", "$x$ é猫"))
    assert f"{np.mean(scores.argmax(axis=1) == true):.4f}" in output
    report = json.loads(Path("evaluation/report.json").read_text())
    assert [row["name"] for row in report["classes"][1:4]] == ["\x1b[31mred", "$x$ é猫", "3"]
    assert report["classes"][7]["recall"] is None
    assert sum(count for _, _, count in report["confusion"]) == report["examples"] == 30


def test_another_database_that_numbers_its_classes_differently():
    for path, names in ("db", "cat\ndog"), ("other", "dog"):
        noisy(path=path)
        Path(path, "labels.txt").write_text(names)
    with pytest.warns(CaffeWarning, match="label 0 is 'cat' in db, but 'dog' in other"):
        evaluate(*define(), database="other")


def test_a_thousand_classes_give_a_short_table_and_a_small_matrix(run):
    noisy(300, 1000)
    define()
    output = run(f"evaluate -model net.prototxt -weights {WEIGHTS}")
    assert len(output.splitlines()) < 40
    assert len(json.loads(Path("evaluation/report.json").read_text())["classes"]) == 1000
    with Image.open("evaluation/confusion.png") as matrix:
        assert max(matrix.size) < 2000


def test_a_perfect_net_leaves_no_sheet_of_an_earlier_run():
    noisy()
    store(np.eye(8, dtype=np.float32), range(8), "easy")
    evaluate(*define()).save("out")
    evaluate(*define(), database="easy").save("out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["confusion.png", "report.json"]


def test_with_every_label_ignored_there_are_no_scores():
    store(np.eye(2, dtype=np.float32), [1, 1])
    result = evaluate(*define(head=ACCURACY[:-1] + "accuracy_param { ignore_label: 1 } }"))
    assert set(result.summary.values()) == {None}
    assert len(result.save("out")) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-database wrong", "'0000000001' has label 8"),
        ("-database nan", "the scores of '0000000000' are NaN"),
        ("-database missing", "missing"),
        ("-weights ,", "no weights"),
        ("-layer acuracy", "Did you mean 'accuracy'"),
        ("-labels missing.txt", "missing.txt"),
        ("-solver net.prototxt", "either -model or -solver"),
        ("-output net.prototxt", "is not a folder"),
        ("-model deploy.prototxt", "no data layer"),
        ("-model headless.prototxt", "nothing to score"),
        ("-model renamed.prototxt", "no layer names in common"),
    ],
)
def test_bad_input(run, flags, message):
    noisy()
    store(np.ones((2, 8), np.float32), [0, 8], "wrong")
    store(np.full((1, 8), np.nan, np.float32), [0], "nan")
    text = Path(define()[0]).read_text()
    Path("deploy.prototxt").write_text('layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 1 } } }')
    Path("headless.prototxt").write_text(text.replace(ACCURACY, ""))
    Path("renamed.prototxt").write_text(text.replace('"same"', '"other"'))
    assert message in run(f"evaluate -model net.prototxt -weights {WEIGHTS} {flags}", status=1)
    assert not Path("evaluation").exists()
