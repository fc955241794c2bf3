"""Users' code is never raced, its draws repeat with the seed, and the loader chooses where it runs."""

import collections
import logging
import multiprocessing
import os
import random
import threading
import time

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, run_python

ROWS = bw.from_arrays({"n": np.arange(48)})
# In this process JAX may be running, which bears on forking. So the tests of forked workers start their own.
forks = pytest.mark.skipif("sys.platform != 'linux'", reason="workers are not forked")


class Overlaps:
    """Notes the most threads that were ever inside it together."""

    def __init__(self):
        self.inside, self.most = set(), 0

    def __call__(self, value):
        self.inside.add(threading.get_ident())
        time.sleep(0.0005)
        self.most = max(self.most, len(self.inside))
        self.inside.remove(threading.get_ident())
        return value

    __getitem__ = __call__

    def __len__(self):
        return 48


def slow(batch):
    time.sleep(0.01)
    return batch


# Beside this, users' other code is too quick to be worth running inline or in processes.
SLOW = T.PerBatch(slow, thread_safe=True)


@pytest.mark.parametrize(
    "options_for",
    [
        lambda code: {"transforms": [SLOW, {"n": [T.PerSample(code)]}]},
        lambda code: {"transforms": [SLOW, T.PerBatch(code), T.PerSample(code)], "processes": False},
        lambda code: {"transforms": SLOW, "collate_fn": code},
    ],
)
def test_a_function_runs_on_one_thread_at_a_time(options_for):
    code = Overlaps()
    assert len(list(bw.Loader(ROWS, 2, num_workers=4, **options_for(code)))) == 24
    assert code.most == 1


def test_code_that_is_said_to_be_thread_safe_runs_on_several():
    function, data = Overlaps(), Overlaps()
    list(bw.Loader(ROWS, 4, num_workers=4, transforms=T.PerSample(function, thread_safe=True)))
    list(bw.Loader(data, 4, num_workers=4, processes=False))
    assert min(function.most, data.most) > 1


def test_a_cache_does_not_race_a_function():
    code = Overlaps()
    bw.from_arrays({"x": np.zeros((64, 1 << 20), np.uint8)}).cache(transforms={"x": [T.PerSample(lambda x: code(0))]})
    assert code.most == 1


def noise(_):
    import torch

    return random.random() + np.random.random() + float(torch.rand(()))


def test_global_draws_repeat_with_the_seed_whatever_the_workers():
    torch = pytest.importorskip("torch")

    def draws(seed=1, **options):
        with bw.Loader(
            ROWS, 4, seed=seed, transforms=[SLOW, {"n": [T.PerSample(noise)]}], output="n", **options
        ) as loader:
            return np.concatenate([*loader, *loader])

    def program_draws():
        return random.random(), np.random.randn(), float(torch.rand(()))

    def seed_program():
        random.seed(0), np.random.seed(0), torch.manual_seed(0), np.random.randn()

    seed_program()
    undisturbed = program_draws()
    seed_program()
    inline = draws(num_workers=0)
    assert_same([draws(num_workers=3), draws(num_workers=1, processes=True)], [inline, inline])
    assert len({*inline, *draws(seed=2, num_workers=0)}) == 4 * 48
    assert program_draws() == undisturbed


class Jitter:
    def __init__(self):
        self.generators = {"numpy": np.random.default_rng(5), "python": random.Random(5)}

    def __call__(self, _):
        return self.generators["numpy"].random() + self.generators["python"].random()


def test_generators_that_the_code_holds_repeat_no_draw_and_stay_in_step():
    data = bw.from_arrays({"a": np.zeros(16), "b": np.zeros(16)})

    def draws(**options):
        twins = {name: [T.PerSample(Jitter())] for name in "ab"}
        with bw.Loader(data, 2, seed=0, transforms=twins, output=("a", "b"), **options) as loader:
            return np.concatenate([np.stack(batch) for _ in range(2) for batch in loader], axis=1)

    in_processes = draws(num_workers=2, processes=True)
    assert_same(draws(num_workers=1, processes=True), in_processes)
    assert_same(in_processes[0], in_processes[1])
    assert len(set(in_processes[0])) == 32
    plain = Jitter()
    assert draws(num_workers=0)[0].tolist() == [plain(0) for _ in range(32)]


