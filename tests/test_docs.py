"""The examples in the README and in docs/ run, in the demo's folder with a few more small files.

A page's Python blocks run as one program, and each shell block starts from a fresh folder. A line that calls another
program than caffelite, or whose comment starts with `needs`, is checked without being run. A walkthrough
runs from top to bottom in one folder, on a few pictures and for two iterations.
"""

import gzip
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from caffelite import TEST, Net
from caffelite.cli import demo, main, parser_of
from caffelite.layers import base
from caffelite.net.scales_file import read_scales
from caffelite.proto import parse_text, read_net
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers import solver

pytestmark = pytest.mark.filterwarnings("ignore:A GPU was asked for")

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
WALKTHROUGHS = [name for name in PAGES if name.startswith(("fine-tune-a-", "train-a-", "from-pytorch-"))]

CLASSIFIER = """
layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
        convolution_param { num_output: 4 kernel_size: 8 weight_filler { type: "gaussian" std: 0.001 } } }
layer { name: "prob" type: "Softmax" bottom: "conv1" top: "prob" }
"""
SSD = """
input: "x" input_shape { dim: [1, 3, 1, 1] }
layer { name: "head" type: "DummyData" top: "map" top: "offsets" top: "scores" dummy_data_param {
        shape { dim: [1, 1, 1, 1] } shape { dim: [1, 4] } shape { dim: [1, 2] } data_filler { value: 0.75 } } }
layer { name: "priors" type: "PriorBox" bottom: ["map", "x"] top: "priors" prior_box_param { min_size: 1 } }
layer { name: "found" type: "DetectionOutput" bottom: ["offsets", "scores", "priors"] top: "found"
        detection_output_param { num_classes: 2 } }
"""
YOLO = "[net] width=8 height=8 channels=3 [convolutional] filters=6 size=1 [yolo] classes=1 num=1 anchors=2,2"


def blocks(language):
    return [
        pytest.param(block[2], id=f"{name}:{len(text[: block.end(1)].splitlines())}")
        for name, text in TEXTS.items()
        for block in FENCED.finditer(text)
        if block[1] == language and not (language == "sh" and name in WALKTHROUGHS)
    ]


def write_models():
    """Under the names that the examples give to a user's own."""
    for text, definition, weights in (CLASSIFIER, "deploy", "net"), (SSD, "ssd", "ssd"):
        Path(f"{definition}.prototxt").write_text(text)
        Net(text, TEST).save(f"{weights}.caffemodel")
    Path("yolo.cfg").write_text(YOLO.replace(" ", "\n"))
    Path("yolo.weights").write_bytes(np.int32([0, 2, 0, 0, 0]).tobytes() + np.ones(24, np.float32).tobytes())
    Path("coco.names").write_text("person\n")


