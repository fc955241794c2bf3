"""Runs a case, and puts what it gives in the form in which it is recorded."""

import contextlib
import hashlib
import json
import warnings

import numpy as np

import batchwell as bw
from tests.released.inputs import RELEASED

MEMORIES = [round(150 * 1.6**power) for power in range(22)]


def recorded(name):
    path = RELEASED / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def values_path(name):
    return RELEASED / "values" / f"{name}.npz"


def describe(value, rounded=None):
    """Return the types, shapes and bytes in `value` as plain data. With a list as `rounded`, arrays go there."""
    if isinstance(value, dict):
        return {str(key): describe(item, rounded) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *(describe(item, rounded) for item in value)]
    if not isinstance(value, np.ndarray | np.generic):
        return ascii(value)
    if value.dtype.hasobject:
        return ["object", value.shape, describe(value.tolist(), rounded)]
    if value.dtype.names:
        return {name: describe(value[name], rounded) for name in value.dtype.names}
    if rounded is not None:
        rounded.append(value.flatten())
        return [value.dtype.str, value.shape]
    return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]


def digest(description):
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:8]


class Stream:
    """Collects a digest of each field of each batch, and the values of fields that are compared within a tolerance."""

    def __init__(self, case):
        self.exact = case.within is None
        self.digests, self.values = {}, []

    def add(self, batch):
        parts = batch if isinstance(batch, dict) else {"batch": batch}
        if isinstance(batch, list | tuple):
            parts = {f"{type(batch).__name__} {place}": part for place, part in enumerate(batch)}
        for place, (name, part) in enumerate(parts.items()):
            # The second of a pair of outputs is a mask, and masks are always exact.
            rounded = None if self.exact or place else self.values
            self.digests.setdefault(name, []).append(digest(describe(part, rounded)))


@contextlib.contextmanager
def loader_of(data, batch_size, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* do not fit in memory", UserWarning)
        warnings.filterwarnings("ignore", ".* fills the image with", UserWarning)
        with bw.Loader(data, batch_size or len(data) // 4 + 1, **options) as loader:
            yield loader


def fields_of(data):
    fields = data.fields if isinstance(data, bw.Dataset) else {}
    return [[name, str(f.dtype), f.shape, f.axes, f.kind, f.classes] for name, f in fields.items()]


def run(case):
    """Return the entry for two epochs of a case, with the state in the middle of the first, and the inexact values."""
    data, stream = case.data(), Stream(case)
    with loader_of(data, case.batch_size, **case.options) as loader:
        entry = {"fields": digest(fields_of(data)), "steps": len(loader), "step": len(loader) // 2}
        for step, batch in enumerate(loader, 1):
            stream.add(batch)
            if step == entry["step"]:
                entry["state"] = loader.state_dict()
        for batch in loader:
            stream.add(batch)
        entry |= {"last_state": loader.state_dict(), "shuffle": loader.stats()["shuffle"], "digests": stream.digests}
    return json.loads(json.dumps(entry)), stream.values


def resume(case, state):
    """Return the rest of the state's epoch and all of the next."""
    stream = Stream(case)
    with loader_of(case.data(), case.batch_size, **case.options) as loader:
        loader.load_state_dict(state)
        for _ in range(2):
            for batch in loader:
                stream.add(batch)
    return stream


def orders(source):
    """Return a digest of the order's fingerprint for each of MEMORIES. It shows the blocks and the window's size."""
    data, found = source(), {}
    for shuffle in (True, "blocks"):
        for memory in MEMORIES:
            with loader_of(data, 1, shuffle=shuffle, memory=memory, num_workers=0) as loader:
                order = loader.state_dict()["fingerprint"]["order"]
            found.setdefault(str(shuffle), []).append(order if order == "full" else digest(order))
    return found
