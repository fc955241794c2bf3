"""Runs loaders on a real Ray cluster of two nodes: one that trains, and one that has all the CPUs."""

import contextlib
import copy
import gc
import json
import os
import pickle
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.loader.ranks import launched_rank
from benchmarks.local_ray import confine_ray, is_offline, local_cluster
from benchmarks.object_server import Server, refusal
from tests.loader.streams import joined
from tests.support import ROOT, assert_same, numbered_images, write_hdf5

confine_ray()
ray = pytest.importorskip("ray")

from batchwell.ray import Loader  # noqa: E402

LENGTH, LOADING_NODE = 1003, {"num_cpus": 3, "resources": {"loading": 1}}
IMAGES = numbered_images(LENGTH, (32, 32, 3))
OPTIONS = {"shuffle": True, "seed": 0, "transforms": {"x": [T.RandomCrop(32, 2), T.ToFloat()]}}
# Ray leaves its log files and the handles of its processes to the collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def cluster():
    if not is_offline():
        pytest.skip("Ray is started only through `python -m benchmarks.local_ray`")
    # By default Ray takes about 20 seconds to give up on a node.
    impatient = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 3}
    with local_cluster(num_cpus=0, resources={"training": 2}, _system_config=impatient) as cluster:
        cluster.add_node(**LOADING_NODE)
        yield cluster
    gc.collect()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path, arrays = tmp_path_factory.mktemp("ray") / "d.h5", {"x": IMAGES, "row": np.arange(LENGTH)}
    return bw.open(write_hdf5(path, arrays, chunks=(4, 32, 32, 3), compression="gzip"))


def actor_processes():
    return list(filter(is_actor, psutil.Process().children(recursive=True)))


def is_actor(process):
    with contextlib.suppress(psutil.Error):
        return "".join(process.cmdline()).startswith("ray::_Actor")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def replace_loading_node(cluster):
    (node,) = cluster.worker_nodes
    cluster.remove_node(node, allow_graceful=False)
    cluster.add_node(**LOADING_NODE)


def test_a_full_shuffle_has_the_batches_and_states_of_a_local_loader(cluster, data):
    local, loader = (bw.Loader(data, 32, **OPTIONS), Loader(data, 32, actors=2, **OPTIONS))
    with loader:
        for _ in range(2):
            batches = list(loader)
            assert_same(batches, list(local))
        assert all(values.flags.writeable for batch in batches for values in batch.values())
        assert len(loader) == len(local)
        # The actors of one node fill one cache.
        assert loader.stats()["bytes_decoded"] < 1.5 * IMAGES.nbytes
        for source, target in ((loader, local), (local, loader)):
            stream = iter(source)
            for _ in range(5):
                next(stream)
            state = json.loads(json.dumps(source.state_dict()))
            target.load_state_dict(state)
            assert target.state_dict() == state
            assert_same(list(target), list(stream))
        # The actors have kept their caches, and take up new transforms.
        decoded = loader.stats()["bytes_decoded"]
        loader.transforms = local.transforms = {"x": [T.RandomHorizontalFlip()]}
        assert_same(list(loader), list(local))
        assert loader.stats()["bytes_decoded"] == decoded
        assert loader.state_dict() == pickle.loads(pickle.dumps(loader)).state_dict()
        copy.copy(loader).close()
        assert len(actor_processes()) == 2
    wait_until(lambda: not actor_processes())


