"""Tests `unpack` and `along` on netCDF-4 and Zarr, against xarray."""

import pickle
import subprocess
import sys
import warnings

import cftime
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import batchwell as bw
from tests.formats.zarr.support import FIXTURES, ramp, read_boxes, write
from tests.support import assert_same, calls_of, column_behind, refused


@pytest.fixture(params=["netcdf", "zarr2", "zarr3"])
def save(request, tmp_path):
    """Writes variables, given as (dimensions, stored values, attributes). Returns the path and what xarray reads."""

    def save(variables, stem="a", **options):
        dataset, path = xr.Dataset(variables), tmp_path / f"{stem}.{'nc' if request.param == 'netcdf' else 'zarr'}"
        with warnings.catch_warnings(action="ignore"):
            if request.param == "netcdf":
                dataset.to_netcdf(path)
            else:
                dataset.to_zarr(path, zarr_format=int(request.param[-1]), write_empty_chunks=True)
            # Earlier releases of xarray take any count of days for a duration, which they call deprecated.
            durations = xr.coders.CFTimedeltaCoder(decode_via_units=False)
            return path, xr.load_dataset(path, decode_timedelta=durations, **options)

    return save


def one_array(path, values, **attributes):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values).attrs.update(attributes)
    return path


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
        ("i2", {"units": "hrs since 1999-12-31 18:00"}),
        ("i8", {"units": "nanoseconds since 2020-01-01"}),
        ("i2", {"units": "days since 2000-01-01", "scale_factor": 0.25}),
        ("i4", {"units": "hours", "dtype": "timedelta64[s]", "_FillValue": 3}),
        ("i4", {"units": "days"}),
    ],
)
def test_values_are_those_of_xarray(save, dtype, attributes):
    stored = (ramp(4, 6) - 4 * (dtype == "i1")).astype(dtype)
    path, expected = save({"x": (("time", "place"), stored, attributes)})
    unpacked = bw.open(path)
    assert_same([bw.open(path, unpack=False)[:]["x"], unpacked[:]["x"]], [stored, expected.x.values])
    assert_same(unpacked.episodes().windows({"x": [0, 1]})[0]["x"], expected.x.values[:2])
    assert_same(read_boxes(unpacked, "x", [0], [[1]], (3,))[0], expected.x.values[:1, 1:4])


def test_each_file_has_its_own_packing_and_origin(save):
    expected = []
    for year in (2019, 2020):
        time = ("time", [0, 6], {"units": f"hours since {year}-12-31", "bounds": "edges"})
        x = (("time", "lat"), ramp(2, 3, dtype="i2"), {"scale_factor": 0.5, "add_offset": year / 2})
        path, read = save({"x": x, "time": time, "edges": (("time", "side"), ramp(2, 2))}, f"y{year}")
        expected.append(read)
    joined = bw.open(path.with_stem("y*"), fields=["x", "time", "edges"])
    assert_same(joined[:], {name: xr.concat(expected, "time")[name].values for name in joined.fields})
    each = bw.open(path.with_stem("y*"), records="/", fields=["x"])
    assert_same(each[:]["x"], np.stack([one.x.values for one in expected]))


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "noleap", "all_leap", "360_day", "julian"])
def test_calendars_with_a_far_origin(tmp_path, calendar):
    units, hours = "hours since 1-1-1 00:00:0.0", np.array([17_000_000, 17_500_000.5])
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["t"] = hours
        file["t"].attrs.update(units=units, calendar=calendar)
    seconds = cftime.date2num(cftime.num2date(hours, units, calendar), "seconds since 1970-01-01", calendar)
    expected = seconds.astype("M8[s]").astype("M8[ns]") if calendar[0] in "sp" else seconds.astype("f8")
    assert_same(bw.open(tmp_path / "a.nc")[:]["t"], expected)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"units": "months since 2000-01-01"}, "months since"),
        ({"units": "days since 2000-01-01", "calendar": "lunar"}, "calendar 'lunar'"),
        ({"scale_factor": [1.0, 2.0]}, "scale_factor is not one number"),
    ],
)
def test_what_cannot_be_decoded(tmp_path, attributes, cause):
    (stored,) = refused(one_array(tmp_path / "a.nc", ramp(2), **attributes), f"a.nc.*/x.*{cause}")
    assert_same(stored[:]["x"], ramp(2))


def test_a_time_that_numpy_cannot_hold(tmp_path):
    with pytest.raises(bw.DataError, match=r"a.nc.*/x.*outside the years 1678 to 2261"):
        bw.open(one_array(tmp_path / "a.nc", ramp(2), units="days since 3000-01-01"))[:]


def test_times_that_are_missing_and_booleans(save):
    when = np.array(["2020-01-01", "NaT", "2020-01-03"], "M8[ns]")
    values = {"flag": np.array([True, False, True]), "wait": when - when[0], "when": when}
    path, _ = save({name: ("time", array) for name, array in values.items()})
    assert_same(bw.open(path)[:], values)


