"""What `Recipe.load` accepts and refuses, before any data is opened."""

import sys

import pytest

from batchwell import DataError, Recipe
from batchwell import transforms as T
from tests.support import DATA, run_python

SAMPLE = DATA / "recipes" / "imagenet64.yaml"


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Recipe.load(tmp_path / "r.yaml")

    return load


def arguments_of(recipe, section):
    return recipe.section_settings[section].arguments


def in_train(text):
    """`text` lands on line 3."""
    return f"data: {{source: a.h5}}\ntrain:\n  {text}\n"


def transform(text):
    return in_train(f"transforms: {{x: [{text}]}}")


def on_top(text):
    return f"data: {{source: a.h5}}\ntrain: {{}}\n{text}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("batch_size: 010", 10),
        ("batch_size: 1e3", 1000),
        ("batch_size: 1_024", 1024),
        ("batch_size: '64'", 64),
        ("seed: 0x10", 16),
        ("seed: 18446744073709551615", 2**64 - 1),
        ("shuffle: no", False),
        ("shuffle: 'false'", False),
        ("shuffle: On", True),
        ("shuffle: blocks", "blocks"),
        ("shard: [1, 4]", (1, 4)),
        ("memory: 1e9", 10**9),
        ("memory: 2 GiB", 2**31),
        ("device: cuda:0", "cuda:0"),
        ("device: 0", 0),
        ("output: 1.10", "1.10"),
        ("output: [y, [n, true]]", ("y", ("n", "true"))),
        ("output: !!str null", "null"),
    ],
)
def test_a_setting_gives_its_value_a_type(load, text, expected):
    (value,) = arguments_of(load(in_train(text)), "train").values()
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{RandomHorizontalFlip: 1e-3}", T.RandomHorizontalFlip(0.001)),
        ("{Normalize: {mean: [5e-1, .5, -1], std: 1E2}}", T.Normalize([0.5, 0.5, -1], 100)),
        ("{RandomCrop: {size: [010, 8], pad_if_needed: no}}", T.RandomCrop((10, 8))),
        ("{Resize: {size: 8, antialias: 'off'}}", T.Resize(8, antialias=False)),
        ("{RandomErasing: {value: random}}", T.RandomErasing(value="random")),
        ("{RandomErasing: {value: 1e-1}}", T.RandomErasing(value=0.1)),
        ("{Reshape: []}", T.Reshape(())),
        ("{ToFloat: }", T.ToFloat()),
    ],
)
def test_arguments_of_transforms(load, text, expected):
    assert repr(arguments_of(load(transform(text)), "train")["transforms"]) == repr([{"x": [expected]}])


def test_own_keys_win_over_merged_ones_wherever_they_stand(load):
    recipe = load("data: a.h5\ntrain: &t {batch_size: 4, shuffle: true, seed: 1}\nval: {shuffle: no, <<: *t, seed: ~}")
    assert arguments_of(recipe, "val") == {"batch_size": 4, "shuffle": False}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (on_top("vall: {}"), "Did you mean 'val'"),
        (on_top("holdout: {fraction: 0.1, stratfy: y}"), "Did you mean 'stratify'"),
        ("train: {}\ndata:\n  sorce: a.h5", "Did you mean 'source'"),
        ("train: {}\ndata:\n  path_colum: a", "Did you mean 'path_column'"),
        ("train: {}\ndata:\n  format: hdf", "Did you mean 'hdf5'"),
        ("train: {}\ndata:\n  jpeg: fats", "Did you mean 'fast'"),
        ("train: {}\n\ndata: {mode: L}", "needs a source"),
        (in_train("batchsize: 4"), "Did you mean 'batch_size'"),
        (in_train("shuffle: ture"), "Did you mean 'true'"),
        (in_train("to: troch"), "Did you mean 'torch'"),
        (in_train("sampler: {Balance: y}"), "Did you mean 'Balanced'"),
        (transform("RandomCorp"), "Did you mean 'RandomCrop'"),
        (transform("{RandomCrop: {size: 4, pading: 1}}"), "Did you mean 'padding'"),
        (transform("{RandomCrop: {size: 4, padding_mode: reflct}}"), "Did you mean 'reflect'"),
        (transform("RandomCrop"), "needs size"),
        (transform("{ChannelsFirst: true}"), "takes no arguments"),
        (transform("{RandomCrop: null, size: 4}"), "Indent arguments"),
        (transform("{RandomHorizontalFlip: yes}"), "must be a number"),
        (transform("{RandomHorizontalFlip: 2}"), "from 0 to 1"),
        (transform("{RandomAffine: 1:30}"), "must be a number"),
        (transform("{CenterCrop: '(4, 4)'}"), "square brackets"),
        (in_train("transforms: [ToFloat]"), "mapping of field to transforms"),
        (in_train("transforms: {ToFloat: {}}"), "say which field"),
        (in_train("transforms: {'a, b': ToFloat, [a, b]: ToFloat}"), "duplicate key"),
        (in_train("batch_size: 1:30"), "must be a number"),
        (in_train("batch_size: yes"), "must be a number"),
        (in_train("batch_size: 1,024"), "must be a number"),
        (in_train("batch_size: 2.5"), "whole number"),
        (in_train("batch_size: 0"), "at least 1"),
        (in_train("seed: .nan"), "whole number"),
        (in_train("seed: 1e23"), "whole number"),
        (in_train("drop_last: maybe"), "Unknown value for drop_last"),
        (in_train("split:"), "split has no value"),
        ("train: {}\ndata:\N{NO-BREAK SPACE}a.h5\nval: {}", "Line 2 has a non-breaking space"),
        ("\n\n```yaml\ndata: a.h5\n```", "Remove the ``` lines"),
        (in_train("memory: lots"), "512MiB"),
        (in_train("shard: [2, 2]"), "out of range"),
        (in_train("{shuffle: true, sampler: {Balanced: y}}"), "both shuffle and sampler"),
        (in_train("{drop_last: true, pad_last: true}"), "both drop_last and pad_last"),
        (in_train("{seed: 1, 'seed': 1}"), "duplicate key 'seed'"),
        (on_top("train: {}"), "duplicate key 'train', first given at .*line 2"),
        (in_train("<<: [{seed: 1}, {seed: 2}]"), "two of the merged mappings"),
        (in_train("<<: 3"), "takes a mapping"),
        (in_train("output: &a [*a]"), "alias"),
        (in_train("data: *.h5"), "quote text"),
        (in_train("{split: train[:10%]}"), "quote text"),
        ("data: a.h5\ntrain:\n\tseed: 1", "Indent with spaces"),
        ("data: a.h5\n---\ntrain: {}", "second YAML document"),
        (in_train("seed: !!python/object/apply:os.getpid []"), "never code"),
        (in_train("data: !include other.yaml"), "never code"),
        (transform("{PerSample: os.getpid}"), "cannot name code"),
        (transform("os.getpid"), "Unknown transform"),
        (transform("__class__"), "Unknown transform"),
        (on_top("version: 2\nnovelty: 1"), "version 2.*Upgrade"),
        (on_top("holdout: 20"), "below 1"),
        (on_top("holdout: {seed: 1}"), "needs fraction"),
        (on_top("kfold: 5"), "needs a fold"),
        (on_top("fold: 5\nkfold: 5"), "the folds are 0 to 4"),
        (on_top("fold: -1\nkfold: 5"), "at least 0"),
        (on_top("fold: 1\nkfold: {k: 5, fold: 2}"), "duplicate key 'fold'"),
        (on_top("fold: 1"), "has neither"),
        (on_top("kfold: 5\nholdout: 0.1"), "both holdout and kfold"),
        (on_top("val: {split: test}\nholdout: 0.1"), "takes its rows from holdout"),
        ("data: a.h5\nval: {}\nholdout: 0.1", "has none"),
        (b"data: a.h5\ntrain:\n  split: entra\xeenement", "UTF-8"),
    ],
)
def test_faults_are_refused_with_file_and_line(load, text, problem):
    with pytest.raises(DataError, match=rf"r\.yaml, line 3: .*{problem}"):
        load(text)


