"""Clips of 16 frames at stride 4, with a random resized crop to 224, from 10 s of H.264 at 340 x 256. A clip counts."""

import functools
import random

import batchwell as bw
from batchwell import transforms as T
from benchmarks import films
from benchmarks.ours import FILES, Task, batchwell
from benchmarks.peers import peer, per_sample
from benchmarks.rows import Contender, Row, Target, generated
from benchmarks.timing import steady

CLIP, STRIDE, SIDE, BATCH, SHARING = 16, 4, 224, 4, 4
H264 = "libx264", {"g": "250", "crf": "23", "preset": "veryfast", "x264-params": "ref=3:scenecut=0"}


@generated("kinetics")
def data(out, rng):
    takes, written = [films.encoded(films.scene(rng, 340, 256, 10 * films.FPS), *H264) for _ in range(6)], {}
    for number in range(96):
        films.write_once(out / f"train/action_{number % 8}/clip{number:07}.mp4", takes[number // 16], written)


def _steps():
    return [T.RandomClip(CLIP, STRIDE), T.RandomResizedCrop(SIDE)]


def task(root):
    return Task(bw.open(root, split="train"), batch_size=BATCH, transforms={"video": _steps()})


def sharing_a_decode(root):
    views = T.Views("video", {"clips": _steps()}, repeat={"clips": SHARING})
    epoch = Task(bw.open(root, split="train"), batch_size=BATCH, transforms=views).epoch()
    return steady(lambda: (SHARING * videos for videos in epoch()))


def _numbers(count):
    first = random.randint(0, count - (CLIP - 1) * STRIDE - 1)
    return list(range(first, first + CLIP * STRIDE, STRIDE))


def torchcodec_clip(path):
    """In its exact mode, which is the faster one on these files."""
    decoder = films.torchcodec_decoder(path)
    return decoder.get_frames_at(_numbers(len(decoder))).data


def pyav_clip(path):
    return films.pyav_frames(path, _numbers).permute(0, 3, 1, 2)


def torch_peer(read_clip, root):
    from torchvision.transforms import v2

    paths, crop = sorted(root.glob("*/*/*.mp4")), v2.RandomResizedCrop(SIDE)
    return per_sample(len(paths), lambda row: (crop(read_clip(paths[row])), int(paths[row].parent.name[-1])), BATCH)


CONTENDERS = {
    FILES: batchwell(task, "av"),
    "four from a decode": Contender(sharing_a_decode, "av", is_ours=True),
    "torchcodec": peer(functools.partial(torch_peer, torchcodec_clip), "torchcodec"),
    "PyAV": peer(functools.partial(torch_peer, pyav_clip), "torchvision"),
}
TARGETS = Target(FILES, 1.5), Target("four from a decode", 3)
ROWS = {"kinetics": Row(data, CONTENDERS, TARGETS, has_baseline=False, by_cpu_time=True)}
