"""Videos and LeRobot's cameras in a bucket."""

import shutil

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import DATA

pytest.importorskip("av")

from tests.video.films import numbers_in, picture, write_video


def test_clips_come_from_a_bucket(root, server):
    for number in range(6):
        write_video(root / f"videos/a/{number}.mp4", [picture(100 * number + step) for step in range(20)])
    loader = bw.Loader(bw.open("s3://b/videos"), 2, transforms={"video": T.CenterClip(2)}, output="video")
    shown = np.concatenate([numbers_in(batch) for batch in loader])
    np.testing.assert_array_equal(shown, np.add.outer(100 * np.arange(6), [9, 10]))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_cameras_come_from_a_bucket(root, server, version):
    shutil.copytree(DATA / "lerobot" / version, root / "robot")
    camera = "observation.images.top"
    windows = bw.open("s3://b/robot").episodes("episode_index").windows({camera: 0, "index": 0})
    expected = bw.open(root / "robot")[:][camera]
    batches = list(bw.Loader(windows, 4, shuffle=True))
    assert len(batches) == 4
    for batch in batches:
        np.testing.assert_array_equal(batch[camera], expected[batch["index"]])
