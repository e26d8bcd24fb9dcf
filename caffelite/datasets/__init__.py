"""Making databases, and looking into them: the functions behind the data set commands."""

from caffelite.datasets.arrays import convert_arrays, convert_cifar_data, convert_mnist_data, read_idx
from caffelite.datasets.features import extract_features
from caffelite.datasets.imageset import ImageFormat, convert_imageset
from caffelite.datasets.inspection import Survey, compute_image_mean, survey
from caffelite.datasets.output import Split, copy_database
from caffelite.datasets.pictures import contact_sheet, export_images

__all__ = [
    "ImageFormat", "Split", "Survey", "compute_image_mean", "contact_sheet", "convert_arrays", "convert_cifar_data",
    "convert_imageset", "convert_mnist_data", "copy_database", "export_images", "extract_features", "read_idx",
    "survey",
]  # fmt: skip
