"""The code that `info` prints must run as it stands, and suit the data."""

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.formats.records.test_tokens import write_llmc
from tests.support import DATA, write_hdf5
from tests.tools.samples import image_folder, noise, write_graphs


def advised(batchwell, *words):
    """Return the report, and what its one piece of code gives."""
    report = batchwell("info", *words, "--json").json
    (code,) = filter(None, report["code"])
    assert f"\n    {code}\n" in batchwell("info", *words).out
    return report, eval(code, {"bw": bw})


@pytest.mark.parametrize("is_packed", [False, True])
def test_graphs_are_concatenated(batchwell, tmp_path, is_packed):
    words = write_graphs(tmp_path / "graphs.h5")
    if is_packed:
        batchwell("pack", *words, "packed.h5")
        words = ["packed.h5"]
    report, (batch,) = advised(batchwell, *words)
    assert report["sample"].startswith("A sample is one graph")
    assert report["splits"]["all"]["episodes"] is None
    assert batch["edge_index"].tolist() == [[0, 1], [1, 2], [3, 4], [5, 6], [6, 7], [7, 8]]
    assert (batch["x"].shape, batch["edge_attr"].shape) == ((9, 5), (6,))


def test_other_runs_between_offsets_are_concatenated(batchwell, tmp_path):
    write_hdf5(tmp_path / "hits.h5", {"energy": np.arange(5.0), "ptr": [0, 2, 2, 5]})
    report, (batch,) = advised(batchwell, "hits.h5", "--offsets", "energy=ptr")
    assert "episode" not in report["sample"]
    assert batch["energy_batch"].tolist() == [0, 0, 2, 2, 2]


def test_sparse_rows_are_concatenated(batchwell, tmp_path):
    sparse = pytest.importorskip("scipy.sparse")
    sparse.save_npz(tmp_path / "m.npz", sparse.csr_matrix([[0, 3, 4], [5, 0, 0]]))
    _, (batch,) = advised(batchwell, "m.npz", "--sparse")
    assert (batch["data"].tolist(), batch["data_columns"].tolist()) == ([3, 4, 5], [1, 2, 0])


def test_volumes_are_cut_into_patches(batchwell, tmp_path):
    nibabel = pytest.importorskip("nibabel")
    for number, shape in enumerate([(70, 20, 9), (30, 20, 10)]):
        for name in ("image", "label"):
            nibabel.save(nibabel.Nifti1Image(np.ones(shape, "u1"), np.eye(4)), tmp_path / f"{name}_{number}.nii")
    _, patches = advised(batchwell, "image=image_{id}.nii", "label=label_{id}.nii")
    batch = patches[:]
    assert batch["image"].shape == batch["label"].shape == (3, 64, 64, 64)
    assert batch["label"][2].sum() == 30 * 20 * 10


@pytest.mark.parametrize(("shape", "axes"), [((20, 20, 20), "dhw"), ((13, 32, 32), "chw"), ((32, 32, 13), "hwc")])
def test_the_suggested_axes_fit_the_shape(batchwell, tmp_path, shape, axes):
    write_hdf5(tmp_path / "a.h5", {"x": noise(2, *shape)})
    assert f"axes={{'x': '{axes}'}}" in batchwell("info", "a.h5").out


def test_a_stream_of_tokens_is_cut_into_sequences(batchwell, tmp_path):
    write_llmc(tmp_path / "tokens.bin", range(2100))
    _, (batch,) = advised(batchwell, "tokens.bin")
    assert sorted(batch["input_ids"].ravel()) == list(range(2048))


def test_documents_are_packed(batchwell):
    (path,) = DATA.rglob("web_text_document.idx")
    report, loader = advised(batchwell, path)
    assert report["sample"].startswith("A sample is one document")
    assert report["splits"]["all"]["episodes"] is None
    assert next(iter(loader))["input_ids"].shape[1] == 1024


def test_episodes_are_cut_into_windows(batchwell):
    _, windows = advised(batchwell, DATA / "sequences/robomimic.hdf5")
    assert windows[:4]["actions"].shape[:2] == (4, 3)


def test_images_and_their_masks_are_resized(batchwell, tmp_path):
    image_folder(tmp_path / "pets", ("train", "val"))
    for number in (1, 2):
        Image.fromarray(noise(8 * number, 9, 3)).save(tmp_path / f"{number}.png")
        Image.fromarray(noise(8 * number, 9) % 3).save(tmp_path / f"{number}.tif")
    _, (batch,) = advised(batchwell, "pets")
    assert batch["image"].shape == (6, 224, 224, 3)
    _, (batch,) = advised(batchwell, "image={id}.png", "mask={id}.tif")
    assert batch["mask"].shape == (2, 224, 224)


def test_the_labels_of_tokens_are_padded_with_the_ignored_value(batchwell, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2], "labels": [1, 2]}\n{"input_ids": [3], "labels": [3]}\n')
    _, (batch,) = advised(batchwell, "a.jsonl")
    assert batch["labels"].tolist() == [[1, 2], [3, -100]]


def test_lists_of_unlike_arrays_are_not_padded(batchwell):
    report = batchwell("info", DATA / "tfds/tfrecord/hard", "--json").json
    assert any("'ragged'" in text and "PerSample" in text for text in report["advice"])
    assert not any("'ragged'" in code for code in filter(None, report["code"]))


def test_a_recipe_is_advised_until_it_has_transforms(batchwell, tmp_path):
    image_folder(tmp_path / "pets", ("train",))
    (tmp_path / "r.yaml").write_text("data: pets\ntrain: {split: train, batch_size: 2}")
    assert next(iter(advised(batchwell, "r.yaml")[1]))["image"].shape == (6, 224, 224, 3)
    (tmp_path / "r.yaml").write_text("data: pets\ntrain: {split: train, transforms: {image: {Resize: [4, 4]}}}")
    assert "is a list" not in batchwell("info", "r.yaml").out
