"""A plain writer of MOVi's TFRecord files, from the format's specification."""

import io
import struct

import numpy as np
from PIL import Image

from nanoslots import toy
from nanoslots.datasets import tfrecord

TREE = "movi_e/128x128/1.0.0"


# A plain writer of the format, from its specification.


def slow_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def feature(value):
    if isinstance(value, list):
        return field(1, b"".join(field(1, item) for item in value))
    if value.dtype.kind == "f":
        return field(2, field(1, value.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, value.ravel().tolist()))))


def png(array):
    Image.fromarray(array.squeeze()).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def record(seed):
    clip = {name: array[:3] for name, array in toy.make_clip(seed).items()}
    content = {
        "video": [png(x) for x in clip["rgb"]],
        "segmentations": [png(x) for x in clip["segment"]],
        "depth": [png((x.astype(float) * 6553.5).astype(np.uint16)) for x in clip["depth"]],
        "forward_flow": ((clip["forward_flow"].astype(float) + 8) / 16 * 65535).astype(int),
        "metadata/depth_range": np.array([0.0, 10]),
        "metadata/forward_flow_range": np.array([-8.0, 8]),
        "instances/velocities": np.ones((6, 3, 3)) * (np.arange(6) == 1)[:, None, None],
    }
    payload = field(1, b"".join(field(1, field(1, k.encode()) + field(2, feature(v))) for k, v in content.items()))
    size = struct.pack("<Q", len(payload))
    return size + tfrecord.checksum(size) + payload + tfrecord.checksum(payload)
