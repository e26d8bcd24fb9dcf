"""Small image files of many kinds, some of which no library would write."""

import io
import struct
import zlib
from itertools import cycle

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 21, 35
DEEP = np.random.default_rng(0).integers(65536, size=(HEIGHT, WIDTH, 4), dtype=np.uint16)
DEEP[0, :, :3] = DEEP[0, :, :1]  # a row of grays
NOISE = DEEP.astype(np.uint8)
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def saved(mode, file_format, **options):
    image = Image.frombytes("CMYK" if mode == "CMYK" else "RGBA", (WIDTH, HEIGHT), NOISE.tobytes())
    file = io.BytesIO()
    (image if "A" in mode or mode == "CMYK" else image.convert("RGB")).convert(mode).save(file, file_format, **options)
    return file.getvalue()


def directory(*entries, order="<"):
    """A TIFF header and directory. An entry is a tag, a type, a count, and a value or an offset."""
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    return (
        head + b"".join(struct.pack(f"{order}HHI{'H2x' if e[1:3] == (3, 1) else 'I'}", *e) for e in entries) + bytes(4)
    )


def exif(*entries, order="<"):
    return b"Exif\0\0" + directory(*entries, order=order)


def turn(orientation):
    return 0x112, 3, 1, orientation


def jpeg(*segments):
    """Each segment is a marker and a payload."""
    plain = saved("RGB", "JPEG")
    added = (struct.pack(">BBH", 255, marker, len(payload) + 2) + payload for marker, payload in segments)
    return b"".join([plain[:2], *added, plain[2:]])


def chunk(name, payload):
    return struct.pack(">I", len(payload)) + name + payload + struct.pack(">I", zlib.crc32(name + payload))


def rows(channels, bits):
    values = DEEP[..., :channels].astype(">u2").reshape(HEIGHT, -1, 1).view(np.uint8)
    return [np.packbits(row[:, :bits]).tobytes() for row in np.unpackbits(values, axis=2)]


def png(color_type=2, bits=8, before=b"", after=b"", filters=(0,)):
    """The rows take the `filters` in turn. The stored bytes stay the same, so each gives other pixels."""
    header = chunk(b"IHDR", struct.pack(">IIBB3x", WIDTH, HEIGHT, bits, color_type))
    palette = chunk(b"PLTE", NOISE.tobytes()[-3 << bits :]) if color_type == 3 else b""
    lines = rows({0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[color_type], bits)
    pixels = chunk(b"IDAT", zlib.compress(b"".join(bytes([kind]) + line for kind, line in zip(cycle(filters), lines))))
    return b"\x89PNG\r\n\x1a\n" + header + before + palette + pixels + after + chunk(b"IEND", b"")


def tiff(pixels, photometric, *entries, order="<", deflated=False):
    data = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if deflated else data
    shorts = {256: WIDTH, 257: HEIGHT, 258: 8 * pixels.itemsize, 259: 8 if deflated else 1, 262: photometric}
    shorts |= {273: 256, 277: pixels.shape[2], 279: len(data)}
    entries = sorted([*((tag, 3, 1, value) for tag, value in shorts.items()), *entries])
    return directory(*entries, order=order).ljust(256, b"\0") + data


def netpbm(kind, largest):
    values = DEEP[..., : 3 if kind in (3, 6) else 1].astype(int).ravel() % (largest + 1)
    data = values.astype(">u2" if largest > 255 else "u1").tobytes() if kind > 3 else b"%d " * values.size % (*values,)
    return b"P%d\n# a comment\n%d %d\n%d\n" % (kind, WIDTH, HEIGHT, largest) + data


def bmp(bits, *masks):
    data = b"".join(line + bytes(-len(line) % 4) for line in rows(max(bits // 8, 1), min(bits, 8)))
    header = struct.pack("<IiiHHI20x", 124 if bits == 32 else 40, WIDTH, HEIGHT, 1, bits, 3 if masks else 0)
    header = (header + struct.pack(f"<{len(masks)}I", *masks)).ljust(header[0], b"\0")
    header += NOISE.tobytes()[-4 << bits :] if bits <= 8 else b""
    return b"BM" + struct.pack("<I4xI", 14 + len(header) + len(data), 14 + len(header)) + header + data
