"""A saved state continues the same stream, or is refused."""

import hashlib
import itertools
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.loader.streams import ORDERS, SMALL, augmented, joined
from tests.support import DATA, ROOT, assert_same, numbered_images, write_hdf5


def endless(loader):
    while True:
        yield from loader


def resumed(make, state):
    loader = make()
    loader.load_state_dict(json.loads(json.dumps(state)))
    assert loader.state_dict() == state
    return loader


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shard": (1, 2)}, {"shard": (2, 3), "pad_last": True}])
def test_resuming_at_any_step_and_again_continues_the_same_stream(chunked, order, options):
    def make():
        return augmented(chunked, 25, order, num_workers=1, **options)

    loader, steps = make(), len(make())
    states, expected = [loader.state_dict()], []
    for batch in itertools.islice(endless(loader), 2 * steps + 1):
        expected.append(batch)
        states.append(loader.state_dict())
    for step in range(steps + 2):
        first = resumed(make, states[step])
        assert len(first) == steps
        assert_same(next(endless(first)), expected[step])
        assert first.state_dict() == states[step + 1]
        rest = expected[step + 1 :]
        assert_same(list(itertools.islice(endless(resumed(make, first.state_dict())), len(rest))), rest)


@pytest.mark.parametrize("order", ORDERS)
def test_the_state_is_small_and_the_same_on_every_rank(chunked, order):
    loaders = [augmented(chunked, 10, order, shard=(rank, 2), num_workers=2 * rank) for rank in range(2)]
    for _ in zip(*loaders, strict=True):
        assert loaders[0].state_dict() == loaders[1].state_dict()
        assert len(json.dumps(loaders[0].state_dict())) < 500


@pytest.mark.parametrize("order", [order for order in ORDERS if order != "blocks"])
def test_going_from_two_ranks_to_three_delivers_the_remaining_rows_with_the_same_draws(chunked, order):
    before = augmented(chunked, 10, order, shard=(0, 2))
    list(itertools.islice(before, 4))
    after = [
        resumed(lambda r=rank: augmented(chunked, 7, order, shard=(r, 3)), before.state_dict()) for rank in range(3)
    ]
    expected = {name: values[80:] for name, values in joined(augmented(chunked, 50, order)).items()}
    assert_same(joined(itertools.chain(*zip(*after, strict=True))), expected)


def test_block_shuffle_takes_another_batch_size(chunked):
    before = augmented(chunked, 10, "blocks", shard=(1, 2))
    stream = iter(before)
    list(itertools.islice(stream, 4))
    state = before.state_dict()
    assert_same(joined(resumed(lambda: augmented(chunked, 7, "blocks", shard=(1, 2)), state)), joined(stream))
    with pytest.raises(ValueError, match="not a loader state"):
        before.load_state_dict(state | {"fingerprint": state["fingerprint"] | {"ranks": [[0, 0]]}})
    assert len(joined(resumed(lambda: augmented(chunked, 10, "blocks"), before.state_dict()))["row"]) == 203


def test_set_epoch_wins_over_a_state_of_another_epoch(chunked):
    def make():
        return bw.Loader(chunked, 100, shuffle=True, output="row")

    loader = make()
    stream = iter(loader)
    next(stream)
    middle, rest, end, second = loader.state_dict(), list(stream), loader.state_dict(), list(loader)
    for state, epoch, expected in [(middle, 0, rest), (middle, 1, second), (end, 0, []), (end, 1, second)]:
        loader = resumed(make, state)
        loader.set_epoch(epoch)
        assert_same(list(loader), expected)


def test_a_state_from_other_data_or_another_order_is_refused(chunked, tmp_path):
    loader = bw.Loader(chunked, 10, shuffle=True, seed=0)
    next(iter(loader))
    other = write_hdf5(tmp_path / "o.h5", {"x": 255 - numbered_images(203), "row": np.arange(203)})
    for data, options, message in [
        (bw.open(other), {}, "other data"),
        (chunked.subset(slice(200)), {}, "other data"),
        (chunked.subset(slice(None, None, -1)), {}, "other data"),
        (chunked, {"seed": 1}, "seed=0"),
        (chunked, {"shuffle": False}, "another order"),
        (chunked, {"shuffle": "blocks", "memory": SMALL}, "another order"),
    ]:
        with pytest.raises(ValueError, match=message):
            bw.Loader(data, 10, **{"shuffle": True, **options}).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    "change", [{"version": 99}, {"position": 999}, {"position": -1}, {"epoch": "1"}, {"fingerprint": 1}]
)
def test_a_damaged_state_is_refused(chunked, change):
    loader = bw.Loader(chunked, 10)
    next(iter(loader))
    with pytest.raises(ValueError, match="loader state"):
        loader.load_state_dict({**loader.state_dict(), **change})


def test_a_sampler_that_lists_other_rows_is_refused(chunked):
    loader = bw.Loader(chunked, 2, sampler=[1, 2, 3, 4])
    next(iter(loader))
    with pytest.raises(ValueError, match="lists other rows"):
        bw.Loader(chunked, 2, sampler=[1, 2, 4, 3]).load_state_dict(loader.state_dict())


def test_a_state_follows_the_data_to_another_place(chunked, chunked_file, tmp_path):
    loader = augmented(chunked, 100, "full")
    stream = iter(loader)
    next(stream)
    moved = bw.open(shutil.copy(chunked_file, tmp_path / "moved.h5"))
    assert_same(list(resumed(lambda: augmented(moved, 100, "full"), loader.state_dict())), list(stream))


