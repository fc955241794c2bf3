"""Decides which remote fields are fetched in runs of rows, since a request for each small row is slow and costly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from batchwell.dataset.blocks import Blocks, in_runs
from batchwell.dataset.column import Column

# As with those in `budget`, `old_states` depends on these.
RUN_BYTES = 1 << 20
_MOST_COMPRESSION = 4  # that makes a run longer, since the cache holds it decoded
_FEWEST_RUNS = 128  # in memory, and among several ranks


class Sharing(NamedTuple):
    """How a loader may go about remote rows."""

    # Whether its order may be one of blocks. A full shuffle's or a sampler's may not.
    in_blocks: bool = True
    # Whether other ranks take some of the rows. Runs that are kept would then have each rank fetch them all.
    among_ranks: bool = False


ALONE = Sharing()


class RemoteRuns(NamedTuple):
    """The runs of each field that has some. Those in `together` must all be streamed."""

    blocks: dict[str, Blocks]
    together: list[str]


def _rows_in_run(column: Column) -> int:
    storage = column.storage()
    size = RUN_BYTES * min(storage.compression, _MOST_COMPRESSION)
    return 1 if storage.neighbours == "none" else int(size // max(1, column.row_bytes()))


def remote_runs(
    columns: Mapping[str, Column], sizes: Mapping[str, int], blocks: Mapping[str, Blocks], memory: int, sharing: Sharing
) -> RemoteRuns:
    """Return the runs of stored `columns`, whose rows have `sizes`, and of which some are decoded in `blocks`."""
    remote = sorted((name for name, column in columns.items() if column.is_remote()), key=sizes.__getitem__)
    if not remote:
        return RemoteRuns({}, [])
    length, largest = len(columns[remote[0]]), remote[-1]
    neighbours = {name: columns[name].storage().neighbours for name in remote}
    grouped = [name for name in remote if neighbours[name] != "none" or name in blocks]
    total = sum(sizes[name] for name in {*grouped, *blocks})
    is_kept = total * length <= memory and not sharing.among_ranks
    if not grouped or not (is_kept or sharing.in_blocks):
        return RemoteRuns({}, [])
    most = length if is_kept else min(memory // total, length if sharing.among_ranks else 1 << 62) // _FEWEST_RUNS

    def runs_of(name: str, most: int) -> Blocks | None:
        return in_runs(columns[name], name, blocks.get(name), min(_rows_in_run(columns[name]), most))

    lead = runs_of(largest, most) if largest in grouped else None
    chosen, together = dict[str, Blocks](), []
    for name in grouped:
        # A field that lies among the largest one's bytes comes with them. A small one that lies apart is kept whole.
        is_minor = name != largest and sizes[name] * length <= memory // 16
        is_coarser = lead is not None and name in blocks and len(blocks[name]) < len(lead)
        lies_apart = neighbours[name] == "rows" and not (sharing.among_ranks and lead is not None)
        if is_minor and (is_coarser or lies_apart):
            runs = runs_of(name, length)
        elif lead is not None:
            runs = lead if name == largest else blocks.get(name) or lead
            if not is_kept:
                together.append(name)
        else:
            continue
        if runs:
            chosen[name] = runs
    return RemoteRuns(chosen, together)
