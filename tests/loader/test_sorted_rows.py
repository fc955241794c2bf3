"""A shuffle that would barely mix a sorted file is refused."""

from contextlib import nullcontext

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw

ROWS, WIDTH, CHUNK = 3000, 256, 50
X = (np.arange(ROWS)[:, None] + np.arange(WIDTH)).astype("i4")
MEMORY = X.nbytes // 6


@pytest.mark.filterwarnings("ignore:.*mixes only")
@pytest.mark.parametrize(("classes", "group_rows"), [(2, 1000), (5, 500), (30, 100), (300, 500)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_shuffle_that_would_barely_mix_sorted_rows_is_refused(tmp_path, classes, group_rows, is_sorted):
    labels = np.arange(ROWS) * classes // ROWS
    labels = labels if is_sorted else np.random.default_rng(0).permutation(labels)
    table = {"x": pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH), "day": np.arange(ROWS) // 100, "label": labels}
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=group_rows)
    data = bw.open(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"by 'label'.*shuffle='full'.*'blocks'") if is_sorted else nullcontext():
        bw.Loader(data, 60, shuffle=True, memory=MEMORY, seed=0)
    pinned = bw.Loader(data, 60, shuffle="blocks", memory=MEMORY, seed=0)
    assert (np.mean([len(set(batch["label"].tolist())) for batch in pinned]) < 0.7 * min(classes, 60)) == is_sorted


@pytest.mark.filterwarnings("ignore:.*mixes only")
@pytest.mark.parametrize("order", ["buckets", "windows"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_buckets_and_windows_that_would_barely_mix_are_refused_too(tmp_path, order, is_sorted):
    labels = np.arange(ROWS) // 250
    labels = labels if is_sorted else np.random.default_rng(0).permutation(labels)
    if order == "buckets":
        table = pa.table({"x": [row[: WIDTH - row[0] % 9] for row in X], "label": labels})
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=250)
        data, options = bw.open(tmp_path / "a.parquet"), {"batch_sampler": bw.samplers.Buckets("x", 60 * WIDTH)}
    else:
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("x", data=X, chunks=(250, WIDTH), compression="gzip")
            file["label"] = labels
        data = bw.open(tmp_path / "a.h5").episodes().windows({"x": range(4), "label": 0})
        options = {"batch_size": 60, "shuffle": True}
    with pytest.raises(ValueError, match=r"by 'label'.*shuffle='full'.*'blocks'") if is_sorted else nullcontext():
        bw.Loader(data, memory=MEMORY, seed=0, **options)
    pinned = bw.Loader(data, memory=MEMORY, seed=0, **options | {"shuffle": "blocks"})
    assert (np.mean([len(set(batch["label"].tolist())) for batch in pinned]) < 6) == is_sorted


def _labelled(path, labels):
    table = {"x": pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH), "label": labels}
    pq.write_table(pa.table(table), path, row_group_size=500)
    return bw.open(path)


@pytest.mark.parametrize("form", ["float", "one-hot"])
def test_sorted_labels_are_noticed_in_other_forms(tmp_path, form):
    classes = np.arange(ROWS) // 500
    one_hot = pa.FixedSizeListArray.from_arrays(np.eye(6, dtype="u1")[classes].ravel(), 6)
    data = _labelled(tmp_path / "a.parquet", classes / 1 if form == "float" else one_hot)
    with pytest.raises(ValueError, match="sorted by 'label'"):
        bw.Loader(data, 60, shuffle=True, seed=0, memory=MEMORY)


def test_a_few_rows_of_a_rare_class_do_not_make_a_file_sorted(tmp_path):
    for first in range(0, ROWS, 300):
        data = _labelled(tmp_path / f"{first}.parquet", np.isin(np.arange(ROWS) - first, [0, 9, 20]).astype("i8"))
        with pytest.warns(UserWarning, match="mixes only"):
            bw.Loader(data, 60, shuffle=True, seed=0, memory=MEMORY)
