import json
import mmap
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from xxhash import xxh3_64_intdigest

from hecompile import FileError
from hecompile.common import disk
from hecompile.runtime.formats import container

some_array = st.sampled_from(sorted(container.DTYPES)).flatmap(
    lambda dtype: arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0))
)
some_blocks = st.lists(st.dictionaries(st.text(max_size=5), some_array, max_size=3), max_size=3)


def encoded(blocks):
    return b"".join(container.encode({"kind": "test"}, blocks))


def opened(data):
    reader = container.Reader(memoryview(data), "file")
    reader.verify()
    return reader


def by_the_manual(*frames):
    """A file written from docs/formats.md alone."""
    data, checksum = b"\x89HEC" + struct.pack("<I", 2), 0
    for text, payload in [(b'{"kind":"test"}', b""), *frames, (b"", b"")]:
        frame = struct.pack("<QQ", len(text), len(payload)) + text
        frame += bytes(-(len(data) + len(frame)) % 64) + payload
        checksum = xxh3_64_intdigest(frame, checksum)
        data += frame + struct.pack("<Q", checksum)
    return data


@given(some_blocks)
def test_arrays_come_back_as_they_went_in(blocks):
    data = encoded(blocks)
    assert container.encoded_size({"kind": "test"}, blocks) == len(data)

    def content(block):
        return [(name, a.dtype, a.shape, a.tobytes()) for name, a in block.items()]

    assert list(map(content, opened(data))) == list(map(content, blocks))


def test_the_layout_is_the_documented_one():
    array = np.arange(6, dtype="<u2").reshape(3, 2).T
    payload = array.tobytes().ljust(64, b"\0")
    assert encoded([{"a": array}]) == by_the_manual((b'[["a","<u2",[2,3]]]', payload))


def test_mapped_arrays_are_aligned_and_uncopied(tmp_path):
    (tmp_path / "f").write_bytes(encoded([{"a": np.ones(3, np.uint8), "b": np.ones(5)}] * 2))
    view = disk.mapped(tmp_path / "f")
    assert isinstance(view.obj, mmap.mmap)
    for block in container.Reader(view, "f"):
        for array in block.values():
            assert array.ctypes.data % 64 == 0
            assert np.shares_memory(array, np.frombuffer(view, np.uint8))


def test_every_flipped_bit_and_every_cut_is_refused():
    data = encoded([{"a": np.arange(3)}, {"b": np.ones(2, bool)}])
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(FileError):
            opened(flipped)
    for size in range(len(data)):
        with pytest.raises(FileError, match="cut short"):
            opened(data[:size])
    with pytest.raises(FileError, match="follow its end"):
        opened(data + b"\0")


def test_frames_cannot_be_swapped_or_dropped():
    data = encoded([{"a": np.full(8, value)} for value in (1, 2)])
    start, first, second, end = data[:72], data[72:200], data[200:328], data[328:]
    assert len(first) == len(second) and len(end) == 64
    for changed in (start + second + first + end, start + first + end):
        with pytest.raises(FileError, match="checksum"):
            opened(changed)


def test_a_newer_version_asks_for_an_upgrade():
    data = encoded([])
    with pytest.raises(FileError, match=r"format version 3.*upgrade"):
        opened(data[:4] + struct.pack("<I", 3) + data[8:])


@pytest.mark.parametrize("offset", [8, 16])
def test_a_declared_size_past_the_limit_is_refused(offset):
    data = bytearray(encoded([]))
    struct.pack_into("<Q", data, offset, 1 << 50)
    with pytest.raises(FileError, match="past the format's limit"):
        opened(data)


@pytest.mark.parametrize(
    "table",
    [
        [["a", "|O", [8]]],
        [["a", "<f8", [9]]],
        [["a", "<f8", [-1]]],
        [["a", "<f8", [2**70, 2**70]]],
        [["a", "<f8", [8.0]]],
        [["a", ["<f8"], [8]]],
        [[1, "<f8", [8]]],
        [],
        7,
    ],
)
def test_a_wrong_description_with_a_right_checksum_is_refused(table):
    with pytest.raises(FileError, match="damaged"):
        opened(by_the_manual((json.dumps(table).encode(), bytes(64))))


def test_deep_nesting_is_refused():
    with pytest.raises(FileError, match="not valid JSON"):
        opened(by_the_manual((b"[" * 500_000, b"")))
