"""A detector's scores in a solver's tests, in `test` and in `evaluate`, beside those recorded from the SSD fork."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import caffelite
from caffelite.layers.detection.detection_evaluate import Judge
from caffelite.proto.caffe_pb2 import DetectionEvaluateParameter
from caffelite.tools.evaluation import evaluate
from caffelite.tools.evaluation.detection import DetectionScorer
from caffelite.tools.evaluation.scorer import Batch
from caffelite.tools.logs import parse_log
from caffelite.tools.plot import learning_curves

RECORDED = {"11point": 0.537815, "MaxIntegral": 0.537815, "Integral": 0.526223}
FILES = "net.prototxt", "weights.caffemodel"
SOLVER = """net: "net.prototxt" test_iter: 2 test_interval: 1 max_iter: 0 snapshot_after_train: false
            base_lr: 0.001 lr_policy: "fixed" eval_type: "detection" weights: "weights.caffemodel" """


@pytest.fixture(autouse=True)
def recorded(tmp_path, monkeypatch):
    folder = Path(__file__).parents[1] / "ssd"
    for name in *FILES, "labels.prototxt":
        shutil.copyfile(folder / name, tmp_path / name)
    for name in "train_db", "test_db":
        (tmp_path / name).mkdir()
        shutil.copyfile(folder / "test_db" / "data.mdb", tmp_path / name / "data.mdb")
    monkeypatch.chdir(tmp_path)


def edit(pattern, replacement):
    path = Path("net.prototxt")
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count
    path.write_text(text)


@pytest.mark.parametrize(("version", "expected"), RECORDED.items())
def test_the_forks_average_precisions_are_reproduced(run, version, expected):
    Path("solver.prototxt").write_text(f'{SOLVER} ap_version: "{version}" show_per_class_result: true')
    log = run("train -solver solver.prototxt")
    assert f"Test net output #0: detection_eval = {expected}\n" in log
    classes = dict(re.findall(r"\] class(\d): (\S+)", log))
    assert list(classes) == ["1", "2"]
    assert np.mean([*map(float, classes.values())]) == pytest.approx(expected, abs=1e-6)
    assert not list(Path().glob("*.solverstate"))

    test = f"test -model net.prototxt -weights weights.caffemodel -iterations 2 -ap_version {version}"
    assert f"] detection_eval = {expected}\n" in run(test)
    assert re.search(rf"mAP +{expected:.4f}", run("evaluate -solver solver.prototxt -weights weights.caffemodel"))


def test_logs_have_the_score(run):
    Path("solver.prototxt").write_text(
        SOLVER.replace("max_iter: 0", "max_iter: 2 display: 1 show_per_class_result: true")
    )
    Path("log").write_text(run("train -solver solver.prototxt"))
    rows = parse_log("log")[1]
    assert [row["NumIters"] for row in rows] == [0, 1, 2]
    assert rows[0]["detection_eval"] == RECORDED["Integral"]
    assert "test detection_eval" in [
        line.get_label() for panel in learning_curves(["log"]).axes for line in panel.lines
    ]


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("batch_size: 8", "batch_size: 5 shuffle: true rand_skip: 9"),
        ("batch_size: 8", "batch_size: 37"),
        (r'layer { name: "detection_eval".*', ""),
        (
            r'(?s)phase: TRAIN } data_param { source: "train_db"(.*?\n).*?\n',
            r'phase: TEST } data_param { source: "test_db"\1',
        ),
    ],
    ids=["shuffled", "one long batch", "without DetectionEvaluate", "augmented"],
)
def test_evaluate_sees_each_image_once_and_as_it_is(pattern, replacement):
    plain = evaluate(*FILES, threshold=0.2)
    edit(pattern, replacement)
    result = evaluate(*FILES, threshold=0.2)
    assert result.summary["mAP"] == pytest.approx(RECORDED["Integral"], abs=1e-6)
    assert (result.examples, result.confusion, result.mistakes) == (16, plain.confusion, plain.mistakes)


def test_evaluate_agrees_with_scikit_learn():
    """That knows of no objects that were never found, so its recall is scaled."""
    net = caffelite.Net(*FILES, caffelite.TEST)
    rows = np.concatenate([net.forward()["detection_eval"][0, 0] for _ in range(2)])
    result = evaluate(*FILES, labels="labels.prototxt")
    assert [row["name"] for row in result.classes] == ["red", "blue"]
    for row in result.classes:
        _, _, scores, true, _ = rows[(rows[:, 0] >= 0) & (rows[:, 1] == row["label"])].T
        assert row["AP"] == pytest.approx(average_precision_score(true, scores) * true.sum() / row["objects"], abs=1e-6)
    assert len(result.save("out")) == 3


def test_evaluate_measures_in_pixels_as_a_test_does_but_writes_no_result_files():
    Path("sizes.txt").write_text("".join(f"{n} {2 + n % 3 * 40} {3 + n % 2 * 90}\n" for n in range(16)))
    edit("(detection_evaluate_param {)", r'\1 name_size_file: "sizes.txt"')
    expected = caffelite.get_solver(SOLVER).test()["detection_eval"]
    assert expected != pytest.approx(RECORDED["Integral"], abs=1e-3)
    files = 'output_directory: "results" output_format: "VOC" label_map_file: "labels.prototxt"'
    edit("(detection_output_param {)", rf'\1 save_output_param {{ {files} name_size_file: "sizes.txt" }}')
    edit("batch_size: 8", "batch_size: 5")
    assert evaluate(*FILES).summary["mAP"] == pytest.approx(expected)
    assert evaluate(*FILES, database="train_db").summary["mAP"] == pytest.approx(RECORDED["Integral"], abs=1e-6)
    assert not Path("results").exists()


def test_eval_type_scores_the_rows_of_any_layer():
    with Path("net.prototxt").open("a") as file:
        file.write('layer { name: "copy" type: "Power" bottom: "detection_eval" top: "copy" include { phase: TEST } }')
    assert caffelite.get_solver(SOLVER).test() == {"copy": pytest.approx(RECORDED["Integral"], abs=1e-6)}


def test_the_confusion_of_detections():
    left, right, top = [0, 0, 0.4, 1], [0.6, 0, 1, 1], [0, 0, 1, 0.1]
    objects = [[0, 1, 0, *left, 0], [0, 2, 0, *right, 0], [1, 1, 0, *left, 0], [1, 2, 0, *right, 1]]
    found = [
        [0, 2, 0.9, *left],  # of the wrong class, on an object that the next one finds
        [0, 1, 0.8, *left],
        [0, 1, 0.7, *right],  # of the wrong class
        [1, 1, 0.4, *left],  # below the threshold
        [1, 2, 0.9, *right],  # on a difficult object
        [1, 1, 0.6, *top],
        [2, 1, 0.9, *left],  # in an image beyond the end of the data
    ]
    judge = Judge(DetectionEvaluateParameter(num_classes=4, evaluate_difficult_gt=False))
    scorer = DetectionScorer(judge, "Integral", 0.5, {}, most_mistakes=0)
    scorer.add(Batch(0, ["a", "b"], np.float32(found), np.float32(objects), picture=None))
    assert scorer.confusion.cells == {(0, 2): 1, (1, 1): 1, (2, 1): 1, (1, 0): 1, (0, 1): 1}
    assert [row["AP"] for row in scorer.by_class().values()] == [0.75, 0, None]
    assert scorer.summary()["mAP"] == 0.375


def test_a_detectors_train_net_cannot_be_scored(run):
    edit(r'layer { name: "(found|detection_eval)".*', "")
    assert "no DetectionOutput" in run("evaluate -model net.prototxt -weights weights.caffemodel", status=1)