class Locked:
    def __init__(self):
        self.lock, self.code = threading.Lock(), Overlaps()

    def __len__(self):
        return 48

    def __getitem__(self, row):
        return self.code(row)


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_a_dataset_that_cannot_be_sent_runs_one_call_at_a_time(spawning, caplog):
    data = Locked()
    with caplog.at_level(logging.WARNING, "batchwell"):
        loader = bw.Loader(data, 4, num_workers=3)
        assert np.concatenate([*loader, *loader]).tolist() == [*range(48)] * 2
    assert (data.code.most, loader.stats()["processes"]) == (1, False)
    assert ["cannot be pickled" in record.message for record in caplog.records] == [True]


class Scaled:
    scale = 1

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return row * self.scale, os.getpid()


def test_spawned_workers_see_a_dataset_change_between_epochs(spawning):
    data = Scaled()
    with bw.Loader(data, 4, num_workers=1) as loader:
        ((first, worker),) = loader
        data.scale = 10
        ((second, same_worker),) = loader
    assert (first.tolist(), second.tolist()) == ([0, 1, 2, 3], [0, 10, 20, 30])
    assert worker[0] == same_worker[0] != os.getpid()


@forks
def test_forked_workers_behave_as_a_dataloaders():
    code = """
        import collections, multiprocessing, os, tempfile, threading, time, numpy as np, torch, batchwell as bw
        Pair = collections.namedtuple("Pair", "rows process")

        class Rows(torch.utils.data.Dataset):
            def __init__(self):
                self.file, self.lock, self.shift = tempfile.TemporaryFile(buffering=0), threading.Lock(), 0
                self.file.write(np.arange(64).tobytes())
            def __len__(self):
                return 64
            def __getitem__(self, row):
                assert torch.utils.data.get_worker_info().num_workers == 2
                self.file.seek(8 * row)
                time.sleep(0.001)
                return torch.frombuffer(bytearray(self.file.read(8)), dtype=torch.int64) + self.shift

        def collate(samples):
            return Pair(torch.cat(samples), os.getpid())

        for persistent in (False, True):
            data = Rows()
            with bw.Loader(data, 4, num_workers=2, collate_fn=collate, persistent_workers=persistent) as loader:
                for data.shift in (0, 100):
                    batches = list(loader)
                    assert {type(batch) for batch in batches} == {Pair}
                    assert len({batch.process for batch in batches} - {os.getpid()}) == 2
                    rows = torch.cat([batch.rows for batch in batches]) - data.shift * (not persistent)
                    assert rows.tolist() == list(range(64))
                    assert len(multiprocessing.active_children()) == 2 * persistent
            assert not multiprocessing.active_children()
    """
    run_python(code)


@forks
def test_a_function_moves_to_processes_only_if_it_is_slow():
    code = """
        import os, time, numpy as np, batchwell as bw
        from batchwell import transforms as T
        for seconds in (0, 0.02):
            stage = {"n": [T.PerBatch(lambda n: time.sleep(seconds) or n * 0 + os.getpid())]}
            loader = bw.Loader(bw.from_arrays({"n": np.arange(12)}), 1, transforms=stage, output="n", num_workers=2)
            list(loader)
            print(os.getpid() in np.concatenate(list(loader)), loader.stats()["processes"])
    """
    assert run_python(code).split() == ["True", "False", "False", "True"]


