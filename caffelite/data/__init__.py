"""From stored records to batches: Datums, images, the transformer and prefetching."""

from caffelite.data.dataset import Dataset, Writer, writing
from caffelite.data.datum import array_to_datum, datum_to_array, decode_datum, parse_datum
from caffelite.data.images import decode_image, read_image, read_mask, resize, resize_mask
from caffelite.data.lists import ListedImage, read_image_list
from caffelite.data.prefetch import Prefetcher
from caffelite.data.records import in_order, shuffled
from caffelite.data.transformer import DataTransformer

__all__ = [
    "DataTransformer",
    "Dataset",
    "ListedImage",
    "Prefetcher",
    "Writer",
    "array_to_datum",
    "datum_to_array",
    "decode_datum",
    "decode_image",
    "in_order",
    "parse_datum",
    "read_image",
    "read_image_list",
    "read_mask",
    "resize",
    "resize_mask",
    "shuffled",
    "writing",
]
