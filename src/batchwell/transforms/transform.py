"""Defines the transform: a description that binds to some fields, and gives an operation on their batches."""

from __future__ import annotations

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from batchwell._native.arrays import Array, Rows
from batchwell._native.buffers import BufferPool
from batchwell._native.generators import global_generators
from batchwell._native.hashing import derive_key
from batchwell.dataset.field import Field
from batchwell.io.context import ReadContext

T = TypeVar("T")

# The samples of a foreign Dataset may be tuples, whose items are then fields under their numbers.
Batch: TypeAlias = dict[Any, Any]
Fields: TypeAlias = Mapping[Any, Field]

# Stands for a field that shares a key with others, but is not read or not yet known.
ABSENT = Field(np.dtype(object), (), kind="absent")


class BatchContext(ReadContext):
    """The context of a batch that is read and then transformed. It adds the batch's rows and its draws."""

    def __init__(
        self,
        key: int,
        positions: Rows,
        rows: Rows,
        pool: BufferPool | None = None,
        threads: int = 1,
    ) -> None:
        super().__init__(pool, threads)
        self.key = key  # of the seed and the epoch
        self.positions = positions  # in the epoch, by which each sample draws
        self.rows = rows  # in the dataset, for messages
        # How many of the last rows are copies that `pad_last` has added.
        self.filler_rows = 0
        # Where other threads make batches too, this calls a function while no other code of the user's runs.
        self.call_alone: Callable[[Callable[[], Any]], Any] | None = None
        # The time spent in users' code that is not thread-safe, and in waiting for a turn to run it.
        self.users_seconds = self.waited_seconds = 0.0
        # An operation whose outputs are not known ahead may describe them here, in place of what their values imply.
        self.described: dict[Any, Field] = {}
        # The shapes of the results of users' code that vary, and of the fields that have no row for each box, by
        # stream and field. Only a trial adds to them.
        self.varying_shapes: dict[tuple[str, Any], tuple[int | None, ...]] = {}
        self.is_trial = False
        # The parts of a foreign Dataset's samples that are torchvision's masks.
        self.masks: Collection[Any] = ()
        # The windows that a crop has drawn by a batch's boxes, by stream, for its images to take.
        self.windows: dict[str, Rows] = {}
        # The names of torchvision's steps that ran for each sample.
        self.unfused_names: list[str] = []

    @contextlib.contextmanager
    def with_samples(self, positions: Rows, rows: Rows) -> Iterator[None]:
        """Let the block transform other samples, such as a part of the batch."""
        previous = self.positions, self.rows
        self.positions, self.rows = positions, rows
        try:
            yield
        finally:
            self.positions, self.rows = previous

    def stream_key(self, stream: str) -> int:
        """Return the key from which a kernel draws for `stream`."""
        return derive_key(self.key, stream)

    def uniform(self, stream: str, count: int) -> Array:
        """Return `count` float64 draws in [0, 1) for each sample. They depend on seed, epoch, position and stream."""
        from batchwell._native.random_kernels import fill_uniform

        out = np.empty((len(self.positions), count))
        fill_uniform(self.stream_key(stream), self.positions, out)
        return out

    def generator(self, stream: str, index: int) -> np.random.Generator:
        """Return a generator for the batch's sample at `index`."""
        return np.random.Generator(np.random.PCG64(derive_key(self.key, stream, int(self.positions[index]))))

    def global_seed(self, stream: str, index: int) -> int:
        """Return a seed for the global generators, for the batch's sample at `index`."""
        return derive_key(self.key, stream, int(self.positions[index]), "globals")

    def call_users_code(self, stream: str, work: Callable[[], T], is_thread_safe: bool = False) -> T:
        """Return what `work` gives when it runs alone, with the global generators keyed by the batch's position."""

        def seeded_work() -> T:
            started = time.perf_counter()
            result = global_generators().call(self.global_seed(stream, 0), work)
            self.users_seconds += 0 if is_thread_safe else time.perf_counter() - started
            return result

        if self.call_alone is None:
            return seeded_work()
        if is_thread_safe:
            return work()
        started = time.perf_counter() - self.users_seconds
        result: T = self.call_alone(seeded_work)
        self.waited_seconds += time.perf_counter() - self.users_seconds - started
        return result


class Op(ABC):
    """An operation: a transform that is bound to its fields. It has no changing state, as threads share it."""

    # The fields that it returns, or None if they are known only after a batch has run.
    outputs: Fields | None = None
    # Whether it decodes `Encoded` samples itself. Otherwise it never meets one.
    takes_encoded: ClassVar[bool] = False
    # Whether it leaves the arrays that it gets as they are, and returns others.
    leaves_input = False

    @abstractmethod
    def __call__(self, batch: Batch, context: BatchContext) -> Batch:
        """Transform the bound fields of a batch that is not empty. The result takes their place.

        It may change the arrays that it gets, and returns memory that nothing else holds.
        """

    def fuse(self, following: Op) -> Op | None:
        """Return one operation with the result of this one and then `following`, if that saves a pass over memory."""
        return None


