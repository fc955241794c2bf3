import itertools
import zlib

import numpy as np
import pytest

from batchwell import DataError
from batchwell.codecs import png_kernels
from tests.codecs.support import chunk, dataset_of, noise, pillow, png_of, random_png, with_fast_paths
from tests.support import assert_same

pytestmark = with_fast_paths


def by_kernel(files, shapes, indices=False):
    outs = [np.zeros(shape, np.uint8) for shape in shapes]
    return png_kernels.decode_into([np.frombuffer(data, np.uint8) for data in files], outs, indices), outs


@pytest.mark.parametrize("filters", [[0], [1], [2], [3], [4], range(5)])
def test_every_filter_matches_pillow(filters):
    shapes = list(itertools.product([1, 2, 9, 26], [1, 2, 7, 8, 11, 32, 33, 100], [1, 2, 3, 4]))
    files = [random_png(*shape, seed=seed, filters=filters) for seed, shape in enumerate(shapes)]
    left, outs = by_kernel(files, shapes)
    assert left == []
    assert_same(outs, [pillow(data).reshape(shape) for data, shape in zip(files, shapes, strict=True)])


def test_paeth_breaks_ties_as_pillow_does():
    rows = np.array([0, 1, 2, 254, 255], np.uint8)[noise(200, 201) % 5]
    rows[:, 0] = [0, 4] * 100
    data = png_of(rows, 200, 200, 1)
    assert_same(by_kernel([data], [(200, 200)]), ([], [pillow(data)]))


def test_split_streams_and_ancillary_chunks():
    data = random_png(9, 9, 3, piece=7, extra=chunk(b"tEXt", b"a\0b")) + b"\0" * 10
    assert_same(by_kernel([data], [(9, 9, 3)]), ([], [pillow(data)]))


def test_a_palette_is_decoded_only_to_indices():
    data = random_png(5, 6, 1, colour=3, extra=chunk(b"PLTE", noise(768).tobytes()))
    assert_same(by_kernel([data], [(5, 6)], indices=True), ([], [pillow(data)]))
    assert by_kernel([data], [(5, 6)])[0] == [0]


def test_other_shapes_and_broken_streams_are_left_undone():
    good, rows = random_png(4, 4, 3), bytes(4 * 13)
    files = [good, good, good, good[:-12], b"", png_of(rows[1:], 4, 4, 3), png_of(rows * 2, 4, 4, 3)]
    files += [random_png(4, 4, 3, filters=[5]), random_png(4, 4, 3, extra=chunk(b"NEWS")), good]
    shapes = [(4, 5, 3), (5, 4, 3), (4, 4, 4)] + [(4, 4, 3)] * 7
    assert by_kernel(files, shapes)[0] == list(range(9))


@pytest.mark.parametrize("native", [True, False])
def test_crcs_are_checked_with_and_without_the_kernel(native, monkeypatch, tmp_path):
    monkeypatch.setattr(png_kernels, "CAN_DECODE", native)
    good = random_png(4, 4, 3)
    assert_same(dataset_of(tmp_path, [good])[0]["image"], pillow(good))
    # The stream itself is still sound.
    assert zlib.decompress(good[41:-16])
    with pytest.raises(DataError, match="CRC"):
        dataset_of(tmp_path, [good[:-13] + bytes([good[-13] ^ 1]) + good[-12:]])[0]
