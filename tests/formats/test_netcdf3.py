"""netCDF-3 gives xarray's values, and opens as the same data in netCDF-4 does."""

import pickle
import zipfile

import netCDF4
import numpy as np
import pytest
import scipy.io
import xarray as xr

import batchwell as bw
from tests.support import assert_same


def weather(year=2020):
    rng = np.random.default_rng(year)
    gappy = np.where(rng.random((7, 3, 5)) < 0.2, np.nan, rng.normal(270, 9, (7, 3, 5)))
    times = xr.date_range(str(year), periods=7)
    variables = {
        "t2m": (("time", "lat", "lon"), gappy, {"units": "K"}),
        "rain": (("time", "lat", "lon"), gappy.astype("f4")),
        "flag": (("time", "lat"), rng.random((7, 3)) < 0.5),
        "größe": ("time", rng.integers(-9, 9, 7, "i2")),
        "sky": ("time", np.array(["sun", "", "größer", "a", "b", "c", "d"], object)),
        "time_bnds": (("time", "side"), np.column_stack([times, times.shift(1)])),
        "land": (("lat", "lon"), rng.integers(2, size=(3, 5), dtype="i4")),
    }
    data = xr.Dataset(variables, {"time": ("time", times, {"bounds": "time_bnds"}), "lat": [50.0, 51, 52]})
    data.t2m.encoding = {"dtype": "int16", "scale_factor": 0.5, "add_offset": year - 1750.0, "_FillValue": -999}
    data.time.encoding = {"units": f"hours since {year}-01-01", "dtype": "i4"}
    return data.assign_attrs(variables="a name that SciPy uses itself", run=3)


def save(data, path, format="NETCDF3_CLASSIC", unlimited_dims=("time",)):
    data.to_netcdf(path, format=format, engine="netcdf4", unlimited_dims=unlimited_dims)
    return path


def values_of(reference, names):
    return {
        name: reference[name].values.tolist() if reference[name].dtype.kind in "OU" else reference[name].values
        for name in names
    }


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT"])
@pytest.mark.parametrize("unlimited", [(), ("time",)])
def test_values_are_xarrays(tmp_path, format, unlimited):
    path = save(weather(), tmp_path / "a.nc", format, unlimited)
    data, reference = bw.open(path), xr.load_dataset(path)
    assert set(data.fields) == set(bw.open(save(weather(), tmp_path / "b.nc", "NETCDF4", unlimited)).fields)
    assert_same(data[:], values_of(reference, data.fields))
    assert_same(pickle.loads(pickle.dumps(data))[[5, 1, 5]], values_of(reference.isel(time=[5, 1, 5]), data.fields))
    assert_same(bw.open(path, fields=["time"])[:], values_of(reference, ["time"]))
    assert_same(bw.open(path, unpack=False)[:]["t2m"], xr.load_dataset(path, decode_cf=False).t2m.values)
    by_longitude = bw.open(path, along="lon", fields=["rain", "land"])[[4, 0]]
    assert_same(by_longitude, values_of(reference.isel(lon=[4, 0]).transpose("lon", ...), ["rain", "land"]))
    record = bw.open(path, records="/", fields=["t2m", "land", "@run"])[0]
    assert_same([record["t2m"], record["land"], int(record["@run"])], [reference.t2m.values, reference.land.values, 3])


def test_files_join_in_order_of_time_and_windows_cross_them(tmp_path):
    years = [weather(year) for year in (2019, 2020, 2021, 2022)]
    for name, year, format in zip("dcba", years, ["NETCDF3_CLASSIC"] * 3 + ["NETCDF4"], strict=True):
        save(year, tmp_path / f"{name}.nc", format)
    rain = np.concatenate([year.rain.values for year in years])
    data = bw.open(tmp_path / "*.nc", fields=["rain", "t2m"])
    assert_same(data[:]["rain"], rain)
    np.testing.assert_allclose(data[:]["t2m"], rain, atol=0.26)
    # Each file has one week of its year, so the user must say that they are one series.
    with pytest.raises(bw.DataError, match="reach across gaps"):
        data.episodes()
    for episodes, values in [(data.episodes(ends=[28]), rain), (bw.open(tmp_path / "d.nc").episodes(), rain[:7])]:
        windows = episodes.windows({"rain": (range(3), range(2), range(2))})
        expected = np.lib.stride_tricks.sliding_window_view(values, (3, 2, 2)).reshape(-1, 3, 2, 2)
        assert_same(windows[:]["rain"], expected)
        assert_same(np.concatenate(list(bw.Loader(windows, 50, output="rain"))), expected)
    save(weather(2023).assign_coords(lat=[1.0, 2, 3]), tmp_path / "e.nc")
    with pytest.raises(bw.DataError, match="coordinates along 'lat'"):
        bw.open(tmp_path / "*.nc")


@pytest.mark.parametrize(
    "writer", [scipy.io.netcdf_file, lambda *given: netCDF4.Dataset(*given, format="NETCDF3_CLASSIC")]
)
def test_the_records_of_a_lone_variable_have_no_padding_and_may_be_uncounted(tmp_path, writer):
    values = np.arange(15, dtype="i1").reshape(5, 3)
    with writer(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("level", 3)
        file.createVariable("x", "b", ("time", "level"))[:] = values
    assert_same(bw.open(path)[:]["x"], values)
    content = path.read_bytes()
    path.write_bytes(content[:4] + b"\xff" * 4 + content[8:])
    assert_same(bw.open(path)[:]["x"], values)


def test_unwritten_records_are_gaps(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", None)
        file.createVariable("x", "f4", ("time",))[2] = 5
    assert_same(bw.open(tmp_path / "a.nc")[:]["x"], np.array([np.nan, np.nan, 5], "f4"))


def test_in_a_folder_a_zip_and_a_packed_file(tmp_path):
    (tmp_path / "era").mkdir()
    expected = bw.open(path := save(weather(), tmp_path / "era/a.nc"))[:]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.nc")
    bw.write(tmp_path / "packed.h5", bw.open(path))
    for source in ("era", "a.zip", "packed.h5"):
        assert_same(bw.open(tmp_path / source)[:], expected)


def test_bad_files_are_named(tmp_path):
    content = save(weather(), path := tmp_path / "a.nc").read_bytes()
    for damaged, cause in [(content[:-9], "variable .* truncated"), (content[:90], "header is damaged")]:
        path.write_bytes(damaged)
        with pytest.raises(bw.DataError, match=rf"a\.nc: the .*{cause}"):
            bw.open(path)
    netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_DATA").close()
    for arguments in ({}, {"format": "netcdf3"}, {"format": "hdf5"}):
        with pytest.raises(bw.DataError, match=r"CDF-5.*nccopy -k nc4"):
            bw.open(path, **arguments)
