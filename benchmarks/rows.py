"""What a row of the benchmark is made of: generated data, contenders and targets."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np


@dataclass(frozen=True)
class Data:
    """A folder of generated files. `write` takes the empty folder and a seeded generator."""

    name: str
    write: Callable

    def build(self, parent):
        """Return the folder under `parent`, written unless it is there."""
        folder, unfinished = parent / self.name, parent / f"{self.name}.partial"
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            self.write(unfinished, np.random.default_rng(0))
            unfinished.rename(folder)
        return folder


def generated(name):
    """Decorate a function that writes files, which makes it the `Data` of this name."""
    return partial(Data, name)


@dataclass(frozen=True)
class Contender:
    """Batchwell, a peer, or something that only gives a bound, such as a floor."""

    prepare: Callable  # takes the data's folder, and returns a trial
    needs: str | None = None  # a module, without which it is left out
    data: Data | None = None  # if not the row's
    is_ours: bool = False
    is_peer: bool = False

    def on(self, data):
        return replace(self, data=data)


class Target:
    """`name` should reach `ratio` times the best rate of `against`, or else of the peers. None only reports it."""

    def __init__(self, name, ratio, *against):
        self.name, self.ratio, self.against = name, ratio, against


@dataclass(frozen=True)
class Row:
    """Contenders that take turns, and are compared with each other."""

    data: Data
    contenders: dict[str, Contender]
    targets: tuple[Target, ...] = ()
    # A row that has these shows seconds in place of rates. They are the most that some contenders may take.
    time_limits: dict[str, float] | None = None
    has_baseline: bool = True
    # Whether its targets are ratios of CPU time, and not of rates.
    by_cpu_time: bool = False

    def data_of(self, name):
        return self.contenders[name].data or self.data

    def fastest(self, rates, names=()):
        """Return the fastest of `names`, or else of the peers, or None if none of them has a rate."""
        names = names or [name for name, contender in self.contenders.items() if contender.is_peer]
        return max((name for name in names if name in rates), key=rates.get, default=None)
