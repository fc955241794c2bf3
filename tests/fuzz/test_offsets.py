import os

import numpy as np

import batchwell as bw
from tests.formats.test_offsets import GRAPHS, JOIN, flat, random_graphs, write
from tests.fuzz.test_sparse import mutated

ROUNDS = int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", "300"))
SEED = int(os.environ.get("BATCHWELL_FUZZ_SEED", "0"))


def joined_edges(arrays):
    """Return the edges of all the graphs as one graph's, or None if the arrays are unsound."""
    cuts = []
    for name, total in (("ptr", len(arrays["x"])), ("edge_ptr", arrays["edge_index"].shape[1])):
        offsets = arrays[name].tolist()
        offsets = [0, *offsets] if len(offsets) == len(arrays["y"]) else offsets
        if offsets[0] != 0 or offsets[-1] != total or offsets != sorted(offsets):
            return None
        cuts.append(offsets)
    edges, (nodes, starts) = [], cuts
    for graph in range(len(arrays["y"])):
        for edge in arrays["edge_index"].T[starts[graph] : starts[graph + 1]].tolist():
            if not all(0 <= node < nodes[graph + 1] - nodes[graph] for node in edge):
                return None
            edges.append([node + nodes[graph] for node in edge])
    return edges


def test_graphs_are_refused_exactly_when_they_are_unsound(tmp_path):
    rng, outcomes = np.random.default_rng(SEED), set()
    for number in range(ROUNDS // 2):
        arrays = flat(random_graphs(rng, 8))
        name = rng.choice(["ptr", "edge_ptr", "edge_index"])
        arrays[name] = np.resize(mutated(arrays[name].ravel(), rng), arrays[name].shape)
        path = write(tmp_path / f"{number}.h5", arrays, **({"compression": "gzip"} if number % 2 else {}))
        try:
            with bw.open(path, **GRAPHS) as data:
                edges, message = (
                    bw.Loader(data, 8, transforms=JOIN).batch(slice(None))["edge_index"].tolist(),
                    path.name,
                )
        except bw.DataError as error:
            edges, message = None, str(error)
        outcomes.add(edges is None)
        assert edges == joined_edges(arrays)
        assert path.name in message
    assert outcomes == {True, False}
