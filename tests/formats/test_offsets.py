"""Tests arrays that hold samples end to end, and the batches of graphs that `Concatenate` makes of them."""

import pickle

import h5py
import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same

OFFSETS = {"x": "ptr", "edge_index": "edge_ptr"}
GRAPHS = {"offsets": OFFSETS, "axes": {"edge_index": "cn"}}
JOIN = T.Concatenate(["x"], indices={"edge_index": "x"})


def random_graphs(rng, count):
    """Some have no edges, and some not even nodes."""
    nodes = rng.integers(0, 7, count)
    edges = rng.integers(0, 9, count) * (nodes > 0)
    return [
        {"x": rng.random((n, 3), np.float32), "edge_index": rng.integers(max(n, 1), size=(2, e), dtype="i4"), "y": y}
        for n, e, y in zip(nodes, edges, rng.random(count), strict=True)
    ]


def flat(graphs):
    return {
        "x": np.concatenate([graph["x"] for graph in graphs]),
        "edge_index": np.concatenate([graph["edge_index"] for graph in graphs], axis=1),
        "ptr": np.cumsum([0, *(len(graph["x"]) for graph in graphs)]),
        "edge_ptr": np.cumsum([0, *(graph["edge_index"].shape[1] for graph in graphs)]),
        "y": np.array([graph["y"] for graph in graphs]),
    }


def write(path, arrays, **options):
    if path.suffix == ".npz":
        (np.savez_compressed if options else np.savez)(path, **arrays)
    elif path.suffix == ".zarr":
        group = pytest.importorskip("zarr").open_group(path, mode="w")
        for name, values in arrays.items():
            group.create_array(name, data=values, chunks=tuple(min(size, 16) for size in values.shape))
    else:
        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, **options)
    return path


STORES = [("h5", {}), ("h5", {"compression": "gzip"}), ("npz", {}), ("npz", {"compression": "zip"}), ("zarr", {})]


@pytest.mark.parametrize(("suffix", "options"), STORES)
def test_batches_of_graphs_equal_pygs(suffix, options, tmp_path):
    torch, pyg = pytest.importorskip("torch"), pytest.importorskip("torch_geometric.data")
    graphs = random_graphs(np.random.default_rng(0), 60)
    for number, part in enumerate([graphs[:25], graphs[25:35], graphs[35:]]):
        write(tmp_path / f"{number}.{suffix}", flat(part), **options)
    data = pickle.loads(pickle.dumps(bw.open(tmp_path / f"*.{suffix}", **GRAPHS)))
    assert sorted(data.fields) == ["edge_index", "x", "y"]
    assert_same(data[30]["edge_index"], graphs[30]["edge_index"].T)
    loader = bw.Loader(data.with_index(), 7, shuffle=True, seed=1, transforms=JOIN)
    for batch in [*loader, *loader]:
        tensors = ({name: torch.as_tensor(value) for name, value in graphs[row].items()} for row in batch["index"])
        expected = pyg.Batch.from_data_list([pyg.Data(**graph) for graph in tensors])
        assert_same(batch["x"], expected.x.numpy())
        assert_same(batch["edge_index"].T, expected.edge_index.long().numpy())
        assert_same(batch["x_batch"], expected.batch.numpy())
        assert_same(batch["x_ptr"], expected.ptr.numpy())
        assert_same(batch["y"], expected.y.numpy())


@pytest.mark.parametrize(
    ("numbers", "labels", "lengths"),
    [
        ([0, 2, 2, 5], None, [2, 0, 3]),
        ([2, 2, 5], None, [2, 0, 3]),
        ([0, 2, 5], 2, [2, 3]),
        ([0, 2, 5], 3, [0, 2, 3]),
    ],
)
def test_other_fields_tell_offsets_from_ends(numbers, labels, lengths, tmp_path):
    arrays = {"hits": np.arange(5.0), "stops": np.array(numbers, np.uint32)}
    path = write(tmp_path / "a.h5", arrays | ({"y": np.arange(labels)} if labels else {}))
    assert list(map(len, bw.open(path, offsets={"hits": "stops"}).column("hits"))) == lengths


def test_each_group_has_its_own_offsets_and_fields_may_be_renamed(tmp_path):
    graphs = random_graphs(np.random.default_rng(1), 9)
    splits = {"train": graphs[:6], "test": graphs[6:]}
    path = write(tmp_path / "a.h5", {f"{s}/{n}": v for s, part in splits.items() for n, v in flat(part).items()})
    test = bw.open(path, split="test", fields={"nodes": "x", "y": "y"}, offsets={"nodes": "ptr"})
    assert_same(test.column("nodes"), [graph["x"] for graph in graphs[6:]])
    by_path = bw.open(path, fields={"nodes": "/train/x"}, offsets={"nodes": "/train/ptr"})
    assert_same(by_path.column("nodes"), [graph["x"] for graph in graphs[:6]])


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ([0, 3, 2, 5], "row 1: it ends at 2, which is before its start at 3"),
        ([0, 2, 9, 9], "row 1: it ends at 9, which is past the 5 values"),
        ([0, 1, 2, 4], "row 2: the last row ends at 4, but there are 5 values"),
        ([0.0, 5.0], "flat array of at most"),
    ],
)
def test_bad_offsets_name_the_file_and_the_row(numbers, cause, tmp_path):
    path = write(tmp_path / "a.h5", {"x": np.arange(5), "ptr": np.array(numbers)})
    with pytest.raises(bw.DataError, match=f"a.h5.*{cause}"):
        bw.open(path, offsets={"x": "ptr"})