def test_a_block_shuffle_gives_each_row_once_and_survives_an_actor(cluster, data):
    options = {"batch_size": 16, "memory": IMAGES.nbytes // 4, **OPTIONS}
    with Loader(data, actors=2, **options) as loader:
        expected = list(loader)
        assert loader.stats()["shuffle"] == "blocks"
        assert sorted(joined(expected)["row"]) == list(range(LENGTH))
        assert IMAGES.nbytes <= loader.stats()["bytes_decoded"] < 1.05 * IMAGES.nbytes
        loader.set_epoch(0)
        stream = iter(loader)
        first, state = [next(stream) for _ in range(7)], json.dumps(loader.state_dict())
        actor_processes()[0].send_signal(signal.SIGKILL)
        assert_same([*first, *stream], expected)
        loader.load_state_dict(json.loads(state))
        assert_same(list(loader), expected[7:])
    local = bw.Loader(data, **options)
    local.load_state_dict(json.loads(state))
    by_local, by_actors = joined([*first, *local]), joined(expected)
    assert_same(*({name: rows[name][np.argsort(rows["row"])] for name in rows} for rows in (by_local, by_actors)))


def test_users_code_samplers_and_errors_and_an_abandoned_loader(cluster):
    class Noisy:
        """Has a generator of its own, as albumentations' transforms do."""

        def __init__(self):
            self.generator, self.bad_row = np.random.default_rng(0), None

        def __len__(self):
            return 40

        def __getitem__(self, row):
            if row == self.bad_row:
                raise KeyError(f"no row {row}")
            return row, self.generator.random(), np.random.random()

    rows, dataset = list(range(39, -1, -1)), Noisy()
    loader = Loader(dataset, 4, sampler=(row for row in rows), seed=0, actors=2)
    assert_same(list(loader), list(bw.Loader(dataset, 4, sampler=rows, seed=0, num_workers=1, processes=True)))
    dataset.bad_row, taken = 30, []
    loader.set_epoch(0)
    with pytest.raises(KeyError, match="no row 30"):
        taken.extend(loader)
    assert len(taken) == 2
    dataset.bad_row = None
    loader.set_epoch(0)
    stream = iter(loader)
    next(stream)
    assert len(actor_processes()) == 2
    del loader, stream
    gc.collect()
    wait_until(lambda: not actor_processes())


def test_a_node_that_cannot_see_the_files_names_the_path(cluster, tmp_path, monkeypatch):
    write_hdf5(tmp_path / "only_here.h5", {"x": IMAGES[:8]})
    monkeypatch.chdir(tmp_path)
    # This path leads elsewhere in every other process.
    data = bw.open("/proc/self/cwd/only_here.h5")
    with (
        Loader(data, 4, actors=1, max_errors=8) as loader,
        pytest.raises(bw.DataError, match=r"only_here\.h5.*Ray node"),
    ):
        list(loader)


def test_the_actors_get_the_secrets_of_a_url(cluster, tmp_path):
    pytest.importorskip("obstore")
    (tmp_path / "b").mkdir()
    write_hdf5(tmp_path / "b/d.h5", {"x": IMAGES})
    with Server(tmp_path) as server:
        server.fault = lambda request: None if request.query.get("key") == "dummy" else refusal(403)
        with Loader(bw.open(f"{server.address}/b/d.h5?key=dummy"), 100, actors=1) as loader:
            assert_same(joined(loader)["x"], IMAGES)
            assert loader.stats()["requests"] > 0


def test_the_guide_runs(cluster):
    names = {}
    exec("".join(re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/guides/ray.md").read_text(), re.M | re.S)), names)
    assert len(names["rows"]) == 7


def test_an_actor_with_threads_goes_where_its_options_say(cluster, data):
    options = {"pad_last": True, "shard": (1, 2), **OPTIONS}
    with Loader(data, 32, actors=1, num_workers=2, actor_options={"resources": {"loading": 1}}, **options) as loader:
        assert_same(list(loader), list(bw.Loader(data, 32, **options)))
        wait_until(lambda: ray.available_resources().get("CPU") == 1 and "loading" not in ray.available_resources())


def test_bad_arguments_are_refused(cluster, data):
    with pytest.raises(ValueError, match="actors must be at least 1"):
        Loader(data, 4, actors=0)
    with pytest.raises(TypeError, match="Did you mean 'transforms'"):
        Loader(data, 4, actors=1, transform=[])
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be pickled"):
        list(Loader(data, 4, actors=1, collate_fn=lambda samples: lock.locked()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray Train calls what Ray Data has deprecated
def test_a_train_job_that_loses_its_loading_node_ends_with_the_same_weights(cluster, data, tmp_path):
    torch = pytest.importorskip("torch")
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    midway, replaced, options = tmp_path / "midway", tmp_path / "replaced", {"shard": True, "to": "torch", **OPTIONS}

    def weights_after(loader, pauses):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32 * 32 * 3, 1))
        optimizer, rows = torch.optim.SGD(model.parameters(), 1e-4), []
        for step, batch in enumerate(batch for _ in range(2) for batch in loader):
            optimizer.zero_grad()
            (model(batch["x"].flatten(1))[:, 0] - batch["row"] / 1000).square().mean().backward()
            optimizer.step()
            rows += batch["row"].tolist()
            while pauses and step == 5 and not replaced.exists():
                midway.touch()
                time.sleep(0.05)
        return model.module.weight.detach().numpy(), rows

    def train():
        # Other trainers have no process group of torch's, and set no variables.
        with mock.patch("torch.distributed.is_initialized", bool), mock.patch.dict(os.environ, WORLD_SIZE="1"):
            assert launched_rank() == (ray.train.get_context().get_world_rank(), 2)
        undisturbed = weights_after(bw.Loader(data, 16, **options), False)
        disturbed = weights_after(Loader(data, 16, actors=1, **options), True)
        (tmp_path / f"{torch.distributed.get_rank()}.pickle").write_bytes(pickle.dumps((undisturbed, disturbed)))

    scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0, "training": 1})
    trainer = TorchTrainer(train, scaling_config=scaling, run_config=RunConfig(storage_path=str(tmp_path)))
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(trainer.fit)
        try:
            wait_until(lambda: midway.exists() or job.done())
            before = actor_processes()
            replace_loading_node(cluster)
        finally:
            replaced.touch()
        job.result()
    assert len(before) == 2
    assert not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in before)
    ranks = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]
    for undisturbed, disturbed in ranks:
        assert np.isfinite(disturbed[0]).all()
        assert_same(disturbed, undisturbed)
    assert sorted(row for _, (_, rows) in ranks for row in rows) == sorted(2 * list(range(LENGTH)))
    wait_until(lambda: not actor_processes())
