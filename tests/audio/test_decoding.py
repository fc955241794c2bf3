"""Tests each container against soundfile and PyAV, and the faults that they would pass over in silence."""

import pickle
import struct

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.audio.support import (
    as_16_bits,
    by_pyav,
    by_soundfile,
    crops,
    put,
    pyav_reads,
    sound_at,
    soundfile_reads,
    voice,
    wav,
)
from tests.support import resources, run_python

STEREO = voice(30_000, channels=2)
VBR = {"flags": "+qscale", "global_quality": "472"}


def assert_crops_are_slices(data, expected, tolerance=0.0):
    pairs = crops(data, 2500, 1777) + crops(data, len(expected) - 1, 1)
    assert len(pairs) > 5
    for start, crop in pairs:
        np.testing.assert_allclose(crop, expected[start : start + len(crop)], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("format", "subtype"),
    [("WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "IMA_ADPCM")]
    + [("FLAC", "PCM_S8"), ("FLAC", "PCM_16"), ("FLAC", "PCM_24"), ("WAVEX", "PCM_24"), ("RF64", "PCM_16")]
    + [("AIFF", "PCM_16"), ("AU", "ALAW"), ("NIST", "PCM_16"), ("OGG", "VORBIS"), ("OGG", "OPUS")],
)
def test_samples_are_exactly_those_of_soundfile(tmp_path, format, subtype):
    content = by_soundfile(STEREO, 16_000, format, subtype)
    path, expected = put(tmp_path / "by its content.wav", content), soundfile_reads(content)
    data = bw.open(path, channels="unchanged")
    assert data.fields["audio"] == bw.Field(np.dtype("f4"), (None, 2), "tc", "audio", rate=16_000)
    np.testing.assert_array_equal(data[0]["audio"], expected, strict=True)
    np.testing.assert_allclose(sound_at(path), expected.mean(axis=1), atol=1e-7, strict=True)
    assert_crops_are_slices(data, expected)


def test_wav_needs_no_extra_and_other_files_name_theirs(tmp_path):
    put(tmp_path / "a.wav", wav(STEREO))
    put(tmp_path / "a.flac", by_soundfile(STEREO))
    mp3 = by_pyav(tmp_path / "a.mp3", STEREO, 16_000, "libmp3lame")
    code = """
import sys; sys.modules.update(av=None, soundfile=None)
import batchwell as bw, numpy as np
print(len(bw.open("a.wav", channels=2)[0]["audio"]))
try: bw.open("a.flac")
except ImportError as error: print(error)
del sys.modules["soundfile"]
np.save("whole", bw.open("a.mp3", channels=2)[0]["audio"])
"""
    printed = run_python(code, cwd=tmp_path)
    assert printed.startswith("30000\n")
    assert "pip install 'batchwell[audio]'" in printed
    np.testing.assert_allclose(np.load(tmp_path / "whole.npy"), pyav_reads(mp3), atol=1e-5)


def test_channels_are_mixed_repeated_or_kept(tmp_path):
    mono, surround = as_16_bits(voice(50)), as_16_bits(voice(50, channels=6))
    put(tmp_path / "a.wav", wav(mono)), put(tmp_path / "b.wav", wav(mono)), put(tmp_path / "c.wav", wav(surround))
    np.testing.assert_allclose(bw.open(tmp_path)[2]["audio"], surround.mean(axis=1), atol=1e-7)
    np.testing.assert_array_equal(sound_at(tmp_path, channels=2), mono.repeat(2, axis=1))
    np.testing.assert_array_equal(sound_at(tmp_path, channels="unchanged"), mono)
    for channels in (2, "unchanged"):
        with pytest.raises(bw.DataError, match=r"c\.wav.*6 channel.*channels=1"):
            bw.open(tmp_path, channels=channels)[2]


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF])
def test_a_wav_from_a_pipe_runs_to_the_end_of_its_file(tmp_path, size):
    content = wav(STEREO)
    path = put(tmp_path / "a.wav", content[:40] + struct.pack("<I", size) + content[44:])
    np.testing.assert_array_equal(sound_at(path, channels=2), as_16_bits(STEREO))


@pytest.mark.parametrize(
    ("rate", "channels", "options", "xing"),
    [
        (44_100, 2, {"b": "128k"}, 1),
        (48_000, 1, VBR, 1),
        (44_100, 2, VBR, 0),
        (22_050, 2, VBR, 1),
        (8000, 1, {"b": "8k"}, 0),
    ],
)
def test_mp3_and_its_crops_are_as_pyav_decodes_the_whole(tmp_path, rate, channels, options, xing):
    sound = voice(40_000, rate, channels)
    path = by_pyav(tmp_path / "a.mp3", sound, rate, "libmp3lame", options, {"write_xing": str(xing)})
    data, expected = bw.open(path, channels="unchanged"), pyav_reads(path)
    np.testing.assert_allclose(data[0]["audio"], expected, atol=1e-5, strict=True)
    assert_crops_are_slices(data, expected, 1e-6)
    # With the encoder's tag, sample 0 is the first that was encoded. Without it, nothing is trimmed.
    delay = 0 if xing else 1105
    if rate >= 44_100:
        assert len(expected) == len(sound) or not xing
        assert np.abs(expected[delay:][: len(sound)] - sound).mean() < 0.2 * np.abs(sound).mean()


