"""The files of a glob, the splits of a source, training siblings and the sections of a recipe share one meaning."""

import glob
import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp
from tests.formats.images.samples import make_images, values
from tests.support import assert_same, refused

TRAIN, VAL = ["bird", "cat", "dog"], ["dog", "ant", "cat"]


@pytest.fixture(params=["folder", "csv", "jsonl", "parquet"])
def labelled(request, tmp_path):
    """A function that saves one sample for each label under a name, and returns its path."""

    def save(name, labels):
        if request.param == "folder":
            return make_images(tmp_path / name, *(f"{label}/{row}.png" for row, label in enumerate(labels)))
        path, frame = tmp_path / f"{name}.{request.param}", pd.DataFrame({"x": 0.5, "label": labels})
        if request.param == "parquet":
            frame.astype({"label": "category"}).to_parquet(path)
        else:
            frame.to_csv(path, index=False) if request.param == "csv" else frame.to_json(
                path, lines=True, orient="records"
            )
        return path

    return save


def assert_numbered_as_in_training(data):
    assert data.fields["label"].classes == (*TRAIN, "ant")
    assert sorted(values(data, "label")) == [1, 2, 3]


def test_the_parts_of_a_list_join_by_class_name(labelled):
    paths = [labelled("spring", TRAIN), labelled("autumn", VAL)]
    for data in (bw.open(paths), bw.concat(list(map(bw.open, paths)))):
        names = [data.fields["label"].classes[label] for label in values(data, "label")]
        assert (names[:3], sorted(names[3:]), len(data.fields["label"].classes)) == (TRAIN, sorted(VAL), 4)


@pytest.mark.parametrize("names", [("train", "val"), ("pets_train", "pets_test"), ("Training", "Validation")])
def test_a_split_opened_by_its_path_is_numbered_as_its_training_sibling(labelled, names):
    labelled(names[0], TRAIN)
    assert_numbered_as_in_training(bw.open(labelled(names[1], VAL)))


def test_files_named_for_splits_are_splits(labelled, tmp_path):
    labelled("test", VAL), labelled("train", TRAIN)
    data = bw.open(tmp_path)
    assert set(data.splits) == {"train", "test"}
    assert data.split("train").fields["label"] == data.split("test").fields["label"]


def test_the_sections_of_a_recipe_are_numbered_as_train(labelled):
    train, val = str(labelled("spring", TRAIN)), str(labelled("autumn", VAL))
    for training in ({"data": train}, {"mix": {"sources": {"a": {"source": train}}}}):
        recipe = bw.Recipe.load({"train": training, "val": {"data": val}})
        assert_numbered_as_in_training(recipe.dataset("val"))


def test_classes_that_differ_only_in_case_need_classes(labelled):
    paths = [labelled("spring", ["Cat", "dog"]), labelled("autumn", ["cat", "dog"])]
    with pytest.raises(bw.DataError, match=r"(?i)'cat'.*'cat'.*classes="):
        bw.open(paths)
    assert values(bw.open(paths, classes=["cat", "Cat", "dog"]), "label") == [1, 2, 0, 2]


def test_types_are_settled_over_the_splits(saved):
    data = bw.open(saved({"train/x": ramp(3, 2, dtype="f4"), "test/x": ramp(2, 2, dtype="i2")}))
    assert_same(data.split("test")[:], {"x": ramp(2, 2, dtype="f4")})


def test_an_integer_that_a_float_would_round_is_an_error():
    data = bw.concat([bw.from_arrays({"id": np.array([2**53 + 3])}), bw.from_arrays({"id": np.array([0.5])})])
    with pytest.raises(bw.DataError, match="would be rounded"):
        data[:]


def test_splits_of_images_must_decode_alike(tmp_path):
    make_images(tmp_path, "train/a/0.png", "val/a/0.png")
    Image.fromarray(np.full((2, 2), 4000, np.uint16)).save(tmp_path / "val/a/0.png")
    with pytest.raises(bw.DataError, match="mode="):
        bw.concat([bw.open(tmp_path / "train"), bw.open(tmp_path / "val")])
    data = bw.open(tmp_path)
    assert data.split("train").fields["image"] == data.split("val").fields["image"]


def test_array_files_named_for_splits_are_splits(saved):
    paths = [saved({"x": ramp(rows, 2), "y": ramp(rows)}, f"set/{name}") for name, rows in (("test", 2), ("train", 5))]
    for source in (paths, paths[0].parent, paths[0].with_stem("*")):
        data = bw.open(source)
        assert {name: len(data.split(name)) for name in data.splits} == {"train": 5, "test": 2}


def test_a_list_keeps_its_order(saved):
    paths = [saved({"x": [number]}, f"part{number}") for number in (10, 2, 1)]
    assert values(bw.open(paths), "x") == [10, 2, 1]
    assert values(bw.open(paths, sort=True), "x") == values(bw.open(paths[0].with_stem("part*")), "x") == [1, 2, 10]


