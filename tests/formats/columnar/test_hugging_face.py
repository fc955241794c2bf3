"""Tests Hugging Face folders against what `datasets` read from them."""

import io
import json
import pickle
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import batchwell as bw
from tests.support import DATA, assert_same, refused

SHARDS = DATA / "shards"


def assert_recorded(data, name, split):
    rows = json.loads((SHARDS / f"{name}.expected.json").read_text())["splits"][split]
    batch = data[:]
    assert data.fields["label"].classes == ("dog", "cat", "bird")
    assert list(batch) == ["id", "image", "label", "text", "tokens", "vector", "grid", "score"]
    assert batch["text"] == [row["text"] for row in rows]
    assert_same(batch["tokens"], [np.array(row["tokens"], "i4") for row in rows])
    for field, dtype in {"id": "i4", "label": "i8", "vector": "f4", "grid": "f4", "score": "f8"}.items():
        assert_same(batch[field], np.array([row[field] for row in rows], dtype))
    with np.load(SHARDS / f"{name}.expected.npz") as images:
        stored = [Image.fromarray(images[f"{split}/image/{row}"]) for row in range(len(rows))]
    assert_same(batch["image"], [np.asarray(image.convert("RGB")) for image in stored])


@pytest.mark.parametrize("name", ["hf_parquet", "hf_parquet_older", "hf_saved"])
@pytest.mark.parametrize("packed", [None, "zip", "tar"])
def test_every_split_equals_what_datasets_gave(name, packed, tmp_path):
    source = shutil.make_archive(tmp_path / name, packed, SHARDS, name) if packed else SHARDS / name
    data = bw.open(source)
    assert data.splits == ("train", "validation", "test")
    for split in data.splits:
        assert_recorded(pickle.loads(pickle.dumps(data.split(split))), name, split)


def test_a_glob_a_split_s_folder_and_objects_in_hand(tmp_path):
    assert_recorded(bw.open(str(SHARDS / "hf_parquet/data/train-*")), "hf_parquet", "train")
    assert_recorded(bw.open(str(SHARDS / "hf_parquet/data/*"), split="test"), "hf_parquet", "test")
    assert_recorded(bw.open(SHARDS / "hf_saved/train"), "hf_saved", "train")
    whole = datasets.load_from_disk(str(shutil.copytree(SHARDS / "hf_saved", tmp_path / "copy")))
    assert_recorded(bw.open(whole, split="validation"), "hf_saved", "validation")
    assert_recorded(bw.open(whole["train"].data.table), "hf_saved", "train")
    chosen = whole["train"].shuffle(seed=1).select(range(6)).rename_column("id", "number")
    assert bw.open(chosen)[:]["number"].tolist() == list(chosen["number"])


def test_classes_renumber_a_label_by_name():
    data = bw.open(
        SHARDS / "hf_saved", split="train[:3]+test[:1]", fields={"y": "label"}, classes={"y": ["bird", "cat", "dog"]}
    )
    assert data[:]["y"].tolist() == [2, 1, 0, -1]


def test_exif_can_be_left_alone():
    assert bw.open(SHARDS / "hf_parquet", split="train", exif=False)[4]["image"].shape == (12, 16, 3)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("turned", [False, True])
def test_images_of_one_size_are_turned_as_datasets_turns_them(kind, turned):
    rows = []
    for number in range(4):
        exif, file = Image.Exif(), io.BytesIO()
        exif[0x0112] = 6
        pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype="u1")
        Image.fromarray(pixels).save(file, kind, **({"exif": exif} if turned and number % 2 else {}))
        rows.append({"bytes": file.getvalue(), "path": None})
    theirs = datasets.Dataset.from_dict({"image": rows}, datasets.Features(image=datasets.Image()))
    assert_same(bw.open(theirs)[:]["image"], [np.asarray(row["image"]) for row in theirs])


