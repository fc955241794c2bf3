"""A video with its own sound."""

from fractions import Fraction

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T

pytest.importorskip("av")

import av

from tests.video.films import H264, HEIGHT, WIDTH, numbers_in, picture

FPS, RATE, FRAMES = 10, 16_000, 20


def write_film(path, codec, video_start, sound_start):
    """Write numbered frames, and a sound whose every sample is a quarter of the second at which it plays."""
    with av.open(str(path), "w") as file:
        video = file.add_stream(H264[0], FPS, dict(H264[1]), height=HEIGHT, width=WIDTH)
        track = file.add_stream(codec, RATE, layout="mono")
        for number in range(FRAMES):
            frame = av.VideoFrame.from_ndarray(picture(number), "rgb24")
            frame.pts = round(video_start * FPS) + number
            file.mux(video.encode(frame))
        seconds = sound_start + np.arange(3 * RATE, dtype=np.float32) / RATE
        sound = av.AudioFrame.from_ndarray(seconds[None] / 4, "fltp", "mono")
        sound.rate, sound.pts, sound.time_base = RATE, round(sound_start * RATE), Fraction(1, RATE)
        file.mux([*video.encode(), *track.encode(sound), *track.encode()])
    return path


@pytest.mark.parametrize(("suffix", "codec"), [("mkv", "flac"), ("mkv", "aac"), ("mp4", "aac"), ("ts", "aac")])
@pytest.mark.parametrize(("video_start", "sound_start"), [(0, 0), (0, 0.5), (0.5, 0)])
def test_a_clip_has_the_sound_that_plays_with_its_frames(tmp_path, suffix, codec, video_start, sound_start):
    path = write_film(tmp_path / f"film.{suffix}", codec, video_start, sound_start)
    films = bw.open(path, fields={"video": "video", "audio": "video"}, kinds={"audio": "audio"})
    bw.write(tmp_path / "packed.h5", films)
    for data in (films, films.cache(), bw.open(tmp_path / "packed.h5")):
        (batch,) = bw.Loader(data.subset([0] * 8), 8, seed=0, transforms={("video", "audio"): T.RandomClip(4)})
        # Compare the middle of each frame, since a lossy codec blurs the sound's start.
        seconds = video_start + (numbers_in(batch["video"]) + 0.5) / FPS
        heard = 4 * np.median(np.reshape(batch["audio"], (8, 4, -1)), axis=2)
        np.testing.assert_allclose(heard, seconds * (seconds > sound_start), atol=0.02)


@pytest.mark.parametrize("kinds", [{"sound": "audio"}, {"sound": "audio", "video": "video"}])
def test_each_name_of_a_field_has_its_own_kind(tmp_path, kinds):
    for folder in ("train/a", "train/b", "test/b"):
        (tmp_path / folder).mkdir(parents=True)
        write_film(tmp_path / folder / "film.mkv", "flac", 0, 0)
    films = bw.open(tmp_path, split="test", fields={"sound": "video", "label": "label", "frames": "video"}, kinds=kinds)
    assert [field.kind for field in films.fields.values()] == ["audio", None, "video"]
    assert (films[0]["sound"].shape, films[0]["label"], len(films[0]["frames"])) == ((3 * RATE,), 1, FRAMES)