def test_a_list_of_images_keeps_its_order_and_gets_its_folders_labels_and_splits(root):
    names = ["train/dog/1.png", "val/cat/1.png", "train/cat/1.png", "train/dog/0.png"]
    data = bw.open([make_images(root, *names) / name for name in names])
    assert (values(data.split("train"), "image"), values(data.split("train"), "label")) == ([0, 2, 3], [1, 0, 1])


def test_brackets_in_a_folder_that_exists_are_literal(saved):
    saved({"x": [9]}, "run1/part1")
    path, _ = saved({"x": [1]}, "run[1]/part1"), saved({"x": [2]}, "run[1]/part2")
    for source in (path.parent, path.with_stem("*"), path.with_stem("part[12]"), f"{glob.escape(str(path.parent))}/*"):
        assert values(bw.open(source), "x") == [1, 2]


def test_a_folder_of_several_types_offers_each(root):
    root.mkdir()
    np.savez(root / "a.npz", x=[1])
    pd.DataFrame({"x": [2]}).to_parquet(root / "b.parquet")
    assert sorted(values(data, "x") for data in refused(root, "several types")) == [[1], [2]]


def save_grids(folder, suffix, *grids):
    """Save each (day, latitudes, units) as a file of one time step."""
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("zarr" if suffix == "zarr" else "netCDF4")
    for name, (day, latitudes, units) in zip("ab", grids, strict=True):
        heat = ("time", "lat"), np.full((1, 2), day, "f4"), {"units": units}
        grid = xarray.Dataset({"heat": heat}, {"time": [np.datetime64(f"2020-01-0{day}", "ns")], "lat": latitudes})
        path = folder / f"{name}.{suffix}"
        grid.to_zarr(path, consolidated=False) if suffix == "zarr" else grid.to_netcdf(path, engine="netcdf4")
    return folder / f"*.{suffix}"


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_a_glob_of_grids_is_joined_in_order_of_time(tmp_path, suffix):
    source = save_grids(tmp_path, suffix, (2, [5, 6], "K"), (1, [5, 6], "K"))
    assert values(bw.open(source), "heat") == [[1, 1], [2, 2]]


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize(("other", "way_round"), [(([6, 5], "K"), {"along": 0}), (([5, 6], "degC"), {"unpack": False})])
def test_coordinates_and_units_must_agree(tmp_path, suffix, other, way_round):
    source = save_grids(tmp_path, suffix, (1, [5, 6], "K"), (2, *other))
    with pytest.raises(bw.DataError, match=f"b.{suffix}: .*{next(iter(way_round))}="):
        bw.open(source)
    assert len(bw.open(source, fields=["heat"], **way_round)) == 2


@pytest.mark.parametrize("names", [("KDDTrain+", "KDDTest+"), ("train_u6l", "test_Y3w"), ("train", "test1")])
def test_a_sibling_under_a_less_like_name_counts_if_it_shares_a_class(labelled, names):
    labelled(names[0], TRAIN)
    assert_numbered_as_in_training(bw.open(labelled(names[1], VAL)))
    assert bw.open(labelled(f"other_{names[1]}", ["no", "yes"])).fields["label"].classes == ("no", "yes")


def test_a_column_of_splits_among_arrays_gives_splits(saved):
    arrays = {"x": ramp(4, 2), "y": ramp(4), "split": np.array(["train", "test", "train", "train"], "S")}
    with warnings.catch_warnings(action="ignore"):  # Zarr 3 has no standard for such text.
        path = saved(arrays)
    assert (
        values(bw.open(path, split="train"), "y")
        == values(bw.open(path, split="train", fields=["y"]), "y")
        == [0, 2, 3]
    )


@pytest.mark.parametrize("names", [["trainset", "testset"], ["train/train", "train/test"]])
def test_a_file_named_for_testing_is_never_trained_on(saved, names):
    paths = [saved({"x": [number], "y": [0]}, name) for number, name in enumerate(names)]
    assert values(bw.open(paths, split="train"), "x") == [0]


def test_the_splits_of_several_folds_are_not_joined(saved, tmp_path):
    for name in ("fold_0/train", "fold_0/val", "fold_1/train", "fold_1/val"):
        saved({"x": [1], "y": [0]}, name)
    with pytest.raises(bw.DataError, match="different folds"):
        bw.open(tmp_path)
    assert bw.open(tmp_path / "fold_0").splits == ("train", "val")


def test_files_of_different_fields_are_not_stacked(saved):
    paths = [saved({"data": ramp(5, 2)}, name) for name in ("train_input", "train_target")]
    with pytest.raises(bw.DataError, match=r"different fields of the same rows.*zip"):
        bw.open(paths)


