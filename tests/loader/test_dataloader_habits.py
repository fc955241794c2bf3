"""A script that was written for torch's DataLoader works, or is told what to write instead."""

import inspect

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same

torch = pytest.importorskip("torch")

DATA = bw.from_arrays({"x": [np.arange(1 + row % 3) for row in range(10)], "y": np.arange(10)})
SAMPLES = [(torch.arange(1 + row % 3), {"id": row, "tags": ["a"] * row}) for row in range(10)]


def padded(samples):
    return torch.nn.utils.rnn.pad_sequence([x for x, _ in samples], True), [y for _, y in samples]


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 1, "processes": True}])
def test_a_collate_fn_gets_the_samples_of_a_foreign_dataset_as_they_are(options):
    with bw.Loader(SAMPLES, 4, collate_fn=padded, to="torch", **options) as loader:
        found = list(loader)
    for (x, y), (wanted_x, wanted_y) in zip(
        found, torch.utils.data.DataLoader(SAMPLES, 4, collate_fn=padded), strict=True
    ):
        assert torch.equal(x, wanted_x)
        assert y == wanted_y


def test_a_collate_fn_gets_the_transformed_samples_in_the_form_of_output():
    loader = bw.Loader(DATA, 3, transforms={"x": [T.Cast("float32")]}, output=("x", "y"), collate_fn=padded, to="torch")
    x, y = next(iter(loader))
    assert_same([x, torch.stack(y)], [np.float32([[0, 0, 0], [0, 1, 0], [0, 1, 2]]), np.arange(3)])
    assert_same(next(iter(bw.Loader(DATA, 2, collate_fn=list))), [DATA[0], DATA[1]])


def test_torchs_own_collation_gives_the_batch_that_a_loader_does():
    data = bw.from_arrays({"x": np.ones((6, 2), "f4"), "y": np.arange(6), "name": list("abcdef")})
    collated = bw.Loader(data, 4, True, to="torch", collate_fn=torch.utils.data.default_collate, seed=0)
    assert_same(list(collated), list(bw.Loader(data, 4, True, to="torch", seed=0)))


def test_the_attributes_are_those_of_a_dataloader():
    loader = bw.Loader(DATA, 4, num_workers=1, drop_last=True)
    assert (loader.dataset, loader.num_workers, loader.drop_last, loader.batch_size) == (DATA, 1, True, 4)
    with pytest.raises(AttributeError, match="drop_last"):
        loader.drop_last = False


def test_every_argument_of_a_dataloader_is_accepted_at_its_default():
    parameters = inspect.signature(torch.utils.data.DataLoader).parameters
    defaults = {name: one.default for name, one in parameters.items() if name != "dataset"}
    harmless = {"persistent_workers": True, "prefetch_factor": 4, "in_order": False}
    for arguments in (defaults, defaults | harmless):
        assert_same(list(bw.Loader(DATA, **arguments)), list(bw.Loader(DATA, 1)))


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"generator": torch.Generator()}, "Pass seed="),
        ({"worker_init_fn": print}, "seed= keys the draws"),
        ({"multiprocessing_context": "fork"}, "processes=True"),
        ({"timeout": 5}, "Leave it out"),
        ({"dataset": DATA}, "Pass the data first"),
        ({"num_worker": 2}, "Did you mean 'num_workers'"),
    ],
)
def test_the_others_are_refused_with_their_equivalent(arguments, match):
    with pytest.raises(TypeError, match=match):
        bw.Loader(batch_size=2, **arguments)
