import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.dataset.dataset import table_of
from batchwell.formats.layout.names import is_split_name, split_affix
from tests.formats.hdf5.layout_support import ramp, write
from tests.support import DATA, assert_same, refused, run_python

X, Y = ramp(6, 2, 3), ramp(6, start=50)
TABLE = np.array([(n, (n / 2, -n), (n + 1,)) for n in range(6)], [("a", "i4"), ("b", "f8", 2), ("c", [("d", "u1")])])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def test_fields_are_named_below_the_group_that_they_share(path):
    write(path, {"run/data/x": X, "run/data/more/y": Y, "run/version": 3, "title": "text"})
    assert_same(bw.open(path)[:], {"x": X, "more/y": Y})
    assert_same(bw.open(path, fields={"b": "y", "a": "run/data/x"})[:], {"b": Y, "a": X})


def test_a_compound_array_gives_a_field_for_each_member(path):
    write(path, {"group/table": TABLE})
    assert_same(bw.open(path)[:], {"a": TABLE["a"], "b": TABLE["b"], "c/d": TABLE["c"]["d"]})
    write(path, {"table": TABLE, "x": X})
    assert list(bw.open(path).fields) == ["table/a", "table/b", "table/c/d", "x"]
    assert_same(bw.open(path, fields={"d": "/table/c/d"})[:], {"d": TABLE["c"]["d"]})
    assert bw.open(path, fields={"t": "/table"})[[4]]["t"]["a"].tolist() == [4]
    with pytest.raises(ValueError, match=r"Unknown member '/table/z'.*'/table/a'"):
        bw.open(path, fields=["/table/z"])


def test_scales_references_and_tools_nodes_are_skipped_unless_named(path):
    write(path, {"x": X, "depth": ramp(2), "_i_x/sorted": ramp(9), "nothing": h5py.Empty("f4")})
    with h5py.File(path, "r+") as file:
        file["depth"].make_scale("depth")
        file["x"].dims[1].attach_scale(file["depth"])
        file["links"] = np.array([file["x"].ref], h5py.ref_dtype)
        file["type"] = np.dtype("f4")
    assert list(bw.open(path).fields) == ["x"]
    assert len(bw.open(path, fields=["depth"])) == 2
    assert len(bw.open(path, fields=["/_i_x/sorted"])) == 9


def test_unequal_lengths_offer_each_set_with_the_largest_first(path):
    write(path, {"data/x": X, "data/y": Y, "more/z": ramp(4)})
    main, other, whole = refused(path, "'data/x' has 6")
    assert_same(main[:], {"data/x": X, "data/y": Y})
    assert_same(other[:], {"more/z": ramp(4)})
    assert len(whole) == 1
    with pytest.raises(bw.DataError, match="differ in length"):
        bw.open(path, fields=["x", "z"])


@pytest.mark.parametrize("spelling", ["{s}/{f}", "top/{s}/{f}", "{f}/{s}", "{f}_{s}", "{s}_set_{f}", "{s}_set/{f}"])
def test_splits_come_from_groups_and_affixes(path, spelling):
    parts = {"test": slice(4, 6), "train": slice(0, 4)}
    arrays = {spelling.format(s=s, f=f): a[rows] for s, rows in parts.items() for f, a in {"x": X, "y": Y}.items()}
    data = bw.open(write(path, {**arrays, "classes": ramp(3)}))
    assert data.splits == ("train", "test")
    assert_same(data.split("test")[:], {"x": X[4:], "y": Y[4:]})
    assert_same(bw.open(path, split="all", fields={"t": "y"})[:], {"t": Y})
    assert_same(bw.open(path, fields={"x": spelling.format(s="test", f="x")})[:], {"x": X[4:]})


def test_one_split_may_fill_a_file(path):
    data = bw.open(write(path, {"train_set_x": X, "train_set_y": Y, "list_classes": ramp(2)}))
    assert data.splits == ("train",)
    assert_same(data[:], {"x": X, "y": Y})


