"""Reads the `transforms` argument into stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchwell.transforms.base import Transform
from batchwell.transforms.chain import Chain
from batchwell.transforms.custom import Custom


@dataclass(frozen=True)
class DictStage:
    """A PerSample or PerBatch of the whole dict."""

    transform: Custom
    stream: str


def _refusal(given: Any) -> TypeError:
    if isinstance(given, type) and issubclass(given, Transform):
        return TypeError(f"{given.__name__} is a class. Make a transform of it: {given.__name__}(...).")
    if callable(given):
        return TypeError(
            f"{given!r:.80} is not a Batchwell transform. Wrap it: PerSample(fn) calls it on each sample "
            "(input='pil' or 'torch' for torchvision), and PerBatch(fn) on each batch."
        )
    return TypeError(f"Expected a transform from batchwell.transforms, not {given!r:.80}.")


def _chains(stage: Mapping[Any, Any], number: int) -> list[Chain]:
    chains: list[Chain] = []
    for key, given in stage.items():
        names = key if isinstance(key, tuple) else (key,)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"The key {key!r} must name one or more different fields.")
        transforms = list(given) if isinstance(given, list | tuple) else [given]
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise _refusal(transform)
            if isinstance(transform, Custom) and len(names) > 1:
                raise ValueError(
                    f"{type(transform).__name__} cannot keep the fields {key!r} in step. Make it a stage of its own, "
                    "where its function takes and returns the whole dict."
                )
        # Fields draw by the first name, so that adding a mask does not change an image's draws.
        earlier = sum(chain.partners[0] == chain.name == names[0] for chain in chains)
        chains += [Chain(name, transforms, f"{number}/{names[0]}/{earlier}", names) for name in names]
    return chains


def parse_stages(transforms: Any) -> list[Chain | DictStage]:
    """Everything to do, in order."""
    if transforms is None:
        return []
    listed = isinstance(transforms, Sequence) and not isinstance(transforms, str)
    steps: list[Chain | DictStage] = []
    for number, stage in enumerate(transforms if listed else [transforms]):
        if isinstance(stage, Mapping):
            steps += _chains(stage, number)
        elif isinstance(stage, Custom):
            steps.append(DictStage(stage, str(number)))
        elif isinstance(stage, Transform):
            raise TypeError(f"Say which field {type(stage).__name__} applies to: transforms={{'name': [{stage!r}]}}.")
        else:
            raise _refusal(stage)
    return steps
