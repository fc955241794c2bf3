"""Keras fits and evaluates on a loader's epochs."""

import importlib
import sys

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keras_fits_on_whole_epochs_in_the_loaders_order(digits):
    keras = pytest.importorskip("keras")
    from batchwell.keras import Dataset

    class Recording(Dataset):
        def __getitem__(self, index):
            batch = super().__getitem__(index)
            seen.append(batch[1])
            return batch

    def loader(**options):
        return bw.Loader(digits, 64, output=("x", "y"), transforms={"y": [T.Cast("int32")]}, seed=0, **options)

    seen = []
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(10, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(Recording(loader(shuffle=True)), epochs=2, validation_data=Dataset(loader()), verbose=0)
    reference = loader(shuffle=True)
    expected = [y for _ in range(2) for _, y in reference]
    assert_same(seen[-len(expected) :], expected)
    predicted = model.predict(Dataset(loader()), verbose=0).argmax(1)
    assert (predicted == digits[:]["y"]).mean() == pytest.approx(history.history["val_accuracy"][-1])
    assert history.history["val_accuracy"][-1] > 0.88


def test_a_keras_that_would_not_start_epochs_is_refused(monkeypatch):
    monkeypatch.delattr(pytest.importorskip("keras").utils.PyDataset, "num_batches")
    monkeypatch.delitem(sys.modules, "batchwell.keras", raising=False)
    with pytest.raises(ImportError, match=r"no PyDataset\.num_batches"):
        importlib.import_module("batchwell.keras")


@pytest.mark.parametrize("options", [{"output": ("x", "y")}, {"output": ("x", "y", "valid"), "pad_last": True}])
def test_keras_evaluates_each_row_once(options):
    keras = pytest.importorskip("keras")
    from batchwell.keras import Dataset

    x = np.arange(10, dtype=np.float32)[:, None]
    model = keras.Sequential([keras.layers.Identity()])
    model.compile(loss="mae", metrics=["mse"])
    batches = Dataset(bw.Loader(bw.from_arrays({"x": x, "y": 0 * x}), 4, **options))
    assert model.evaluate(batches, verbose=0) == pytest.approx([4.5, 28.5])
    assert_same(model.predict(batches, verbose=0), x)