def write_data():
    pixels, labels = np.random.default_rng(0).integers(256, size=(10, 8, 8, 3), dtype=np.uint8), np.arange(10) % 2
    photos = [f"{label}/{number}.png" for number, label in enumerate(labels)]
    names = "shoe.png", "dog.jpg", "holiday/beach.jpg", *(f"photos/{photo}" for photo in photos)
    for number, path in enumerate(map(Path, names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number % 10]).save(path)
    Path("train.txt").write_text("".join(f"{photo} {photo[0]}\n" for photo in photos))
    Image.fromarray(pixels[0, ..., 0] % 3).save("photos/mask.png")
    Path("pairs.txt").write_text("".join(f"{photo} mask.png\n" for photo in photos))
    for number in range(5):
        (path := Path(f"labelled/{number}.png")).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels[number]).save(path)
        corners = "<xmin>1</xmin><ymin>1</ymin><xmax>6</xmax><ymax>6</ymax>"
        box = f"<object><name>shoe</name><bndbox>{corners}</bndbox></object>"
        path.with_suffix(".xml").write_text(f"<annotation>{box}</annotation>")
    Path("boxes.txt").write_text("0.png 0.xml\n")
    np.save("images.npy", pixels[..., 0])
    np.save("labels.npy", labels)
    for name, array in ("images-idx3", pixels[..., 0]), ("labels-idx1", labels.astype(np.uint8)):
        header = np.array([0x800 + array.ndim, *array.shape], ">u4")
        Path(f"train-{name}-ubyte.gz").write_bytes(gzip.compress(header.tobytes() + array.tobytes()))
    (cifar := Path("cifar-10-batches-bin")).mkdir()
    for name in "test_batch", *(f"data_batch_{number}" for number in range(1, 6)):
        (cifar / f"{name}.bin").write_bytes(bytes(3073))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The demo is cut to three iterations meanwhile."""
    folder, resources = tmp_path_factory.mktemp("docs"), tmp_path_factory.mktemp("resources")
    recipe = shutil.copytree(demo.RESOURCES, resources, dirs_exist_ok=True) / "lenet_solver.prototxt"
    recipe.write_text(
        recipe.read_text().replace("max_iter: 750", "max_iter: 3").replace("test_iter: 10", "test_iter: 1")
    )
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "RESOURCES", resources)
        assert main(["demo", "."]) == 0
        for path in folder.glob("lenet_iter_3.*"):
            shutil.copy(path, path.with_stem("lenet_iter_750"))
        write_models()
        write_data()
        yield folder


@pytest.fixture
def in_fresh_folder(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "copy"))


@pytest.mark.parametrize(
    "page", [name for name, text in TEXTS.items() if "```python" in text and name not in WALKTHROUGHS]
)
def test_python(page, in_fresh_folder, monkeypatch):
    monkeypatch.setattr(base, "_registry", {name: base._registry[name] for name in base.layer_type_list()})
    monkeypatch.setattr(solver, "_registry", dict(solver._registry))
    opencv4 = SimpleNamespace(dnn=SimpleNamespace(readNetFromCaffe=print))
    monkeypatch.setitem(sys.modules, "cv2", opencv4)
    scope = {"__name__": "example", "image": np.zeros((8, 8, 3), np.uint8), "images": np.zeros((1, 3, 8, 8))}
    for language, code in FENCED.findall(TEXTS[page]):
        if language == "python":
            exec(code, scope)


@pytest.mark.parametrize("block", blocks("sh"))
def test_shell(block, in_fresh_folder, capsys):
    for line in block.splitlines():
        command, _, log = line.partition(" 2> ")
        words = shlex.split(command, comments=True)
        if words[0] != "caffelite" or "# needs" in line:
            check_without_running(words)
        elif words[1] != "draw" or shutil.which("dot"):
            status, errors = main(words[1:]), capsys.readouterr().err
            assert status == 0, errors
            if log:
                Path(log).write_text(errors)


@pytest.mark.parametrize("page", WALKTHROUGHS)
def test_walkthrough(page, in_fresh_folder, monkeypatch):
    for module in ("torch", "onnx", "onnxruntime") if "import torch" in TEXTS[page] else ():
        pytest.importorskip(module)
    scope = {"__name__": "example"}
    for language, code in FENCED.findall(TEXTS[page]):
        if language == "python":
            exec(code, scope)
        for line in code.splitlines() if language == "sh" else []:
            match shlex.split(line, comments=True):
                case ["caffelite", *_] as words if "# needs" in line:
                    check_without_running(words)
                case ["caffelite", "train", "-solver", recipe, *flags]:
                    train_briefly(Path(recipe), flags)
                case ["caffelite", *words]:
                    assert main(words) == 0, line
                case ["python", "scripts/make_scenes.py" as script, folder]:
                    monkeypatch.setattr(sys, "argv", [script, folder, "--train=32", "--test=4"])
                    runpy.run_path(str(ROOT / script), run_name="__main__")
                case ["cp", pattern, folder]:
                    assert [shutil.copy(path, folder) for path in ROOT.glob(pattern)], line
                case ["cd", folder]:
                    monkeypatch.chdir(folder)
                case words:
                    check_without_running(words)


def train_briefly(recipe, flags):
    """The weights get the name that the whole run's would have."""
    text = recipe.read_text()
    recipe.write_text(re.sub(r"(?m)^(max_iter|test_iter): \d+", r"\1: 2", text))
    assert main(["train", "-solver", str(recipe), *flags]) == 0
    param = parse_text(text, SolverParameter)
    Path(f"{param.snapshot_prefix}_iter_2.caffemodel").rename(
        f"{param.snapshot_prefix}_iter_{param.max_iter}.caffemodel"
    )


def check_without_running(words):
    """The commands, flags, scripts, extras and targets that a line names exist."""
    if "caffelite" in words:
        name, *arguments = words[words.index("caffelite") + 1 :]
        parser_of(name).parse(arguments)
    elif words[:2] == ["pip", "install"]:
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert set(re.findall(r"[\[,](\w+)", words[2])) <= set(extras)
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    else:
        (path,) = (ROOT / word for word in words if word.startswith(("scripts/", "tests/")))
        assert path.exists()
        for flag in (word for word in words if word.startswith("--")):
            assert any(f'"{flag}"' in source.read_text() for source in (path, ROOT / "scripts/harness/models.py"))


@pytest.mark.parametrize("block", blocks("protobuf"))
def test_definitions(block):
    assert read_net(block).param.layer


@pytest.mark.parametrize("block", blocks("toml"))
def test_scales(block, tmp_path):
    (tmp_path / "scales.toml").write_text(block)
    assert read_scales(tmp_path / "scales.toml").ranges


@pytest.mark.parametrize("page", PAGES)
def test_no_example_is_overlooked(page):
    assert {language for language, _ in FENCED.findall(TEXTS[page])} <= {"python", "sh", "protobuf", "toml", "text"}
    assert not re.findall(r"\n\n {4}(?:caffelite|python|pip|scripts).*", FENCED.sub("", TEXTS[page]))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", TEXTS[page])):
        path = PAGES[page].parent / (file or page)
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8").lower())
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings)], file
