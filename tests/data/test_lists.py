import pytest

from caffelite.data import read_image_list
from caffelite.errors import CaffeError, CaffeWarning


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "list").write_bytes(text.encode())
        return [(entry.name, *entry.labels) for entry in read_image_list(tmp_path / "list", **options)]

    return read


@pytest.mark.parametrize("form", ["{} 3\n{} 1", "{}\t3\n{}\t1\n", " {}  3 \r\n\r\n{} 1.0\r\n", "\ufeff{} +3\r{} 1e0\r"])
def test_a_list_reads_the_same_however_it_is_typed(read, form):
    assert read(form.format("my é 2.png", "b.png"), integers=True) == [("my é 2.png", 3), ("b.png", 1)]


def test_floats_and_vectors(read):
    assert read("a 1.png 3.7 -.25", label_count=2) == [("a 1.png", 3.7, -0.25)]


def test_no_labels_at_all(read):
    with pytest.warns(CaffeWarning, match="every label is 0"):
        assert read("my a.png\nb") == [("my a.png", 0), ("b", 0)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("\na.png 3.7", {"integers": True}, "line 2: .*'3.7' is not a 32-bit integer"),
        ("a.png cat", {}, "line 1: .*'cat' is not a number"),
        ("a.png nan", {}, "'nan' is not a number"),
        ("a.png 1", {"label_count": 2}, "1 labels, not 2"),
        ("a.png 1\nb.png", {}, "line 2: 'b.png' has no label"),
        ("\n", {}, "lists no images"),
        ("a\0.\0", {}, "UTF-16"),
    ],
)
def test_a_bad_list_is_explained(read, text, options, message):
    with pytest.raises(CaffeError, match=message):
        read(text, **options)