@forks
def test_code_that_fails_only_in_a_worker_goes_on_in_the_process():
    code = """
        import os, pytest, numpy as np, batchwell as bw
        parent = os.getpid()
        class Rows(list):
            def __getitem__(self, row):
                assert os.getpid() == parent, "Cannot re-initialize CUDA in forked subprocess"
                return 1 // list.__getitem__(self, row)
        assert np.concatenate(list(bw.Loader(Rows([1] * 20), 2, num_workers=2))).sum() == 20
        with pytest.raises(ZeroDivisionError, match="row 3"):
            list(bw.Loader(Rows([1, 1, 1, 0]), 2, num_workers=2))
    """
    run_python(code)


@forks
def test_forked_workers_do_not_share_a_connection_that_was_open():
    code = """
        import http.server, threading, time, urllib3, numpy as np, batchwell as bw
        class Echo(http.server.BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm, log_message = "HTTP/1.1", True, lambda *_: None
            def do_GET(self):
                self.send_response(200), self.send_header("Content-Length", 3), self.end_headers()
                self.wfile.write(self.path[1:].encode())
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pool = urllib3.HTTPConnectionPool("127.0.0.1", server.server_port, timeout=5, retries=False)
        class Rows(list):
            def __getitem__(self, row):
                return int(pool.request("GET", f"/{row:03}").data)
        data = Rows(range(200))
        data[0]
        loader = bw.Loader(data, 10, num_workers=3)
        assert np.concatenate(list(loader)).tolist() == list(range(200)) and data[7] == 7
        assert pool.num_requests == 2
    """
    run_python(code)


def test_a_dataset_is_asked_for_a_whole_batch_where_it_can_be():
    class Batched(Scaled):
        def __getitems__(self, rows):
            return [len(rows)] * len(rows)

    assert np.concatenate(list(bw.Loader(Batched(), 3, num_workers=0))).tolist() == [3, 3, 3, 1]


def test_a_dataset_may_change_its_length_between_epochs():
    rows = [0, 1, 2]
    loader = bw.Loader(rows, 2, shuffle=True)
    for length in (3, 6, 1):
        rows[:] = range(length)
        assert (len(loader), sorted(np.concatenate(list(loader)))) == ((length + 1) // 2, rows)


def test_a_batch_is_a_mapping_of_its_samples_kind():
    for kind in (collections.OrderedDict, collections.UserDict):
        (batch,) = bw.Loader([kind(n=1), kind(n=2)], 2)
        assert (type(batch), batch["n"].tolist()) == (kind, [1, 2])


@forks
def test_beside_jax_only_a_dataset_with_workers_of_the_users_is_forked():
    pytest.importorskip("jax")
    code = """
        import os, time, jax, numpy as np, batchwell as bw
        from batchwell import transforms as T
        jax.numpy.zeros(1)
        class Rows(list):
            def __getitem__(self, row):
                return time.sleep(0.02) or os.getpid()
        uses_jax = T.PerBatch(lambda batch: time.sleep(0.02) or {0: jax.numpy.full(1, os.getpid())})
        rows = [0] * 8
        for data, options in (Rows(rows), {"num_workers": 2}), (Rows(rows), {}), (rows, {"transforms": uses_jax}):
            loader = bw.Loader(data, 1, **options)
            print(set(np.concatenate([*loader, *loader])) == {os.getpid()})
    """
    assert run_python(code).split() == ["False", "True", "True"]


def test_a_mask_that_users_code_makes_follows_its_image():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    mask = np.tri(5, 6, dtype=np.uint8)
    image, flip = np.stack([mask] * 3, -1), [T.RandomHorizontalFlip(1)]
    adds_mask = T.PerSample(lambda sample: {**sample, "seg": sample["image"][..., 0].copy()})
    for data, transforms, name in [
        ([{"image": image, "mask": mask}], {"image": flip}, "mask"),
        ([(image, tv_tensors.Mask(mask))], {0: flip}, 1),
        (bw.from_arrays({"image": image[None]}), [adds_mask, {"image": flip}], "seg"),
    ]:
        (batch,) = bw.Loader(data, 1, transforms=transforms)
        assert_same(batch[name][0], mask[:, ::-1])
