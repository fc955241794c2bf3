import functools
import json
import pickle
import socket
import threading

import numpy as np
import pytest

import batchwell as bw
from batchwell import Recipe
from tests.support import run_python

pl = pytest.importorskip("lightning.pytorch")
torch = pytest.importorskip("torch")

from batchwell.lightning import DataModule  # noqa: E402

# Lightning gives advice on hardware and settings as warnings.
pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*"),
]

ROWS, STEPS, EPOCHS = 11, 3, 3
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def settings(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (ROWS, 6, 6, 3), np.uint8)
    np.savez(tmp_path / "rows.npz", id=np.arange(ROWS), image=images)
    augment = {"image": [{"RandomCrop": {"size": 6, "padding": 2}}]}
    return {
        "data": {"source": str(tmp_path / "rows.npz")},
        "train": {"batch_size": 4, "shuffle": True, "seed": 5, "transforms": augment},
        "val": {"split": "all[:7]", "batch_size": 4},
        "test": {"split": "all[7:]", "batch_size": 3},
        "predict": {"batch_size": 5},
    }


def digest(batch):
    return batch["id"].tolist(), int(batch["image"].sum())


def stream(settings, epochs=EPOCHS):
    with Recipe.load(settings).loader("train") as loader:
        return [digest(batch) for _ in range(epochs) for batch in loader]


