"""Two frames of each of two 640 x 480 cameras, two states and 16 actions, from LeRobot's layout with a GOP of 2."""

import functools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchwell as bw
from benchmarks import films
from benchmarks.ours import Task, first_epoch
from benchmarks.peers import peer, per_sample
from benchmarks.rows import Data, Row, Target

CAMERAS, STATE = ("observation.images.top", "observation.images.wrist"), "observation.state"
EPISODES, TAKES, STEPS, OBSERVED, ACTED, BATCH = 24, 3, 100, 2, 16, 16
# The frames take 4.1 GiB.
MEMORY = "512MiB"
DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
# "ultrafast" would drop CABAC and deblocking, and so decode unlike real files.
CODECS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "h264": ("libx264", {"g": "2", "crf": "23", "preset": "veryfast"}),
}


def _video(root, camera, episode):
    return root / VIDEO_PATH.format(episode_chunk=0, video_key=camera, episode_index=episode)


def _write(codec, out, rng):
    steps, written = np.arange(STEPS), {}
    for camera in CAMERAS:
        takes = [films.encoded(films.scene(rng, 640, 480, STEPS), *CODECS[codec]) for _ in range(TAKES)]
        for episode in range(EPISODES):
            films.write_once(_video(out, camera, episode), takes[episode % TAKES], written)
    (out / "data/chunk-000").mkdir(parents=True)
    for episode in range(EPISODES):
        walks = rng.normal(0, 0.02, (2, STEPS, 14)).cumsum(1).astype(np.float32)
        state, action = (pa.FixedSizeListArray.from_arrays(walk.ravel(), 14) for walk in walks)
        columns = {STATE: state, "action": action, "timestamp": np.float32(steps / films.FPS), "frame_index": steps}
        columns |= {"episode_index": np.full(STEPS, episode), "task_index": np.zeros(STEPS, int)}
        pq.write_table(pa.table(columns), out / DATA_PATH.format(episode_chunk=0, episode_index=episode))
    info = {"codebase_version": "v2.1", "fps": films.FPS, "total_episodes": EPISODES, "chunks_size": 1000}
    features = {camera: {"dtype": "video"} for camera in CAMERAS}
    lines = {
        "info.json": [info | {"features": features, "data_path": DATA_PATH, "video_path": VIDEO_PATH}],
        "episodes.jsonl": [{"episode_index": episode, "length": STEPS} for episode in range(EPISODES)],
        "tasks.jsonl": [{"task_index": 0, "task": "Stack the cups."}],
    }
    (out / "meta").mkdir()
    for name, records in lines.items():
        (out / "meta" / name).write_text("\n".join(map(json.dumps, records)))


def task(root, memory=MEMORY):
    offsets = dict.fromkeys((*CAMERAS, STATE), range(1 - OBSERVED, 1)) | {"action": range(ACTED)}
    return Task(bw.open(root).episodes("episode_index").windows(offsets, pad="all"), batch_size=BATCH, memory=memory)


def torch_peer(read_frames, root):
    """Its table lies in memory."""
    table = pq.read_table(root / "data").sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])
    states, actions = (np.array(table[name].to_pylist(), np.float32) for name in (STATE, "action"))

    def window(row):
        episode, step = divmod(row, STEPS)
        seen, acted = np.arange(step + 1 - OBSERVED, step + 1), np.arange(step, step + ACTED)
        shown, first = seen.clip(0), episode * STEPS
        frames = [read_frames(_video(root, camera, episode), shown.tolist()) for camera in CAMERAS]
        return *frames, states[first + shown], actions[first + acted.clip(0, STEPS - 1)], seen < 0, acted >= STEPS

    return per_sample(len(table), window, BATCH)


# Each epoch has a new loader, so that no frame is left over from the one before.
CONTENDERS = {
    "in blocks": first_epoch(task),
    "torchcodec": peer(functools.partial(torch_peer, films.torchcodec_frames), "torchcodec"),
    "PyAV": peer(functools.partial(torch_peer, films.pyav_frames), "torch"),
}
ROWS = {
    f"robot_{codec}": Row(
        Data(f"robot_{codec}", functools.partial(_write, codec)),
        CONTENDERS,
        (Target("in blocks", 2.5),),
        has_baseline=False,
        by_cpu_time=True,
    )
    for codec in CODECS
}
