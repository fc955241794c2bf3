"""Rows need evidence. Without it, a source is refused with both of its readings."""

import numpy as np
import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp
from tests.support import assert_same, refused


@pytest.mark.parametrize(
    ("names", "shape", "dtype"),
    [
        ([f"P{n:05}" for n in range(20)], (1024,), "f4"),
        ([f"emb/utt{n}" for n in range(20)], (50,), "f4"),
        (["f.wav", "g.wav", "h.wav"], (9,), "i2"),
        ([f"scan_{n}" for n in range(5)], (6, 8, 8), "f4"),
        (["ant", "bee", "cow", "doe", "eel"], (8, 8, 3), "u1"),
    ],
)
def test_like_arrays_may_be_samples_or_fields(saved, names, shape, dtype):
    path = saved({name: np.full(shape, number, dtype) for number, name in enumerate(names)})
    samples, fields = refused(path, "may be samples or fields")
    assert samples.fields["data"].shape == shape
    assert samples[:]["data"].reshape(len(names), -1)[:, 0].tolist() == list(range(len(names)))
    assert (len(fields), len(fields.fields)) == (shape[0], len(names))


def test_an_array_for_each_sample_under_splits(saved):
    path = saved({f"{'train' if n < 14 else 'test'}/Q{n:05}": np.full(6, n) for n in range(20)})
    assert refused(path, "samples or fields")[0].split("test")[:]["data"][:, 0].tolist() == list(range(14, 20))


def test_samples_of_unequal_length(saved):
    path = saved({name: ramp(3 + n, 2) for n, name in enumerate(["A0A0B4", "P12345", "Q9Y6K9"])})
    assert_same(refused(path, "differ in length")[0][2], {"data": ramp(5, 2)})


@pytest.mark.parametrize(
    "arrays",
    [
        {"spectra": ramp(6, 40)},
        {"spectra": ramp(6, 40), "redshift": ramp(6)},
        {"image": ramp(6, 8, 8), "mask": ramp(6, 8, 8)},
        {"x": ramp(6), "y": ramp(6)},
        {f"col_{n}": ramp(6, dtype="f4") for n in range(8)} | {"label": ramp(6)},
        {f"episode_{n}/x": ramp(5, 2) for n in range(6)},
    ],
    ids=["lone", "unlike", "usual names", "x and y", "wide table", "numbered groups"],
)
def test_each_kind_of_evidence_is_enough(saved, arrays):
    assert len(bw.open(saved(arrays))) == 6


def test_a_line_of_a_picture_is_no_sample(saved):
    picture = ramp(24, 32, 3, dtype="u1")
    path = saved({"image": picture})
    whole, lines = refused(path, "may be one sample")
    assert_same([whole[0]["image"], lines[:]["image"]], [picture, picture])


@pytest.mark.parametrize(
    "shapes",
    [{"image": (64, 48), "label": (64, 48)}, {"volume": (20, 32, 32)}, {"trace": (128,)}, {"img": (64, 64, 13)}],
    ids=str,
)
def test_each_of_several_files_may_be_one_sample(saved, shapes):
    cases = [{name: np.full(shape, number + 1, "f4") for name, shape in shapes.items()} for number in range(3)]
    paths = [saved(arrays, f"case{number}") for number, arrays in enumerate(cases)]
    for source in (paths, paths[0].with_stem("case*"), paths[0].parent):
        records, lines = refused(source, "one sample")
        assert_same(records[:], {name: np.stack([arrays[name] for arrays in cases]) for name in shapes})
        assert_same(lines[:], {name: np.concatenate([arrays[name] for arrays in cases]) for name in shapes})


def test_npy_files_under_plain_names_may_be_samples_or_shards(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"clip{number}.npy", ramp(5, 2, start=number))
    assert [len(data) for data in refused(tmp_path / "*.npy", "one sample or many")] == [3, 15]


def _glob_in(folder, shape):
    folder.mkdir()
    for number in range(3):
        np.save(folder / f"{number}.npy", ramp(*shape, dtype="f4"))
    return folder / "*.npy"


@pytest.mark.parametrize(("folder", "shape"), [("parts", (32, 48)), ("chunks", (80, 300)), ("audio_chunks", (1600,))])
def test_the_name_of_a_folder_cuts_no_picture_or_clip_into_rows(tmp_path, folder, shape):
    assert [len(data) for data in refused(_glob_in(tmp_path / folder, shape), "may be one sample")] == [3, 3 * shape[0]]


@pytest.mark.parametrize(("folder", "shape"), [("parts", (100, 8)), ("shards", (32, 48))])
def test_a_folder_of_parts_or_shards_holds_rows(tmp_path, folder, shape):
    assert len(bw.open(_glob_in(tmp_path / folder, shape))) == 3 * shape[0]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("a", {"x": (32, 32), "y": (32,)}), ("a", {"x": (50, 32, 32, 3)}), ("shard", {"spectra": (64, 64)})],
)
def test_files_of_rows_need_no_argument(saved, name, shapes):
    paths = [saved({key: np.ones(size, "u1") for key, size in shapes.items()}, f"{name}{n}") for n in range(3)]
    assert len(bw.open(paths[0].parent)) == len(bw.open(paths)) == 3 * next(iter(shapes.values()))[0]


@pytest.mark.parametrize(("engine", "suffix"), [("netcdf4", "nc"), ("zarr", "zarr")])
def test_a_latitude_is_no_sample(tmp_path, engine, suffix):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip(engine.replace("netcdf", "netCDF"))
    height, path = ramp(5, 7, dtype="f4"), tmp_path / f"map.{suffix}"
    grid = xarray.Dataset(
        {"height": (("lat", "lon"), height), "span": ("time_bounds", [1, 2])}, {"lat": ramp(5), "lon": ramp(7)}
    )
    grid.to_zarr(path, consolidated=False) if engine == "zarr" else grid.to_netcdf(path, engine=engine)
    assert_same(refused(path, "'lat'")[0][0]["height"], height)
    assert len(bw.open(path, along="lat")) == 5


def test_a_dimension_of_samples_holds_the_rows_wherever_it_lies(tmp_path):
    xarray = pytest.importorskip("xarray")
    xarray.Dataset({"x": (("feature", "sample"), ramp(3, 5)), "y": ("sample", ramp(5))}).to_netcdf(tmp_path / "a.nc")
    assert_same(bw.open(tmp_path / "a.nc")[:], {"x": ramp(3, 5).T, "y": ramp(5)})
    xarray.Dataset({"x": (("member", "time"), ramp(3, 5)), "y": ("time", ramp(5))}).to_netcdf(tmp_path / "b.nc")
    assert [len(data) for data in refused(tmp_path / "b.nc", "'/y' may be a field")] == [5, 3]


def test_choosing_a_field_keeps_the_evidence_of_the_others(tmp_path):
    for name in ("p0", "p1"):
        np.savez(tmp_path / f"{name}.npz", x=np.zeros((16, 16, 16), "f4"), y=np.arange(16))
    assert len(bw.open(tmp_path / "*.npz", fields=["x"])) == len(bw.open(tmp_path / "*.npz")) == 32
