"""From stored records to batches: Datums, images, the transformer and prefetching."""

from caffelite.data.datum import array_to_datum, datum_to_array, decode_datum, parse_datum
from caffelite.data.images import decode_image
from caffelite.data.prefetch import Prefetcher
from caffelite.data.records import in_order, shuffled
from caffelite.data.transformer import DataTransformer

__all__ = [
    "DataTransformer",
    "Prefetcher",
    "array_to_datum",
    "datum_to_array",
    "decode_datum",
    "decode_image",
    "in_order",
    "parse_datum",
    "shuffled",
]