class Trains(pl.LightningModule):
    def __init__(self, estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.estimates, self.trained, self.evaluated = estimates, [], []

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        if not self.estimates:
            return optimizer
        assert self.trainer.estimated_stepping_batches == STEPS * EPOCHS
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def training_step(self, batch, index):
        assert isinstance(batch["image"], torch.Tensor)
        self.trained.append(digest(batch))
        return self.weight * batch["image"].float().mean()


class Evaluates(Trains):
    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            self.evaluated += batch["id"].tolist()

    test_step = validation_step

    def predict_step(self, batch, index):
        return batch["id"]


class Saves(pl.Callback):
    """Saves at each call of one hook, and notes how many batches had been trained on."""

    def __init__(self, folder, hook):
        self.saved = []
        setattr(self, hook, functools.partial(self.save, folder))

    def save(self, folder, trainer, module, *arguments):
        if not trainer.sanity_checking:
            path = folder / f"{len(self.saved)}.ckpt"
            trainer.save_checkpoint(path)
            self.saved.append((path, len(module.trained)))


def fit(settings, module, *, bare=False, resume=None, callbacks=(), **options):
    options = options if "max_steps" in options else {"max_epochs": EPOCHS, **options}
    trainer = pl.Trainer(**QUIET, enable_checkpointing=False, callbacks=list(callbacks), **options)
    validates = isinstance(module, Evaluates)
    settings = {name: value for name, value in settings.items() if validates or name != "val"}
    if bare:
        loaders = [Recipe.load(settings).loader(name, to="torch") for name in ("train", "val") if name in settings]
        trainer.fit(module, *loaders, ckpt_path=resume)
    else:
        trainer.fit(module, datamodule=DataModule(settings), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("bare", [False, True])
def test_fit_gives_the_loaders_stream_and_validates_every_epoch(settings, bare):
    module = Evaluates()
    fit(settings, module, bare=bare)
    assert module.trained == stream(settings)
    assert module.evaluated == list(range(7)) * EPOCHS


def test_validate_test_and_predict_use_their_sections(settings):
    module, data = Evaluates(), DataModule(Recipe.load(settings))
    trainer = pl.Trainer(**QUIET, enable_checkpointing=False)
    trainer.validate(module, data, verbose=False)
    trainer.test(module, data, verbose=False)
    assert module.evaluated == list(range(ROWS))
    assert torch.cat(trainer.predict(module, data)).tolist() == list(range(ROWS))


@pytest.mark.parametrize("kind", [Trains, Evaluates])
def test_a_recipe_without_val_fits(settings, kind):
    del settings["val"]
    module = kind()
    fit(settings, module)
    assert (module.trained, module.evaluated) == (stream(settings), [])
    with pytest.raises(ValueError, match="Unknown section 'val'"):
        pl.Trainer(**QUIET).validate(Evaluates(), DataModule(settings))


HOOKS = [
    (Trains, "on_train_batch_end"),
    (Trains, "on_train_epoch_end"),
    (Evaluates, "on_train_batch_end"),
    (Evaluates, "on_train_epoch_end"),
    (Evaluates, "on_validation_end"),
]
WAYS = {
    "bare": {"bare": True},
    "bare and estimates": {"bare": True, "estimates": True},
    "bare and max_steps": {"bare": True, "max_steps": STEPS * EPOCHS},
    "estimates": {"estimates": True},
    "max_steps": {"max_steps": STEPS * EPOCHS},
    "max_steps and estimates": {"max_steps": STEPS * EPOCHS, "estimates": True},
    "reloading": {"reload_dataloaders_every_n_epochs": 1, "estimates": True},
    "validating in mid-epoch": {"val_check_interval": 2},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("kind", "hook"), HOOKS)
def test_resuming_from_any_checkpoint_continues_the_stream(settings, tmp_path, kind, hook, way):
    options, expected = dict(WAYS[way]), stream(settings)
    estimates, saves = options.pop("estimates", False), Saves(tmp_path, hook)
    fit(settings, kind(estimates), callbacks=[saves], **options)
    assert len(saves.saved) >= EPOCHS
    for path, done in saves.saved[: STEPS + 1]:
        module = kind(estimates)
        fit(settings, module, resume=path, **options)
        assert module.trained == expected[done:], f"after {done} batches"


@pytest.mark.parametrize("options", [{"bare": True}, {}, {"bare": True, "max_steps": STEPS * EPOCHS}], ids=str)
def test_resuming_many_times_in_a_row(settings, tmp_path, options):
    trained, resume = [], None
    for number in range(7):
        (folder := tmp_path / str(number)).mkdir()
        module, saves = Evaluates(estimates=True), Saves(folder, "on_train_batch_end")
        fit(settings, module, resume=resume, callbacks=[saves], **options)
        assert trained + module.trained == stream(settings)
        trained, resume = trained + module.trained[:1], saves.saved[0][0]


@pytest.mark.parametrize("kind", [Trains, Evaluates])
@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_run_that_max_steps_ended_can_be_extended(settings, tmp_path, kind, stop):
    fit(settings, kind(), max_steps=stop).save_checkpoint(tmp_path / "last.ckpt")
    module = kind()
    fit(settings, module, resume=tmp_path / "last.ckpt", max_steps=STEPS * EPOCHS)
    assert module.trained == stream(settings)[stop:]


def test_epochs_cut_short_resume_too(settings, tmp_path):
    expected, saves = (
        [b for n, b in enumerate(stream(settings)) if n % STEPS < 2],
        Saves(tmp_path, "on_train_batch_end"),
    )
    fit(settings, Trains(), callbacks=[saves], limit_train_batches=2)
    for path, done in saves.saved[:3]:
        module = Trains()
        fit(settings, module, resume=path, limit_train_batches=2)
        assert module.trained == expected[done:]


def test_a_checkpoint_from_another_order_is_refused(settings, tmp_path):
    saves = Saves(tmp_path, "on_train_batch_end")
    fit(settings, Trains(), callbacks=[saves])
    settings["train"]["seed"] = 6
    with pytest.raises(ValueError, match="seed=5"):
        fit(settings, Trains(estimates=True), resume=saves.saved[0][0])


def test_a_look_at_another_loader_leaves_the_run_alone(settings, tmp_path):
    class Peeks(Evaluates):
        def on_train_batch_start(self, batch, index):
            next(iter(self.trainer.datamodule.train_dataloader()))

    saves, first, second = Saves(tmp_path, "on_train_batch_end"), Peeks(), Peeks()
    fit(settings, first, callbacks=[saves])
    fit(settings, second, resume=saves.saved[3][0])
    assert (first.trained, second.trained) == (stream(settings), stream(settings)[4:])


def test_one_data_module_serves_a_second_run_from_the_start(settings, tmp_path):
    data, saves = DataModule(settings), Saves(tmp_path, "on_train_batch_end")
    for callbacks in ([saves], []):
        module, trainer = (
            Evaluates(),
            pl.Trainer(**QUIET, max_epochs=1, enable_checkpointing=False, callbacks=callbacks),
        )
        trainer.fit(module, data)
        assert module.trained == stream(settings, 1)
        trainer.test(module, data, ckpt_path=saves.saved[0][0], verbose=False)


def test_without_a_trainer_it_pickles_and_loads(settings):
    data = pickle.loads(pickle.dumps(DataModule(settings)))
    loader = data.train_dataloader()
    assert isinstance(loader, bw.Loader)
    assert list(map(digest, loader)) == stream(settings, 1)


@pytest.mark.parametrize("fails", [False, True])
def test_no_worker_outlives_the_run(settings, fails):
    class Stops(Evaluates):
        def on_train_batch_end(self, *arguments):
            self.workers = set(threading.enumerate()) - before
            if fails:
                raise ArithmeticError

    settings["train"] |= {"batch_size": 1, "num_workers": 2, "prefetch": 2}
    before, module = set(threading.enumerate()), Stops()
    with pytest.raises(ArithmeticError) if fails else torch.enable_grad():
        fit(settings, module, max_steps=1)
    assert module.workers
    assert not any(thread.is_alive() for thread in module.workers)


TWO_RANKS = """
    import json, sys
    from pathlib import Path
    from tests.frameworks.test_lightning import QUIET, DataModule, Evaluates, Saves, pl, stream

    class Reports(Evaluates):
        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.log("mean", batch["id"].float().mean(), sync_dist=True)

        def on_train_end(self):
            report = [self.trained, self.evaluated, float(self.trainer.callback_metrics["mean"])]
            (folder / f"{self.name}{self.global_rank}.json").write_text(json.dumps(report))

    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    # Loads the optimiser's modules and the kernels once, and not in each rank.
    Reports().configure_optimizers(), stream(settings)
    for name, resume in (("whole", None), ("resumed", folder / "0.ckpt")):
        module = Reports()
        module.name = name
        callbacks = [] if resume else [Saves(folder, "on_train_batch_end")]
        options = {"max_epochs": 1, "devices": 2, "strategy": "ddp_fork", "enable_checkpointing": False}
        pl.Trainer(**QUIET, **options, callbacks=callbacks).fit(module, DataModule(settings), ckpt_path=resume)
"""


def test_two_ranks_train_on_and_validate_each_row_once(settings, tmp_path):
    settings["train"]["batch_size"] = settings["val"]["batch_size"] = 2
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback}
    run_python(TWO_RANKS, tmp_path, json.dumps(settings), env=env)
    whole, resumed = (
        [json.loads((tmp_path / f"{name}{rank}.json").read_text()) for rank in (0, 1)] for name in ("whole", "resumed")
    )
    assert sorted(row for trained, *_ in whole for rows, _ in trained for row in rows) == list(range(ROWS))
    assert sorted(whole[0][1] + whole[1][1]) == list(range(7))
    assert whole[0][2] == whole[1][2] == pytest.approx(3)
    assert [trained for trained, *_ in resumed] == [trained[1:] for trained, *_ in whole]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("reloads", [0, 1])
def test_a_run_with_no_seed_resumes_in_its_own_order(settings, tmp_path, bare, reloads):
    del settings["train"]["seed"]
    first, saves = Trains(), Saves(tmp_path, "on_train_batch_end")
    fit(settings, first, bare=bare, callbacks=[saves], reload_dataloaders_every_n_epochs=reloads)
    for path, done in saves.saved[1:4]:
        resumed = Trains()
        fit(settings, resumed, bare=bare, resume=path, reload_dataloaders_every_n_epochs=reloads)
        assert resumed.trained == first.trained[done:]


def test_a_lightning_without_its_counters_is_refused(settings):
    class Forgets(Trains):
        def on_train_epoch_start(self):
            del self.trainer.fit_loop._combined_loader_states_to_load  # noqa: SLF001

    with pytest.raises(RuntimeError, match="has no _combined_loader_states_to_load"):
        fit(settings, Forgets())
