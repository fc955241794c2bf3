"""Seeds the random generators that users' code draws from: the global ones, and those that its objects hold."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from batchwell._native.hashing import derive_key, digest

T = TypeVar("T")

# The search for held generators is breadth-first, so these limits cut off only data and the depths of libraries.
_MOST_OBJECTS = 5000
_MOST_ITEMS = 100
# A Mersenne Twister has 624 words and a position.
_TWISTER_BYTES = 4 * 625


class _Access(NamedTuple):
    """The three things that can be done with a generator of any library."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


class _LegacyState:
    """Reads the state of NumPy's global generator, which is slow, again only if that has changed."""

    def __init__(self) -> None:
        self._memory: bytes | None = None
        self._state: dict[str, Any] = {}

    def __call__(self) -> dict[str, Any]:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        memory = None
        if type(bits) is np.random.MT19937:
            memory = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
        # A spare normal deviate lies outside that memory, and is used up without a change to it.
        if memory is None or memory != self._memory or self._state["has_gauss"]:
            state: Any = np.random.get_state(legacy=False)
            if memory:
                # NumPy sets a list three times as fast as an array.
                state["state"]["key"] = state["state"]["key"].tolist()
            self._memory, self._state = memory, state
        return self._state


def _access_to(value: Any) -> _Access | None:
    """Return how to save, restore and seed a generator, or None if `value` is not one."""
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Access(value.getstate, value.setstate, value.seed)
    if issubclass(kind, np.random.RandomState):
        get_state = functools.partial(value.get_state, legacy=False)
        # Its seeds have 32 bits, and a key has 63.
        return _Access(get_state, value.set_state, lambda key: value.seed(key >> 31))
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        set_state = functools.partial(setattr, bits, "state")
        return _Access(lambda: bits.state, set_state, lambda key: set_state(type(bits)(key).state))
    if torch and kind is torch.Generator and value.device.type == "cpu":
        return _Access(value.get_state, value.set_state, value.manual_seed)
    return None


class Generators:
    """Some generators that are seeded together. Each mixes its `salt` into the key."""

    def __init__(self, accesses: Sequence[_Access], salts: Sequence[int]) -> None:
        self._accesses, self._salts = accesses, salts

    def __len__(self) -> int:
        return len(self._accesses)

    def seed(self, key: int) -> None:
        """Seed them all from a 63-bit key."""
        for access, salt in zip(self._accesses, self._salts, strict=True):
            access.seed(key ^ salt)

    def call(self, key: int, work: Callable[[], T]) -> T:
        """Return what `work` gives when they are seeded from `key`. The rest of the program's draws are undisturbed."""
        states = [access.get_state() for access in self._accesses]
        try:
            self.seed(key)
            return work()
        finally:
            for access, state in zip(self._accesses, states, strict=True):
                access.set_state(state)


@functools.cache
def _global_generators(torch: Any) -> Generators:
    of_numpy = _Access(_LegacyState(), np.random.set_state, lambda key: np.random.seed(key >> 31))
    accesses = [_Access(random.getstate, random.setstate, random.seed), of_numpy]
    if torch and (of_torch := _access_to(torch.default_generator)):
        accesses.append(of_torch)
    return Generators(accesses, [0] * len(accesses))


def global_generators() -> Generators:
    """Return the global generators of Python, NumPy and, if it is imported, torch."""
    torch = sys.modules.get("torch")
    return _global_generators(torch if hasattr(torch, "default_generator") else None)


def _is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("batchwell", "numpy", "torch")


def _reachable_from(value: Any) -> Iterable[object]:
    """Return what an object holds. Of users' classes and functions, that includes the globals that they name."""
    if isinstance(value, types.ModuleType):
        return ()
    if isinstance(value, type):
        return () if _is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    if isinstance(value, types.FunctionType):
        codes = [value.__code__, *(code for code in value.__code__.co_consts if isinstance(code, types.CodeType))]
        names = () if _is_library(value.__module__) else (name for code in codes for name in code.co_names)
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *map(value.__globals__.get, names)]
    if isinstance(value, list | tuple | dict | set):
        return itertools.islice(dict.values(value) if isinstance(value, dict) else value, _MOST_ITEMS)
    return gc.get_referents(value)[:_MOST_ITEMS]


def held_generators(code: Iterable[object]) -> Generators:
    """Find the generators that some objects hold, as albumentations' transforms do.

    Copies of these in worker processes would all draw the same numbers, in every epoch. Each is salted with its
    present state, so two that were seeded alike to stay in step go on doing so.
    """
    torch_generator = getattr(sys.modules.get("torch"), "default_generator", None)
    global_ones = random.random.__self__, np.random.random.__self__, torch_generator  # type: ignore[attr-defined]
    seen: dict[int, object] = {id(generator): generator for generator in global_ones}
    waiting = deque(code)
    accesses: list[_Access] = []
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if id(value) not in seen and type(value) not in (str, bytes, int, float):
            seen[id(value)] = value
            if access := _access_to(value):
                accesses.append(access)
            else:
                waiting.extend(_reachable_from(value))
    states = (access.get_state() for access in accesses)
    # The repr of a long array leaves most of it out.
    plain_states = (state.tolist() if hasattr(state, "tolist") else state for state in states)
    return Generators(accesses, [derive_key(digest(repr(state))) for state in plain_states])
