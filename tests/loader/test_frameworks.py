import dataclasses
import gc
import importlib
import sys
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.datasets import load_digits

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, run_python


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    return bw.from_arrays({"x": (x / 16).astype("f4"), "y": y})


def test_torch_gets_tensors_that_it_can_compute_with():
    torch = pytest.importorskip("torch")
    wide = np.array([0, 255, 256, 40000, 65535], np.uint16)
    data = bw.from_arrays(
        {
            "wide": wide,
            "half": wide[:1].repeat(5).astype("f2"),
            "text": list("abcde"),
            "ragged": [np.ones(n) for n in range(5)],
        }
    )
    (batch,) = bw.Loader(data, 5, to="torch", pin_memory=True, device="cpu")
    assert (batch["wide"] + 1).max() == 65536
    assert batch["half"].dtype == torch.float16
    assert batch["text"] == list("abcde")
    assert [tensor.sum().item() for tensor in batch["ragged"]] == [0, 1, 2, 3, 4]
    assert batch["wide"].is_pinned() == torch.cuda.is_available()


def test_torch_devices(digits):
    torch = pytest.importorskip("torch")
    assert next(iter(bw.Loader(digits, 4, to="torch", device="meta")))["x"].is_meta
    if torch.cuda.is_available():
        found = torch.cat(list(bw.Loader(digits, 64, to="torch", device="cuda", output="x")))
        assert_same(found.cpu(), digits[:]["x"])
    else:
        with pytest.raises(ValueError, match="device='cuda' cannot be used"):
            bw.Loader(digits, 4, to="torch", device="cuda")


@dataclasses.dataclass(frozen=True, slots=True)
class Fields:
    x: object
    name: str


class Holder:
    def __init__(self, tensor):
        self.tensors = [tensor]


class MovesItself:
    def __init__(self, device=None):
        self.device = device

    def to(self, device):
        return MovesItself(device)


def test_the_objects_of_a_collate_fn_reach_the_device(digits):
    torch = pytest.importorskip("torch")

    def collate(rows):
        x = torch.stack([row["x"] for row in rows])
        packed = torch.nn.utils.rnn.pack_sequence(list(x))
        return OrderedDict(packed=[packed], fields=Fields(Holder(x), "a"), moving=MovesItself(), other=digits)

    batch = next(iter(bw.Loader(digits, 4, to="torch", device="meta", collate_fn=collate)))
    assert type(batch) is OrderedDict
    assert (batch["packed"][0].data.is_meta, batch["packed"][0].batch_sizes.is_cpu) == (True, True)
    assert (batch["fields"].x.tensors[0].is_meta, batch["fields"].name) == (True, "a")
    assert (batch["moving"].device.type, batch["other"] is digits) == ("meta", True)


@pytest.mark.parametrize(
    ("to", "options", "name"),
    [
        ("numpy", {}, "float32"),
        ("jax", {}, "bfloat16"),
        ("torch", {}, "torch.bfloat16"),
        ("torch", {"processes": True, "num_workers": 1}, "torch.bfloat16"),
    ],
)
def test_bfloat16_samples_keep_their_type_where_the_framework_has_it(to, options, name):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip(to)
    samples = [(torch.full((2,), 1.5, dtype=torch.bfloat16), torch.ones(2))] * 2
    ((halves, singles),) = bw.Loader(samples, 2, to=to, **options)
    assert (str(halves.dtype), halves.tolist()) == (name, [[1.5, 1.5]] * 2)
    assert str(singles.dtype).endswith("float32")


def test_jax_trains(digits):
    jax = pytest.importorskip("jax")

    @jax.jit
    def step(weights, x, y, valid):
        def loss(weights):
            return -(jax.nn.log_softmax(x @ weights)[jax.numpy.arange(len(y)), y] * valid).mean()

        return weights - jax.grad(loss)(weights)

    weights = jax.numpy.zeros((64, 10))
    loader = bw.Loader(digits, 64, shuffle=True, pad_last=True, output=("x", "y", "valid"), to="jax", device="cpu")
    for batch in [*loader, *loader]:
        assert all(isinstance(array, jax.Array) for array in batch)
        weights = step(weights, *batch)
    assert ((digits[:]["x"] @ np.asarray(weights)).argmax(1) == digits[:]["y"]).mean() > 0.88


