"""TensorFlow's record files, read without TensorFlow.

A file is a row of records: an 8-byte length, its checksum, the payload, its checksum. A payload is
a protocol buffer, tf.train.Example, which maps names to lists of bytes, floats or integers.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from data import InputError


def checksum(data: bytes) -> bytes:
    """The CRC as a record stores it: rotated, plus a constant."""
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def records(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:

        def checked(size: int) -> bytes:
            data = file.read(size)
            if len(data) < size or file.read(4) != checksum(data):
                raise InputError(f"{path} is damaged or cut short; delete it to download it again")
            return data

        while file.peek(1):
            yield checked(int.from_bytes(checked(8), "little"))


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The numbered fields of a message. In an Example each is a tag, a length, and that many bytes."""
    at = 0
    while at < len(message):
        number, size, shift = message[at] >> 3, 0, 0
        while shift == 0 or message[at] & 128:  # 7 bits a byte, low bits first; the 8th says "more"
            at += 1
            size, shift = size | (message[at] & 127) << shift, shift + 7
        yield number, message[at + 1 : at + 1 + size]
        at += 1 + size


def varints(data: np.ndarray) -> np.ndarray:
    """Many integers in that 7-bit code, all at once: a clip's flow has 786,432."""
    (ends,) = (data < 128).nonzero()
    sizes = np.diff(ends, prepend=-1)
    values = data[ends].astype(np.int64)
    for back in range(1, sizes.max(initial=0)):
        values = np.where(sizes > back, values << 7 | data[ends - back] & 127, values)
    return values


def example(record: bytes, names: set[str]) -> dict[str, Any]:
    """The lists under these names, as a list of byte strings or as a flat array."""
    ((_, entries),) = fields(memoryview(record))
    found: dict[str, Any] = {}
    for _, entry in fields(entries):
        parts = dict(fields(entry))
        name = str(parts[1], "utf-8")
        if name in names:
            ((kind, content),) = fields(parts[2])
            items = [bytes(item) for _, item in fields(content)]
            if kind == 1:
                found[name] = items
            else:
                packed = np.frombuffer(b"".join(items), np.uint8)
                found[name] = packed.view("<f4") if kind == 2 else varints(packed)
    return found
