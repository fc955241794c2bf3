"""Another package adds a format and a transform, which `open`, recipes and the command line then know."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import batchwell as bw
from batchwell import ext
from batchwell import transforms as T
from tests.plugin.tiny_plugin import RandomSwap
from tests.support import COMMAND, ROOT, assert_same, run_python

RECIPE = """
data: {source: pairs.rows, row_width: 4}
train:
  batch_size: 25
  shuffle: false
  transforms:
    left, right: [{RandomSwap: {p: 1}}]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the plug-in."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "tests" / "plugin", folder / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


@pytest.fixture
def python(site, tmp_path):
    (tmp_path / "pairs.rows").write_bytes(b"ROWS" + bytes(range(200)))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return lambda code, *arguments, site=site: run_python(code, *arguments, cwd=tmp_path, env={"PYTHONPATH": str(site)})


def test_a_recipe_uses_both(python):
    code = """
        import batchwell as bw
        for processes in (False, True):
            (batch,) = bw.Recipe.load("recipe.yaml").loader("train", processes=processes)
            print(batch["left"][1].tolist(), batch["right"][1].tolist())
    """
    assert python(code) == "[104, 105, 106, 107] [4, 5, 6, 7]\n" * 2


@pytest.mark.parametrize("arguments", [["pairs.rows", "--row-width", "4"], ["recipe.yaml"]])
def test_info_knows_the_format_and_its_option(python, arguments):
    report = json.loads(python(COMMAND, "info", *arguments, "--json"))
    assert report["format"] == "rows"
    assert {name: field["shape"] for name, field in report["fields"].items()} == {"left": [4], "right": [4]}


def test_the_other_commands_need_nothing_more(python, tmp_path):
    assert "the bytes in a row" in " ".join(python(COMMAND, "info", "--help").replace("│", "").split())
    python(COMMAND, "check", "pairs.rows")
    python(COMMAND, "pack", "pairs.rows", "packed.h5")
    assert_same(bw.open(tmp_path / "packed.h5")[:]["right"], np.arange(100, 200, dtype=np.uint8).reshape(50, 2))


def test_a_plug_in_that_does_not_load_is_named_and_keeps_nothing_else_from_opening(python, site, tmp_path):
    broken = shutil.copytree(site, tmp_path / "broken", ignore=shutil.ignore_patterns("__pycache__"))
    (broken / "tiny_plugin" / "__init__.py").write_text("import a_missing_module")
    np.save(tmp_path / "x.npy", np.arange(3))
    code = """
        import pytest, batchwell as bw
        with pytest.warns(UserWarning, match="a_missing_module.*uninstall the package tiny-plugin"):
            print(len(bw.open("x.npy")))
        with pytest.raises(ImportError, match="tiny-plugin"):
            bw.open("pairs.rows", format="rows")
    """
    assert python(code, site=broken) == "3\n"


PAIRS = bw.from_arrays({"a": np.zeros((200, 2), np.uint8), "b": np.ones((200, 2), np.uint8), "c": np.arange(200)})


def test_a_transform_of_several_fields_gets_them_all_even_if_one_is_wanted():
    transforms = {("a", "b"): [RandomSwap()], "a": [T.Cast("int32")]}
    (both,) = bw.Loader(PAIRS, 200, transforms=transforms, seed=0)
    assert_same(both["a"] + both["b"], np.ones((200, 2), np.int32))
    assert 60 < both["a"][:, 0].sum() < 140
    assert_same(np.concatenate(list(bw.Loader(PAIRS, 7, transforms=transforms, output="a", seed=0))), both["a"])
    assert_same(np.concatenate(list(bw.Loader(PAIRS, 7, transforms=transforms, output="c", seed=0))), np.arange(200))


def test_a_transform_is_refused_as_the_loader_is_made_and_by_a_cache():
    with pytest.raises(ValueError, match="RandomSwap on 'a', 'c': it needs two fields"):
        bw.Loader(PAIRS, 10, transforms={("a", "c"): [RandomSwap()]})
    with pytest.raises(ValueError, match="random transforms 'RandomSwap'"):
        PAIRS.cache(transforms={("a", "b"): [RandomSwap()]})


class Sum(ext.Transform, ext.Op):
    def output_names(self, names):
        return ["sum"]

    def bind(self, fields, stream):
        return self

    def __call__(self, batch, context):
        return {"sum": sum(batch.values())}


def test_a_transform_can_replace_its_fields_with_another():
    transforms = [{("a", "b"): [Sum()]}, {"sum": [T.Cast("float32")]}]
    (batch,) = bw.Loader(PAIRS, 200, transforms=transforms)
    assert_same(batch, {"c": np.arange(200), "sum": np.ones((200, 2), np.float32)})
    assert_same(next(iter(bw.Loader(PAIRS, 200, transforms=transforms, output="sum"))), batch["sum"])
    with pytest.raises(ValueError, match="Unknown field in output: 'a'"):
        bw.Loader(PAIRS, 200, transforms=transforms, output="a")
