"""A recipe gives the datasets and batches that the same calls in Python give."""

import inspect
import json
import pickle
import re

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import Recipe
from batchwell import transforms as T
from tests.support import DATA, assert_same

SAMPLE = DATA / "recipes" / "imagenet64.yaml"
ROWS = 20
ARRAY_OPTIONS = ["unpack", "along", "dtype", "shape", "offset", "columns", "sparse", "offsets"]
RECORD_OPTIONS = ["config", "varying", "binary", "parse"]
MEDIA_OPTIONS = ["sample_rate", "channels", "fps"]
FORMAT_OPTIONS = [
    *["root", "path_column", "split_column", "text", "multilabel", "classes", "decimal", "date_order", "sheet"],
    *["mode", "exif", "jpeg", "decode", "max_pixels", "records"],
    *["encoding", "separator", "header", "missing", "clip_boxes"],
]


@pytest.fixture
def folder(tmp_path):
    """Named so that a glob must escape it."""
    folder, rng, rows = tmp_path / "run [1]", np.random.default_rng(0), np.arange(ROWS)
    folder.mkdir()
    image = rng.integers(0, 256, (ROWS, 6, 6, 3), np.uint8)
    np.savez(folder / "a.npz", id=rows, image=image, mask=image[..., 0], label=rows // 15, part=rows % 4)
    return folder


@pytest.fixture
def load(folder):
    def load(text, data="data: {source: a.npz}\n"):
        (folder / "recipe.yaml").write_text(data + text)
        return Recipe.load(folder / "recipe.yaml")

    return load


def arguments_of(recipe, section):
    return recipe.section_settings[section].arguments


def ids(dataset):
    return dataset[:]["id"].tolist()


def test_the_sample_recipe_reproduces_fobs_validation_batch():
    (batch,) = Recipe.load(SAMPLE).loader("test")
    with np.load(DATA / "fob" / "val_batch.expected.npz") as expected:
        assert_same(batch["label"], expected["label"])
        np.testing.assert_allclose(batch["image"][:1], expected["image_first1"], atol=1e-6)
        np.testing.assert_allclose(batch["image"].mean((2, 3)), expected["channel_mean"], atol=1e-5)


def test_the_sample_recipe_equals_the_same_in_python():
    recipe = pickle.loads(pickle.dumps(Recipe.load(str(SAMPLE))))
    train, val = bw.open(DATA / "tfds/array_record/imagenet_resized/64x64", split="train").holdout(0.2, seed=1)
    steps = [
        T.RandomCrop(64, padding=4, padding_mode="reflect"),
        T.RandomHorizontalFlip(),
        T.TrivialAugmentWide(interpolation="bilinear"),
        T.ToFloat(),
        T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        T.ChannelsFirst(),
    ]
    expected = bw.Loader(train, 32, shuffle=True, seed=42, transforms={"image": steps}, output=("image", "label"))
    assert_same(list(recipe.loader("train")), list(expected))
    assert_same(recipe.dataset("val")[:], val[:])
    assert [batch["valid"].sum() for batch in recipe.loader("predict")] == [4, 1]
    assert repr(recipe).endswith("sections: train, val, test, predict)")


def keys_offered(mapping):
    with pytest.raises(bw.DataError, match="Unknown key") as refusal:
        Recipe.load(mapping)
    return re.findall(r"'(\w+)'", str(refusal.value).partition("The choices are")[2])


def test_every_argument_of_open_and_loader_has_a_key():
    # A recipe holds no code, and no habits of torch's.
    left_out = ("data", "collate_fn", "torch_arguments")
    loader_arguments = [name for name in inspect.signature(bw.Loader).parameters if name not in left_out]
    assert keys_offered({"data": "a.h5", "train": {"?": 1}}) == [
        "split",
        "data",
        "mix",
        "join",
        "rename",
        "map",
        "cache",
        "episodes",
        "windows",
        "sequences",
        *loader_arguments,
    ]
    named = set(inspect.signature(bw.open).parameters) - {"options"}
    keys = {*named, *FORMAT_OPTIONS, *ARRAY_OPTIONS, *RECORD_OPTIONS, *MEDIA_OPTIONS}
    assert set(keys_offered({"data": {"?": 1}})) == keys
    Recipe.load({"data": dict.fromkeys(keys) | {"source": "a.h5"}, "train": {}})


NEEDED = {"dtype": "int32", "size": 4, "mean": [0.5], "std": [2.0], "degrees": 10, "shape": [-1], "low": 0, "high": 9}
NEEDED |= {"axes": "tchw", "names": ["a", "b"], "into": "x", "length": 4, "count": 4}
NEEDED |= {"kernel_size": 3, "padding": 2, "min_size": 4, "max_size": 9, "threshold": 0.5, "target_size": [4, 6]}
NEEDED |= {"time_mask_param": 3, "freq_mask_param": 3}
# These hold transforms, and have a test of their own.
HOLDERS = {"RandomApply", "RandomChoice", "Views"}


@pytest.mark.parametrize("name", sorted(set(T.__all__) - {"PerSample", "PerBatch", *HOLDERS}))
def test_every_argument_of_every_transform_can_be_written(load, folder, name):
    needed = NEEDED
    if name == "Tokenize":
        tokenizers = pytest.importorskip("tokenizers")
        needed = {"tokenizer": str(folder / "tokenizer.json")}
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(needed["tokenizer"])
    parameters = inspect.signature(getattr(T, name)).parameters
    arguments = {key: needed[key] if p.default is p.empty else p.default for key, p in parameters.items()}
    recipe = load(f"train: {{transforms: {{image: [{json.dumps({name: arguments})}]}}}}")
    assert repr(arguments_of(recipe, "train")["transforms"]) == repr([{"image": [getattr(T, name)(**arguments)]}])


@pytest.mark.parametrize(
    "key", ["[image, mask]", "image, mask", "(image, mask)", "'image,mask'", "? [image, mask]\n     "]
)
def test_fields_under_one_key_share_their_draws_and_stages_run_in_order(load, key):
    recipe = load(
        "train:\n  batch_size: 20\n  output: [[image, mask], id]\n  transforms:\n"
        f"    - {key} : [{{RandomCrop: 3}}, RandomHorizontalFlip]\n    - image: ChannelsFirst\n",
        data="data: {source: a.npz, kinds: {mask: mask}}\n",
    )
    (((image, mask), rows),) = recipe.loader("train")
    assert (mask.shape, sorted(rows)) == ((ROWS, 3, 3), list(range(ROWS)))
    assert_same(image[:, 0], mask)


@pytest.mark.parametrize(
    ("text", "sampler"),
    [
        ("{Balanced: label}", bw.samplers.Balanced("label")),
        ("{Balanced: {field: label, num_samples: 1e2}}", bw.samplers.Balanced("label", 100)),
        (f"{{Weighted: {list(range(ROWS))}}}", bw.samplers.Weighted(range(ROWS))),
        (f"{{Weighted: {{weights: {[1] * ROWS}, replacement: no}}}}", bw.samplers.Weighted([1] * ROWS, None, False)),
    ],
    ids=range(4),
)
def test_samplers_by_name(load, folder, text, sampler):
    loader = load(f"train: {{batch_size: 8, output: id, sampler: {text}}}").loader("train", seed=0)
    assert_same(list(loader), list(bw.Loader(bw.open(folder / "a.npz"), 8, output="id", sampler=sampler, seed=0)))


@pytest.mark.parametrize(
    ("text", "divide"),
    [
        ("holdout: 0.25", lambda d: d.holdout(0.25)),
        ("holdout: 25e-2", lambda d: d.holdout(0.25)),
        ("holdout: {fraction: .3, seed: 2, stratify: label}", lambda d: d.holdout(0.3, seed=2, stratify="label")),
        ("kfold: 3\nfold: 2", lambda d: d.kfold(3)[2]),
        ("kfold: {k: 2, group: part, seed: 4}\nfold: 1", lambda d: d.kfold(2, group="part", seed=4)[1]),
        ("kfold: {k: 3, fold: 1}\nholdout: null", lambda d: d.kfold(3)[1]),
        ("folds: part\nfold: 3", lambda d: d.folds("part")[3]),
        ("folds: {source: folds.json, fold: 0}", lambda d: (d.subset([3, 0]), d.subset([5]))),
    ],
)
def test_train_is_divided_as_the_methods_divide_it(load, folder, text, divide):
    (folder / "folds.json").write_text('{"train_0": [5, 2], "val_0": [7]}')
    recipe = load(f"{text}\ntrain: {{split: 'all[2:]', batch_size: 4}}\nval: {{batch_size: 99}}\ntest: {{split: all}}")
    train, val = divide(bw.open(folder / "a.npz", split="all[2:]"))
    assert (ids(recipe.dataset("train")), len(recipe.dataset("test"))) == (ids(train), ROWS)
    assert [batch["id"].tolist() for batch in recipe.loader("val")] == [ids(val)]


def test_held_out_rows_load_like_train_unless_that_is_random(load):
    text = "holdout: 0.25\ntrain: {batch_size: 9, shuffle: yes, drop_last: on, transforms: {image: %s}}"
    recipe = load(text % "ToFloat")
    (batch,) = recipe.loader("val")
    assert (batch["id"].tolist(), batch["image"].dtype) == (ids(recipe.dataset("val")), np.float32)
    recipe = load(text % "RandomHorizontalFlip")
    assert len(recipe.dataset("val")) == 5
    with pytest.raises(ValueError, match="add a val section"):
        recipe.loader("val")


def test_paths_globs_and_lists_start_at_the_recipe(load, folder, tmp_path, monkeypatch):
    for number in (2, 10):
        np.savez(folder / f"p{number}.npz", id=[number])
    monkeypatch.chdir(tmp_path)
    load("train: {data: p*.npz}\nval: {data: {source: [p10.npz, p2.npz], sort: true}}\ntest:", data="data: p10.npz\n")
    recipe = Recipe.load("run [1]/recipe.yaml")
    monkeypatch.chdir(folder.parent.parent)
    assert [ids(recipe.dataset(name)) for name in ("train", "val", "test")] == [[2, 10], [2, 10], [10]]


def test_words_and_numbers_stay_text_where_text_is_meant(load, folder):
    names = ["no", "on", "010", "1:30", "1e3", "null", "2024-01-01"]
    (folder / "010").mkdir()
    Image.new("RGB", (2, 2)).save(folder / "010" / "a.png")
    (folder / "tables").mkdir()
    (folder / "tables" / "t.csv").write_text("file,yes,off\na.png,on,no\na.png,1:30,no\na.png,no,010\n")
    data = (
        f"data:\n  source: tables/t.csv\n  root: 010\n  split_column: off\n  classes:\n    yes: [{', '.join(names)}]\n"
    )
    recipe = load("train: {split: no, batch_size: 2, shuffle: off, output: yes}\nval: {split: 010}", data)
    assert recipe.dataset("train").fields["yes"].classes == tuple(names)
    assert (next(iter(recipe.loader("train"))).tolist(), len(recipe.dataset("val"))) == ([1, 3], 1)


def test_overrides_replace_settings_for_one_loader(load):
    recipe = load("train: {batch_size: 8, output: id}")
    assert (len(recipe.loader("train", batch_size=2)), len(recipe.loader("train"))) == (10, 3)
    doubled = recipe.loader("train", shuffle=False, transforms={"id": T.PerBatch(lambda rows: 2 * rows)})
    assert next(iter(doubled)).tolist() == list(range(0, 16, 2))
    with pytest.raises(TypeError, match="Did you mean 'shuffle'"):
        recipe.loader("train", shufle=True)
    with pytest.raises(ValueError, match="Did you mean 'train'"):
        recipe.loader("trian")


def test_a_mapping_may_hold_python_objects_and_is_copied(folder, monkeypatch):
    monkeypatch.chdir(folder)
    steps = {("image", "mask"): [T.CenterCrop(2)], "id": [{"Cast": np.dtype("int8")}]}
    mapping = {
        "data": {"source": folder / "a.npz", "kinds": {"mask": "mask"}},
        "train": {"batch_size": np.int64(3), "transforms": steps, "sampler": bw.samplers.Weighted(np.eye(ROWS)[4])},
        "test": {"data": {"source": "a.npz"}},
    }
    recipe = Recipe.load(mapping)
    mapping["train"]["batch_size"] = 1
    monkeypatch.chdir(folder.parent)
    batch = next(iter(recipe.loader("train")))
    assert_same(batch["id"], np.full(3, 4, np.int8))
    assert (batch["mask"].shape, len(recipe.dataset("test"))) == ((3, 2, 2), ROWS)


@pytest.mark.parametrize(
    ("text", "line", "problem"),
    [
        ("train:\n  batch_size: 1\n  transforms:\n    imgae: ToFloat", 5, "Did you mean 'image'"),
        ("train:\n  batch_size: 1\n  output: [image, lable]", 4, "Did you mean 'label'"),
        ("train:\n  batch_size: 1\n  sampler: {Balanced: lable}", 2, "Did you mean 'label'"),
        ("train: {batch_size: 1, split: trian}", 2, "trian"),
        ("train: {}", 2, "needs a batch_size"),
        ("train: {batch_size: 1, data: absent.h5}", 2, r"absent\.h5: no"),
        ("train: {batch_size: 1, data: 'nowhere://bucket/a.h5'}", 2, "nowhere://bucket"),
        ("train: {batch_size: 1}\nfolds: part\nfold: 4", 3, "the folds are 0 to 3"),
        ("train: {batch_size: 1}\nholdout: {fraction: 0.5, group: prat}", 3, "Did you mean 'part'"),
    ],
)
def test_what_only_the_data_can_show_is_refused_with_its_place(load, text, line, problem):
    if "://" in text:
        pytest.importorskip("fsspec")
    recipe = load(text)
    with pytest.raises(bw.DataError, match=rf"recipe\.yaml, line {line}: .*{problem}"):
        recipe.loader("train")


def test_transforms_within_transforms_and_fill_by_field(load, folder):
    recipe = load(
        "data: {source: a.npz, kinds: {mask: mask}}\n"
        "train:\n"
        "  batch_size: 5\n"
        "  transforms:\n"
        "    - [image, mask]:\n"
        "        - Pad: {padding: 1, fill: {image: [1, 2, 3], mask: 255}}\n"
        "        - RandomChoice: \n"
        "            transforms:\n"
        "              [RandomRotate90, [RandomVerticalFlip, {RandomRotation: {degrees: 30, fill: {mask: 9}}}]]\n"
        "            p: [1, 2]\n",
        data="",
    )
    choice = T.RandomChoice(
        [T.RandomRotate90(), [T.RandomVerticalFlip(), T.RandomRotation(30, fill={"mask": 9})]], [1, 2]
    )
    stage = {("image", "mask"): [T.Pad(1, {"image": (1, 2, 3), "mask": 255}), choice]}
    expected = bw.Loader(bw.open(folder / "a.npz", kinds={"mask": "mask"}), 5, transforms=stage, seed=0)
    assert_same(list(recipe.loader("train", shuffle=False, seed=0)), list(expected))


def test_views_and_mixing(load, folder):
    recipe = load(
        "train:\n"
        "  batch_size: 5\n"
        "  transforms:\n"
        "    - Views:\n"
        "        field: image\n"
        "        views: {a: [ToFloat], b: [{RandomCrop: 4}, {RandomApply: {transforms: [{GaussianBlur: 3}]}}]}\n"
        "        repeat: {b: 2}\n"
        "    - [a, label]: [{MixUp: {alpha: 0.4, num_classes: 2}}]\n"
        "  output: [a, b, label]\n"
    )
    stages = [
        T.Views("image", {"a": [T.ToFloat()], "b": [T.RandomCrop(4), T.RandomApply([T.GaussianBlur(3)])]}, {"b": 2}),
        {("a", "label"): [T.MixUp(0.4, 2)]},
    ]
    expected = bw.Loader(bw.open(folder / "a.npz"), 5, transforms=stages, output=("a", "b", "label"), seed=0)
    assert_same(list(recipe.loader("train", shuffle=False, seed=0)), list(expected))
