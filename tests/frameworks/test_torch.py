"""Batches as torch tensors, and on torch's devices."""

import dataclasses
import gc
import time
from collections import OrderedDict

import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same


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


def test_only_the_batch_in_hand_is_on_the_device():
    torch = pytest.importorskip("torch")
    rows = bw.from_arrays({"x": np.zeros((400, 7), np.float32)})
    stream = iter(bw.Loader(rows, 3, to="torch", device="meta", output="x", num_workers=8))
    batch = next(stream)
    time.sleep(0.3)
    on_device = [one for one in gc.get_objects() if type(one) is torch.Tensor and one.is_meta and one.shape == (3, 7)]
    assert [id(one) for one in on_device] == [id(batch)]
