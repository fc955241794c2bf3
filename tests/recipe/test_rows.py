"""Which rows a recipe's sections get, and in what order."""

import numpy as np
import pytest

import batchwell as bw
from tests.support import write_hdf5


@pytest.fixture
def source(tmp_path):
    return str(write_hdf5(tmp_path / "a.h5", {"x": np.arange(40)}))


@pytest.mark.parametrize(
    "sections",
    [
        {"train": {}, "val": {}},
        {"train": {"split": "all[:80%]"}, "test": {"data": {"axes": {}}}},
        {"train": {}, "holdout": 0.2, "test": {}},
        {"train": {"mix": {"sources": {"a": {}, "b": {}}}}, "val": {}},
    ],
)
def test_a_recipe_evaluates_on_training_rows_only_where_it_names_them(source, sections):
    name = list(sections)[-1]
    with pytest.raises(bw.DataError, match=r"names no rows.*split: all"):
        bw.Recipe.load({"data": source, **sections}).dataset(name)
    assert len(bw.Recipe.load({"data": source, **sections, name: {"split": "all"}}).dataset(name)) == 40


def test_a_recipe_may_inherit_rows_that_train_lacks(source):
    recipe = {"data": {"source": source, "split": "all[30:]"}, "train": {"split": "all[:30]"}, "val": {}}
    assert len(bw.Recipe.load(recipe).dataset("val")) == 10


def test_a_recipe_shuffles_train_unless_it_is_given_an_order(source):
    recipe = bw.Recipe.load({"data": source, "train": {"batch_size": 40}, "predict": {"batch_size": 40}})

    def is_in_order(section, **overrides):
        return next(iter(recipe.loader(section, **overrides)))["x"].tolist() == list(range(40))

    assert not is_in_order("train")
    assert is_in_order("predict")
    assert is_in_order("train", shuffle=False)
    assert is_in_order("train", sampler=range(40))


def test_a_recipe_counts_the_rows_after_the_last_flag(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": np.arange(10), "done": np.arange(10) % 4 == 3})
    recipe = bw.Recipe.load({"data": str(path), "episodes": {"ends": "done"}, "train": {}})
    with pytest.warns(bw.LayoutWarning, match="the last 2 rows"):
        assert recipe.dataset("train")[:]["x"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
