import h5py
import numpy as np
import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp, write
from tests.support import assert_same, refused, run_python

X, Y = ramp(6, 2, 3), ramp(6, start=50)

TABLE = np.array([(n, (n / 2, -n), (n + 1,)) for n in range(6)], [("a", "i4"), ("b", "f8", 2), ("c", [("d", "u1")])])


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
