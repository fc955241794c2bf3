"""Tests that rows with no stored chunk are an error in HDF5 and Zarr, and that sparse but sound data still opens."""

import json
import pickle

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import batchwell as bw
from tests.formats.zarr.support import ramp, zipped
from tests.support import assert_same

X = ramp(8, 4)
WRITTEN = [0, 1, 4, 5]
FILLED = np.where(np.isin(np.arange(8), WRITTEN)[:, None], X, 0)
KINDS = {
    "hdf5": {},
    "hdf5 gzip": {"compression": 1},
    "hdf5 through h5py": {"scaleoffset": 0},
    "zarr": {},
    "zarr zip": {},
    "zarr shards": {"shards": (2, 4)},
}


@pytest.fixture(params=KINDS)
def half_written(request, tmp_path):
    """Returns a function that writes the `WRITTEN` rows of "x", and any other arrays whole."""

    def write(name="x", **others):
        is_hdf5, path = request.param.startswith("hdf5"), tmp_path / "a"
        root = h5py.File(path, "w") if is_hdf5 else zarr.open_group(path, mode="w")
        create = root.create_dataset if is_hdf5 else root.create_array
        array = create(name, shape=X.shape, dtype=X.dtype, chunks=(2, 2), **KINDS[request.param])
        array[:2], array[4:6] = X[:2], X[4:6]
        for other, values in others.items():
            create(other, data=values)
        if is_hdf5:
            root.close()
        return zipped(path) if request.param == "zarr zip" else path

    return write


def test_absent_rows_are_counted_filled_or_dropped(half_written):
    path = half_written(y=ramp(8))
    with pytest.raises(bw.DataError, match=r"(?s)4 of the 8 rows of 'x'.*first is .*/x, row 2\..*'fill'.*'drop'"):
        bw.open(path)
    assert_same(bw.open(path, missing="fill")[:], {"x": FILLED, "y": ramp(8)})
    with pytest.warns(bw.LayoutWarning, match="left out 4 of the 8 rows"):
        assert_same(bw.open(path, missing="drop")[:], {"x": X[WRITTEN], "y": ramp(8)[WRITTEN]})
    assert_same(bw.open(path, fields=["y"], missing="drop")[:]["y"], ramp(8))


def test_one_bad_split_spares_the_others(half_written):
    path = half_written("test/x", **{"train/x": X})
    assert_same(bw.open(path, split="train")[:]["x"], X)
    with pytest.raises(bw.DataError, match=r"4 of the 8 rows.*missing='drop'"):
        bw.open(path, split="test")
    with pytest.warns(bw.LayoutWarning, match="left out 4"):
        assert_same(bw.open(path, split="test", missing="drop")[:]["x"], X[WRITTEN])


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_chunks_that_hold_only_the_fill_value_are_no_error(tmp_path, version):
    image, mask = ramp(4, 6, 6, dtype="u1"), np.zeros((4, 6, 6, 3), "i8")
    image[:, :, :3], mask[2] = 0, 1  # The sea lies to the west.
    arrays = {"done": np.zeros(4, bool), "image": image, "label": np.array([0, 0, 1, 1]), "mask": mask}
    arrays["snow"] = np.zeros_like(image)
    store = zarr.open_group(tmp_path, mode="w", zarr_format=version)
    for name, values in arrays.items():
        store.create_array(name, data=values, chunks=(1, 3, 3, 3)[: values.ndim])
    assert_same(bw.open(tmp_path)[:], arrays)
    for name in ("done", "/done", "label", "mask"):
        assert_same(bw.open(tmp_path, fields=[name])[:][name], arrays[name.strip("/")])


@pytest.mark.parametrize("shards", [None, (40, 4)])
def test_a_row_that_opening_did_not_look_for_raises_when_read(tmp_path, monkeypatch, shards):
    monkeypatch.setattr("batchwell.formats.zarr.chunk_files._MOST_PROBED", 3)
    values = ramp(40, 4)
    values[1], values[2, :2] = 0, 0
    zarr.create_array(tmp_path, data=values, chunks=(1, 2), shards=shards)
    data = pickle.loads(pickle.dumps(bw.open(tmp_path)))
    assert_same(data[[0, 5]]["data"], values[[0, 5]])
    for read in (lambda: data[:3], lambda: data.episodes().windows({"data": [0, 1]})[0]):
        with pytest.raises(bw.DataError, match=r"row 1: the row has no stored chunk.*missing='fill'"):
            read()
    assert_same(data[2:]["data"], values[2:])
    with pytest.warns(bw.LayoutWarning, match="left out 1 of"):
        assert_same(bw.open(tmp_path, missing="drop")[:]["data"], np.delete(values, 1, axis=0))


