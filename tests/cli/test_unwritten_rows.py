"""Tests that check and info report the rows that a file's writer never wrote."""

import h5py
import numpy as np
import pytest


def unwritten(batchwell, *words):
    report = batchwell("check", *words, "--missing", "fill", "--json").json
    assert report["ok"]
    return {one["field"]: one["rows"] for one in report["unwritten"]}


@pytest.mark.parametrize("storage", [{}, {"compression": 1}, {"scaleoffset": 0}])
def test_missing_chunks_are_reported_by_row(batchwell, storage):
    with h5py.File("a.h5", "w") as file:
        x = file.create_dataset("x", (95, 8), "i4", chunks=(10, 4), **storage)
        x[:20], x[30:60, :4] = 1, 2
        file["y"] = np.zeros(95)
        file.create_dataset("z", (95,), "f4")
    blank = [*range(20, 30), *range(60, 95)]
    assert unwritten(batchwell, "a.h5") == {"x": blank, "z": list(range(95))}
    assert unwritten(batchwell, "a.h5", "--fields", "x", "--split", "all[25:35]") == {"x": [0, 1, 2, 3, 4]}
    assert unwritten(batchwell, "a.h5", "--fields", "x", "--axes", "x=tn") == {}
    assert "'x': 45 of 95, rows 20, 21" in batchwell("check", "a.h5", "--missing", "fill").out
    assert "45 of 'x', 95 of 'z'" in batchwell("info", "a.h5", "--missing", "fill").out
    assert batchwell("info", "a.h5", "--missing", "fill", "--json").json["fields"]["y"]["unwritten_rows"] == 0


@pytest.mark.parametrize(("shape", "storage"), [((), {}), ((9,), {}), ((9,), {"chunks": (3,)})])
def test_records_that_were_only_created_are_reported(batchwell, shape, storage):
    with h5py.File("all.h5", "w") as together:
        for number in range(4):
            with h5py.File(f"case{number}.h5", "w") as alone:
                for group in (together.create_group(f"r{number}"), alone):
                    x = group.create_dataset("x", shape, "f4", **storage)
                    if number != 2:
                        x[...] = 0
    assert unwritten(batchwell, "all.h5", "--records", "*") == {"x": [2]}
    assert unwritten(batchwell, "case*.h5", "--records", "/") == {"x": [2]}


def test_rows_that_no_source_fills_are_reported(batchwell):
    with h5py.File("part.h5", "w") as file:
        file["x"] = np.ones((2, 3))
    layout = h5py.VirtualLayout((7, 3), "f8")
    layout[:2] = layout[4:6] = h5py.VirtualSource("part.h5", "x", (2, 3))
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert unwritten(batchwell, "a.h5") == {"x": [2, 3, 6]}