def test_lists_of_class_names_must_agree(tmp_path):
    for name, classes in (("train", ["cat", "dog"]), ("test", ["dog", "cat"])):
        np.savez(tmp_path / f"{name}.npz", x=ramp(5, 3), y=ramp(5) % 2, class_names=classes)
    with pytest.raises(bw.DataError, match=r"names in 'class_names'.*'dog' to 'cat'"):
        bw.open(tmp_path, split="test")


def test_pictures_of_another_range_are_refused_unless_they_were_packed_so(saved, tmp_path):
    train, test = np.ones((3, 2, 2), "u1"), np.ones((2, 2, 2), "f4")
    with pytest.raises(bw.DataError, match="Save them with one type"):
        bw.open(saved({"train/x": train, "test/x": test}), split="test")
    bw.write(tmp_path / "packed.h5", {"train": bw.from_arrays({"x": train}), "test": bw.from_arrays({"x": test})})
    assert_same(bw.open(tmp_path / "packed.h5", split="test")[:], {"x": test})


def test_dimensions_must_be_in_one_order(tmp_path):
    xarray = pytest.importorskip("xarray")
    for name, order in (("a", ("time", "lat", "lon")), ("b", ("time", "lon", "lat"))):
        xarray.Dataset({"heat": (order, ramp(2, 3, 3))}).to_netcdf(tmp_path / f"{name}.nc", engine="netcdf4")
    with pytest.raises(bw.DataError, match=r"b.nc: the dimensions .* in the order \('lon', 'lat'\)"):
        bw.open(tmp_path)


def test_files_with_times_before_numpys_are_joined_by_name(tmp_path):
    xarray = pytest.importorskip("xarray")
    for day in (0, 1):
        times = "time", [day], {"units": "days since 0001-01-01"}
        xarray.Dataset({"heat": ("time", [day])}, {"time": times}).to_netcdf(tmp_path / f"{day}.nc", engine="netcdf4")
    assert values(bw.open(tmp_path), "heat") == [0, 1]


def test_tags_are_divided_as_in_the_training_sibling(tmp_path):
    (tmp_path / "train.csv").write_text("x,tags\n1,No Finding\n2,Mass|Hernia\n")
    (tmp_path / "val.csv").write_text("x,tags\n1,No Finding\n2,No Finding\n")
    (tmp_path / "test.csv").write_text("x,tags\n1,Mass|Edema\n2,Mass\n")
    assert values(bw.open(tmp_path / "val.csv", multilabel="tags"), "tags") == [[0, 0, 1]] * 2
    assert values(bw.open(tmp_path / "test.csv", multilabel="tags"), "tags") == [[0, 1, 0, 1], [0, 1, 0, 0]]


@pytest.mark.parametrize("classes", [None, {"tags": None}, {"label": ["b", "a"]}])
@pytest.mark.parametrize("name", ["tags", "findings"])
def test_a_new_tag_and_given_classes_do_not_make_spaces_divide_the_training_tags(tmp_path, classes, name):
    (tmp_path / "train.csv").write_text("tags,label\nNo Finding,a\nMass|Hernia,b\n")
    (tmp_path / "test.csv").write_text("tags,label\nNo Finding,b\nLung Opacity,b\n")
    test = bw.open(tmp_path / "test.csv", multilabel="tags", classes=classes, fields={name: "tags", "label": "label"})
    assert test.fields[name].classes == ("Hernia", "Mass", "No Finding", "Lung Opacity")
    assert values(test, name) == [[0, 0, 1, 0], [0, 0, 0, 1]]


def test_a_comma_within_a_training_tag_divides_no_other_split(tmp_path):
    (tmp_path / "train.csv").write_text('x,tags\n1,"rock, paper|dog"\n')
    (tmp_path / "val.csv").write_text('x,tags\n1,"rock, paper"\n')
    assert values(bw.open(tmp_path / "val.csv", multilabel="tags"), "tags") == [[0, 1]]


@pytest.mark.parametrize("names", [("trainA", "testA"), ("KDDTrain+", "KDDTest+"), ("TrainImages", "TestImages")])
def test_a_capital_sets_the_name_of_a_split_apart(tmp_path, names):
    for name, rows in zip(names, ("1\n2\n", "3\n"), strict=True):
        (tmp_path / f"{name}.csv").write_text(f"x\n{rows}")
    data = bw.open(tmp_path / "*.csv")
    assert [values(data.split(split), "x") for split in data.splits] == [[1, 2], [3]]


def test_val_names_the_split_that_a_format_calls_validation(tmp_path):
    for value, split in enumerate(("train", "val")):
        (tmp_path / f"{split}.csv").write_text(f"x\n{value}\n")
    assert values(bw.open(tmp_path / "*.csv", split="val+train"), "x") == [1, 0]
    with pytest.raises(ValueError, match=r"Unknown split 'eval'\. The choices"):
        bw.open(tmp_path / "*.csv", split="eval")