def test_resuming_late_in_ten_million_rows_reads_none_of_the_skipped(tmp_path):
    data = bw.open(write_hdf5(tmp_path / "d.h5", {"row": np.arange(10_000_000, dtype=np.int32)})).with_index()
    ahead = bw.Loader(data, 9_999_000, shuffle=True, num_workers=0, output="index")
    skipped = next(iter(ahead))
    loader = resumed(lambda: bw.Loader(data, 256, shuffle=True, output="row"), ahead.state_dict())
    rest = np.concatenate(list(loader))
    assert loader.stats()["bytes_read"] == rest.nbytes == 4000
    assert np.bincount(np.concatenate([skipped, rest])).min() == 1


def test_block_shuffle_resumes_from_the_blocks_still_in_the_window(chunked):
    loader = augmented(chunked, 10, "blocks")
    list(itertools.islice(loader, 19))
    late = resumed(lambda: augmented(chunked, 10, "blocks"), loader.state_dict())
    blocks = np.unique(joined(late)["row"] // 3)
    assert 0 < late.stats()["bytes_decoded"] <= len(blocks) * 3 * 192


TRAINING = """
import hashlib, json, os, sys, batchwell as bw
from tests.loader.streams import augmented
loader = augmented(bw.open(sys.argv[1]), 16, sys.argv[2], num_workers=2)
if os.path.exists("state.json"):
    loader.load_state_dict(json.load(open("state.json")))
while True:
    for batch in loader:
        with open("state.json", "w") as file:
            json.dump(loader.state_dict(), file)
        print(hashlib.sha256(batch["x"]).hexdigest(), flush=True)
        input()
"""


@pytest.mark.parametrize("order", ["full", "blocks"])
def test_a_killed_run_restarts_where_it_was(chunked, chunked_file, tmp_path, order, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    found = []
    for steps in (5, 15):
        command = [sys.executable, "-c", TRAINING, chunked_file, order]
        with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as run:
            run.stdin.write(b"\n" * (steps - 1))
            found += [run.stdout.readline().decode().strip() for _ in range(steps)]
            run.kill()
            assert run.wait() == -signal.SIGKILL
    batches = itertools.islice(endless(augmented(chunked, 16, order)), 20)
    assert found == [hashlib.sha256(batch["x"]).hexdigest() for batch in batches]


@pytest.mark.parametrize("path", sorted((DATA / "states").glob("*.json")), ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore:.*mixes only")
def test_states_saved_by_earlier_releases_resume_the_same_stream(path):
    kept = json.loads(path.read_text())
    data = bw.open(DATA / kept["source"], **kept["open"]).with_index()
    options = {**kept["loader"], "sampler": bw.samplers.Balanced(kept["balanced"]) if "balanced" in kept else None}
    crop = {kept["field"]: [bw.transforms.RandomCrop(2, 1), bw.transforms.RandomHorizontalFlip()]}
    loader = bw.Loader(data, 2, transforms=crop, **options)
    loader.load_state_dict(kept["state"])
    rest = joined({name: batch[name] for name in ("index", kept["field"])} for batch in loader)
    assert rest["index"].tolist() == kept["rest"]
    assert hashlib.sha256(rest[kept["field"]]).hexdigest() == kept["sha256"]


@pytest.mark.parametrize("taken", [1, 3])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_look_at_one_batch_does_not_use_up_a_loaded_state(taken, sets_epoch):
    def make():
        return bw.Loader(bw.from_arrays({"row": np.arange(12)}), 4, shuffle=True, seed=0, output="row")

    saving = make()
    list(itertools.islice(saving, taken))
    looked, plain = (resumed(make, saving.state_dict()) for _ in range(2))
    next(iter(looked))
    for epoch in range(2):
        if sets_epoch:
            looked.set_epoch(epoch)
            plain.set_epoch(epoch)
        assert_same(list(looked), list(plain))


def test_a_look_at_another_pass_does_not_move_the_state(chunked):
    loader = bw.Loader(chunked, 2)
    for step, _ in enumerate(itertools.islice(loader, 3)):
        assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 2 * step + 2)
        next(iter(loader))


def test_a_table_of_absolute_paths_resumes_on_a_copy_in_another_folder(tmp_path):
    def loader(folder, numbers=range(4)):
        (tmp_path / folder / "images").mkdir(parents=True, exist_ok=True)
        paths = [tmp_path / folder / "images" / f"{number}.png" for number in numbers]
        for path in paths:
            Image.new("RGB", (4, 4)).save(path)
        (tmp_path / "table.csv").write_text("file,label\n" + "".join(f"{one},{n}\n" for n, one in enumerate(paths)))
        return bw.Loader(bw.open(tmp_path / "table.csv"), 1, shuffle=True, output="label", seed=0)

    first, moved = loader("job1"), loader("scratch/job22")
    whole = [int(batch[0]) for batch in loader("job1")]
    next(iter(first))
    moved.load_state_dict(first.state_dict())
    assert [int(batch[0]) for batch in moved] == whole[1:]
    with pytest.raises(ValueError, match="other data"):
        loader("job3", [0, 1, 3, 2]).load_state_dict(first.state_dict())


def test_a_block_shuffle_resumes_with_its_saved_buffer_whatever_is_estimated_now(tmp_path, monkeypatch):
    data = bw.open(write_hdf5(tmp_path / "a.h5", {"x": numbered_images(900)}, chunks=(2, 8, 8, 3), compression="gzip"))
    first = bw.Loader(data, 10, shuffle=True, memory=60_000)
    stream = iter(first)
    next(stream)
    monkeypatch.setattr("batchwell.loader.budget._SCRATCH_CHUNKS", 20)
    second = bw.Loader(data, 10, shuffle=True, memory=60_000)
    assert second.state_dict()["fingerprint"]["order"] != first.state_dict()["fingerprint"]["order"]
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(stream))