@pytest.mark.parametrize("text", ["", "# nothing\n", "- a", "data: a.h5", "words", b"\x89HDF\r\n\x1a\n\0"])
def test_other_files_are_not_recipes(load, text):
    with pytest.raises(DataError, match=r"r\.yaml"):
        load(text)


def test_other_sources_are_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent.yaml"):
        with pytest.raises(DataError, match="cannot read the recipe"):
            Recipe.load(path)
    with pytest.raises(TypeError, match="or a mapping"):
        Recipe.load(None)


def test_a_mapping_gives_its_keys_as_the_place():
    with pytest.raises(DataError, match=r"recipe\['train'\]\['transforms'\]\['x'\]\[1\]: .*Did you mean 'Cast'"):
        Recipe.load({"data": "a.h5", "train": {"transforms": {"x": ["ToFloat", "Cats"]}}})
    with pytest.raises(DataError, match=r"\['split'\]: split must be text, not False"):
        Recipe.load({"data": "a.h5", "train": {"split": False}})


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \t\n"),
        lambda text: f"%YAML 1.2\n---\n{text}...\n",
        lambda text: f"---\n{text}---\n",
    ],
)
def test_ways_of_saving_change_nothing(load, save):
    assert repr(arguments_of(load(save(SAMPLE.read_text())), "train")) == repr(
        arguments_of(Recipe.load(SAMPLE), "train")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_limits_refuse_within_little_memory_and_time(tmp_path):
    code = r"""
        import resource, sys
        from pathlib import Path
        from batchwell import DataError
        from batchwell import Recipe

        def doubling(first, count, twice="[*a{0}, *a{0}]"):
            return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {twice.format(n)}\n" for n in range(count))

        cycle, shared = {}, ["x"]
        cycle["data"] = cycle
        for _ in range(29):
            shared = [shared, shared]
        texts = [
            "#" * 2_000_000,
            "[\n" * 400_000,
            "- " * 200_000,
            "[" + "0," * 400_000 + "]",
            doubling("x", 29),
            doubling("x" * 500_000, 12),
            doubling("x", 100, "[*a{0}]"),
            doubling("{k: v}", 29, "{{<<: *a{0}, k: *a{0}}}"),
        ]
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for source in [*texts, cycle, {"data": shared}]:
            if isinstance(source, str):
                Path(sys.argv[1]).write_text(source)
            try:
                Recipe.load(sys.argv[1] if isinstance(source, str) else source)
            except DataError as error:
                print("the limit is" in str(error))
    """
    assert run_python(code, tmp_path / "r.yaml").split() == ["True"] * 10


def test_the_class_list_of_a_large_dataset_is_within_the_limits(load):
    classes = ", ".join(f"n{number:08}" for number in range(22_000))
    assert arguments_of(load(f"data: {{source: a, classes: [{classes}]}}\ntrain: {{seed: 1}}"), "train") == {"seed": 1}
