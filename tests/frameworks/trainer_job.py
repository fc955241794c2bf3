"""Trains, evaluates and resumes under transformers' Trainer and under accelerate, and writes what each rank saw."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from accelerate import Accelerator

import batchwell as bw
from batchwell import transforms as T
from batchwell.accelerate import prepare

ROWS, EPOCHS = 43, 3
X = np.random.default_rng(0).random((ROWS, 4, 4), np.float32)
DATA = bw.from_arrays({"x": X, "labels": np.arange(ROWS)})
AUGMENT = {"x": [T.RandomCrop(4, padding=1)]}


def training(shard=True, seed=0):
    return bw.Loader(DATA, 4, shuffle=True, seed=seed, transforms=AUGMENT, drop_last=True, to="torch", shard=shard)


def evaluation(rows, batch_size=4):
    return bw.Loader(DATA.subset(range(rows)), batch_size, to="torch", shard=True)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.seen = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(16, ROWS)), []

    def forward(self, x, labels):
        self.seen.append([labels.tolist(), x.sum().item()])
        logits = self.layers(x.flatten(1))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    def outcome(self):
        return {"seen": list(self.seen), "weights": self.layers[1].weight.tolist()}


class Trainer(transformers.Trainer):
    get_train_dataloader = lambda self: prepare(self.train_dataset)  # noqa: E731 (as in the manual)
    get_eval_dataloader = get_test_dataloader = lambda self, loader=None: prepare(loader or self.eval_dataset)


def under_trainer(folder, resume=None, seed=0):
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=EPOCHS, save_steps=7, learning_rate=0.01, use_cpu=True, disable_tqdm=True
    )
    model, gathered = Model(), []

    def metrics(evaluation):
        gathered.append(evaluation.label_ids.tolist())
        return {}

    trainer = Trainer(
        model, arguments, train_dataset=training(seed=seed), eval_dataset=evaluation(ROWS), compute_metrics=metrics
    )
    trainer.train(resume_from_checkpoint=resume)
    outcome = model.outcome()
    trainer.evaluate()
    predicted = trainer.predict(evaluation(9)).predictions
    error = np.abs(predicted - model.layers(torch.from_numpy(X[:9]).flatten(1)).detach().numpy()).max()
    return {**outcome, "gathered": gathered, "error": float(error)}


def evaluation_errors(folder):
    """Compare the loss of each evaluation set with that of one pass over all its rows."""
    sets = {f"{rows}by{size}": evaluation(rows, size) for rows, size in [(43, 4), (43, 8), (10, 5), (5, 1), (1, 3)]}
    model = Model().eval()
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True)
    metrics = Trainer(model, arguments, eval_dataset=sets).evaluate()
    exact = {
        name: model(**next(iter(bw.Loader(loader.dataset, ROWS, to="torch", shard=False))))
        for name, loader in sets.items()
    }
    return [abs(metrics[f"eval_{name}_loss"] - exact[name]["loss"].item()) for name in sets]


def rows_under_tensor_parallelism():
    accelerator = Accelerator(cpu=True)
    accelerator.state.device_mesh = torch.distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    torch.manual_seed(accelerator.process_index)
    return [row for batch in prepare(training(seed=None)) for row in batch["labels"].tolist()]


def under_accelerate(folder, resumes=False):
    accelerator, bare = Accelerator(cpu=True), Model()
    model, optimizer = accelerator.prepare(bare, torch.optim.Adam(bare.parameters(), 0.01))
    loader = prepare(training())
    accelerator.register_for_checkpointing(loader)
    if resumes:
        accelerator.load_state(folder)
    for epoch in range(resumes, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            if len(bare.seen) == 7 and not resumes:
                accelerator.save_state(folder)
    gathered = [
        torch.cat([accelerator.gather_for_metrics(batch["labels"]) for batch in prepare(evaluation(rows))]).tolist()
        for rows in (ROWS, 9)
    ]
    return {**bare.outcome(), "gathered": gathered}


if __name__ == "__main__":
    top = Path(sys.argv[1])
    results = {
        "Trainer": [under_trainer(top / "first"), under_trainer(top / "second", top / "first/checkpoint-7")],
        "accelerate": [under_accelerate(top / "state"), under_accelerate(top / "state", True)],
    }
    results["unseeded"] = [
        under_trainer(top / "third", seed=None),
        under_trainer(top / "fourth", top / "third/checkpoint-7", None),
    ]
    results["loss errors"] = evaluation_errors(top / "evaluation")
    results["parallel rows"] = rows_under_tensor_parallelism()
    loader = training((int(os.environ["RANK"]), 2))
    results["stream"] = [[batch["labels"].tolist(), batch["x"].sum().item()] for _ in range(EPOCHS) for batch in loader]
    (top / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