def test_a_group_that_holds_what_the_splits_hold_is_a_split(path):
    data = bw.open(write(path, {"train/x": X, "train/y": Y, "test_unseen/x": X[:2], "extra/x": X[:3]}))
    assert data.splits == ("train", "extra", "test_unseen")
    assert list(data.split("extra").fields) == ["x"]


@pytest.mark.parametrize(
    "names",
    [
        ["val"],
        ["TestArray"],
        ["x", "test"],
        ["row", "col", "val"],
        ["y", "is_train", "is_test"],
        ["min_val", "std_dev"],
    ],
)
def test_names_that_only_look_like_splits_stay_fields(path, names):
    data = bw.open(write(path, dict.fromkeys(names, Y)), along=0)
    assert (data.splits, set(data.fields)) == ((), set(names))


def test_compound_arrays_may_be_splits_but_their_members_are_not(path):
    rows = np.zeros(3, [("test_a", "i4"), ("test_b", "i4")])
    assert list(bw.open(write(path, {"table": rows})).fields) == ["test_a", "test_b"]
    data = bw.open(write(path, {"train": rows, "test": rows[:1]}))
    assert (data.splits, list(data.fields)) == (("train", "test"), ["test_a", "test_b"])
    assert list(bw.open(write(path, {"train": X, "test": X[:1]})).fields) == ["data"]


def test_rows_outside_the_splits_are_an_ambiguity(path):
    write(path, {"x": X, "y": Y, "test/x": X[:2], "test/y": Y[:2]})
    assert [(data.splits, len(data)) for data in refused(path)] == [(("test",), 2), ((), 6)]


def test_an_uneven_split_leaves_the_others_usable(path):
    data = bw.open(write(path, {"train/x": X, "train/y": Y, "test/x": X[:2], "test/y": Y[:3]}))
    assert len(data.split("train")) == 6
    with pytest.raises(bw.DataError, match=r"split 'test'(?s:.*)fields=\['x'\]"):
        data.split("test")


def test_choices_keep_the_splits(path):
    write(path, {f"{s}/{f}": a for s in ("train", "val") for f, a in {"x": X, "y": Y, "z": ramp(5)}.items()})
    assert_same(refused(path)[0].split("val")[:], {"x": X, "y": Y})


def test_row_lists_keep_their_order_and_the_rows_numbers():
    path = next((DATA / "deepcorr" / "data").glob("*.h5"))
    expected = np.load(DATA / "deepcorr" / "expected.npz")
    for split in ("train", "test"):
        data = bw.open(path, split=split)
        assert_same(data[:], {"x": expected["x"][expected[split]], "y": expected["y"][expected[split]]})
        assert list(table_of(data).origin) == expected[split].tolist()
    assert_same(bw.open(path, fields={"x": "/data/x"})[:], {"x": expected["x"]})
    mixed = bw.open(path, split="test", fields={"x": "x", "y": "/data/y"})
    assert_same(mixed[:]["y"], expected["y"][expected["test"]])
    expected.close()


def test_row_lists_are_validated_one_by_one(path):
    lists = {"train_idx": [5, 0, 5], "mask": Y % 2 == 1, "none": [], "far": [6], "negative": [-1], "short": [True]}
    data = bw.open(write(path, {"x": X, **{f"splits/{name}": rows for name, rows in lists.items()}}))
    assert_same(data.split("train")[:]["x"], X[[5, 0, 5]])
    assert_same(data.split("mask")[:]["x"], X[1::2])
    assert len(data.split("none")) == 0
    for name, cause in {"far": "holds 6 at position 0", "negative": "holds -1", "short": "mask of 1 entries"}.items():
        with pytest.raises(bw.DataError, match=cause):
            data.split(name)


def test_choices_keep_the_row_lists(path):
    write(path, {"data/x": X, "data/y": Y, "z": ramp(9, 1), "indices/train": [3, 1], "indices/test": [2]})
    assert_same(refused(path)[0].split("train")[:], {"data/x": X[[3, 1]], "data/y": Y[[3, 1]]})


