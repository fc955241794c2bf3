"""Tests the lengths that rarer containers state, files that only stand in for sounds, and sounds in packed files."""

import numpy as np
import pytest

import batchwell as bw
from tests.audio.support import as_16_bits, by_pyav, by_soundfile, crops, put, pyav_reads, sound_at, voice, wav
from tests.support import assert_same, refused

SOUND = as_16_bits(voice(9000, channels=2))


@pytest.mark.parametrize("format", ["NIST", "W64", "RF64"])
def test_a_file_shorter_than_its_header_says_is_an_error(tmp_path, format):
    data = by_soundfile(SOUND, format=format)
    assert_same(sound_at(put(tmp_path / "whole.wav", data), channels=2), SOUND)
    with pytest.raises(bw.DataError, match=r"cut\.wav.*truncated"):
        sound_at(put(tmp_path / "cut.wav", data[:-4000]))


def test_mp3_in_wav_is_as_long_as_its_frames(tmp_path):
    path = by_pyav(tmp_path / "x.wav", voice(48_000), 48_000, "libmp3lame")
    np.testing.assert_allclose(sound_at(path), pyav_reads(path)[:, 0], atol=1e-5)


@pytest.mark.parametrize(("extension", "codec"), [("wav", "pcm_s16le"), ("mp4", "aac")])
def test_a_git_lfs_pointer_among_recordings_is_named(tmp_path, extension, codec):
    by_pyav(tmp_path / f"a.{extension}", SOUND, 16_000, codec, with_picture=extension == "mp4")
    put(tmp_path / f"b.{extension}", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 123\n")
    with pytest.raises(bw.DataError, match=rf"b\.{extension}, row 1: this is a Git LFS pointer.*git lfs pull"):
        bw.open(tmp_path)[1]


def test_an_option_that_no_field_takes_is_refused(tmp_path):
    path = put(tmp_path / "a.wav", wav(SOUND))
    assert len(refused(path, "fps= applies to videos", fps=3)[0][0]["audio"]) == len(SOUND)


@pytest.mark.parametrize("options", [{"sample_rate": 16_000}, {"channels": 1}, {"sample_rate": 48_000, "channels": 1}])
def test_a_packed_file_takes_the_rate_and_channels_that_its_sounds_would(tmp_path, options):
    for length in (5000, 9000):
        put(tmp_path / f"sounds/{length}.wav", wav(SOUND[:length], 44_100))
    bw.write(tmp_path / "a.h5", bw.open(tmp_path / "sounds", channels=2))
    packed, files = bw.open(tmp_path / "a.h5", **options), bw.open(tmp_path / "sounds", **{"channels": 2, **options})
    assert packed.fields["audio"] == files.fields["audio"]
    assert_same(packed[:]["audio"], files[:]["audio"])
    assert_same(crops(packed, 900, 700), crops(files, 900, 700))
