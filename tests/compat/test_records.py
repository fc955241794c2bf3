import pickle
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

from tests.support import DATA, assert_same, run_python

torch = pytest.importorskip("torch")

from batchwell.compat.records import H5Dataset  # noqa: E402

FOLDER = DATA / "records"
FIXED = FOLDER / "fixed.h5"
each_file = pytest.mark.parametrize("name", ["fixed", "ragged_gzip"])


def recorded(name):
    with np.load(FOLDER / f"{name}.expected.npz") as expected:
        return dict(expected)


def pairs(name):
    expected = recorded(name)
    return [(expected[f"x_{row}"], expected["y"][row]) for row in range(12)]


@each_file
def test_items_are_the_originals_in_numeric_order_and_iteration_ends(name):
    dataset = H5Dataset(str(FOLDER / f"{name}.h5"))
    assert len(dataset) == dataset.length == 12
    assert all(isinstance(part, torch.Tensor) for part in dataset[0])
    assert_same(list(dataset), pairs(name))
    assert_same(dataset.__getitems__([11, 2, 2]), [pairs(name)[row] for row in (11, 2, 2)])


@each_file
def test_the_transform_gets_a_pil_image(name):
    transforms = pytest.importorskip("torchvision.transforms")
    assert isinstance(H5Dataset(FOLDER / f"{name}.h5", lambda image: image)[3][0], Image.Image)
    dataset = H5Dataset(FOLDER / f"{name}.h5", transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()]))
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=12)
    assert_same(batch, [recorded(name)["x_centercrop8_totensor"], recorded(name)["y"]])


def test_it_takes_the_indices_that_a_list_takes():
    dataset, expected = H5Dataset(FIXED), pairs("fixed")
    for index in (-1, np.int64(10), torch.tensor(4), slice(9, 20), slice(None, None, -5), slice(0)):
        assert_same(dataset[index], expected[index])
    for index in (12, -13):
        with pytest.raises(IndexError):
            dataset[index]
    with pytest.raises(TypeError):
        dataset["3"]


def test_it_pickles_after_a_read_and_reads_after_close():
    dataset = H5Dataset(FIXED)
    dataset[0][0].zero_()
    copy = pickle.loads(pickle.dumps(dataset))
    dataset.close()
    assert_same([list(copy), list(dataset)], [pairs("fixed")] * 2)


@pytest.mark.parametrize("extra", ["mean", "meta/data", "2024_notes/text"])
def test_other_entries_at_the_top_are_not_records(tmp_path, extra):
    with h5py.File(shutil.copyfile(FIXED, tmp_path / "extra.h5"), "a") as file:
        file[extra] = np.zeros(3)
    assert_same(list(H5Dataset(tmp_path / "extra.h5")), pairs("fixed"))


def test_one_grey_record_keeps_its_types(tmp_path):
    with h5py.File(tmp_path / "one.h5", "w") as file:
        file["0/data"], file["0/target"] = np.eye(3, dtype=np.uint8), np.int16(7)
    assert_same(list(H5Dataset(tmp_path / "one.h5")), [(np.eye(3, dtype=np.uint8), np.int16(7))])


def test_a_subclass_decides_what_a_data_loader_gets():
    class Labels(H5Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[1]

    (batch,) = torch.utils.data.DataLoader(Labels(FIXED), batch_size=12)
    assert_same(batch, recorded("fixed")["y"])


def test_workers_forked_after_a_read_get_the_right_records():
    code = """
        import sys, torch
        from batchwell.compat.records import H5Dataset
        dataset = H5Dataset(sys.argv[1])
        dataset[0]
        loader = torch.utils.data.DataLoader(dataset, 3, num_workers=2, multiprocessing_context="fork")
        print([int(image.sum()) for images, _ in loader for image in images])
    """
    assert run_python(code, FIXED).strip() == str([int(x.sum()) for x, _ in pairs("fixed")])
