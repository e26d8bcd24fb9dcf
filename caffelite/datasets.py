"""The functions of `tools` that make databases and look into them, under one name."""

from caffelite.tools.annoset import convert_annoset
from caffelite.tools.annotations.boxes import Fitting
from caffelite.tools.annotations.numbering import create_label_map
from caffelite.tools.arrays import (
    convert_arrays,
    convert_cifar_data,
    convert_mnist_data,
    convert_mnist_siamese_data,
    read_idx,
)
from caffelite.tools.features import extract_features
from caffelite.tools.image_sizes import get_image_size
from caffelite.tools.imageset import ImageFormat, convert_imageset
from caffelite.tools.inspection import Survey, compute_image_mean, survey
from caffelite.tools.mask_sheets import pair_sheet
from caffelite.tools.output import Split, copy_database
from caffelite.tools.pictures import contact_sheet, export_images

__all__ = [
    "Fitting", "ImageFormat", "Split", "Survey", "compute_image_mean", "contact_sheet", "convert_annoset",
    "convert_arrays", "convert_cifar_data", "convert_imageset", "convert_mnist_data", "convert_mnist_siamese_data",
    "copy_database", "create_label_map", "export_images", "extract_features", "get_image_size", "pair_sheet",
    "read_idx", "survey",
]  # fmt: skip
