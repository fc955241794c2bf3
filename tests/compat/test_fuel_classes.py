import pickle
import shutil

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell.compat.fuel import (
    DataStream,
    H5PYDataset,
    PytablesDataset,
    SequentialExampleScheme,
    SequentialScheme,
    ShuffledExampleScheme,
    ShuffledScheme,
    cross_validation,
)
from tests.support import DATA, assert_same

SLICES, VLEN, PYTABLES = (DATA / "fuel" / name for name in ("slices.hdf5", "vlen.hdf5", "pytables_plain.h5"))


def file_rows(batch):
    return (batch[0][:, 0, 0, 0] // 100).tolist()


def requests(scheme):
    return list(scheme.get_request_iterator())


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("path", [SLICES, VLEN])
def test_editing_a_batch_leaves_the_dataset_alone(path, in_memory):
    dataset = H5PYDataset(path, ("train",), load_in_memory=in_memory)
    expected = [sample.copy() for sample in dataset.get_data(None, slice(0, 2))[0]]
    dataset.get_data(None, slice(0, 2))[0][0][...] = 7
    dataset.get_data(None, 1)[0][...] = 7
    assert_same(list(dataset.get_data(None, slice(0, 2))[0]), expected)


def test_kept_batches_do_not_change(tmp_path):
    values = np.repeat(np.arange(30, dtype="u1"), 1 << 16).reshape(30, -1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = values
        file.attrs["split"] = H5PYDataset.create_split_array({"train": {"x": (0, 30)}})
    stream = DataStream(H5PYDataset(tmp_path / "a.h5", ("train",)), iteration_scheme=SequentialScheme(30, 2))
    assert_same(np.concatenate([x for (x,) in stream.get_epoch_iterator()]), values)


def test_one_source_comes_in_the_same_order_as_both():
    path, both = DATA / "fuel" / "offsets.hdf5", ("train", "test")
    (targets,) = H5PYDataset(path, both, sources=("targets",)).get_data(None, slice(None))
    assert targets[:, 0].tolist() == file_rows(H5PYDataset(path, both).get_data(None, slice(None)))


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_pickle_holds_neither_data_nor_handles(tmp_path, monkeypatch, in_memory):
    monkeypatch.chdir(DATA / "fuel")
    with h5py.File("slices.hdf5") as file:
        dataset = H5PYDataset(file, ("test",), subset=[4, 1], load_in_memory=in_memory)
        features = dataset.get_data(None, [0, 1])[0]
        saved = pickle.dumps(dataset)
    monkeypatch.chdir(tmp_path)
    assert features.tobytes() not in saved
    copy = pickle.loads(saved)
    assert file_rows(copy.get_data(None, [1, 0])) == [20, 17]
    assert (copy.data_sources is not None) == in_memory


def test_a_pickle_notices_a_shorter_file(tmp_path):
    path = shutil.copy(SLICES, tmp_path)
    saved = pickle.dumps(H5PYDataset(path, ("test",)))
    with h5py.File(path, "r+") as file:
        del file["targets"]
        file["targets"] = [[1]]
    with pytest.raises(bw.DataError, match="changed"):
        pickle.loads(saved).get_data(None, 0)


def test_a_file_in_memory_with_any_names_and_equal_shapes():
    with h5py.File("unused", "w", driver="core", backing_store=False) as file:
        file["größe"] = np.fromiter([np.arange(4, dtype="u1")] * 2, h5py.vlen_dtype("u1"))
        file["shapes"], file["rows"], file["name"] = [[2, 2], [2, 2]], [1, 0], ["a", "é"]
        file["shapes"].make_scale("shapes")
        file["größe"].dims[0].attach_scale(file["shapes"])
        entry = (-1, -1, file["rows"].ref, "ééé")
        file.attrs["split"] = H5PYDataset.create_split_array({"übung": {"größe": entry, "name": (0, 2)}, "b": {}})
        assert file.attrs["split"]["comment"][0].decode() == "ééé"
        assert H5PYDataset.get_all_splits(file) == ("übung", "b")
        assert H5PYDataset.get_provided_sources(file, "b") == ()
        dataset = H5PYDataset(file, ["übung"], load_in_memory=True)
        images, names = dataset.get_data(None, [0, 1])
        assert (images.shape, images[0].tolist(), names.tolist()) == ((2,), [[0, 1], [2, 3]], ["é", "a"])
        assert dataset.source_shapes[0].tolist() == [[2, 2], [2, 2]]
        pickle.loads(pickle.dumps(DataStream(dataset, iteration_scheme=SequentialScheme(2, 1)))).close()
        assert file


def test_other_drivers_go_through_h5py(tmp_path):
    with h5py.File(tmp_path / "a", "w", driver="split") as file:
        file["x"] = np.arange(3)
        file.attrs["split"] = H5PYDataset.create_split_array({"train": {"x": (1, 3)}})
    assert H5PYDataset(tmp_path / "a", ("train",), driver="split").get_data(None, [1, 0])[0].tolist() == [2, 1]


def test_subsets_describe_the_rows_of_each_source():
    with h5py.File(SLICES) as file:
        (run,) = H5PYDataset.get_subsets(file, ["valid", "train"], ["targets"])
        (apart,) = H5PYDataset.get_subsets(file, ["unlabeled", "valid"], ["features"])
    assert (run.list_or_slice, run.is_list, run.original_num_examples) == (slice(0, 16), False, 22)
    assert (apart[[4, 0]], apart.is_list, apart.num_examples, apart.is_empty) == ([22, 12], True, 12, False)


def test_a_file_without_a_split_table_says_what_to_do():
    with pytest.raises(ValueError, match="create_split_array"):
        H5PYDataset(PYTABLES, ("train",))


def test_a_dataset_is_a_python_sequence():
    dataset = H5PYDataset(SLICES, ("test",))
    assert [features[0, 0, 0] // 100 for features, _ in dataset] == list(range(16, 22))
    assert_same(dataset[-1], dataset.get_data(None, len(dataset) - 1))


def test_subclasses_declare_default_transformers():
    class Tagged(H5PYDataset):
        default_transformers = ((lambda stream, first, second: (stream, first, second), [1], {"second": 2}),)

    dataset = Tagged(SLICES, ("test",), sources=("targets",), axis_labels={"targets": ("batch", "label")})
    stream, *arguments = DataStream.default_stream(dataset, iteration_scheme=SequentialExampleScheme(6))
    assert (arguments, stream.axis_labels, stream.produces_examples) == ([1, 2], {"targets": ("label",)}, True)
    assert dataset.default_axis_labels["targets"] == ("batch", "index")
    assert dataset.filter_sources(("x", "y")) == ("y",)


def test_sequential_schemes():
    assert requests(SequentialScheme(5, 2)) == [[0, 1], [2, 3], [4]]
    assert requests(SequentialScheme(examples=np.array([7, 3, 1]), batch_size=2)) == [[7, 3], [1]]
    assert requests(SequentialExampleScheme(3)) == [0, 1, 2]


def test_shuffled_schemes_draw_each_epoch_from_seed_one():
    rng, batches, examples = np.random.RandomState(1), ShuffledScheme(7, 3), ShuffledExampleScheme(7)
    for _ in range(2):
        order = rng.permutation(7).tolist()
        assert (requests(batches), requests(examples)) == ([order[:3], order[3:6], order[6:]], order)
    order = np.random.RandomState(3).permutation(7).tolist()
    scheme = ShuffledScheme(7, 4, rng=np.random.RandomState(3), sorted_indices=True)
    assert requests(scheme) == [sorted(order[:4]), sorted(order[4:])]


def test_cross_validation():
    folds = [tuple(map(requests, pair)) for pair in cross_validation(SequentialScheme, 4, 2, batch_size=3)]
    assert folds == [([[2, 3]], [[0, 1]]), ([[0, 1]], [[2, 3]])]
    uneven = cross_validation(SequentialExampleScheme, 5, 2, strict=False)
    assert [(requests(valid), size) for _, valid, size in uneven] == [([0, 1], 2), ([2, 3, 4], 3)]
    with pytest.raises(ValueError, match="strict=False"):
        next(cross_validation(SequentialExampleScheme, 5, 2))


@pytest.mark.parametrize("scheme", [ShuffledScheme(12, 5), ShuffledExampleScheme(12), SequentialExampleScheme(12)])
def test_pickling_an_epoch_resumes_it_and_those_that_follow(scheme):
    stream = DataStream(H5PYDataset(SLICES, ("train",)), iteration_scheme=scheme)
    epoch = stream.get_epoch_iterator(as_dict=True)
    assert list(next(epoch)) == ["features", "targets"]
    stream_copy, epoch_copy = pickle.loads(pickle.dumps((stream, epoch)))
    assert_same(list(epoch_copy), list(epoch))
    assert_same(list(next(stream_copy.iterate_epochs())), list(stream.get_epoch_iterator()))
    stream.reset()
    stream.close()


def test_a_pytables_dataset_streams_pickles_and_reopens():
    dataset = PytablesDataset(PYTABLES, ("y", "flat"), 37)
    assert [flat for _, flat in dataset.get_example_stream().get_epoch_iterator()] == [37, 38, 39]
    handle = dataset.h5file
    copy = pickle.loads(pickle.dumps(dataset))
    dataset.close_file()
    assert not handle
    assert (len(copy.nodes), copy.nodes[1].nrows, copy.nodes[1][-1], copy.stop) == (2, 40, 39, 40)
    dataset.open_file(PYTABLES)
    assert dataset.get_data(request=[2])[1].tolist() == [39]
    with pytest.raises(ValueError, match="request must be"):
        dataset.get_data(None, True)


def test_a_failed_pytables_dataset_leaves_the_file_closed(tmp_path):
    path = shutil.copy(PYTABLES, tmp_path)
    with pytest.raises(ValueError, match="has 40 rows") as caught:
        PytablesDataset(path, ("y",), stop=41)
    with h5py.File(path, "r+") as file:
        assert file.mode == "r+", caught


def test_pytables_values_are_those_of_pytables(tmp_path):
    tables = pytest.importorskip("tables")
    rows = np.array([(True, b"ab", (1, 2)), (False, b"c", (3, 4))], [("ok", "?"), ("s", "S3"), ("v", "i2", 2)])
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_table("/Data", "table", rows, createparents=True)
        for name, atom, value in [("raw", tables.VLStringAtom(), b"\xff"), ("text", tables.VLUnicodeAtom(), "é")]:
            array = file.create_vlarray("/Data", name, atom)
            array.append(value)
            array.append(value * 2)
    batch = PytablesDataset(tmp_path / "a.h5", ("table", "raw", "text")).get_data(None, [1, 0])
    assert_same(batch, [rows[::-1], [b"\xff\xff", b"\xff"], ["éé", "é"]])