def test_odd_links_and_names_do_no_harm(path):
    write(path, {"data/x": X, b"data/caf\xe9": Y})
    with h5py.File(path, "r+") as file:
        file["data/up"], file["data/itself"] = file["/"], h5py.SoftLink("/data/itself")
        file["alias"], file["gone"] = h5py.SoftLink("/data"), h5py.SoftLink("/nowhere")
        file["away"] = h5py.ExternalLink("missing.h5", "/x")
    assert_same(refused(path, "'/gone .*'/away .*'/data/itself ")[0][:], {"caf\udce9": Y, "x": X})
    assert_same(bw.open(path, fields={"y": "/data/caf\udce9"})[:], {"y": Y})
    with pytest.raises(bw.DataError, match="leads nowhere"):
        bw.open(path, fields=["/away"])


def test_a_split_may_be_a_link_to_another_or_to_another_file(path, tmp_path):
    write(tmp_path / "other.h5", {"rows/x": X[:1]})
    links = {"val": h5py.SoftLink("/test"), "train": h5py.ExternalLink("other.h5", "/rows")}
    data = bw.open(write(path, {"test/x": X, **links}))
    assert_same([data.split(name)[:]["x"] for name in data.splits], [X[:1], X, X])


def test_an_open_file_in_memory_stays_the_users():
    with h5py.File("unused", "w", driver="core", backing_store=False) as file:
        file["train/x"], file["test/x"] = X, X[:2]
        with bw.open(file, split="test") as data:
            assert_same(data[:], {"x": X[:2]})
        assert file


def test_n_in_axes_moves_the_rows(path):
    data = bw.open(write(path, {"x": X.transpose(1, 2, 0), "y": Y}), axes={"x": "hwn"})
    assert_same(data[[4, 1]], {"x": X[[4, 1]], "y": Y[[4, 1]]})
    with pytest.raises(ValueError, match="does not fit"):
        bw.open(path, axes={"y": "hwn"})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fields": ["z"]}, ValueError, "Unknown field 'z'.*'x'"),
        ({"fields": ["/z"]}, ValueError, "Unknown array '/z'.*'/x'"),
        ({"fields": ["/"]}, ValueError, "Unknown array"),
        ({"fields": ["/one"]}, bw.DataError, "is a scalar"),
        ({"record": "*"}, TypeError, "Did you mean 'records'"),
        ({"records": ["a"]}, TypeError, "pattern"),
    ],
)
def test_bad_arguments_name_the_choices(path, arguments, error, message):
    with pytest.raises(error, match=message):
        bw.open(write(path, {"x": X, "one": 1}), **arguments)


def test_a_file_without_rows_says_so(path):
    with pytest.raises(bw.DataError, match="no arrays of rows"):
        bw.open(write(path, {"one": 1}))


def test_many_files_are_shuffled_within_few_descriptors(tmp_path):
    pytest.importorskip("resource")
    for index in range(500):
        write(tmp_path / f"part{index}.h5", {"x": ramp(2, start=2 * index)})
    code = """
        import resource, sys, numpy as np, batchwell as bw
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        data = bw.open(sys.argv[1])
        assert data[:]["x"].tolist() == list(range(1000))
        loader = bw.Loader(data, 200, shuffle=True, num_workers=2, output="x")
        print([sorted(np.concatenate(list(loader))) == list(range(1000)) for epoch in range(2)])
    """
    assert run_python(code, tmp_path / "part*.h5").strip() == "[True, True]"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("X_train", ("X", "train")),
        ("valid_set_y", ("y", "valid")),
        ("trainImages", ("Images", "train")),
        ("ytest", ("y", "test")),
        *((name, None) for name in ("interval", "values", "device", "contest", "train")),
    ],
)
def test_affixes_end_at_a_word(name, expected):
    assert split_affix(name) == expected
    assert is_split_name(name.upper()) == (name == "train")
