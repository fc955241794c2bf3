"""Datasets that TFDS wrote, against the values that TFDS read from them."""

import hashlib
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from tests.formats.tfds.writers import FORMS
from tests.support import DATA, assert_same, run_python

TFDS = DATA / "tfds"
both_forms = pytest.mark.parametrize("form", FORMS)


def recorded(name):
    return json.loads((TFDS / f"{name}.expected.json").read_text(encoding="utf-8"))


def sha256(array):
    return hashlib.sha256(array).hexdigest()


def arrays_in(values):
    if isinstance(values, np.ndarray):
        return [values]
    return [array for item in values for array in arrays_in(item)] if isinstance(values, list) else []


@both_forms
@pytest.mark.parametrize("split", ["train", "validation"])
def test_imagenet_resized(form, split):
    expected = np.load(TFDS / "imagenet_resized.expected.npz")
    data = bw.open(TFDS / form / "imagenet_resized", split=split)
    rows = np.random.default_rng(0).integers(len(data), size=300)
    batch = data[rows]
    assert batch["image"].shape == (300, 64, 64, 3)
    assert list(map(sha256, batch["image"])) == expected[f"{split}_image_sha256"][rows].tolist()
    assert_same(batch["label"], expected[f"{split}_label"][rows])
    assert len(data.fields["label"].classes) == 1000


@both_forms
@pytest.mark.parametrize(("name", "split"), [("kinds", "train"), ("kinds", "test"), ("hard", "train")])
def test_every_feature_has_the_values_and_type_that_tensorflow_gave(form, name, split):
    expected, by_pillow = (recorded(f"{name}.{one}")["splits"][split] for one in ("tfrecord", "array_record"))
    data = bw.open(TFDS / form / name, split=split)
    assert len(data) == len(expected)
    for row, sample in enumerate(data):
        assert set(sample) == set(expected[row])
        for key, found in sample.items():
            # TensorFlow's JPEG decoder rounds differently.
            wanted = (by_pillow if key == "jpeg" else expected)[row][key]
            if "ragged" in wanted:
                assert_same(found, [np.array(inner, wanted["dtype"]) for inner in wanted["ragged"]])
            elif wanted["dtype"] == "bytes(utf8)":
                assert found == wanted["data"]
            else:
                assert_same(found, np.array(wanted["data"], wanted["dtype"]).reshape(wanted["shape"]))


def test_records_that_cross_block_boundaries():
    batch = bw.open(TFDS / "array_record" / "blocks")[::-1]
    found = [{"id": i, "length": len(blob), "sha256": sha256(blob)} for blob, i in zip(*batch.values(), strict=True)]
    assert found[::-1] == recorded("blocks.array_record")["train"]


def test_class_names_come_from_their_files():
    fields = bw.open(TFDS / "tfrecord" / "kinds").fields
    assert fields["label"].classes == ("cat", "dog", "émeu")
    assert fields["objects/label"].classes == ("a", "b")
    assert fields["label_nonames"].classes is None


@both_forms
@pytest.mark.parametrize("name", ["kinds", "hard"])
@pytest.mark.parametrize("decode", [True, False])
def test_repeated_rows_are_the_callers_to_change(form, name, decode):
    data = bw.open(TFDS / form / name, split="train", decode=decode)
    for key, values in data[[1, 1]].items():
        for array in arrays_in(values[0]):
            assert array.flags.c_contiguous, key
            array[...] = 1
        assert_same(values[1], data[1][key])
    assert all(len(values) == 0 for values in data[[]].values())


def test_image_options_apply():
    path = TFDS / "array_record" / "kinds"
    files = bw.open(path, split="train", decode=False)[0]
    assert_same(bw.open(path, split="train")[0]["jpeg"], np.asarray(Image.open(io.BytesIO(files["jpeg"]))))
    grey = np.asarray(Image.open(io.BytesIO(files["gray"])).convert("RGB"))
    assert_same(bw.open(path, split="train", mode="RGB")[0]["gray"], grey)
    hard = bw.open(TFDS / "array_record" / "hard", mode="L")[1]
    assert hard["frames"].shape == (2, 2, 2)
    assert hard["depth"].dtype == np.float32
    with pytest.raises(TypeError, match="records"):
        bw.open(path, records="*")


@both_forms
def test_one_read_serves_every_field(form, store_reads):
    data = bw.open(TFDS / form / "kinds", split="train[1:]")
    data[:]
    store_reads.clear()
    data.select("id")[[4, 0]]
    for_one_field = sum(store_reads)
    store_reads.clear()
    data[[4, 0]]
    assert sum(store_reads) == for_one_field > 0


@both_forms
@pytest.mark.parametrize("name", ["kinds", "hard"])
def test_pickled_closed_and_shared_between_threads(form, name):
    data = bw.open(TFDS / form / name, split="all")
    expected = data[:]
    data.close()
    assert_same(data[:], expected)
    copy = pickle.loads(pickle.dumps(data))
    with ThreadPoolExecutor(4) as pool:
        for batch in pool.map(lambda _: copy[:], range(8)):
            assert_same(batch, expected)


@both_forms
def test_a_shuffled_loader_gives_every_row(form):
    data = bw.open(TFDS / form / "imagenet_resized", split="train").with_index()
    with bw.Loader(data, 32, shuffle=True, num_workers=2) as loader:
        batches = list(loader)
    assert sorted(np.concatenate([batch["index"] for batch in batches])) == list(range(125))
    for batch in batches:
        assert_same(batch, data[batch["index"]])


_DIGEST = """
    import hashlib, sys, batchwell as bw
    from pathlib import Path
    for name in sorted(Path(sys.argv[1]).glob("*/[bi]*")):
        data = bw.open(name, split="train", decode=False)
        first, second = data[[5, 0, 2, 2, -1]].values()
        print(hashlib.sha256(b"".join(map(bytes, first))).hexdigest(), second)
    print([name for name in sys.modules if name.startswith(("tensorflow", "array_record", "google.protobuf"))])
"""


def test_reading_needs_neither_tensorflow_nor_native_functions():
    native = run_python(_DIGEST, TFDS)
    assert native.count("\n") == 4
    assert native.endswith("[]\n")
    assert run_python(_DIGEST, TFDS, env={"BATCHWELL_NO_NATIVE": "1"}) == native
