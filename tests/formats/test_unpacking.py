"""Tests `unpack` and `along` on netCDF-4 and Zarr, against xarray."""

import warnings

import cftime
import h5py
import numpy as np
import pytest
import xarray as xr

import batchwell as bw
from tests.formats.zarr.support import FIXTURES, ramp, read_boxes
from tests.support import assert_same, warned


@pytest.fixture(params=["netcdf", "zarr2", "zarr3"])
def save(request, tmp_path):
    """Writes variables, given as (dimensions, stored values, attributes). Returns the path and what xarray reads."""

    def write(variables, stem="a", **options):
        dataset, path = xr.Dataset(variables), tmp_path / f"{stem}.{'nc' if request.param == 'netcdf' else 'zarr'}"
        with warnings.catch_warnings(action="ignore"):
            if request.param == "netcdf":
                dataset.to_netcdf(path)
            else:
                dataset.to_zarr(path, zarr_format=int(request.param[-1]), write_empty_chunks=True)
            return path, xr.load_dataset(path, **options)

    return write


@pytest.mark.parametrize("version", [2, 3])
def test_the_recorded_stores(version):
    path, expected = FIXTURES / f"xarray_v{version}.zarr", np.load(FIXTURES / f"xarray_v{version}.expected.npz")
    for unpack, kind in [(True, "decoded"), (False, "raw")]:
        own = {name: expected[f"{kind}/{name}"] for name in ("rain", "t2m", "time", "land", "lat")}
        assert_same(bw.open(path, unpack=unpack, along="time")[:], {"rain": own["rain"].T, "t2m": own["t2m"]})
        assert_same(bw.open(path, unpack=unpack, fields=["time"])[:]["time"], own["time"])
        whole = bw.open(path, unpack=unpack, records="/", fields=list(own))
        assert_same(whole[0], own)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"scale_factor": 0.01, "add_offset": 280.0, "_FillValue": 3}),
        ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(2), "_FillValue": 3}),
        ("i4", {"scale_factor": np.float32(0.1), "add_offset": np.float32(2)}),
        ("u1", {"scale_factor": np.float32(0.3)}),
        ("f4", {"add_offset": np.float32(7), "missing_value": np.float32(2)}),
        ("f4", {"_FillValue": np.float32(3), "missing_value": np.float32(3)}),
        ("i2", {"missing_value": np.int16([2, 5])}),
        ("i4", {"_FillValue": 3}),
        ("i1", {"_Unsigned": "true"}),
        ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-2), "scale_factor": 2.0}),
        ("f8", {"units": "days since 1850-1-1 12:00", "_FillValue": 3.0}),
        ("i4", {"units": "minutes since 2001-02-03T04:05:06.5+02:30", "_FillValue": 3}),
    ],
)
def test_values_are_those_of_xarray(save, dtype, attributes):
    stored = (ramp(4, 6) - 4 * (dtype == "i1")).astype(dtype)
    path, expected = save({"x": (("time", "place"), stored, attributes)})
    as_stored, (unpacked, same) = warned(path, "'/x' holds packed values")
    assert_same([as_stored[:]["x"], same[:]["x"], unpacked[:]["x"]], [stored, stored, expected.x.values])
    assert_same(read_boxes(unpacked, "x", [0], [[1]], (3,))[0], expected.x.values[:1, 1:4])


