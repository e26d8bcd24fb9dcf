"""Count the projects in a folder whose nets all open, and say what stops the others.

    python scripts/count_opening_nets.py FOLDER [WORD...]

FOLDER has a manifest.tsv with the columns path, repo and kind (deploy or train). Words choose the paths that hold them.

A net opens if it parses, and is built without weights: a deploy net in TEST, and a train net in TRAIN if it has data
for that, and in TEST if it has data for that alone. Nothing is run.

A project's data and Python modules are not at hand, so:

- A layer of images is replaced by an Input of the size that it states, or else of 224 x 224, with its usual labels.
- DetectionEvaluate goes without its list of the images' sizes.
- The tops of other data layers and of Python layers have no known shape. A layer that reads such a blob is not set up:
  its type and settings must be known, and it must have the right number of tops, and of bottoms that exist.
"""

import argparse
import csv
import warnings
from collections import defaultdict
from pathlib import Path

from caffelite import TEST, TRAIN, CaffeError, Net
from caffelite.engine import Blob
from caffelite.errors import DefinitionError, blaming
from caffelite.layers import create_layer
from caffelite.net.filtering import is_included
from caffelite.proto import NetDefinition, read_net
from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter, NetState

BATCH = 2
SIDE = 224


def stand_in_shapes(layer: LayerParameter) -> list[tuple[int, ...]]:
    """The shapes of a data layer's first tops, as far as they can be told."""
    transform, listed = layer.transform_param, layer.image_data_param
    dense = layer.dense_image_data_param
    sizes = [
        (transform.crop_size, transform.crop_size),
        (transform.crop_h, transform.crop_w),
        (transform.resize_param.height, transform.resize_param.width),
        (listed.new_height, listed.new_width),
        (dense.new_height, dense.new_width),
    ]
    size = next(filter(all, sizes), (SIDE, SIDE))
    images, masks = (BATCH, 3, *size), (BATCH, 1, *size)
    match layer.type:
        case "Data" | "ImageData" | "WindowData" if len(layer.top) == 2:
            return [images, (BATCH,)]
        case "AnnotatedData":
            return [images, (1, 1, BATCH, 8)]
        case "DenseImageData" | "ImageLabelmapData" | "ImageSegData":
            return [images, masks]
    return []


def reads_files(layer: LayerParameter) -> bool:
    return layer.type.endswith("Data") and layer.type not in ("DummyData", "MemoryData")


def check_without_shapes(param: LayerParameter) -> None:
    layer = create_layer(param)
    tops = max(len(param.top), layer.is_loss)  # a loss that names no top gets one
    layer.check_counts([Blob() for _ in param.bottom], [Blob() for _ in range(tops)])


def build(definition: NetDefinition, state: NetState) -> bool:
    """Raise if the net does not open in this state. Returns whether every layer was set up."""
    known, lines = NetParameter(), []
    shapeless: set[str] = set()
    written: set[str] = set()
    for number, layer in enumerate(definition.param.layer):
        if not is_included(layer, state):
            continue
        if unknown := set(layer.bottom) - written:
            raise DefinitionError(f"{definition.where(number)}: no layer before '{layer.name}' writes '{min(unknown)}'")
        written.update(layer.top)
        if layer.detection_evaluate_param.name_size_file:
            layer.detection_evaluate_param.ClearField("name_size_file")
        if layer.type == "Python":
            shapeless.update(layer.top)
        elif reads_files(layer) or shapeless.intersection(layer.bottom):
            with blaming(f"{definition.where(number)}: layer '{layer.name}'"):
                check_without_shapes(layer)
            shapes = stand_in_shapes(layer)
            shapeless.update(layer.top[len(shapes) :])
            for top, shape in zip(layer.top, shapes, strict=False):
                known.layer.add(name=top, type="Input", top=[top]).input_param.shape.add(dim=shape)
                lines.append(definition.lines[number])
        else:
            known.layer.append(layer)
            lines.append(definition.lines[number])
    Net(NetDefinition(known, definition.origin, lines), state.phase, stages=state.stage)
    return not shapeless


def open_net(path: Path, kind: str) -> bool:
    """Raise if the net does not open. Returns whether every layer was set up."""
    definition = read_net(path)
    training, testing = (NetState(phase=phase, stage=definition.param.state.stage) for phase in (TRAIN, TEST))
    sources = [layer for layer in definition.param.layer if not layer.bottom]
    trains = kind == "train" and any(is_included(layer, training) for layer in sources)
    tests = not trains or any(is_included(layer, testing) and not is_included(layer, training) for layer in sources)
    wholes = [build(definition, state) for state in [training] * trains + [testing] * tests]
    return all(wholes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = list(csv.DictReader((arguments.folder / "manifest.tsv").read_text().splitlines(), delimiter="\t"))
    rows = [row for row in rows if any(word in row["path"] for word in arguments.words or [""])]
    totals = []
    for kind in "deploy", "train":
        projects: dict[str, list[str]] = defaultdict(list)
        for row in (row for row in rows if row["kind"] == kind):
            try:
                outcome = "whole" if open_net(arguments.folder / row["path"], kind) else "in part"
            except CaffeError as error:
                outcome = "fails"
                print(f"{kind}: {str(error).replace(f'{arguments.folder}/', '')}")
            projects[row["repo"]].append(outcome)
        opened = sum("fails" not in outcomes for outcomes in projects.values())
        whole = sum(set(outcomes) == {"whole"} for outcomes in projects.values())
        totals.append(
            f"Every {kind} net opens in {opened} of {len(projects)} projects ({opened / max(len(projects), 1):.1%}). "
            f"In {whole} of them, every layer was set up."
        )
    print(*totals, sep="\n")


if __name__ == "__main__":
    main()
