import contextlib

import batchwell as bw
from tests.formats.tfds.mutation import generator, rounds
from tests.support import DATA

EXPRESSIONS = ["train[10%:-12.5%]", "validation[-1shard]+train[1_0:20]", "train[1shard:3shard]", "all", "train[:-5]"]
PIECES = [*"[]:+-%._ 0159e\0\n٣", "", "", "shard", "all", "train", "nan", "9" * 5000]


def test_a_mutated_expression_selects_runs_of_rows_or_raises():
    rng, sound = generator(), 0
    data = bw.open(DATA / "tfds/tfrecord/imagenet_resized", fields=["label"])
    every = data.split("all")[:]["label"].astype(">u2").tobytes()
    for _ in rounds(1500):
        text = EXPRESSIONS[rng.integers(len(EXPRESSIONS))]
        for _ in range(rng.integers(1, 3)):
            at = rng.integers(len(text) + 1)
            text = text[:at] + PIECES[rng.integers(len(PIECES))] + text[at + rng.integers(3) :]
        whole = None
        with contextlib.suppress(ValueError):
            whole = data.split(text)
        if whole is not None:
            runs = [data.split(term)[:]["label"].astype(">u2").tobytes() for term in text.split("+")]
            assert all(run and run in every for run in runs), text
            assert whole[:]["label"].astype(">u2").tobytes() == b"".join(runs), text
            sound += 1
    assert sound
