"""Every frame is the one that a player shows, however the file was written and wherever reading starts."""

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T

pytest.importorskip("av")

import av

from tests.video.films import (
    AV1,
    H264,
    by_formula,
    copy_packets,
    damage_packet,
    decoded_from_start,
    hevc,
    numbers_in,
    picture,
    write_video,
)

UNEVEN_TIMES = np.cumsum([0, *np.random.default_rng(0).choice([10, 30, 90], 59)]).tolist()


def x264(settings):
    return "libx264", {"x264-params": f"keyint=12:min-keyint=12:scenecut=0:{settings}"}


def cut_without_encoding(path):
    """As `ffmpeg -ss -c copy` does, keep the key frame before the cut, and hide 7 frames by an edit list."""

    def shifted(packets):
        for packet in packets:
            packet.pts, packet.dts = packet.pts - 7 * packet.duration, packet.dts - 7 * packet.duration
        return packets

    return copy_packets(path, [write_video(path.with_name("whole.mp4"))], shifted)


def joined_with_other_settings(path):
    parts = [
        write_video(
            path.with_name(f"{first}.mp4"),
            [picture(number) for number in range(first, first + 30)],
            x264(f"repeat-headers=1:{settings}"),
        )
        for first, settings in ((0, "cabac=1"), (30, "cabac=0"))
    ]
    return copy_packets(path, parts)


FILES = {
    "b_frames.mp4": write_video,
    "edit_list.mp4": cut_without_encoding,
    "variable_rate.mp4": lambda path: write_video(path, times=UNEVEN_TIMES),
    "open_gop_hevc.mp4": lambda path: write_video(path, codec=hevc("keyint=12:open-gop=1:scenecut=0:b-adapt=0")),
    "open_gop_h264.mp4": lambda path: write_video(path, codec=x264("open-gop=1:bframes=4:b-adapt=0")),
    "intra_refresh.mp4": lambda path: write_video(path, codec=x264("intra-refresh=1:bframes=0")),
    "joined.mp4": joined_with_other_settings,
    "av1.mp4": lambda path: write_video(path, codec=AV1),
    "av1_long.mp4": lambda path: write_video(path, codec=("libsvtav1", {"g": "20", "preset": "12"})),
    "fragmented.mp4": lambda path: write_video(path, options={"movflags": "frag_keyframe+empty_moov"}),
    "h264.mkv": write_video,
    "vp9.webm": lambda path: write_video(path, codec=("libvpx-vp9", {"g": "20", "cpu-used": "8"})),
    "vp8.webm": lambda path: write_video(path, codec=("libvpx", {"g": "20"})),
    "b_frames.avi": lambda path: write_video(path, codec=("mpeg4", {"bf": "2", "g": "12", "b": "1M"})),
    "h264.avi": write_video,
    "mjpeg.avi": lambda path: write_video(path, codec=("mjpeg", {}), pix_fmt="yuvj420p"),
    "ffv1.mkv": lambda path: write_video(path, codec=("ffv1", {})),
    "h264.ts": write_video,
}


def whole(path, **options):
    return np.asarray(bw.open(path, **options)[0]["video"])


@pytest.mark.parametrize("name", FILES)
def test_each_frame_read_alone_is_that_of_a_decode_from_the_start(tmp_path, name):
    path = FILES[name](tmp_path / name)
    frames = whole(path)
    np.testing.assert_array_equal(numbers_in(frames), range(7 if name == "edit_list.mp4" else 0, 60))
    expected = [by_formula(frame, is_full_range=name == "mjpeg.avi") for frame in decoded_from_start(path)]
    assert np.abs(frames - expected).max() < 1
    data = bw.open(path)
    assert data.fields["video"].shape == (None, 64, 96, 3)
    assert data.fields["video"].rate == (None if name == "variable_rate.mp4" else 30)
    alone = data.windows({"video": 0})
    for number in np.random.default_rng(0).permutation(len(frames)):
        np.testing.assert_array_equal(alone[int(number)]["video"], frames[number])
    for batch in bw.Loader(data.subset([0] * 24), 8, transforms={"video": T.RandomClip(5, stride=5)}, seed=0):
        for clip in np.asarray(batch["video"]):
            np.testing.assert_array_equal(clip, frames[numbers_in(clip[0]) - numbers_in(frames[0]) :: 5][:5])