def test_vbr_mp3_without_a_xing_header_is_counted_or_refused(tmp_path):
    sound = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, (3000, 1)), np.zeros((60_000, 1))]).astype("f4")
    path = by_pyav(tmp_path / "a.mp3", sound, 44_100, "libmp3lame", VBR, {"write_xing": "0"})
    assert len(sound_at(path)) == len(pyav_reads(path)) > len(sound)
    code = """
import sys; sys.modules.update(av=None)
import batchwell as bw
try: print(len(bw.open("a.mp3")[0]["audio"]))
except bw.DataError as error: print(error)
"""
    printed = run_python(code, cwd=tmp_path)
    assert f"has {len(pyav_reads(path)):,} samples, but soundfile reads" in printed


def test_tags_around_and_between_mp3_frames_are_passed_over(tmp_path):
    path = by_pyav(tmp_path / "a.mp3", STEREO, 44_100, "libmp3lame", None, {"write_xing": "0"})
    joined = bw.open(put(tmp_path / "b.mp3", 2 * path.read_bytes() + b"TAG" + bytes(125)), channels=2)
    once, twice = pyav_reads(path), joined[0]["audio"]
    assert len(twice) == 2 * len(once)
    np.testing.assert_allclose(twice[: len(once)], once, atol=1e-6)
    assert_crops_are_slices(joined, twice, 1e-6)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [("a.m4a", "aac", 44_100), ("a.m4a", "alac", 16_000), ("a.aac", "aac", 16_000), ("a.webm", "libopus", 48_000)],
)
def test_other_tracks_are_as_pyav_decodes_them_up_to_their_duration(tmp_path, name, codec, rate):
    path = by_pyav(tmp_path / name, STEREO, rate, codec)
    data, expected = bw.open({"audio": name}, root=tmp_path, kinds={"audio": "audio"}, channels=2), pyav_reads(path)
    expected = expected / (1 if expected.dtype.kind == "f" else 2.0 ** (8 * expected.itemsize - 1))
    if name.endswith("m4a"):
        # Older muxers round the duration down to a millisecond.
        assert len(STEREO) - rate / 1000 < len(data[0]["audio"]) <= len(STEREO)
        expected = expected[: len(data[0]["audio"])]
    np.testing.assert_allclose(data[0]["audio"], expected, atol=1e-5)
    assert_crops_are_slices(data, expected, 1e-5)


def test_ogg_opus_is_as_pyav_decodes_it(tmp_path):
    path = by_pyav(tmp_path / "a.opus", STEREO, 48_000, "libopus", {"b": "128k"})
    np.testing.assert_allclose(sound_at(path, channels=2), pyav_reads(path), atol=1e-5)


def test_kinds_takes_the_sound_of_a_video(tmp_path):
    path = by_pyav(tmp_path / "talk" / "a.mp4", STEREO, 16_000, "aac", with_picture=True)
    data = bw.open(tmp_path, kinds={"video": "audio"}, channels=2)
    assert data.fields["video"].kind == "audio"
    np.testing.assert_allclose(data[0]["video"], pyav_reads(path)[: len(STEREO)], atol=1e-5)


def written(tmp_path, suffix):
    if suffix in ("mp3", "m4a", "mka"):
        codec, options = (
            ("libmp3lame", {}) if suffix == "mp3" else ("aac", {"movflags": "faststart"} if suffix == "m4a" else {})
        )
        return by_pyav(tmp_path / f"whole.{suffix}", STEREO, 16_000, codec, None, options).read_bytes()
    return by_soundfile(STEREO, 16_000, *{"opus": ("OGG", "OPUS")}.get(suffix, [suffix.upper()]))


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "flac", "ogg", "opus", "mp3", "m4a", "mka"])
@pytest.mark.parametrize("share", [0, 0.001, 0.6, 0.99])
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, suffix, share):
    content = written(tmp_path, suffix)
    put(tmp_path / "set" / "a.wav", content), put(tmp_path / "set" / "cut.wav", content[: int(share * len(content))])
    with pytest.raises(bw.DataError, match=r"cut\.wav.*truncated or damaged"):
        bw.open(tmp_path / "set")[1]


@pytest.mark.parametrize("suffix", ["flac", "ogg", "opus", "mp3", "m4a"])
def test_a_damaged_packet_is_an_error_that_names_the_file(tmp_path, suffix):
    content = bytearray(written(tmp_path, suffix))
    middle = len(content) * 2 // 3
    content[middle : middle + 700] = np.random.default_rng(0).bytes(700)
    with pytest.raises(bw.DataError, match=r"bad\.wav.*truncated or damaged"):
        sound_at(put(tmp_path / "bad.wav", content))