def test_jax_arrays_keep_their_values():
    pytest.importorskip("jax")
    x = np.arange(40 * 20_000, dtype=np.float32).reshape(40, -1)
    assert_same(np.concatenate(list(bw.Loader(bw.from_arrays({"x": x}), 2, to="jax", output="x"))), x)
    with pytest.raises(bw.DataError, match="jax_enable_x64"):
        list(bw.Loader(bw.from_arrays({"id": [2**40]}), 1, to="jax"))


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


def test_only_the_batch_in_hand_is_on_the_device():
    torch = pytest.importorskip("torch")
    rows = bw.from_arrays({"x": np.zeros((400, 7), np.float32)})
    stream = iter(bw.Loader(rows, 3, to="torch", device="meta", output="x", num_workers=8))
    batch = next(stream)
    time.sleep(0.3)
    on_device = [one for one in gc.get_objects() if type(one) is torch.Tensor and one.is_meta and one.shape == (3, 7)]
    assert [id(one) for one in on_device] == [id(batch)]


def test_jax_follows_the_settings_of_the_thread_that_takes_the_batches():
    pytest.importorskip("jax")
    code = """
        import jax, jax.experimental, numpy as np, batchwell as bw
        enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
        loader = bw.Loader(bw.from_arrays({"x": np.arange(8.0)}), 4, to="jax", output="x", num_workers=2)
        with jax.default_device(jax.devices()[1]), enable_x64(True):
            print([(str(x.dtype), x.device.id) for x in loader])
    """
    printed = run_python(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert printed == "[('float64', 1), ('float64', 1)]\n"


def test_rows_that_do_not_divide_among_jax_devices_are_refused_before_the_first_batch():
    pytest.importorskip("jax")
    code = """
        import jax, numpy as np, pytest, batchwell as bw
        mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
        def sizes(spec, *batch_size, **options):
            sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
            data = bw.from_arrays({"x": np.zeros((22, 2), "f4")})
            loader = bw.Loader(data, *batch_size, to="jax", device=sharding, **options)
            return (len(jax.tree.leaves(batch)[0]) for batch in loader)
        both = [("a", "b")]
        for refused in sizes(both, 8), sizes(["a"], 3, drop_last=True), sizes(["a"], batch_sampler=[[0, 1], [2]]):
            with pytest.raises(ValueError, match="drop_last=True"):
                next(refused)
        print(*sizes(both, 8, drop_last=True), *sizes(both, 12, pad_last=True), *sizes(["a", "b"], 16))
        print(*sizes([None, "a"], 21), *sizes([], 21), *sizes(both, 21, collate_fn=lambda rows: np.zeros(24, "f4")))
    """
    printed = run_python(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})
    assert printed.splitlines() == ["8 8 12 12 16 6", "21 1 21 1 24 24"]


def test_a_sharding_over_jax_processes_gives_one_array_of_all_their_rows(free_port):
    pytest.importorskip("jax")
    code = """
        import sys, jax, numpy as np, pytest, batchwell as bw
        jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[1]), cluster_detection_method="deactivate")
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
        sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("d"))
        data, options = bw.from_arrays({"x": np.arange(17, dtype="int32")}), {"shard": True, "output": "x", "to": "jax"}
        with pytest.raises(ValueError, match="drop_last=True"):
            list(bw.Loader(data, 4, device=sharding, **options))
        batches = bw.Loader(data, 4, device=sharding, drop_last=True, **options)
        print([(x.shape, x.addressable_data(0).tolist()) for x in batches])
    """
    with ThreadPoolExecutor(2) as pool:
        printed = list(pool.map(lambda rank: run_python(code, rank, f"127.0.0.1:{free_port}"), range(2)))
    assert [text.splitlines()[-1] for text in printed] == [
        "[((8,), [0, 1, 2, 3]), ((8,), [8, 9, 10, 11])]",
        "[((8,), [4, 5, 6, 7]), ((8,), [12, 13, 14, 15])]",
    ]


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