@pytest.mark.parametrize("prefill", [None, False])
def test_the_default_fill_of_netcdf_is_a_gap_where_the_type_allows(tmp_path, prefill):
    gaps = np.ma.masked_array(ramp(3, 2), ramp(3, 2) == 4)
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 3), file.createDimension("side", 2)
        for name, dtype in {"depth": "f8", "packed": "i2", "count": "i2", "shade": "u1"}.items():
            variable = file.createVariable(name, dtype, ("time", "side"), fill_value=prefill)
            if name in ("packed", "shade"):
                variable.scale_factor = 0.5
            variable[:] = gaps
    expected = {"depth": gaps.astype(float).filled(np.nan), "packed": gaps.astype(float).filled(np.nan)}
    expected |= {"count": gaps.astype("i2").filled(-32767), "shade": gaps.astype(float).filled(127.5)}
    assert_same(bw.open(tmp_path / "a.nc", fields=list(expected))[:], expected)


def test_the_default_fill_of_zarr_2_is_a_value_in_plain_integers(tmp_path):
    named = {"_ARRAY_DIMENSIONS": ["time"]}
    attributes = {"label": named, "day": named | {"units": "days since 2001-01-01"}, "x": named | {"scale_factor": 2.0}}
    write(tmp_path, dict.fromkeys(attributes, np.uint16([0, 1])), 2, attributes, fill_value=0)
    days = np.array(["2001-01-01", "2001-01-02"], "M8[ns]")
    assert_same(bw.open(tmp_path)[:], {"day": days, "label": np.uint16([0, 1]), "x": np.array([np.nan, 2])})


def test_plain_arrays_are_untouched_and_load_no_xarray(tmp_path):
    plain = one_array(tmp_path / "a.h5", np.float32([1, 9.96921e36]), units="seconds since the start")
    packed = one_array(tmp_path / "b.nc", ramp(2), scale_factor=2.0)
    (tmp_path / "opened").write_bytes(pickle.dumps(bw.open(packed)))
    program = f"""import pickle, sys, batchwell as bw
assert bw.open({str(plain)!r})[1]["x"] > 1e36 and bw.open({str(packed)!r}, unpack=False)[1]["x"] == 2
assert pickle.load(open({str(tmp_path / "opened")!r}, "rb"))[1]["x"] == 4 and "zarr" not in sys.modules
bw.open({str(write(tmp_path / "c.zarr", {"x": ramp(2)}))!r})[:]
assert "xarray" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match=r"batchwell\[netcdf\].*unpack=False"):
        bw.open(one_array(tmp_path / "a.nc", ramp(2), units="days since 1717-01-07"))


def test_many_decoded_files_are_remembered(tmp_path, monkeypatch):
    for day in range(64):
        one_array(tmp_path / f"part{day}.nc", np.int16([day, -1]), units="days since 1970-01-01", _FillValue=-1)
    expected = bw.open(tmp_path / "*.nc")[:]
    opened = calls_of(monkeypatch, h5py.h5f, "open")
    assert_same(bw.open(tmp_path / "*.nc")[:], expected)
    assert not opened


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
    assert column_behind(unpacked, "x").storage() == column_behind(stored, "x").storage()
    assert column_behind(unpacked, "x").blocks(np.arange(4)).tolist() == [0, 0, 1, 1]
    assert read_boxes(unpacked, "x", [3], [[5]], (9,))[1] < 400
    assert stored.cache(tmp_path / "cache")[0]["x"][0] * 2 == unpacked.cache(tmp_path / "cache")[0]["x"][0]


def test_named_dimensions_decide_although_all_lengths_agree(save):
    t2m, rain, land = ramp(3, 3, 3), ramp(3, 3), ramp(3, 3) % 2 == 0
    variables = {"t2m": (("time", "lat", "lon"), t2m), "rain": (("lat", "time"), rain), "land": (("lat", "lon"), land)}
    path, _ = save(variables | {"lat": ("lat", [5, 6, 7])})
    assert_same(bw.open(path)[:], {"rain": rain.T, "t2m": t2m})
    assert_same(bw.open(path, along="lat")[:], {"land": land, "rain": rain, "t2m": t2m.swapaxes(0, 1)})
    with pytest.raises(bw.DataError, match="the rows lie along 'time', but 'lat' has"):
        bw.open(path, fields=["t2m", "lat"])
    with pytest.raises(bw.DataError, match="the rows lie along 'time', but '/land' has"):
        bw.open(path, along="time", fields=["/t2m", "/land"])
    with pytest.raises(ValueError, match=r"Unknown dimension 'tme'. Did you mean 'time'"):
        bw.open(path, along="tme")


def test_each_split_may_have_its_own_dimension(save):
    path, _ = save({"x_train": (("n_train", "d"), ramp(5, 2)), "x_test": (("n_test", "d"), ramp(3, 2))})
    assert_same(bw.open(path, split="test")[:]["x"], ramp(3, 2))
