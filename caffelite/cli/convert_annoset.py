"""Make a database of images and their boxes for a detector, from VOC, COCO or YOLO annotations.

ANNOTATIONS is a COCO file, a folder of VOC or YOLO files, or a list file. Without it, they are found in ROOT.
Each line of a list file has an image and its annotation file, or only the name of an image.
The label map is saved as labelmap.prototxt in the database's folder.

examples:
  caffelite convert_annoset -encoded photos train_lmdb -test_db test_lmdb
  caffelite convert_annoset -encoded val2017 annotations/instances_val2017.json test_lmdb
  caffelite convert_annoset -encoded -label_map_file train_lmdb/labelmap.prototxt export/valid test_lmdb
  caffelite convert_annoset --anno_type=detection --label_map_file=map.prototxt --shuffle=False data/ list.txt db
"""

from argparse import Namespace
from typing import get_args

from caffelite.cli.converting import add_image_flags, add_output_flags, image_options, output_options, report
from caffelite.cli.flags import Parser
from caffelite.datasets import Fitting, ImageFormat, convert_annoset
from caffelite.tools.annotations.finding import LabelType, Unannotated
from caffelite.tools.annotations.plain import read_classes

_PASSED_ON = "anno_type", "label_type", "label_map_file", "check_label", "unannotated", "check_size", "skip_bad"


def configure(parser: Parser) -> None:
    def choice(name: str, choices: tuple[str, ...], help: str) -> None:
        parser.flag(name, "|".join(choices), help, type=str.lower, choices=choices)

    parser.add_argument("root", metavar="ROOT", help="the folder that holds the images, at any depth")
    parser.add_argument("annotations", metavar="ANNOTATIONS", nargs="?", help="a COCO file, a folder or a list file")
    parser.add_argument("database", metavar="DB", help="the database to make")
    choice("anno_type", ("classification", "detection"), "by default detection, unless a list file has labels")
    choice("label_type", get_args(LabelType), "the format of each image's annotation file (default: detected)")
    parser.flag("label_map_file", "FILE", "a LabelMap that gives the classes their labels (default: a new one)")
    parser.switch("check_label", "refuse a label map that has a name twice")
    choice("unannotated", get_args(Unannotated), "what to make of an image with no annotation file (default: an error)")
    parser.switch("clip_boxes", "cut boxes to their images and leave out empty ones, which are otherwise errors")
    choice("trust_size", ("annotation", "image"), "which size the boxes were drawn at, if the two differ in shape")
    parser.switch("unturned", "the boxes were drawn on photos as they are stored, without their EXIF rotation")
    add_image_flags(parser)
    parser.flag("min_dim", "N", "enlarge an image whose shorter side is below this", type=int, default=0)
    parser.flag("max_dim", "N", "shrink one whose longer side is above this", type=int, default=0)
    parser.switch("skip_bad", "leave out unreadable images and those with a bad annotation, and count them")
    add_output_flags(parser, "YOLO's YAML file, or a name on each line. The first gets label 1, and is YOLO's class 0")


def run(flags: Namespace) -> None:
    form = ImageFormat(**image_options(flags), min_dim=flags.min_dim, max_dim=flags.max_dim)
    fitting = Fitting(flags.clip_boxes, flags.trust_size, flags.unturned)
    options = {name: getattr(flags, name) for name in _PASSED_ON} | output_options(flags, read_classes)
    report(convert_annoset(flags.root, flags.annotations, flags.database, form, fitting, **options))
