"""Batches as JAX arrays, on one device, several devices and several processes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same, run_python


def test_jax_trains(digits):
    jax = pytest.importorskip("jax")

    @jax.jit
    def step(weights, x, y, valid):
        def loss(weights):
            return -(jax.nn.log_softmax(x @ weights)[jax.numpy.arange(len(y)), y] * valid).mean()

        return weights - jax.grad(loss)(weights)

    weights = jax.numpy.zeros((64, 10))
    loader = bw.Loader(
        digits, 64, shuffle=True, pad_last=True, output=("x", "y", "valid"), to="jax", device="cpu", seed=0
    )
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
