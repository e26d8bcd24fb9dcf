"""DetectionEvaluate, and the average precision of its rows."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import caffelite
from caffelite.errors import CaffeError
from caffelite.net.average_precision import Rankings, average_precision

NOTHING = [[-1] * 8]


def build(settings="num_classes: 3", batch=2):
    return caffelite.Net(
        f"""layer {{ name: "in" type: "Input" top: "data" top: "found" top: "truth" input_param {{
                     shape {{ dim: {batch} }} shape {{ dim: [1, 1, 1, 7] }} shape {{ dim: [1, 1, 1, 8] }} }} }}
            layer {{ name: "judge" type: "DetectionEvaluate" bottom: "found" bottom: "truth" top: "rows"
                     detection_evaluate_param {{ {settings} }} }}""",
        caffelite.TEST,
    )


def judge(net, found, truth):
    for name, rows in ("found", found), ("truth", truth):
        net.blobs[name].reshape(1, 1, *np.shape(rows))
        net.blobs[name].data[...] = rows
    return net.forward()["rows"][0, 0]


def iou(a, b):
    common = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return common / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common)


def naive(found, truth, difficult):
    rows = [[-1, c, sum(t[1] == c and (difficult or not t[7]) for t in truth), -1, -1] for c in (1, 2)]
    taken = set()
    for image, label, score, *box in sorted(found, key=lambda row: (row[0], row[1], -row[2])):
        rivals = [(iou(box, t[3:7]), -n) for n, t in enumerate(truth) if t[:2] == [image, label]]
        overlap, number = max(rivals, default=(0, 0))
        flags = [0, 1]
        if overlap >= 0.5 and truth[-number][7] and not difficult:
            flags = [0, 0]
        elif overlap >= 0.5 and number not in taken:
            flags = [1, 0]
            taken.add(number)
        rows.append([image, label, score, *flags])
    return rows


@pytest.mark.parametrize("difficult", [True, False])
def test_rows_are_those_of_a_plain_loop(difficult):
    random = np.random.default_rng(0)

    def boxes(count):
        start = random.random((count, 2)) * 0.3
        return random.integers(4, size=count), random.integers(1, 3, count), start, start + 0.5

    image, label, start, end = boxes(60)
    found = np.column_stack([image, label, random.random(60), start, end]).astype(np.float32).tolist()
    image, label, start, end = boxes(14)
    truth = np.column_stack([image, label, 0 * image, start, end, random.random(14) < 0.3]).tolist()
    rows = judge(build(f"num_classes: 3 evaluate_difficult_gt: {difficult}"), found, truth)
    assert rows.tolist() == naive(found, truth, difficult)
    assert len({tuple(row[3:]) for row in rows[2:].tolist()}) == 3 - difficult


def test_nothing_found_and_nothing_there():
    rows = judge(build(), [[0] + [-1] * 6, [1] + [-1] * 6], NOTHING)
    assert rows.tolist() == [[-1, 1, 0, -1, -1], [-1, 2, 0, -1, -1]]


def test_sizes_follow_the_images_even_past_one_without_a_row(tmp_path):
    """These boxes overlap by 0.4 as fractions, but by more than half in an image of 2 x 2, where sides count +1."""
    (path := tmp_path / "sizes.txt").write_text("a 900 900\nb 900 900\nc d 2 2\n")
    net = build(f'num_classes: 2 name_size_file: "{path.as_posix()}"')
    flags = [judge(net, [[0, 1, 1, 0, 0, 0.4, 1]], [[0, 1, 0, 0, 0, 1, 1, 0]])[1, 3] for _ in range(5)]
    assert flags == [0, 1, 0, 0, 1]  # images 0, 2, 1, 0 and 2
    assert net.layers[1].save_state() == [10]


def test_padding_is_undone(tmp_path):
    (path := tmp_path / "sizes.txt").write_text("wide 100 400\n")
    settings = f'num_classes: 2 name_size_file: "{path.as_posix()}"'
    padded = "resize_param { resize_mode: FIT_LARGE_SIZE_AND_PAD height: 320 width: 320 }"
    found, truth = [[0, 1, 1, 0, 0, 1, 1]], [[0, 1, 0, 0, 0.375, 1, 0.625, 0]]
    assert judge(build(settings), found, truth)[1, 3] == 0
    assert judge(build(f"{settings} overlap_threshold: 0.99 {padded}"), found, truth)[1, 3] == 1


@pytest.mark.parametrize(
    ("settings", "found", "truth", "message"),
    [
        ("", [[0] * 7], NOTHING, "num_classes must be"),
        ("num_classes: 2 overlap_threshold: 0", [[0] * 7], NOTHING, "overlap_threshold must be"),
        ("num_classes: 2", [[0] * 6], NOTHING, "rows of 7"),
        ("num_classes: 2", [[0, 2, 1, 0, 0, 1, 1]], NOTHING, "a detection has label 2"),
        ("num_classes: 2", [[0] * 7], [[0] * 8], "an object has label 0"),
        ("num_classes: 2", [[np.nan, 1, 1, 0, 0, 1, 1]], NOTHING, "in image nan"),
        ('num_classes: 2 name_size_file: "sizes.txt"', [[0] * 7], NOTHING, "sizes.txt.*line 2"),
    ],
)
def test_bad_input(settings, found, truth, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sizes.txt").write_text("a 1 1\nb 5\n")
    with pytest.raises(CaffeError, match=f"judge.*{message}"):
        judge(build(settings), found, truth)


def test_the_integral_is_scikit_learns_average_precision():
    random = np.random.default_rng(0)
    scores = random.random(500)
    true = random.random(500) < scores
    assert average_precision(scores, true, true.sum(), "Integral") == pytest.approx(
        average_precision_score(true, scores)
    )


@pytest.mark.parametrize(
    ("version", "expected"),
    [("Integral", (1 + 2 / 4 + 3 / 5) / 4), ("MaxIntegral", (1 + 2 * 3 / 5) / 4), ("11point", (3 + 5 * 3 / 5) / 11)],
)
def test_versions(version, expected):
    true = np.array([1, 0, 0, 1, 1, 0], bool)
    assert average_precision(-np.arange(6), true, 4, version) == pytest.approx(expected)


def test_a_recall_of_exactly_seven_tenths_reaches_its_point():
    assert average_precision(np.ones(7), np.ones(7, bool), 10, "11point") == pytest.approx(8 / 11)


def test_every_class_counts_in_the_mean_and_unjudged_rows_do_not():
    rankings = Rankings()
    counts = [[-1, 1, 1, -1, -1], [-1, 2, 0, -1, -1]]
    rankings.add(np.array([*counts, [0, 1, 0.9, 0, 0], [0, 1, 0.5, 1, 0]]))
    rankings.add(np.array([*counts, [0, 1, 0.7, 0, 1], [0, 2, 0.5, 0, 1]]))
    assert (rankings.by_class(), rankings.mean()) == ({1: 0.25, 2: 0}, 0.125)
