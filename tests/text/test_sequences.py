"""Tests packing against plain Python twins, however the documents are stored."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.dataset import packing
from tests.support import assert_same
from tests.text.documents import SPAN, STORAGES, cut_twin, documents, flat, in_memory, packed, parquet, whole_twin

pytestmark = pytest.mark.filterwarnings("ignore:.*mixes only")
storages = pytest.mark.parametrize("store", STORAGES, ids=lambda store: store.__name__)


@storages
@pytest.mark.parametrize("seed", range(4))
def test_stored_order_equals_the_twins(store, seed, tmp_path):
    rng = np.random.default_rng(seed)
    rows, length, overlap = documents(rng, 60), int(rng.integers(1, 30)), int(rng.integers(3))
    data, long = store(rows, tmp_path), ["split", "cut", "drop"][seed % 3]
    with warnings.catch_warnings(action="ignore", category=bw.LayoutWarning):
        whole = data.sequences("tokens", length + 5, whole=True, long=long, fill=-1, seed=None)
    cut = data.sequences("tokens", length, overlap=overlap, seed=None)
    for sequences, expected in (
        (cut, cut_twin(rows, length, overlap)),
        (whole, whole_twin(rows, length + 5, long, -1)),
    ):
        assert_same(sequences[:], expected)
        chosen = rng.integers(len(sequences), size=9)
        assert_same(pickle.loads(pickle.dumps(sequences))[chosen], {k: v[chosen] for k, v in expected.items()})


@storages
@pytest.mark.parametrize("marks", [1 << 24, 7])
def test_shuffled_documents_are_cut_as_in_that_order(store, marks, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_MOST_MARKS", marks)
    monkeypatch.setattr(packing, "_PLANNED_AT_ONCE", 20)
    monkeypatch.setattr(packing, "_POOL_TOKENS", 400)
    rows = documents(np.random.default_rng(0), 90)
    data = store(rows, tmp_path)
    stream = data.sequences("tokens", 1, seed=5).column("tokens")[:, 0]
    order = list(dict.fromkeys((stream // SPAN).tolist()))
    assert order != sorted(order) == [row for row in range(90) if len(rows[row])]
    assert_same(data.sequences("tokens", 23, overlap=1, seed=5)[:], cut_twin([rows[row] for row in order], 23, 1))
    assert not np.array_equal(stream, data.sequences("tokens", 1, seed=6).column("tokens")[:, 0])


@storages
def test_whole_documents_lose_no_token_in_any_pool(store, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_PLANNED_AT_ONCE", 1500)
    rows = documents(np.random.default_rng(1), 2500)
    batch = store(rows, tmp_path).sequences("tokens", 32, whole=True)[:]
    assert_same(np.sort(batch["tokens"][batch["segment"] > 0]), np.concatenate(rows))
    assert (batch["segment"] > 0).mean() > 0.98
    assert_same(in_memory(rows, tmp_path).sequences("tokens", 32, whole=True, seed=None)[:], whole_twin(rows, 32))


@pytest.mark.parametrize("whole", [False, True])
def test_blocks_that_do_not_fit_are_decoded_about_once(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_POOL_TOKENS", 8000)
    data = parquet(documents(np.random.default_rng(2), 1500, 400), tmp_path)
    once = bw.Loader(data, 64, num_workers=0)
    list(once)
    sequences = data.sequences("tokens", 128, whole=whole)
    loader = bw.Loader(sequences, 16, shuffle=True, memory="300KB", output="tokens", seed=0)
    tokens = np.concatenate(list(loader))
    assert_same(np.sort(tokens, None), np.sort(sequences.column("tokens"), None))
    assert loader.stats()["shuffle"] == "blocks"
    assert 0 < loader.stats()["bytes_decoded"] < 1.6 * once.stats()["bytes_decoded"]


@pytest.mark.parametrize("store", [flat, packed])
def test_only_the_tokens_of_a_row_are_read_of_a_long_document(store, tmp_path):
    rows = [np.arange(400_000, dtype=np.int32), np.arange(5, dtype=np.int32)]
    loader = bw.Loader(store(rows, tmp_path).sequences("tokens", 100, seed=None), 2, sampler=[7, 3000], output="tokens")
    assert_same(next(iter(loader)), np.array([range(700, 800), range(300_000, 300_100)], np.int32))
    assert loader.stats()["bytes_read"] == 800


def test_fields_are_packed_together_with_their_own_fill():
    ids = [np.array([5, 6, 7], np.uint16), np.array([8], np.uint16)]
    vectors = [np.full((len(row), 2), row[0], np.float32) for row in ids]
    data = bw.from_arrays({"ids": ids, "labels": ids, "vectors": vectors, "other": [1, 2]})
    with pytest.raises(ValueError, match=r"cannot hold fill=-100.*Cast"):
        data.sequences(["ids", "labels"], 5, whole=True, fill={"labels": -100})
    data = data.map({"labels": [T.Cast("int32")]})
    row = data.sequences(["ids", "labels", "vectors"], 5, whole=True, fill={"labels": -100})[0]
    assert list(row) == ["ids", "labels", "vectors", "position", "segment"]
    assert [row["ids"].tolist(), row["labels"].tolist()] == [[5, 6, 7, 8, 0], [5, 6, 7, 8, -100]]
    assert row["vectors"][:, 1].tolist() == [5, 5, 5, 8, 0]


def test_fields_whose_lengths_differ_name_the_file_and_the_row(tmp_path):
    rows = documents(np.random.default_rng(0), 20)
    labels = bw.from_arrays({"labels": [np.zeros(len(row) + (number == 13)) for number, row in enumerate(rows)]})
    with pytest.raises(bw.DataError, match=r"rows\.parquet.*row 13.*'tokens' has the length"):
        bw.zip(labels, parquet(rows, tmp_path)).sequences(["labels", "tokens"], 8)


@pytest.mark.parametrize(("long", "lost"), [("cut", 6), ("drop", 10)])
def test_lost_tokens_are_counted(long, lost):
    data = bw.from_arrays({"tokens": [np.arange(10), np.arange(3)]})
    with pytest.warns(bw.LayoutWarning, match=f"leaves out {lost} of 13 tokens") as caught:
        data.sequences("tokens", 4, whole=True, long=long)
    assert len(caught) == 1


def test_splits_never_part_a_document(tmp_path):
    data = flat(documents(np.random.default_rng(3), 80), tmp_path)
    cut = data.sequences("tokens", 16)
    bw.write(tmp_path / "cut.h5", cut)
    for view in (cut, cut.subset(np.arange(0, 40, 2)), bw.concat([cut, cut]), bw.open(tmp_path / "cut.h5")):
        with pytest.raises(ValueError, match="divide the documents and then pack"):
            view.holdout(0.2)
    for seed in range(5):
        sides = [side.column("tokens") for side in data.sequences("tokens", 16, whole=True).holdout(0.3, seed=seed)]
        rest, held = (set((tokens[tokens > 0] // SPAN).tolist()) for tokens in sides)
        assert held
        assert not rest & held


def test_a_state_tells_one_packing_from_another(tmp_path):
    data = flat(documents(np.random.default_rng(3), 80), tmp_path)
    state = bw.Loader(data.sequences("tokens", 16), 4).state_dict()
    bw.Loader(data.sequences("tokens", 16), 8).load_state_dict(state)
    with pytest.raises(ValueError, match="other data"):
        bw.Loader(data.sequences("tokens", 16, seed=1), 4).load_state_dict(state)


def test_ten_billion_tokens_take_no_array(tmp_path):
    for name in "ab":
        with open(tmp_path / f"{name}.bin", "wb") as file:
            file.truncate(10**10)
    halves = [bw.open(tmp_path / f"{name}.bin", dtype="uint16") for name in "ab"]
    bw.from_arrays({"x": [np.arange(3)]}).sequences("x", 2)[0]
    tracemalloc.start()
    try:
        data = bw.concat(halves).with_source().select("data").episodes().sequences("data", 2048)
        assert data[len(data) - 1]["position"][-1] == 2047
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert len(data) == 10**10 // 2048


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"fields": "token"}, "Did you mean 'tokens'"),
        ({"fields": "text"}, "Tokenize"),
        ({"fields": "score"}, "episodes"),
        ({"fields": "position"}, "rename"),
        ({"whole": True, "overlap": 1}, "one of whole and overlap"),
        ({"long": "cut"}, "whole=True"),
        ({"long": "trim", "whole": True}, "Unknown long"),
        ({"length": 0}, "at least 1"),
        ({"length": 6}, "5 tokens give no row of 6"),
        ({"length": 1, "whole": True, "long": "drop"}, "no row"),
        ({"fill": {"labels": 1}}, "field in fill"),
        ({"fill": 0.5}, "cannot hold"),
    ],
)
def test_bad_arguments(arguments, cause):
    rows = [np.arange(2), np.arange(3)]
    data = bw.from_arrays({"tokens": rows, "text": ["a", "b"], "score": [1, 2], "position": rows})
    with pytest.raises(ValueError, match=cause):
        data.sequences(**{"fields": "tokens", "length": 2, **arguments})


def test_lengths_are_measured_again_once_they_prove_stale(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    np.save(tmp_path / "lengths.npy", lengths := np.tile([3, 5], 50))
    repeat = T.PerSample(lambda row: np.full(np.load(tmp_path / "lengths.npy")[row], row))

    def tokens():
        return bw.open(tmp_path / "a.npy").map({"data": repeat}).sequences("data", 1, seed=None).column("data").size

    assert tokens() == 400
    lengths[45] = 6
    np.save(tmp_path / "lengths.npy", lengths)
    with pytest.raises(bw.DataError, match="run the program again"):
        tokens()
    assert tokens() == 401
