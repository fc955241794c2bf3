"""Reads Parquet tables of many small columns and groups, whose columns are decoded together."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from batchwell.tools.checking import check

ROWS, GROUP_ROWS = 90, 20
NAMES = np.array(["cat", "dog", None, "emu"])


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "row": np.arange(ROWS),
            "label": pa.array(rng.choice(NAMES, ROWS).tolist()),
            "x": rng.random(ROWS, "f4"),
            "pair": pa.FixedSizeListArray.from_arrays(rng.random(2 * ROWS), 2),
            "count": pa.array(np.arange(ROWS), mask=rng.random(ROWS) < 0.2),
            "day": np.arange(ROWS).astype("M8[D]"),
            "flag": rng.random(ROWS) < 0.5,
        }
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_epoch_has_the_values_of_shards_whose_columns_differ_in_order(tmp_path, table, workers):
    pq.write_table(table[:50], tmp_path / "part-0.parquet", row_group_size=GROUP_ROWS)
    pq.write_table(table[50:].select(table.column_names[::-1]), tmp_path / "part-1.parquet", row_group_size=GROUP_ROWS)
    data = bw.open(tmp_path)
    (batch,) = bw.Loader(data, ROWS, shuffle=True, seed=0, num_workers=workers)
    assert sorted(batch["row"]) == list(range(ROWS))
    expected = table.take(batch["row"])
    assert [(*data.fields["label"].classes, None)[label] for label in batch["label"]] == expected["label"].to_pylist()
    assert batch["pair"].tolist() == expected["pair"].to_pylist()
    for name in ("x", "count", "day", "flag"):
        np.testing.assert_array_equal(batch[name], expected[name].to_numpy())


def test_damage_spoils_only_its_own_column_and_group(tmp_path, table):
    path = tmp_path / "table.parquet"
    pq.write_table(table, path, row_group_size=GROUP_ROWS, write_page_checksum=True)
    chunk, content = pq.read_metadata(path).row_group(1).column(2), bytearray(path.read_bytes())
    content[chunk.dictionary_page_offset + chunk.total_compressed_size - 1] ^= 0xFF
    path.write_bytes(content)
    report = check({"all": bw.open(path)})
    assert [(fault.field, fault.rows) for fault in report.unreadable] == [("x", list(range(20, 40)))]


def test_a_label_that_is_no_class_is_refused_with_its_row(tmp_path):
    labels = ["cat", "Dog", "cat", "dog", "cat", "emu", "cat"]
    pq.write_table(pa.table({"label": labels}), tmp_path / "table.parquet", row_group_size=3)
    data = bw.open(tmp_path / "table.parquet", classes=["dog", "cat"])
    assert data[[6, 1, 3, 1]]["label"].tolist() == [1, 0, 0, 0]
    with pytest.raises(bw.DataError, match="row 5, 'label': 'emu' is not one of the 2 classes"):
        data[[6, 0, 5, 1]]