def write(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"n": [number]}), folder / name)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001.parquet", "data/test_hard-00000-of-00001.parquet", "dev.parquet"],
        ["training/a.parquet", "training/test.parquet", "my_eval/b.parquet", "val2/c.parquet"],
        ["x-train.parquet", "valid_1.parquet", "dev.parquet", "eval.parquet", "attested.parquet"],
        ["a.parquet", "b/c.parquet", "interval.parquet"],
    ],
)
def test_splits_are_those_that_datasets_finds(tmp_path, names):
    folder = write(tmp_path / "set", *names)
    theirs, ours = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache")), bw.open(folder)
    assert {split: sorted(ours.split(split)[:]["n"].tolist()) for split in theirs} == {
        split: sorted(theirs[split]["n"]) for split in theirs
    }


CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: [en/a-*, "en/deep/**"]
  - split: probe
    path: en/b.parquet
- config_name: fr
  data_dir: fr
{}dataset_info:
- config_name: fr
  features:
  - name: n
    dtype:
      class_label:
        names: {{'0': a, '1': b, 2: '007', 3: 'no'}}
---
"""


def test_configurations_are_never_joined(tmp_path):
    write(tmp_path, "en/a-0.parquet", "en/deep/x/y.parquet", "en/b.parquet", "fr/test.parquet")
    (tmp_path / "README.md").write_text(CARD.format(""))
    english, french = refused(tmp_path, "2 configurations")
    assert (english.splits, english.split("train")[:]["n"].tolist()) == (("train", "probe"), [0, 1])
    assert (french.splits, french.fields["n"].classes) == (("test",), ("a", "b", "007", "no"))
    with pytest.raises(bw.DataError, match=r"configuration 'fra'\. Did you mean 'fr'"):
        bw.open(tmp_path, config="fra")
    (tmp_path / "README.md").write_text(CARD.format("  default: true\n"))
    assert bw.open(tmp_path).splits == ("test",)


def test_folders_that_each_have_splits_are_configurations(tmp_path):
    write(tmp_path, "en/train.parquet", "en/test.parquet", "fr/train.parquet")
    assert [one.split("train")[:]["n"].tolist() for one in refused(tmp_path, "2 configurations")] == [[0], [2]]


def test_pictures_of_a_readme_are_not_the_data(tmp_path):
    Image.new("RGB", (4, 4)).save(write(tmp_path, "data/train-00000-of-00001.parquet") / "banner.png")
    assert list(bw.open(tmp_path).fields) == ["n"]


def test_absent_shards_of_a_configuration_are_an_error_unless_that_is_meant(tmp_path):
    write(tmp_path, "en/train-00000-of-00003.parquet")
    (tmp_path / "README.md").write_text("---\nconfigs: [{config_name: en, data_files: en/train-*}]\n---\n")
    with pytest.raises(bw.DataError, match="2 of the 3 shards"):
        bw.open(tmp_path)
    with pytest.warns(bw.LayoutWarning, match="2 of the 3 shards"):
        assert len(bw.open(tmp_path, missing="drop")) == 1


def test_the_keys_of_partitions_are_fields(tmp_path):
    table = pa.table({"x": [0, 1, 2], "year": [2021, 2020, 2021], "city": ["San José", "Oslo", "Oslo"]})
    pq.write_to_dataset(table, tmp_path, ["year", "city"])
    data = bw.open(tmp_path)
    rows = sorted((row["x"], row["year"], data.fields["city"].classes[row["city"]]) for row in data)
    assert rows == list(zip(*table.to_pydict().values(), strict=True))


def test_a_key_that_some_files_lack_is_blank_there(tmp_path):
    assert bw.open(write(tmp_path, "a.parquet", "year=2020/b.parquet"))[:]["year"].tolist() == [-1, 2020]


def test_the_older_sequence_of_a_dict_keeps_its_classes(tmp_path):
    feature = {"_type": "Sequence", "feature": {"kind": {"_type": "ClassLabel", "names": ["a", "b"]}, "box": [{}]}}
    metadata = {"huggingface": json.dumps({"info": {"features": {"things": feature}}})}
    table = pa.table({"things": [{"kind": [1, 0], "box": [[1.0, 2.0], [3.0, 4.0]]}]}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    data = bw.open(tmp_path / "a.parquet")
    assert data.fields["things/kind"].classes == ("a", "b")
    assert_same(data[0], {"things/kind": np.array([1, 0]), "things/box": np.array([[1.0, 2], [3, 4]])})


@pytest.mark.parametrize(
    "outside", ["../secret.png", "{}/secret.png", "images/../../secret.png", "https://a.test/b.png"]
)
def test_an_image_s_path_is_read_only_within_the_folder(tmp_path, outside):
    (tmp_path / "set/images").mkdir(parents=True)
    for name in ("secret.png", "set/images/a.png"):
        Image.new("RGB", (2, 2), 7).save(tmp_path / name)
    rows = [{"bytes": None, "path": path} for path in ("images/a.png", outside.format(tmp_path), None)]
    schema = datasets.Features(image=datasets.Image()).arrow_schema
    pq.write_table(pa.table({"image": rows}, schema), tmp_path / "set/a.parquet")
    data = bw.open(tmp_path / "set/a.parquet")
    assert data[0]["image"][0, 0].tolist() == [7, 0, 0]
    for row, cause in ((1, "leads outside"), (2, "is null")):
        with pytest.raises(bw.DataError, match=f"a.parquet, row {row}, .*{cause}"):
            data[row]


def test_saved_metadata_never_leads_outside(tmp_path):
    folder = shutil.copytree(SHARDS / "hf_saved", tmp_path / "set")
    (folder / "test/state.json").write_text('{"_data_files": [{"filename": "../train/data-00000-of-00002.arrow"}]}')
    with pytest.raises(bw.DataError, match=r"state\.json.*leads outside"):
        bw.open(folder)


def load(folder, *name):
    splits = datasets.load_dataset(str(folder), *name, cache_dir=str(folder.parent / "cache"))
    return {split: list(splits[split]["n"]) for split in splits}


def with_config(tmp_path, lines):
    names = "d/a0.parquet", "d/a1.parquet", "d/b2.parquet", "d/deep/er/a3.parquet", "top-test.parquet"
    folder = write(tmp_path / "set", *names)
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: main\n  {lines}\n---\n")
    return folder


@pytest.mark.parametrize(
    "lines",
    [
        "data_files: d/a[!0].parquet",
        "data_files: [d/b2.parquet, 'd/a*', 'nothing/*']",
        "data_files: '**/a*.parquet'",
        "data_files: 'd/**/er/**'",
        "data_dir: null\n  data_files: 'd/[ab][1-2]*'",
        "data_dir: d/deep",
        "data_dir: d\n  data_files: [{split: train, path: '**/a*'}, {split: extra, path: ['**/b*']}]",
    ],
)
def test_a_configuration_lists_the_files_that_datasets_reads(tmp_path, lines):
    data = bw.open(folder := with_config(tmp_path, lines))
    assert {split: data.split(split)[:]["n"].tolist() for split in data.splits} == load(folder)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("data_files: [d/a0.parquet, d/gone.parquet]", "gone.parquet: cannot open"),
        ("data_files: ['d/a*', 'd/*0*']", "listed twice"),
        ("data_files: ../other.parquet", "leads outside"),
        ("data_files: 'd/a**'", "must stand alone"),
        (f"data_files: '{'**/*/' * 40}{'*a' * 40}'", "none of the files"),
        ("data_files: &again [*again]", "alias"),
    ],
)
def test_a_configuration_that_cannot_be_followed(tmp_path, lines, cause):
    with pytest.raises(bw.DataError, match=cause):
        bw.open(with_config(tmp_path, lines))


def test_filters_are_refused_rather_than_ignored(tmp_path):
    (unfiltered,) = refused(with_config(tmp_path, "data_files: d/a*\n  filters: [[[n, '=', 1]]]"), "has filters")
    assert unfiltered[:]["n"].tolist() == [0, 1]


@pytest.mark.parametrize("where", ["schema", "README"])
def test_an_image_s_mode_is_applied_or_refused(tmp_path, where):
    def saved(mode):
        pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype="u1")
        features = datasets.Features(image=datasets.Image(mode=mode if where == "schema" else None))
        datasets.Dataset.from_dict({"image": [Image.fromarray(pixels)]}, features).to_parquet(
            tmp_path / mode / "a.parquet"
        )
        if where == "README":
            feature = f"{{name: image, dtype: {{image: {{mode: {mode}}}}}}}"
            (tmp_path / mode / "README.md").write_text(f"---\ndataset_info:\n  features: [{feature}]\n---\n")
        return tmp_path / mode

    theirs = datasets.load_dataset(str(grey := saved("L")), split="train", cache_dir=str(tmp_path / "cache"))
    assert_same(bw.open(grey)[0]["image"], np.asarray(theirs[0]["image"]))
    assert bw.open(grey, mode="RGB")[0]["image"].shape == (5, 7, 3)
    assert len(refused(saved("CMYK"), "mode 'CMYK'")) == 2


def test_labels_that_differ_between_shards_are_joined_by_name(tmp_path):
    for number, (names, labels) in enumerate([(["dog", "cat"], [1, 0, -1]), (["ant", "dog"], [1, None, 0, 2])]):
        label = datasets.ClassLabel(names=names)
        schema = datasets.Features(y=label, tags=datasets.List(label)).arrow_schema
        pq.write_table(pa.table({"y": labels, "tags": [[0, 1]] * len(labels)}, schema), tmp_path / f"{number}.parquet")
    data = bw.open(tmp_path)
    assert data.fields["y"].classes == data.fields["tags"].classes == ("dog", "cat", "ant")
    assert (data[:6]["y"].tolist(), data[3]["tags"].tolist()) == ([1, 0, -1, 0, -1, 2], [2, 0])
    with pytest.raises(bw.DataError, match=r"1.parquet, row 3, 'y': .*none of its shard's classes"):
        data[6]


def test_labels_that_differ_only_in_case_need_classes(tmp_path):
    for number, name in enumerate(["Dog", "dog"]):
        schema = datasets.Features(y=datasets.ClassLabel(names=[name])).arrow_schema
        pq.write_table(pa.table({"y": [0]}, schema), tmp_path / f"{number}.parquet")
    with pytest.raises(bw.DataError, match="spells 'Dog'"):
        bw.open(tmp_path)
    assert bw.open(tmp_path, classes=["dog", "Dog"])[:]["y"].tolist() == [1, 0]


def test_a_dataset_with_a_transform_is_refused():
    table = datasets.Dataset.from_dict({"n": [1, 2]}).with_transform(lambda batch: {"n": [-n for n in batch["n"]]})
    for source in (table, datasets.DatasetDict(train=table)):
        with pytest.raises(bw.DataError, match="has a transform"):
            bw.open(source)
    assert bw.open(table.with_format(None))[:]["n"].tolist() == [1, 2]


@pytest.mark.parametrize("form", ["in hand", "parquet", "saved"])
def test_boxes_and_keypoints_get_their_number_of_coordinates(tmp_path, form):
    boxes, points = [[], [[1.0, 2, 3, 4], [0, 0, 2, 2]], [[1.0, 2, 3]]], [[], [[1.0, 2, 1]], []]
    source = datasets.Dataset.from_dict(
        {"objects": [{"box": b, "point": p} for b, p in zip(boxes, points, strict=True)]}
    )
    if form != "in hand":
        (source.to_parquet if form == "parquet" else source.save_to_disk)(source := str(tmp_path / "set"))
    data = bw.open(source, kinds={"objects/box": "boxes", "objects/point": "keypoints"})
    assert_same(data[:2]["objects/box"], [np.zeros((0, 4)), np.array(boxes[1])])
    assert_same(data[:2]["objects/point"], [np.zeros((0, 3)), np.array(points[1])])
    with pytest.raises(bw.DataError, match=r"row 2, .*no shape \(None, 4\)"):
        data[2]


def test_a_cache_follows_the_files_that_a_table_names(tmp_path):
    schema = datasets.Features(image=datasets.Image()).arrow_schema
    table = pa.table({"image": [{"bytes": None, "path": str(tmp_path / "a.png")}]}, schema)
    pq.write_table(table, tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", table):
        for side in (3, 5):
            Image.new("RGB", (side, side)).save(tmp_path / "a.png")
            assert bw.open(source).cache(tmp_path / "cache")[0]["image"].shape == (side, side, 3)
