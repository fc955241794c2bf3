"""Mutates small sounds. A WAV must decode as soundfile decodes it, and no error may be other than DataError."""

import os
import random

import numpy as np
import pytest

import batchwell as bw
from tests.audio.support import by_pyav, by_soundfile, soundfile_reads, voice
from tests.fuzz.test_png import mutated

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 600))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", 0))


def decoded(path, content):
    path.write_bytes(content)
    try:
        return bw.open(path, format="folder", channels="unchanged")[0]["audio"]
    except bw.DataError as error:
        assert path.name in str(error)  # noqa: PT017 (most mutations raise nothing)
        return None


def test_a_wav_with_a_mutated_header_is_refused_or_read_as_soundfile_reads_it(tmp_path):
    rng, compared = random.Random(SEED), 0
    kinds = [(format, subtype) for format in ("WAV", "WAVEX") for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT")]
    files = [by_soundfile(voice(24, channels=2), 8000, *kind) for kind in kinds]
    for _ in range(ROUNDS):
        original = rng.choice(files)
        header = original.index(b"data") + 8
        content = original[:12] + mutated(rng, original[12:header]) + original[header:]
        if (samples := decoded(tmp_path / "a.wav", content)) is None:
            continue
        try:
            expected = soundfile_reads(content)
        except RuntimeError:
            continue
        # A size of 0 is taken for one that was never filled in.
        if len(expected):
            np.testing.assert_array_equal(samples, expected)
            compared += 1
    assert compared > ROUNDS // 20


@pytest.mark.parametrize("xing", "01")
def test_a_mutated_mp3_is_refused_or_keeps_about_its_length(tmp_path, xing):
    rng, path = random.Random(SEED), tmp_path / "a.mp3"
    original = by_pyav(path, voice(3000), 16_000, "libmp3lame", None, {"write_xing": xing}).read_bytes()
    results = [decoded(path, mutated(rng, original)) for _ in range(ROUNDS // 4)]
    lengths = [len(samples) for samples in results if samples is not None]
    assert 0 < len(lengths) < len(results)
    assert max(lengths) < 3000 + 4 * 576