def test_each_file_has_its_own_packing_and_origin(save):
    expected = []
    for year in (2019, 2020):
        time = ("time", [0, 6], {"units": f"hours since {year}-12-31", "bounds": "edges"})
        x = (("time", "lat"), ramp(2, 3, dtype="i2"), {"scale_factor": 0.5, "add_offset": year / 2})
        path, read = save({"x": x, "time": time, "edges": (("time", "side"), ramp(2, 2))}, f"y{year}")
        expected.append(read)
    joined = bw.open(path.with_stem("y*"), unpack=True, fields=["x", "time", "edges"])
    assert_same(joined[:], {name: xr.concat(expected, "time")[name].values for name in joined.fields})
    each = bw.open(path.with_stem("y*"), unpack=True, records="/", fields=["x"])
    assert_same(each[:]["x"], np.stack([one.x.values for one in expected]))


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "noleap", "all_leap", "360_day"])
def test_calendars_with_a_far_origin(tmp_path, calendar):
    units, hours = "hours since 1-1-1 00:00:0.0", np.array([17_000_000, 17_500_000.5])
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["t"] = hours
        file["t"].attrs.update(units=units, calendar=calendar)
    seconds = cftime.date2num(cftime.num2date(hours, units, calendar), "seconds since 1970-01-01", calendar)
    expected = seconds.astype("M8[s]").astype("M8[ns]") if calendar[0] in "sp" else seconds.astype("f8")
    assert_same(bw.open(tmp_path / "a.nc", unpack=True)[:]["t"], expected)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"units": "months since 2000-01-01"}, "not days or less since a date"),
        ({"units": "days since 2000-01-01", "calendar": "lunar"}, "calendar 'lunar'"),
        ({"units": "days since 3000-01-01"}, "outside the years 1678 to 2261"),
        ({"scale_factor": [1.0, 2.0]}, "scale_factor is not one number"),
    ],
)
def test_what_cannot_be_unpacked(tmp_path, attributes, cause):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("x", data=ramp(2)).attrs.update(attributes)
    with pytest.raises(bw.DataError, match=f"a.nc.*/x.*{cause}"):
        bw.open(tmp_path / "a.nc", unpack=True)[:]


def test_each_record_of_a_file_has_its_own_packing(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, scale in enumerate([1.0, 2.0, 2.0, 3.0]):
            file.create_dataset(f"{number}/x", data=ramp(number + 1)).attrs["scale_factor"] = scale
    expected = [ramp(number + 1) * scale for number, scale in enumerate([1.0, 2.0, 2.0, 3.0])]
    assert_same(bw.open(tmp_path / "a.h5", unpack=True)[:]["x"], expected)
    with pytest.raises(ValueError, match="Leave along= out"):
        bw.open(tmp_path / "a.h5", along="time")


def test_unpacking_keeps_blocks_storage_and_regions(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("x", data=ramp(4, 800), chunks=(2, 100), compression=1).attrs["scale_factor"] = 2.0
    stored, unpacked = (bw.open(tmp_path / "a.nc", unpack=unpack) for unpack in (False, True))
    assert unpacked._column("x").storage() == stored._column("x").storage()
    assert unpacked._column("x").blocks(np.arange(4)).tolist() == [0, 0, 1, 1]
    assert read_boxes(unpacked, "x", [3], [[5]], (9,))[1] < 400
    assert stored.cache(tmp_path / "cache")[0]["x"][0] * 2 == unpacked.cache(tmp_path / "cache")[0]["x"][0]


def test_named_dimensions_decide_although_all_lengths_agree(save):
    t2m, rain, land = ramp(3, 3, 3), ramp(3, 3), ramp(3, 3) % 2 == 0
    variables = {"t2m": (("time", "lat", "lon"), t2m), "rain": (("lat", "time"), rain), "land": (("lat", "lon"), land)}
    path, _ = save(variables | {"lat": ("lat", [5, 6, 7])})
    data, (same, by_lat) = warned(path, "along the dimension 'time'.*left out: '/land'", unpack=True)
    for one in (data, same):
        assert_same(one[:], {"rain": rain.T, "t2m": t2m})
    assert_same(by_lat[:], {"land": land, "rain": rain, "t2m": t2m.swapaxes(0, 1)})
    _, (fewer, meant) = warned(path, "'lat' has the dimensions .* Only their lengths agree", fields=["t2m", "lat"])
    assert (list(fewer.fields), meant[:]["lat"].tolist()) == (["t2m"], [5, 6, 7])
    with pytest.raises(bw.DataError, match="the rows lie along 'time', but '/land' has"):
        bw.open(path, along="time", fields=["/t2m", "/land"])
    with pytest.raises(ValueError, match=r"Unknown dimension 'tme'. Did you mean 'time'"):
        bw.open(path, along="tme")


def test_each_split_may_have_its_own_dimension(save):
    path, _ = save({"x_train": (("n_train", "d"), ramp(5, 2)), "x_test": (("n_test", "d"), ramp(3, 2))})
    assert_same(bw.open(path, split="test")[:]["x"], ramp(3, 2))
