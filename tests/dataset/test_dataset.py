import pickle
import shutil

import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA, assert_same, numbered_images, resources, run_python, write_hdf5

X, Y = numbered_images(20), np.arange(20) * 10


@pytest.fixture(params=["contiguous", "gzip", "arrays"])
def data(request, tmp_path):
    if request.param == "arrays":
        return bw.from_arrays({"x": X, "y": Y})
    options = {"chunks": (3, 8, 4, 3), "compression": "gzip", "shuffle": True} if request.param == "gzip" else {}
    return bw.open(write_hdf5(tmp_path / "d.h5", {"x": X, "y": Y}, **options))


@pytest.mark.parametrize(
    "rows",
    [
        slice(None),
        slice(15, 2, -3),
        slice(30, 40),
        [5, 2, 5, 0],
        [-1, -20],
        [],
        np.array([7, 1], np.uint8),
        Y % 30 == 0,
    ],
)
def test_batches_are_what_numpy_indexing_gives(data, rows):
    batch = data[rows]
    assert_same(batch, {"x": X[rows], "y": Y[rows]})
    assert batch["x"].flags.c_contiguous
    assert batch["x"].flags.writeable
    assert_same(data.subset(rows)[:], batch)


@pytest.mark.parametrize("row", [3, -1, np.int32(4), np.uint8(19), np.array(5)])
def test_an_integer_gives_one_sample(data, row):
    assert_same(data[row], {"x": X[row], "y": Y[row]})


@pytest.mark.parametrize("rows", [20, -21, [0, 20], [-21], np.ones(3, bool), 10**30, np.array([2**63], np.uint64)])
def test_rows_out_of_range_name_the_length(data, rows):
    with pytest.raises(IndexError, match="20 rows"):
        data[rows]


@pytest.mark.parametrize("rows", ["x", 1.0, [1.5], [[1]], None, True])
def test_other_indexes_are_refused(data, rows):
    with pytest.raises(TypeError):
        data[rows]


def test_views_compose(data):
    view = data.subset(slice(2, None, 2)).with_index().subset([4, 0, 4]).subset(slice(None, None, -1))
    assert_same(view.select("index", "y")[:], {"index": np.array([4, 0, 4]), "y": Y[[10, 2, 10]]})
    assert [sample["y"] for sample in data.subset(slice(None, None, -1)).subset(slice(1, 8, 3))] == [180, 150, 120]
    with pytest.raises(ValueError, match="already has a field 'index'"):
        view.with_index()
    with pytest.raises(ValueError, match=r"Unknown field 'z'.*'x', 'y'"):
        data.select("z")


def test_changing_a_batch_leaves_the_dataset_alone(data):
    data[:]["x"][:] = 0
    data[3]["x"][:] = 0
    assert_same(data[:]["x"], X)


def test_a_dataset_pickles_after_use(data):
    data[0]
    assert_same(pickle.loads(pickle.dumps(data.subset([3, 1])))[:], data[[3, 1]])


def test_repr_shows_rows_and_fields(data):
    assert "20 rows" in repr(data)
    assert "'x': uint8 (8, 8, 3)" in repr(data)