def test_no_array_of_a_graph_is_left_out_or_cut_the_wrong_way(tmp_path):
    path = write(tmp_path / "a.h5", flat(random_graphs(np.random.default_rng(2), 40)))
    with pytest.raises(bw.DataError, match=r"differ in length.*offsets="):
        bw.open(path)
    with pytest.raises(bw.DataError, match=r"differ in length.*'edge_index' has 2"):
        bw.open(path, offsets={"x": "ptr"})
    with pytest.raises(bw.DataError, match=r"axes=\{'edge_index': 'cn'\}"):
        bw.open(path, offsets=OFFSETS)
    with pytest.raises(ValueError, match="offsets=: 'nodes'"):
        bw.open(path, fields=["y"], offsets={"nodes": "ptr"})
    with pytest.raises(ValueError, match="offsets for 'x': 'pt'"):
        bw.open(path, offsets={"x": "pt"})


def test_an_edge_outside_its_graph_names_the_file_and_the_row(tmp_path):
    arrays = {"x": np.zeros((5, 1)), "ptr": np.array([0, 2, 5]), "edge_ptr": np.array([0, 1, 2])}
    path = write(tmp_path / "a.h5", arrays | {"edge_index": np.array([[0, 1], [1, 3]])})
    with pytest.raises(bw.DataError, match=r"'edge_index' holds 3, but 'x' has 3 items.*a\.h5, row 1"):
        next(iter(bw.Loader(bw.open(path, **GRAPHS), 2, transforms=JOIN)))


def test_rows_that_fill_a_last_batch_are_empty():
    data = bw.from_arrays({"x": [np.ones(length) for length in (1, 2, 3)]})
    *_, last = bw.Loader(data, 2, pad_last=True, transforms=T.Concatenate(["x"]))
    assert last["x_ptr"].tolist() == [0, 3, 3]


def test_graphs_survive_packing_and_recipes(tmp_path):
    graphs = random_graphs(np.random.default_rng(3), 20)
    write(tmp_path / "a.h5", flat(graphs))
    (tmp_path / "recipe.yaml").write_text(
        "version: 1\n"
        "data: {source: a.h5, offsets: {x: ptr, edge_index: edge_ptr}, axes: {edge_index: cn}}\n"
        "train: {batch_size: 20, shuffle: false,"
        " transforms: [{Concatenate: {names: [x], indices: {edge_index: x}}}]}\n"
    )
    bw.write(tmp_path / "packed.h5", bw.open(tmp_path / "a.h5", **GRAPHS))
    (expected,) = bw.Loader(bw.open(tmp_path / "packed.h5"), 20, transforms=JOIN)
    (batch,) = bw.Recipe.load(tmp_path / "recipe.yaml").loader("train")
    assert_same(batch["edge_index"], expected["edge_index"])
    assert_same(batch["x"], flat(graphs)["x"])


@pytest.mark.parametrize(("edge_counts", "axes"), [((3, 3, 3), None), ((3, 1, 4), None), ((2, 2, 2), "ct")])
def test_edges_of_two_by_e_in_a_group_for_each_graph_are_joined_by_edge(edge_counts, axes, tmp_path):
    edges = [np.arange(2 * count).reshape(2, count) % 3 for count in edge_counts]
    arrays = {f"mol_{n}/edge_index": part for n, part in enumerate(edges)}
    path = write(tmp_path / "a.h5", arrays | {f"mol_{n}/x": np.zeros((3, 4)) for n in range(3)})
    (batch,) = bw.Loader(bw.open(path, axes=axes and {"edge_index": axes}), 3, transforms=JOIN)
    assert_same(batch["edge_index"].T, np.concatenate([part + 3 * n for n, part in enumerate(edges)], axis=1))
    if axes:
        with pytest.raises(ValueError, match="2 x 2, which may"):
            bw.Loader(bw.open(path), 3, transforms=JOIN)


@pytest.mark.parametrize("arrays", [{"stops": [0, 2, 5], "id": [7, 8, 9]}, {"cumulative_length": [0, 2, 5]}])
def test_the_choice_of_fields_does_not_change_the_rows(arrays, tmp_path):
    path = write(tmp_path / "a.h5", {"x": np.arange(5.0), **arrays})
    assert list(map(len, bw.open(path, fields=["x"], offsets={"x": next(iter(arrays))}).column("x"))) == [0, 2, 3]
