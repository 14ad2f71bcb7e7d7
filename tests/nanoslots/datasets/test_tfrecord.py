"""The TFRecord format's checksums and numbers."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nanoslots.datasets import tfrecord
from tests.helpers.movi_shards import slow_crc, varint


@given(st.binary(min_size=4, max_size=300))
def test_crc(data):
    crc = slow_crc(data)
    assert int.from_bytes(tfrecord.checksum(data), "little") == ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32


@given(st.lists(st.integers(0, 2**62)))
def test_varints(values):
    assert tfrecord.varints(np.frombuffer(b"".join(map(varint, values)), np.uint8)).tolist() == values