def test_fields_rename_order_and_describe(tmp_path):
    path = write_hdf5(tmp_path / "d.h5", {"x": X, "y": Y})
    data = bw.open(path, fields={"label": "y", "image": "/x"}, axes={"image": "hwc"}, kinds={"image": "image"})
    assert dict(data.fields) == {
        "label": bw.Field(np.dtype("int64"), ()),
        "image": bw.Field(np.dtype("uint8"), (8, 8, 3), "hwc", "image"),
    }
    assert list(data[0]) == ["label", "image"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fields": ["z"]}, ValueError, "'z'.*'x'"),
        ({"fields": "x"}, TypeError, "list of names"),
        ({"axes": {"x": "hw"}}, ValueError, "one letter for each axis"),
        ({"axes": {"z": "hwc"}}, ValueError, "'z'"),
        ({"kinds": {"x": "picture"}}, ValueError, "'image', 'mask'"),
        ({"split": "train"}, ValueError, "no splits"),
        ({"format": "hdf"}, ValueError, "Did you mean 'hdf5'"),
        ({"record": "*"}, TypeError, "Did you mean 'records'"),
    ],
)
def test_bad_arguments_name_the_choices(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        bw.open(write_hdf5(tmp_path / "d.h5", {"x": X, "y": Y}), **arguments)


def test_bad_sources_name_the_cause(tmp_path):
    (tmp_path / "empty.h5").touch()
    (tmp_path / "noise.h5").write_bytes(bytes(range(256)) * 8)
    for name, cause in [
        ("none.h5", "no such file"),
        ("*.npy", "no file matches"),
        ("empty.h5", "empty"),
        ("noise.h5", "HDF5"),
    ]:
        with pytest.raises(bw.DataError, match=cause) as raised:
            bw.open(tmp_path / name)
        assert name in str(raised.value)
    pytest.importorskip("fsspec")
    with pytest.raises(ValueError, match="nowhere://bucket"):
        bw.open("nowhere://bucket/data.h5")


def test_several_splits_must_be_chosen_from(tmp_path):
    data = bw.open(write_hdf5(tmp_path / "d.h5", {"train/y": Y[:15], "test/y": Y[15:]}))
    assert set(data.splits) == {"train", "test"}
    assert list(data.fields) == ["y"]
    for use in (len, lambda d: d[0], lambda d: bw.Loader(d, 2), lambda d: d.subset([0])):
        with pytest.raises(bw.DataError, match="split="):
            use(data)
    assert_same(data.split("test+train[:2]")[:]["y"], Y[[15, 16, 17, 18, 19, 0, 1]])


def test_close_releases_descriptors(tmp_path):
    path = write_hdf5(tmp_path / "d.h5", {"x": X, "y": Y})
    bw.open(path)[0]
    before = resources()
    with bw.open(path) as data:
        data[0]
        assert resources() != before
    assert resources() == before
    assert data[4]["y"] == 40


def test_from_arrays_takes_text_ragged_and_awkward_arrays():
    data = bw.from_arrays(
        {
            "text": ["a", "", "é"],
            "ragged": [np.zeros((1, 2)), np.ones((3, 2)), np.ones((2, 2))],
            "big": np.arange(3, dtype=">i4"),
            "turned": np.arange(6).reshape(2, 3),
        },
        axes={"turned": "cn"},
    )
    assert data.fields["ragged"].shape == (None, 2)
    batch = data[[2, 0]]
    assert batch["text"] == ["é", "a"]
    assert_same(batch["ragged"], [np.ones((2, 2)), np.zeros((1, 2))])
    assert_same(batch["big"], np.array([2, 0], np.int32))
    assert batch["turned"].tolist() == [[2, 5], [0, 3]]
    assert data[[]]["text"] == []
    with pytest.raises(bw.DataError, match="'x' has 20, 'y' has 3"):
        bw.from_arrays({"x": X, "y": Y[:3]})


def test_concat_and_zip(data):
    other = bw.from_arrays({"y": Y[:2] + 1, "x": X[:2, :4]})
    joined = bw.concat([data, other, data.subset([5])])
    assert joined.fields["x"].shape == (None, 8, 3)
    assert_same(joined[[22, 21, 0]], {"x": [X[5], X[1, :4], X[0]], "y": np.array([50, 11, 0])})
    assert_same(bw.zip(data.select("y"), bw.from_arrays({"z": -Y}))[[3]], {"y": Y[[3]], "z": -Y[[3]]})
    assert_same(bw.concat([data, bw.from_arrays({"x": X, "y": Y / 2})])[:]["y"], np.concatenate([Y, Y / 2]))
    with pytest.raises(bw.DataError, match="float64"):
        bw.concat([data, bw.from_arrays({"x": X / 255, "y": Y})])
    with pytest.raises(bw.DataError, match="equal lengths"):
        bw.zip(data, bw.from_arrays({"z": Y[:3]}))
    with pytest.raises(ValueError, match="already has the fields 'x', 'y'"):
        bw.zip(data, data)


def test_torch_data_loader_reads_it_under_fork_and_spawn(tmp_path):
    pytest.importorskip("torch")
    write_hdf5(tmp_path / "d.h5", {"x": X, "y": Y}, chunks=(1, 8, 8, 3), compression="gzip")
    code = """
        import os, h5py, torch, batchwell as bw
        expected = h5py.File("d.h5")["x"][:]
        data = bw.open("d.h5")
        data[3]
        os.chdir("/")
        for method in ("fork", "spawn"):
            loader = torch.utils.data.DataLoader(data, 6, num_workers=2, multiprocessing_context=method)
            print((torch.cat([batch["x"] for batch in loader]).numpy() == expected).all())
        print(data[torch.tensor(2)]["y"], data[torch.tensor([1, 2])]["y"])
    """
    assert run_python(code, cwd=tmp_path).split("\n")[:3] == ["True", "True", "20 [10 20]"]


def test_folders_pair_by_stem_wherever_they_stand(tmp_path):
    for name in ("images/a.png", "images/b.png", "masks/a.png", "masks/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(DATA / "csv/img/train_0.png", tmp_path / name)
    folders = bw.open(tmp_path / "images"), bw.open(tmp_path / "masks", fields={"mask": "image"})
    with pytest.raises(bw.DataError, match="no partner"):
        bw.zip(bw.from_arrays({"y": [0, 1]}), *folders)


def test_masked_values_are_refused():
    with pytest.raises(ValueError, match="filled"):
        bw.from_arrays({"x": np.ma.masked_equal([1, 2], 2)})
