"""Runs a case, and puts what it gives in the form in which it is recorded."""

import hashlib
import json

import numpy as np

from tests.released.inputs import RELEASED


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


def two_epochs(case):
    """Return the Stream of a case's first two epochs."""
    stream = Stream(case)
    with case.loader() as loader:
        for _ in range(2):
            for batch in loader:
                stream.add(batch)
    return stream