class Transform(ABC):
    """An immutable description of a change to one field, or to several together.

    Its public attributes hold all its arguments as plain numbers, text and tuples, since disk caches are keyed by them.
    """

    # Whether it draws random numbers.
    random: bool = False
    # Whether it changes each field by itself, so that those that are not in use can be `ABSENT`.
    is_fieldwise = False
    # Whether a sample's result is the same in any batch, as far as the transform itself goes and not those within it.
    works_by_sample = False
    # Whether it calls a user's function, which may draw from the global generators.
    runs_users_code = False
    # Whether the user says that this function may be called on several threads at once.
    thread_safe = False
    # Whether it changes where an image's pixels lie, so that masks, boxes and keypoints must follow.
    moves_pixels = False
    # Whether it makes images of bytes, so that only then can their sizes and their masks be known.
    decodes = False
    # Whether it drops boxes, so that a trial must tell which fields have a row for each.
    drops_boxes = False
    # Whether it stands in for a step of torchvision's, and keeps that step's rules.
    is_pasted = False
    # Whether it passes every field that it takes to code that may be meant for the image alone.
    is_opaque = False
    # Whether it cannot keep several fields in step.
    takes_one_field = False
    # Whether it costs far more than reading does, so that its results are cached even if they are larger.
    is_costly = False
    # Whether its results no longer have a sample for each row, so that only transforms that `take_joined` may follow.
    joins_samples = False
    takes_joined = False
    # Whether it takes a `Ragged` in place of a list of samples.
    takes_ragged = False
    # Whether it stacks results of one shape, so that only a trial tells which fields are lists.
    stacks_results = False
    # Whether it pads samples to the longest of their batch, and whether it would take such padding for their own end.
    pads_to_batch = needs_real_length = False
    # Whether it is also given the `NAME_valid` of its fields, where there is one, and returns that updated.
    takes_marks = False
    # The names of torchvision's steps that it always runs for each sample.
    unfused_names: Sequence[str] = ()
    # Ours are sealed from the start. A plug-in's constructor may assign twice, so it is sealed when it is first used.
    _is_sealed = False

    def inner_transforms(self) -> Iterable[Transform]:
        """Return the transforms that the pipeline runs as parts of this one, and whose traits therefore count."""
        return ()

    def steps_in_order(self) -> Iterable[Transform]:
        """Return the transforms that it runs one after another: itself, unless it only wraps such a run."""
        return [self]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._is_sealed |= cls.__module__.startswith("batchwell.")

    def seal_arguments(self) -> None:
        """Refuse any further change to the arguments."""
        self._is_sealed = True

    def __setattr__(self, name: str, value: object) -> None:
        # Kernels have no bounds checks, and trust the arguments that the constructor has checked.
        if self._is_sealed and name in vars(self) and self.is_argument(name):
            raise AttributeError(
                f"{type(self).__name__} is immutable, so its {name} cannot be assigned again. Make a new transform, "
                "and assign loader.transforms = {...} between epochs."
            )
        super().__setattr__(name, value)

    def is_argument(self, name: str) -> bool:
        """Tell whether an attribute that it has is an argument, and so cannot be assigned again."""
        return name in arguments_of(self)

    @abstractmethod
    def bind(self, fields: Fields, stream: str) -> Op:
        """Return the operation for `fields`, which draws from `stream`. Raise ValueError if it cannot apply to them."""

    def output_names(self, names: Sequence[str]) -> Sequence[str] | None:
        """Return the fields that the operation gives for these, or None if only running it tells."""
        return names

    def complete_key(self, names: tuple[Any, ...], fields: Fields) -> tuple[Any, ...]:
        """Return the `names` of its key, with any others among `fields` that must stay in step with them."""
        for part in self.inner_transforms():
            names = part.complete_key(names, fields)
        return names

    def check_after(self, earlier: Transform, shares_a_field: bool) -> None:
        """Raise ValueError if it cannot come after an `earlier` transform of the pipeline."""
        if earlier.joins_samples and not self.takes_joined:
            raise ValueError(
                f"{self.step_name()} cannot follow {earlier.step_name()}, which joins the samples of a batch. Put it "
                "in an earlier stage, or use PerBatch."
            )
        if shares_a_field and earlier.pads_to_batch and self.needs_real_length:
            raise ValueError(
                f"{self.step_name()} would take padding for a part of each sample, so its values would depend on the "
                "batch. Put PadToLongest after it."
            )

    def rows_to_drop(self, fields: Fields) -> Iterable[Any]:
        """Return the fields, outside its key, that may have a row for each box that it drops."""
        return ()

    def fill_keys(self) -> Iterable[Any]:
        """Return the fields and kinds for which it has a fill."""
        fill = getattr(self, "fill", None)
        return fill if isinstance(fill, dict) and self.is_fieldwise else ()

    def transforms_making(self, name: object) -> Iterable[Transform]:
        """Return the transforms, of itself and its parts, that every sample of the field `name` goes through."""
        return [self]

    def check_aligned(self, batch: Batch, fields: Fields, rows: Rows) -> bool:
        """Refuse fields whose sizes this transform cannot keep in step. Return False if it moves no pixels."""
        return False

    def stage_fields(self) -> tuple[str, ...] | None:
        """Return the fields that it takes when it stands by itself, or None for the whole batch."""
        return None

    def as_stage(self) -> Transform:
        """Return the transform that this one is when it stands by itself, and so takes the whole batch."""
        raise TypeError(f"Say which field {type(self).__name__} applies to: transforms={{'name': [{self!r}]}}.")

    def step_name(self) -> str:
        return type(self).__name__

    def describe_for_cache(self, has_key: bool) -> str:
        """Return text that differs whenever the results might. With `has_key`, the user answers for what it cannot."""
        return f"{type(self).__module__}.{self!r}"

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in arguments_of(self).items()]
        return f"{type(self).__name__}({', '.join(shown)})"


def arguments_of(transform: Transform) -> dict[str, Any]:
    """Return a transform's public attributes, without the traits that `Transform` declares."""
    return {name: value for name, value in vars(transform).items() if name[0] != "_" and name not in vars(Transform)}


def with_parts(transforms: Iterable[Transform]) -> Iterator[Transform]:
    """Yield each transform, and then its parts."""
    for transform in transforms:
        yield transform
        yield from with_parts(transform.inner_transforms())