def test_a_vast_array_is_refused_at_once(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(2, 3), chunks=(1, 3), dtype="u1")
    metadata = tmp_path / "a.zarr/zarr.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"shape": [2**60, 3]}))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2**60, 3), "u1", chunks=(1, 3))
    for path in (tmp_path / "a.zarr", tmp_path / "a.h5"):
        with pytest.raises(bw.DataError, match=r"about 1,152,.* rows") as caught:
            bw.open(path)
        assert "drop" not in str(caught.value)
        with pytest.raises(bw.DataError, match="looks through at most"):
            bw.open(path, missing="drop")


@pytest.mark.parametrize("chunks", [None, (2,)])
def test_any_field_of_an_hdf5_file_counts_unless_it_has_a_fill_value(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = X
        file.create_dataset("label", (8,), "i4", chunks=chunks)
        file.create_dataset("weight", (8,), "f4", chunks=chunks, fillvalue=1)
    with pytest.raises(bw.DataError, match="8 of the 8 rows of 'label'"):
        bw.open(tmp_path / "a.h5")
    assert_same(bw.open(tmp_path / "a.h5", fields=["x", "weight"])[:]["weight"], np.ones(8, "f4"))


def test_a_netcdf_file_may_have_a_variable_that_only_holds_attributes(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("y", 8), file.createDimension("x", 4)
        file.createVariable("height", "i4", ("y", "x"))[:] = X
        file.createVariable("crs", "i4").grid_mapping_name = "latitude_longitude"
    assert_same(bw.open(tmp_path / "a.nc", records="/")[0]["height"], X)


def test_records_that_were_only_created(tmp_path):
    store = zarr.open_group(tmp_path / "all.zarr", mode="w")
    with h5py.File(tmp_path / "all.h5", "w") as together:
        for number in range(3):
            with h5py.File(tmp_path / f"case{number}.h5", "w") as alone:
                for create in (together.create_dataset, store.create_array, alone.create_dataset):
                    name = "x" if create == alone.create_dataset else f"case{number}/x"
                    array = create(name, shape=(5 + number,), dtype="i4")
                    if number != 1:
                        array[:] = ramp(5 + number)
    for name, records in [("all.h5", "*"), ("all.zarr", "*"), ("case*.h5", "/")]:
        with pytest.raises(bw.DataError, match=r"1 of the . rows of 'x'.*case1"):
            bw.open(tmp_path / name, records=records)
        with pytest.warns(bw.LayoutWarning, match="left out 1 of"):
            assert_same(bw.open(tmp_path / name, records=records, missing="drop")[:]["x"], [ramp(5), ramp(7)])


def test_an_array_in_hand_gives_what_h5py_does(tmp_path, monkeypatch):
    monkeypatch.setattr("batchwell.formats.arrays._MOST_LOADED_BYTES", 0)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", X.shape, X.dtype, chunks=(2, 4))
        array[WRITTEN] = X[WRITTEN]
        assert_same(bw.from_arrays({"x": array})[:]["x"], FILLED)


@pytest.mark.parametrize("counts", [(0, 2, 1), (2, 0, 0, 1)])
@pytest.mark.parametrize("storage", [{}, {"compression": 1}, {"scaleoffset": 0}])
def test_an_empty_list_among_records_is_an_empty_sample(tmp_path, counts, storage):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, count in enumerate(counts):
            boxes = {"data": ramp(count, 4), **storage} if count else {"data": []}
            file.create_dataset(f"frame{number}/boxes", **boxes)
    data = bw.open(tmp_path / "a.h5", records="*")
    assert data.fields["boxes"].shape == (None, 4)
    assert_same(data[:]["boxes"], [ramp(count, 4) for count in counts])
