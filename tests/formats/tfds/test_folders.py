"""Finding the dataset in a folder, and metadata of every age."""

import json
import shutil

import pytest

import batchwell as bw
from batchwell import ext
from batchwell.formats import tfds
from tests.formats.tfds.writers import FORMS, edit_json, tensor, write
from tests.support import DATA, assert_same

TFDS = DATA / "tfds"


def version(folder, number):
    return write(folder, "tfrecord", {"id": tensor("int64")}, [{"id": number}])


@pytest.mark.parametrize("level", ["", "set", "set/config", "set/config/1.0.0", "set/config/1.0.0/dataset_info.json"])
def test_any_level_opens(tmp_path, level):
    version(tmp_path / "set/config/1.0.0", 7)
    version(tmp_path / "downloads/extracted/1.0.0", 8)
    assert bw.open(tmp_path / level)[0] == {"id": 7}


def test_the_newest_finished_version_wins(tmp_path):
    for number, name in enumerate(["1.9.0", "1.10.0", "2.0.0.incompleteAB12", "incomplete.XY_3.0.0"]):
        version(tmp_path / "set" / name, number)
    (tmp_path / "set/4.0.0").mkdir()
    assert bw.open(tmp_path / "set")[0] == {"id": 1}
    assert bw.open(tmp_path / "set/1.9.0")[0] == {"id": 0}


def test_several_configs_need_a_default(tmp_path):
    version(tmp_path / "set/small/1.0.0", 1)
    version(tmp_path / "set/large/1.0.0", 2)
    (tmp_path / "set/.config").mkdir()
    (tmp_path / "set/.config/metadata.json").write_text('{"default_config_name": "absent"}')
    with pytest.raises(bw.DataError, match=r"large/1\.0\.0.*small/1\.0\.0"):
        bw.open(tmp_path / "set")
    (tmp_path / "set/.config/metadata.json").write_text('{"default_config_name": "small"}')
    assert bw.open(tmp_path / "set")[0] == bw.open(tmp_path)[0] == {"id": 1}


def test_several_datasets_are_listed():
    with pytest.raises(bw.DataError, match=r"hard.*imagenet_resized/64x64.*kinds"):
        bw.open(TFDS / "tfrecord")


def test_a_lone_shard_points_to_its_folder():
    with pytest.raises(bw.DataError, match="Open their folder"):
        bw.open(next(TFDS.glob("tfrecord/hard/*/hard-*")))


def test_other_folders_are_not_taken_for_tfds(tmp_path):
    (tmp_path / "1.0.0").mkdir()
    (tmp_path / "dataset_info.json").write_text("{}")
    assert not tfds.recognises(ext.Location(tmp_path))
    assert not tfds.recognises(ext.Location(object()))
    with pytest.raises(bw.DataError, match=r"no dataset_info\.json"):
        bw.open(tmp_path / "1.0.0", format="tfds")


@pytest.mark.parametrize("form", FORMS)
def test_metadata_without_format_or_template(tmp_path, form):
    folder = shutil.copytree(TFDS / form / "imagenet_resized/64x64/0.1.0", tmp_path / "old")

    def age(info):
        del info["fileFormat"]
        for split in info["splits"]:
            del split["filepathTemplate"], split["numBytes"]
            split["numShards"] = "10"

    edit_json(folder / "dataset_info.json", age)
    assert_same(bw.open(folder, split="all")[::7], bw.open(TFDS / form / "imagenet_resized", split="all")[::7])


def test_a_template_of_ones_own(tmp_path):
    version(tmp_path, 3)
    (tmp_path / "train").mkdir()
    next(tmp_path.glob("set-*")).rename(tmp_path / "train/00000_00001.tfrecord")
    template = "{SPLIT}/{SHARD_INDEX}_{NUM_SHARDS}.{FILEFORMAT}"
    edit_json(tmp_path / "dataset_info.json", lambda info: info["splits"][0].update(filepathTemplate=template))
    assert bw.open(tmp_path)[0] == {"id": 3}


def test_features_in_their_older_forms(tmp_path):
    def old(name, content, **more):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": content, **more}

    folder = shutil.copytree(TFDS / "tfrecord/kinds/1.2.3", tmp_path / "old")
    box = old("bounding_boxes.BBoxFeature", {"shape": [4], "dtype": "float32"})
    label = old("class_label_feature.ClassLabel", {"num_classes": 2})
    objects = old("features_dict.FeaturesDict", {"bbox": box, "label": label})
    features = {
        "jpeg": old("image_feature.Image", {"shape": [None, None, 3], "dtype": "uint8", "encoding_format": "jpeg"}),
        "objects": old("sequence_feature.Sequence", {"feature": objects, "length": None}),
        "text": old("text_feature.Text", {"use_encoder": False}),
        "id": old("feature.Tensor", {"shape": {}, "dtype": "int64"}, proto_cls="tensorflow_datasets.TensorFeature"),
        "neg": {
            "pythonClassName": "tensorflow_datasets.core.features.feature.Tensor",
            "jsonFeature": {"json": '{"shape": [], "dtype": "int32"}'},
        },
    }
    (folder / "features.json").write_text(json.dumps(old("features_dict.FeaturesDict", features)))
    found = bw.open(folder, split="train")
    expected = bw.open(TFDS / "tfrecord/kinds", split="train", fields=list(found.fields))
    assert len(found.fields) == 6
    assert found.fields == expected.fields
    assert_same(found[:], expected[:])


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
@pytest.mark.parametrize("content", ["", "[]", "{}", "[" * 100_000, '{"name": 1, "splits": [{"name": "a"}]}'], ids=len)
def test_bad_metadata_names_its_file(tmp_path, name, content):
    (version(tmp_path, 0) / name).write_text(content)
    with pytest.raises(bw.DataError, match=name):
        bw.open(tmp_path)


def test_missing_features_and_other_file_formats(tmp_path):
    version(tmp_path, 0)
    next(tmp_path.glob("set-*")).rename(tmp_path / "set-train.parquet-00000-of-00001")
    edit_json(tmp_path / "dataset_info.json", lambda info: info.update(fileFormat="parquet"))
    with pytest.raises(bw.DataError, match="'parquet' is not supported"):
        bw.open(tmp_path)
    (tmp_path / "features.json").unlink()
    with pytest.raises(bw.DataError, match=r"features\.json: the file is missing"):
        bw.open(tmp_path, format="tfds")


def test_class_names_that_miss_the_count_are_refused(tmp_path):
    folder = shutil.copytree(TFDS / "tfrecord/kinds/1.2.3", tmp_path / "kinds")
    (folder / "label.labels.txt").write_text("cat\ndog\n")
    with pytest.raises(bw.DataError, match="2 names for 3 classes"):
        bw.open(folder)