@pytest.fixture
def mixed(tmp_path):
    """Twenty sounds at 16 kHz, of which row 5 is at 8 kHz and row 11 is cut short."""
    for row in range(20):
        content = wav(np.full((1000 + 10 * row, 1), row / 64), 8000 if row == 5 else 16_000)
        put(tmp_path / f"{row}.wav", content[:-100] if row == 11 else content)
    return tmp_path


def test_every_files_rate_is_checked(mixed):
    with pytest.raises(
        bw.DataError, match=r"5\.wav.*8,000 samples a second, but others have 16,000.*sample_rate=16000"
    ):
        bw.open(mixed)[5]
    assert len(bw.open(mixed, sample_rate=16_000)[5]["audio"]) == 2100


@pytest.mark.parametrize("way", ["rows", "buckets", "clips", "windows"])
def test_bad_files_raise_and_count_towards_max_errors(mixed, way):
    data = bw.open(mixed).windows({"audio": range(900)}, stride=400) if way == "windows" else bw.open(mixed)
    options = {"batch_sampler": bw.samplers.Buckets("audio", max_items=5000)} if way == "buckets" else {"batch_size": 4}
    options["transforms"] = {"audio": [T.RandomClip(500)]} if way == "clips" else None
    with pytest.raises(bw.DataError, match=r"(5|11)\.wav"):
        list(bw.Loader(data, **options))
    rows = {round(sound[0] * 64) for batch in bw.Loader(data, max_errors=2, **options) for sound in batch["audio"]}
    assert rows == set(range(20)) - {5, 11}


def test_datasets_of_two_rates_are_not_joined(tmp_path):
    parts = [bw.open(put(tmp_path / f"{rate}.wav", wav(STEREO, rate))) for rate in (8000, 16_000)]
    with pytest.raises(bw.DataError, match="sample_rate="):
        bw.concat(parts)


def test_a_header_that_claims_too_much_is_refused_before_decoding(tmp_path):
    content = bytearray(by_soundfile(STEREO))
    content[21] |= 0x0F
    with pytest.raises(bw.DataError, match=r"a\.flac.*over the limit"):
        sound_at(put(tmp_path / "a.flac", content))


def test_lengths_are_indexed_once_and_again_after_a_change(tmp_path, monkeypatch):
    soundfile = pytest.importorskip("soundfile")
    for row in range(30):
        put(tmp_path / f"{row}.flac", by_soundfile(STEREO[: 100 + row]))
    opened, original = [], soundfile.SoundFile.__init__
    monkeypatch.setattr(soundfile.SoundFile, "__init__", lambda *given: opened.append(1) or original(*given))

    def window_count():
        return len(bw.open(tmp_path).windows({"audio": range(100)}))

    assert window_count() == sum(range(1, 31))
    opened.clear()
    assert window_count() == sum(range(1, 31))
    assert len(opened) < 10
    monkeypatch.undo()
    put(tmp_path / "8.flac", by_soundfile(STEREO[:208]))
    assert window_count() == sum(range(1, 31)) + 100


def test_a_crop_decodes_only_its_span(tmp_path):
    content = bytearray(by_soundfile(voice(400_000)))
    expected = soundfile_reads(content)[:, 0]
    content[-9000:-8000] = bytes(1000)
    data = bw.open(put(tmp_path / "a.flac", content))
    (clip,) = next(iter(bw.Loader(data, 1, transforms={"audio": [T.CenterClip(1000)]}, memory=1024)))["audio"]
    np.testing.assert_array_equal(clip, expected[199_500:200_500])
    np.testing.assert_array_equal(data.windows({"audio": range(1000)})[7]["audio"], expected[7:1007])
    with pytest.raises(bw.DataError, match=r"a\.flac"):
        data.windows({"audio": range(40_000)})[360_000]


@pytest.mark.parametrize("codec", ["VORBIS", "OPUS"])
def test_a_seek_in_ogg_is_exact_and_no_page_is_lost(tmp_path, codec):
    content = by_soundfile(voice(100_000), 16_000, "OGG", codec)
    assert_crops_are_slices(bw.open(put(tmp_path / "a.ogg", content)), soundfile_reads(content)[:, 0])
    pages = content.split(b"OggS")
    with pytest.raises(bw.DataError, match="page 3 is missing"):
        bw.open(put(tmp_path / "b.ogg", b"OggS".join(pages[:4] + pages[5:])))
    with pytest.raises(bw.DataError, match="several streams"):
        bw.open(put(tmp_path / "c.ogg", 2 * content))


def test_no_descriptor_stays_open_and_the_dataset_pickles(tmp_path):
    contents = [wav(STEREO[:2000]), by_soundfile(STEREO[:2000]), written(tmp_path, "mp3"), written(tmp_path, "m4a")]
    for row in range(120):
        put(tmp_path / "set" / f"{row}.wav", contents[row % 4])
    data = pickle.loads(pickle.dumps(bw.open(tmp_path / "set")))
    before = resources()[1]
    assert sum(len(batch["audio"]) for batch in bw.Loader(data, 8, num_workers=0, memory=1024)) == 120
    assert resources()[1] <= before
