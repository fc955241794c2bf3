"""What the commands say and show of videos, cameras and sounds."""

import shutil

import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA

pytest.importorskip("av")
pytest.importorskip("soundfile")

import soundfile

from tests.video.films import damage_packet, write_video


def write_tones(folder):
    folder.mkdir(parents=True)
    for seconds, pitch in ((1, 1000), (2, 3000)):
        soundfile.write(
            folder / f"{pitch}.flac", np.sin(2 * np.pi * pitch * np.arange(8000 * seconds) / 8000) / 2, 8000
        )


def test_info_gives_rates_lengths_and_key_frames(batchwell, tmp_path):
    for length, fps in ((30, 30), (50, 25), (90, 30)):
        write_video(tmp_path / f"videos/a/{length}.mp4", length, fps=fps)
    write_tones(tmp_path / "sounds/a")
    assert batchwell("info", "videos", "--json").json["fields"]["video"]["recordings"] == {
        "measured": 3,
        "rates": [25, 30, 30],
        "seconds": [1, 2, 3],
        "key_distances": [12, 12, 12],
    }
    assert "1 to 3, median 2" in batchwell("info", "videos").out
    sound = batchwell("info", "sounds", "--json").json["fields"]["audio"]
    assert (sound["rate"], sound["recordings"]["seconds"]) == (8000, [1, 1, 2])
    robot = batchwell("info", DATA / "lerobot/v3.0", "--json").json
    camera = robot["fields"]["observation.images.top"]["recordings"]
    assert (camera["seconds"], camera["key_distances"], robot["pack"]) == ([0.4, 0.5, 0.7], [2, 2, 2], None)


def test_check_finds_damage_in_any_frame_and_copies_in_other_splits(batchwell, tmp_path):
    paths = [write_video(tmp_path / f"videos/train/a/{length}.mp4", length) for length in (20, 30)]
    (tmp_path / "videos/val/a").mkdir(parents=True)
    shutil.copy(paths[0], tmp_path / "videos/val/a/copy.mp4")
    damage_packet(paths[1], 24)
    report = batchwell("check", "videos", "--json", status=1).json
    assert [(error["rows"], "30.mp4" in error["error"]) for error in report["unreadable"]] == [([1], True)]
    assert [pair["count"] for pair in report["shared"]] == [1]


def test_check_finds_a_truncated_sound(batchwell, tmp_path):
    write_tones(tmp_path / "sounds/a")
    (path := tmp_path / "sounds/a/3000.flac").write_bytes(path.read_bytes()[:-500])
    assert "3000.flac" in batchwell("check", "sounds", status=1).out


def test_preview_shows_a_long_video_without_decoding_all_of_it(tmp_path):
    write_video(tmp_path / "a/0.mp4", 30)
    # At this rate the whole video would be over the limit.
    pixels = np.asarray(bw.preview(bw.open(tmp_path, fps=500_000)).convert("RGB")).astype(int)
    rows, columns = np.nonzero(np.ptp(pixels, axis=2) > 60)
    assert np.ptp(columns) > 5 * np.ptp(rows) > 0


def test_preview_shows_a_higher_tone_higher(tmp_path):
    write_tones(tmp_path / "a")
    low, high = (np.asarray(bw.preview(bw.open(tmp_path).subset([row])).convert("L")).astype(int) for row in (0, 1))
    brighter = np.median(high - low, axis=1)
    assert brighter.argmax() < brighter.argmin()
    assert brighter.max() > 100


def test_packed_sounds_keep_their_samples_and_their_rate(batchwell, tmp_path):
    write_tones(tmp_path / "sounds/a")
    batchwell("pack", "sounds", "sounds.h5", "--sample-rate", 4000)
    sounds = bw.open("sounds", sample_rate=4000)
    for same in (bw.open("sounds.h5"), sounds.cache(), sounds.cache(tmp_path / "cache")):
        assert same.fields["audio"] == sounds.fields["audio"]
        np.testing.assert_array_equal(same[1]["audio"], sounds[1]["audio"])


def test_info_shows_the_rates_of_the_files_where_they_differ(batchwell, tmp_path):
    write_tones(tmp_path / "sounds/a")
    soundfile.write(tmp_path / "sounds/a/other.flac", np.zeros(800), 16_000)
    assert "8,000 to 16,000" in batchwell("info", "sounds").out
