"""Clips of videos: their pixels, what they cost, and the places where videos lie."""

import io
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from batchwell import transforms as T

pytest.importorskip("av")

from tests.video.films import damage_packet, numbers_in, picture, write_video

LENGTHS = (40, 25, 60, 9)
FRAME_BYTES = 64 * 96 * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two classes of videos. The frames of video `n` are numbered from `100 * n`."""
    root = tmp_path_factory.mktemp("videos")
    for number, length in enumerate(LENGTHS):
        write_video(
            root / f"class_{number // 2}/{number}.mp4", [picture(100 * number + step) for step in range(length)]
        )
    return root


def first_batch(data, transforms, **options):
    return next(iter(bw.Loader(data, len(data), transforms=transforms, seed=0, **options)))


def centre_numbers(length=4, stride=3):
    starts = np.maximum(np.subtract(LENGTHS, (length - 1) * stride + 1), 0) // 2
    steps = np.minimum(starts[:, None] + stride * np.arange(length), np.subtract(LENGTHS, 1)[:, None])
    return steps + 100 * np.arange(len(LENGTHS))[:, None]


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomResizedCrop(33, scale=(0.05, 0.6)), T.RandomHorizontalFlip()],
        [T.RandomResizedCrop(20, interpolation="bicubic"), T.ToFloat(), T.Transpose("cthw")],
        [T.RandomResizedCrop(20, interpolation="nearest")],
        [T.Resize(40), T.RandomCrop(48, pad_if_needed=True)],
        [T.RandomCrop(30), T.ColorJitter(0.5)],
        [T.RandomApply([T.RandomResizedCrop((64, 96))])],
        [T.PerSample(lambda clip: clip[::-1])],
    ],
)
@pytest.mark.parametrize("clip", [T.RandomClip(5, stride=3), T.CenterClip(12, fill=7), T.SampleFrames(12, jitter=True)])
def test_a_clip_of_a_file_equals_that_of_its_decoded_frames(folder, clip, steps):
    videos = bw.open(folder)
    expected = first_batch(videos.cache(), {"video": [clip, *steps]})
    for name, values in first_batch(videos, {"video": [clip, *steps]}).items():
        np.testing.assert_array_equal(values, expected[name], strict=True)


def test_a_resized_clip_is_torchvisions(folder):
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    videos = bw.open(folder)
    frames = torch.as_tensor(first_batch(videos, {"video": T.CenterClip(4)})["video"]).movedim(-1, -3)
    expected = v2.CenterCrop(30)(v2.Resize(40)(frames)).numpy().astype(int)
    for steps in ([T.Resize(40), T.CenterCrop(30), T.Transpose("tchw")], [v2.Resize(40), v2.CenterCrop(30)]):
        actual = np.asarray(first_batch(videos, {"video": [T.CenterClip(4), *steps]})["video"])
        assert np.abs((actual if actual.shape == expected.shape else np.moveaxis(actual, -1, -3)) - expected).max() <= 2


def test_a_whole_video_can_be_resized(folder):
    videos = first_batch(bw.open(folder), {"video": [T.Resize((32, 48)), T.ToFloat()]})["video"]
    for number, (video, length) in enumerate(zip(videos, LENGTHS, strict=True)):
        np.testing.assert_array_equal(numbers_in(255 * video), 100 * number + np.arange(length))


def test_videos_may_differ_in_size_and_rate(tmp_path):
    write_video(tmp_path / "a/0.mp4", 8)
    write_video(tmp_path / "a/1.mp4", [picture(number, 64, 48) for number in range(8)], fps=25)
    videos = bw.open(tmp_path)
    assert (videos.fields["video"].shape, videos.fields["video"].rate) == ((None, 64, None, 3), None)
    clips = first_batch(videos, {"video": [T.CenterClip(2), T.Resize((32, 48))]})["video"]
    np.testing.assert_array_equal(numbers_in(clips), [[3, 4]] * 2)
    windows = videos.windows({"video": [0, 7]})[:]["video"]
    assert [numbers_in(window).tolist() for window in windows] == [[0, 7]] * 2


def test_views_decode_each_frame_of_their_clips_once(folder):
    videos = bw.open(folder)
    steps = {"near": [T.RandomClip(6), T.Resize((32, 48))], "far": T.SampleFrames(4)}
    views = T.Views("video", steps, repeat={"near": 5})
    loader = bw.Loader(videos, 4, transforms=views, seed=0, num_workers=0)
    (batch,) = loader
    for name, values in first_batch(videos.cache(), views).items():
        np.testing.assert_array_equal(batch[name], values, strict=True)
    assert batch["near_valid"].shape == (4, 5, 6)
    near, far = numbers_in(batch["near"]), numbers_in(batch["far"])
    assert len(np.unique(near[2, :, 0])) > 1
    assert loader.stats()["bytes_decoded"] == len(np.union1d(near, far)) * FRAME_BYTES


def test_a_clip_reads_only_the_groups_of_pictures_that_it_lies_in(folder):
    loader = bw.Loader(bw.open(folder).subset([2]), 1, transforms={"video": T.CenterClip(4)}, output="video")
    np.testing.assert_array_equal(numbers_in(next(iter(loader))), [[228, 229, 230, 231]])
    assert 0 < loader.stats()["bytes_read"] < (folder / "class_1/2.mp4").stat().st_size / 4


def test_frames_that_nothing_refers_to_are_not_decoded_unless_wanted(tmp_path):
    path = write_video(tmp_path / "a/0.mp4", 9)
    damage_packet(path, 1)
    videos = bw.open(tmp_path)
    clips = first_batch(videos, {"video": T.CenterClip(3, stride=4)})["video"]
    np.testing.assert_array_equal(numbers_in(clips), [[0, 4, 8]])
    with pytest.raises(bw.DataError, match="damaged"):
        videos[0]


def test_a_sound_is_cut_at_the_seconds_of_its_video(folder, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for number, length in enumerate(LENGTHS):
        # Each sample holds its own time in seconds, divided by 4.
        soundfile.write(tmp_path / f"{number}.wav", np.arange(length * 200) / 24_000, 6000, "FLOAT")
    pairs = bw.zip(bw.open(folder), bw.open(str(tmp_path / "*.wav"), fields=["audio"]))
    batch = first_batch(pairs, {("video", "audio"): [T.RandomClip(6, stride=2), T.Resize((32, 48))]})
    starts = numbers_in(batch["video"])[:, :1] % 100 / 30
    is_real = np.asarray(batch["audio_valid"])
    np.testing.assert_allclose(4 * np.asarray(batch["audio"]), (starts + np.arange(2400) / 6000) * is_real, atol=1e-6)
    assert is_real.sum(axis=1).tolist() == [2400, 2400, 2400, 1800]


def in_tar(folder, path):
    with tarfile.open(path / "videos.tar", "w") as archive:
        for video in sorted(folder.rglob("*.mp4")):
            archive.add(video, video.name)
            label = tarfile.TarInfo(f"{video.stem}.cls")
            label.size = 1
            archive.addfile(label, io.BytesIO(b"1"))
    return bw.open(path / "videos.tar", fields={"video": "mp4"})


def in_parquet(folder, path):
    videos = [{"bytes": video.read_bytes(), "path": video.name} for video in sorted(folder.rglob("*.mp4"))]
    pq.write_table(pa.table({"video": videos}), path / "videos.parquet", row_group_size=3)
    return bw.open(path / "videos.parquet")


def packed(folder, path):
    bw.write(path / "videos.h5", bw.open(folder))
    assert (path / "videos.h5").stat().st_size < sum(LENGTHS) * FRAME_BYTES / 10
    return bw.open(path / "videos.h5")


PLACES = {
    "tar": in_tar,
    "parquet": in_parquet,
    "packed": packed,
    "cached": lambda folder, path: bw.open(folder).cache(path),
    "pickled": lambda folder, path: pickle.loads(pickle.dumps(bw.open(folder))),
}


@pytest.mark.parametrize("place", PLACES)
def test_videos_give_the_same_clips_wherever_they_lie(folder, tmp_path, place):
    videos = PLACES[place](folder, tmp_path)
    assert videos.fields["video"] == bw.Field(np.dtype(np.uint8), (None, 64, 96, 3), "thwc", "video", rate=30)
    for options in ({}, {"processes": True, "num_workers": 1}):
        clips = first_batch(videos, {"video": T.CenterClip(4, stride=3)}, **options)["video"]
        np.testing.assert_array_equal(numbers_in(clips), centre_numbers())


def test_a_packed_file_keeps_the_rate_that_was_asked_for(folder, tmp_path):
    bw.write(tmp_path / "videos.h5", bw.open(folder, fps=10))
    np.testing.assert_array_equal(numbers_in(bw.open(tmp_path / "videos.h5")[3]["video"]), [300, 303, 306])


def test_a_recipe_takes_clips(folder, tmp_path):
    steps = "[{CenterClip: {length: 4, stride: 3}}]"
    text = (
        f"data: {{source: {folder}, fps: 30}}\ntrain: {{batch_size: 4, shuffle: false, transforms: {{video: {steps}}}}}"
    )
    (tmp_path / "recipe.yaml").write_text(text)
    (batch,) = bw.Recipe.load(tmp_path / "recipe.yaml").loader("train")
    np.testing.assert_array_equal(numbers_in(batch["video"]), centre_numbers())


@pytest.mark.filterwarnings("ignore:.*The shuffle mixes only")
@pytest.mark.parametrize("memory", ["1GiB", "1MiB"])
def test_every_window_comes_once(folder, memory):
    windows = bw.open(folder).windows({"video": [0, 2, 4]}, stride=2)
    loader = bw.Loader(windows, 8, shuffle=True, memory=memory, output="video")
    shown = np.concatenate([numbers_in(batch) for batch in loader])
    starts = [100 * number + step for number, length in enumerate(LENGTHS) for step in range(0, length - 4, 2)]
    np.testing.assert_array_equal(shown[np.argsort(shown[:, 0])], np.add.outer(starts, [0, 2, 4]))


@pytest.mark.filterwarnings("ignore:.*The shuffle mixes only")
def test_files_can_be_shuffled_in_blocks(folder):
    steps = {"video": T.CenterClip(4, stride=3)}
    loader = bw.Loader(bw.open(folder), 2, shuffle="blocks", memory=30_000, transforms=steps, output="video")
    assert sorted(numbers for batch in loader for numbers in numbers_in(batch).tolist()) == centre_numbers().tolist()


def test_statistics_count_every_frame(folder):
    videos = bw.open(folder)
    pixels = np.concatenate(videos[:]["video"]).reshape(-1, 3)
    np.testing.assert_allclose(videos.mean_std("video"), [pixels.mean(axis=0), pixels.std(axis=0)], rtol=1e-5)


def test_a_bad_video_is_replaced_under_max_errors(tmp_path):
    paths = [write_video(tmp_path / f"a/{number}.mp4", 12) for number in range(5)]
    paths[0].write_bytes(paths[0].read_bytes()[:-200])
    damage_packet(paths[2], 0)
    paths[3].write_text("not a video")
    batch = first_batch(bw.open(tmp_path), {"video": T.CenterClip(2)}, max_errors=3)
    assert np.asarray(batch["valid"]).tolist() == [False, True, False, False, True]
    np.testing.assert_array_equal(numbers_in(batch["video"]), [[5, 6]] * 5)


def test_a_file_that_is_replaced_is_indexed_again(tmp_path):
    for length in (5, 8):
        write_video(tmp_path / "a/0.mp4", length)
        np.testing.assert_array_equal(numbers_in(bw.open(tmp_path)[0]["video"]), range(length))
