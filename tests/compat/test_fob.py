import os
import pickle
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA, assert_same

pl = pytest.importorskip("lightning.pytorch")
torch = pytest.importorskip("torch")

from batchwell.compat.fob import ImagenetDataModule  # noqa: E402

PREPARED = DATA / "tfds" / "array_record"
IMAGES = PREPARED / "imagenet_resized" / "64x64"


def config(crop=True, flip=0.5, augment=True, **changes):
    train_transforms = SimpleNamespace(
        random_crop=SimpleNamespace(
            use=bool(crop), size=64 if crop is True else crop, padding=4, padding_mode="reflect"
        ),
        horizontal_flip=SimpleNamespace(use=flip is not None, p=flip),
        trivial_augment=SimpleNamespace(use=augment),
    )
    settings = {"name": PREPARED.name, "data_dir": PREPARED.parent, "batch_size": 512, "workers": 32}
    return SimpleNamespace(train_transforms=train_transforms, **settings | changes)


def ready(stage="fit", **changes):
    module = ImagenetDataModule(config(**changes))
    module.setup(stage)
    return module


def pixels(batch):
    """The stored images again, sorted by the id in their first value."""
    values = batch["image"].numpy().transpose(0, 2, 3, 1) * [0.229, 0.224, 0.225] + [0.485, 0.456, 0.406]
    return sorted(np.rint(values * 255).astype(np.uint8), key=lambda image: image.tobytes())


@pytest.mark.parametrize(("stage", "part"), [("fit", "val"), ("validate", "val"), ("test", "test"), (None, "predict")])
def test_the_recorded_validation_batch(stage, part):
    (batch,) = getattr(ready(stage), f"{part}_dataloader")()
    assert list(batch) == ["image", "label"]
    assert (batch["image"].dtype, batch["image"].shape) == (torch.float32, (25, 3, 64, 64))
    with np.load(DATA / "fob" / "val_batch.expected.npz") as expected:
        assert_same(batch["label"], expected["label"])
        np.testing.assert_allclose(batch["image"][:1].numpy(), expected["image_first1"], atol=1e-6)
        np.testing.assert_allclose(batch["image"].mean((2, 3)).numpy(), expected["channel_mean"], atol=1e-5)


def test_attributes_that_the_engine_reads():
    module = pickle.loads(pickle.dumps(ready(batch_size=50)))
    assert (module.workers, module.batch_size, module.data_dir, module.collate_fn) == (16, 50, PREPARED, None)
    assert (len(module.data_train), len(module.data_val)) == (125, 25)
    assert [len(batch["label"]) for batch in module.train_dataloader()] == [50, 50, 25]


@pytest.mark.parametrize("flip", [None, 1.0])
def test_augmentations_can_be_switched_off(flip):
    (batch,) = ready(crop=False, flip=flip, augment=False).train_dataloader()
    stored = bw.open(IMAGES, split="train")[:]
    assert batch["label"].tolist() != stored["label"].tolist()
    assert_same(pixels(batch), sorted(stored["image"][:, :, :: -1 if flip else 1], key=lambda image: image.tobytes()))


def test_each_augmentation_can_be_switched_on():
    def batch(**on):
        return next(iter(ready(**{"crop": False, "flip": None, "augment": False} | on).train_dataloader()))["image"]

    assert batch(crop=56).shape == (125, 3, 56, 56)
    for on in ({"crop": True}, {"flip": 0.5}, {"augment": True}):
        assert (batch(**on) != batch()).flatten(1).any(1).sum() > 40


def test_the_order_follows_the_engines_seed(monkeypatch):
    def labels(seed):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(seed))
        return next(iter(ready(augment=False).train_dataloader()))["label"].tolist()

    assert labels(42) == labels(42) != labels(43)


def test_items_match_the_batches_and_iteration_ends():
    module = ready()
    (batch,), items = module.val_dataloader(), list(module.data_val)
    assert_same(torch.stack([item["image"] for item in items]), batch["image"])
    assert [item["label"] for item in items] == batch["label"].tolist()
    assert_same(module.data_val[-1], items[24])
    assert len({module.data_train[0]["image"].sum().item() for _ in range(8)}) > 1


def test_set_transform_takes_a_function_of_an_array():
    module = ready()
    module.data_val.set_transform(lambda image: torch.from_numpy(image[:2, :3].copy()))
    expected = bw.open(IMAGES, split="validation")[:]["image"][:, :2, :3]
    assert_same(next(iter(module.val_dataloader()))["image"], expected)
    assert_same(module.data_val[3]["image"], expected[3])


def test_a_dataset_put_in_its_place_is_used():
    module = ready()
    module.data_val = torch.utils.data.Subset(module.data_val, [4, 2])
    (batch,) = module.val_dataloader()
    assert_same(batch["image"][1], module.data_val.dataset[2]["image"])


def test_misuse_is_named():
    with pytest.raises(NotImplementedError, match="setup"):
        ready("test").train_dataloader()
    with pytest.raises(NotImplementedError, match="batch_size"):
        ready(batch_size=0).train_dataloader()
    with pytest.raises(ValueError, match="Did you mean 'validate'"):
        ready("validation")
    module = ready()
    module.collate_fn = list
    with pytest.raises(ValueError, match="collate_fn"):
        module.train_dataloader()


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning", "ignore:.*LeafSpec.*")
def test_under_a_trainer():
    class Counts(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.sizes = torch.nn.Linear(3, 1), []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def training_step(self, batch, index):
            self.sizes.append(len(batch["label"]))
            return self.layer(batch["image"].mean((2, 3))).sum()

        validation_step = training_step

    model, quiet = Counts(), {"barebones": True, "accelerator": "cpu"}
    pl.Trainer(max_epochs=2, **quiet).fit(model, ImagenetDataModule(config(batch_size=100)))
    assert model.sizes == [100, 25, 25] * 2


def test_prepare_data_needs_tfds_only_for_missing_data(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "")
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    ImagenetDataModule(config()).prepare_data()
    for step in (ImagenetDataModule.prepare_data, ImagenetDataModule.setup):
        with pytest.raises(bw.DataError, match="pip install tensorflow-datasets"):
            step(ImagenetDataModule(config(data_dir=str(tmp_path))))


def test_prepare_data_switches_cloud_access_off_before_it_calls_tfds(tmp_path, monkeypatch):
    # A stand-in, since the real package would download ImageNet.
    cloud, calls = SimpleNamespace(_is_gcs_disabled=False), []

    def data_source(name, *, data_dir, download, try_gcs, builder_kwargs):
        calls.append((cloud._is_gcs_disabled, os.environ["NO_GCE_CHECK"], try_gcs, download, builder_kwargs))  # noqa: SLF001
        shutil.copytree(PREPARED / name, data_dir / name)

    tfds = SimpleNamespace(data_source=data_source, core=SimpleNamespace(utils=SimpleNamespace(gcs_utils=cloud)))
    monkeypatch.setenv("NO_GCE_CHECK", "")
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", tfds)
    module = ImagenetDataModule(config(data_dir=tmp_path))
    module.prepare_data()
    module.prepare_data()
    module.setup("fit")
    assert calls == [(True, "true", False, True, {"file_format": "array_record"})]
    assert len(module.data_train) == 125