@pytest.mark.parametrize("fps", [7, 30, 50])
@pytest.mark.parametrize("name", ["variable_rate.mp4", "h264.mkv"])
def test_fps_gives_the_frame_on_show_at_each_tick(tmp_path, name, fps):
    path = FILES[name](tmp_path / name)
    shown = numbers_in(whole(path, fps=fps))
    if name == "h264.mkv":
        np.testing.assert_array_equal(shown, np.arange(2 * fps) * 30 // fps)
    else:
        np.testing.assert_array_equal(
            shown, np.searchsorted(UNEVEN_TIMES, np.arange(len(shown)) * 1000 / fps, "right") - 1
        )
        assert UNEVEN_TIMES[-1] <= len(shown) * 1000 / fps <= UNEVEN_TIMES[-1] + 90 + 1000 / fps
    assert bw.open(path, fps=fps).fields["video"].rate == fps


@pytest.mark.parametrize(("degrees", "is_mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_frames_come_upright(tmp_path, degrees, is_mirrored):
    stored = whole(write_video(tmp_path / "plain.mp4", 4))
    path = write_video(
        tmp_path / "turned.mp4", 4, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    expected = np.rot90(stored, degrees // 90, axes=(1, 2))[:, :, :: -1 if is_mirrored else 1]
    np.testing.assert_array_equal(whole(path), expected)
    data = bw.open(path)
    assert data.fields["video"].shape[1:] == expected.shape[1:]
    (batch,) = bw.Loader(data, 1, transforms={"video": [T.CenterClip(4), T.Resize(expected.shape[1:3])]})
    np.testing.assert_array_equal(batch["video"][0], expected)


def tagged(matrix, is_full_range=False, transfer=2):
    def prepare(stream):
        context = stream.codec_context
        context.colorspace, context.color_range, context.color_trc = matrix, 1 + is_full_range, transfer

    return prepare


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(("matrix", "shares"), [(1, (0.2126, 0.0722)), (6, (0.299, 0.114)), (2, (0.299, 0.114))])
def test_colours_follow_the_tags_and_the_formula(tmp_path, matrix, shares, is_full_range):
    planes = np.random.default_rng(0).integers(0, 256, (4, 192, 256), np.uint8)
    frames = [av.VideoFrame.from_ndarray(frame, "yuv420p") for frame in planes]
    path = write_video(tmp_path / "v.mp4", frames, ("libx264", {"qp": "0"}), prepare=tagged(matrix, is_full_range))
    errors = whole(path) - [by_formula(frame, *shares, is_full_range) for frame in frames]
    assert np.abs(errors).max() < 0.6
    assert abs(errors.mean()) < 0.05


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "yuv422p", "yuv420p10le"])
@pytest.mark.parametrize("is_full_range", [False, True])
def test_a_red_of_bt709_stays_that_red(tmp_path, pix_fmt, is_full_range):
    red = av.VideoFrame.from_ndarray(np.full((32, 32, 3), (224, 32, 48), np.uint8), "rgb24")
    frame = red.reformat(format=pix_fmt, dst_colorspace="ITU709", dst_color_range=1 + is_full_range)
    path = write_video(
        tmp_path / "v.mp4", [frame], ("libx264", {"qp": "0"}), pix_fmt=pix_fmt, prepare=tagged(1, is_full_range)
    )
    assert np.abs(whole(path).astype(int) - (224, 32, 48)).max() <= 2


@pytest.mark.parametrize("size", [(33, 47), (9, 7), (16, 16), (20, 50)])
def test_an_odd_or_small_size_is_kept(tmp_path, size):
    path = write_video(tmp_path / "v.mkv", [picture(number, *size) for number in range(3)], ("ffv1", {}))
    assert np.abs(whole(path) - [by_formula(frame) for frame in decoded_from_start(path)]).max() < 1


def test_depth_keeps_its_values(tmp_path):
    depths = np.arange(3 * 64 * 64, dtype=np.uint16).reshape(3, 64, 64) % 4096
    frames = [av.VideoFrame.from_ndarray(depth, "gray12le") for depth in depths]
    path = write_video(tmp_path / "v.mp4", frames, hevc("lossless=1"), pix_fmt="gray12le")
    assert whole(path).dtype == np.uint16
    np.testing.assert_array_equal(whole(path), depths[..., None])


def test_hdr_is_refused(tmp_path):
    path = write_video(tmp_path / "hdr.mp4", 2, pix_fmt="yuv420p10le", prepare=tagged(9, transfer=16))
    with pytest.raises(bw.DataError, match=r"hdr\.mp4.*HDR"):
        whole(path)


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_a_new_size_midway_is_an_error(tmp_path, suffix):
    codec = x264("repeat-headers=1")
    parts = [write_video(tmp_path / f"{side}.mp4", [picture(0, side, side)] * 12, codec) for side in (32, 48)]
    with pytest.raises(bw.DataError, match=r"both\..*changes midway from 32 x 32"):
        whole(copy_packets(tmp_path / f"both.{suffix}", parts))


@pytest.mark.parametrize(
    "codec", [H264, AV1, hevc("keyint=12:open-gop=0:scenecut=0:hash=1")], ids=["h264", "av1", "hevc"]
)
def test_a_damaged_packet_is_an_error_of_the_frames_that_need_it(tmp_path, codec):
    path = write_video(tmp_path / "hurt.mp4", codec=codec)
    expected = whole(path)
    damage_packet(path, 24)
    frames = bw.open(path).windows({"video": 0})
    for number in (24, 25):
        with pytest.raises(bw.DataError, match=r"hurt\.mp4.*damaged"):
            frames[number]
    for number in (3, 40):
        np.testing.assert_array_equal(frames[number]["video"], expected[number])


@pytest.mark.parametrize(
    "name", ["b_frames.mp4", "faststart.mp4", "fragmented.mp4", "h264.mkv", "b_frames.avi", "h264.ts"]
)
def test_a_truncated_file_is_an_error(tmp_path, name):
    write = FILES.get(name, lambda path: write_video(path, options={"movflags": "faststart"}))
    path = write(tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 | 1])
    with pytest.raises(bw.DataError, match=f"{name}.*truncated"):
        whole(path)


def test_an_flv_that_is_cut_between_packets_is_an_error(tmp_path):
    path = write_video(tmp_path / "whole.flv", 20)
    np.testing.assert_array_equal(numbers_in(whole(path)), range(20))
    with av.open(str(path)) as file:
        starts = [packet.pos for packet in file.demux(video=0) if packet.size]
    (tmp_path / "cut.flv").write_bytes(path.read_bytes()[: starts[14]])
    with pytest.raises(bw.DataError, match=r"cut\.flv.*truncated"):
        whole(tmp_path / "cut.flv")


def test_grey_is_refused_as_a_mode_and_given_by_a_transform(tmp_path):
    path = write_video(tmp_path / "v.mp4", 3)
    with pytest.raises(ValueError, match="Grayscale"):
        bw.open(path, mode="L")
    (batch,) = bw.Loader(bw.open(path), 1, transforms={"video": bw.transforms.Grayscale()})
    assert batch["video"][0].shape == (3, 64, 96, 1)


def test_limits_are_checked_before_decoding(tmp_path):
    path = write_video(tmp_path / "v.mp4", 30)
    with pytest.raises(bw.DataError, match=r"v\.mp4.*max_pixels=6144"):
        whole(path, max_pixels=6000)
    with pytest.raises(bw.DataError, match=r"v\.mp4.*over the limit.*RandomClip"):
        whole(path, fps=1e6)
