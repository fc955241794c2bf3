"""Makes masks, boxes and keypoints follow the geometry of their image, when no key says so.

A follower joins only the transforms that move its image's pixels, and shares their draws. Where its own key repeats
those transforms, it is moved there instead, so nothing is applied twice.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from batchwell.dataset.field import MASK_WORDS, POINT_KINDS, Field
from batchwell.errors import listing
from batchwell.transforms.chain import Chain
from batchwell.transforms.flips import RandomFlip
from batchwell.transforms.transform import Fields, Transform, arguments_of, with_parts

_FOLLOWER_KINDS = ("mask", *POINT_KINDS)
# An image and its mask may differ in these arguments, and still move alike. The parts are compared one by one.
_FREE_ARGUMENTS = ("fill", "interpolation", "antialias", "padding_mode", "transforms")


class _Step(NamedTuple):
    """A transform at its place in a chain."""

    chain: Chain
    place: int
    transform: Transform

    def is_wrapped(self) -> bool:
        """Tell whether it is one of a run at that place, and so has no stream of its own there."""
        return self.chain.transforms[self.place] is not self.transform


def _geometry(chain: Chain) -> list[_Step]:
    """Return the steps of a chain that move pixels."""
    return [
        _Step(chain, place, transform)
        for place, wrapper in enumerate(chain.transforms)
        for transform in wrapper.steps_in_order()
        if any(part.moves_pixels for part in with_parts([transform]))
    ]


def _arguments(transform: Transform) -> list[dict[str, Any]]:
    return [
        {name: value for name, value in arguments_of(part).items() if name not in _FREE_ARGUMENTS}
        for part in with_parts([transform])
    ]


def _names(steps: list[_Step]) -> set[str]:
    return {name for step in steps for name in step.transform.step_name().split(", ")}


def _is_resize(step: _Step) -> bool:
    return step.transform.step_name() == "Resize"


def _move_alike(step: _Step, twin: _Step, same_scale: bool) -> bool:
    """Tell whether two steps can keep their fields aligned, given the same draws."""
    first, second = step.transform, twin.transform
    draws_apart = any(part.moves_pixels and part.runs_users_code for part in with_parts([first]))
    if first.step_name() != second.step_name() or (
        first.random and (draws_apart or step.is_wrapped() or twin.is_wrapped())
    ):
        return False
    if _arguments(first) != _arguments(second):
        return not first.random
    # The same number of pixels is another share of a field that was resized otherwise.
    return same_scale or not any(hasattr(part, "size") or hasattr(part, "padding") for part in with_parts([first]))


def _may_be_image(field: Field) -> bool:
    return field.kind is None and len(field.shape) > 2 and field.dtype.kind in "biuf"


class _Follower:
    """A field of masks, boxes or keypoints, and what the keys of a pipeline say about it."""

    def __init__(self, name: Any, images: dict[Chain, list[Any]], keys: dict[Chain, tuple[Any, ...]]) -> None:
        self._name, self._images = name, images
        its_chains = [chain for chain, key in keys.items() if name in key]
        self._named_owner = next((images[chain][0] for chain in its_chains if images[chain]), None)
        apart = [chain for chain in its_chains if not images[chain]]
        self._own_steps = [step for chain in apart for step in _geometry(chain)]
        self._has_function = any(part.runs_users_code for chain in apart for part in with_parts(chain.transforms))
        # For each image, the follower's own steps that none of the image's has been paired with.
        self._unpaired: dict[Any, list[_Step]] = {}
        # For each image, the arguments of its resizes since the last pair.
        self._resizes: dict[Any, list[object]] = {}

    def _refusal(self, step: _Step, cause: str, fix: str = "") -> ValueError:
        image = self._images[step.chain][0]
        if any(part.takes_one_field and part.moves_pixels for part in with_parts(step.chain.transforms)):
            fix = f", without PerSample{fix}"
        return ValueError(
            f"{step.transform.step_name()} moves the pixels of {image!r}, but {cause}. To move both, put it under "
            f"the key {(image, self._name)}{fix}. Or leave {self._name!r} out of output= or fields=."
        )

    def _pair(self, steps: list[_Step]) -> list[tuple[_Step, _Step]]:
        """Return the follower's own step for each of the image's. A plain resize keeps them aligned without one."""
        image, pairs = self._images[steps[0].chain][0], []
        unpaired = self._unpaired.setdefault(image, list(self._own_steps))
        resizes = self._resizes.setdefault(image, [])
        for step in steps:
            if _is_resize(step):
                resizes.append(_arguments(step.transform))
                continue
            own_resizes = []
            while unpaired and _is_resize(unpaired[0]):
                own_resizes.append(_arguments(unpaired.pop(0).transform))
            if not unpaired or not _move_alike(step, unpaired[0], resizes == own_resizes):
                cause = f"{self._name!r} has other geometry under a key of its own"
                raise self._refusal(step, cause, ", with the steps around it")
            pairs.append((step, unpaired.pop(0)))
            resizes.clear()
        return pairs

    def _is_owned(self, step: _Step, fields: Fields) -> bool:
        """Tell whether the follower belongs to an image that this step moves. Refuse if that is unclear."""
        moved = self._images[step.chain]
        if self._named_owner in fields:
            return self._named_owner in moved
        candidates = [name for name, field in fields.items() if field.kind == "image"]
        if not any(name in moved for name in candidates):
            ever_moved = {name for chain, names in self._images.items() if _geometry(chain) for name in names}
            candidates += [name for name, field in fields.items() if name in ever_moved or _may_be_image(field)]
        if rivals := [name for name in dict.fromkeys(candidates) if name not in (*moved, self._name)]:
            fix = f"; if it belongs to {rivals[0]!r}, say so with {{{(rivals[0], self._name)}: []}}"
            raise self._refusal(step, f"{self._name!r} may belong to {listing(rivals)} instead", fix)
        return True

    def join(self, steps: list[_Step], fields: Fields) -> None:
        """Follow the `steps` of one chain, before which the fields are these."""
        first, image = steps[0], self._images[steps[0].chain][0]
        if self._named_owner in fields and not self._is_owned(first, fields):
            return
        if _names(steps) & _names(self._own_steps):
            for step, twin in self._pair(steps):
                if step.transform.random and self._is_owned(step, fields):
                    twin.chain.streams[twin.place] = step.chain.streams[step.place]
            return
        self._is_owned(first, fields)
        if any(step.transform.stage_fields() for step in steps):
            raise ValueError(
                f"{self._name!r} cannot follow the several views of {image!r}. Leave it out of output= or fields=, or "
                "move the image before Views."
            )
        if fields[self._name].kind is None:
            raise self._refusal(first, f"an earlier step has converted {self._name!r}", " in a stage before that step")
        # A function cannot repeat the image's draws, but it may repeat a fixed crop or resize.
        if self._has_function and not any(step.transform.random for step in steps):
            raise self._refusal(first, f"your function on {self._name!r} may do so too", ", and not in the function")
        for place, step in {step.place: step for step in steps}.items():
            if any(part.is_opaque for part in with_parts([step.chain.transforms[place]])):
                raise self._refusal(step, f"code that is meant for the image would get {self._name!r} too")
            step.chain.followers[place].append(self._name)


def _partners(chain: Chain, fields: Fields) -> list[Any]:
    """Return the fields, other than masks, that a RandomFlip in a chain takes to lie on the grid of one in its key."""
    flips = [part for part in with_parts(chain.transforms) if isinstance(part, RandomFlip)]
    keyed = [name for name in chain.declared_key() if name in fields]
    partners = dict.fromkeys(partner for flip in flips for name in keyed for partner in flip.partners(name, fields))
    return [name for name in partners if fields[name].kind not in _FOLLOWER_KINDS]


def _join_partner(name: Any, image: Any, chain: Chain) -> None:
    """Make another volume follow the geometry of a chain. Unlike a mask, it would not pass over other steps."""
    for place in {step.place for step in _geometry(chain)}:
        wrapper = chain.transforms[place]
        if not all(part.moves_pixels or part.inner_transforms() for part in with_parts([wrapper])):
            raise ValueError(
                f"{name!r} lies on the grid of {image!r}, and must be flipped with it, but {wrapper.step_name()} also "
                f"changes values. Give the flip a step of its own, or leave {name!r} out of output= or fields=."
            )
        chain.followers[place].append(name)


def is_named_as_mask(name: object, field: Field) -> bool:
    """Tell whether a field that users' code has made, and so has no kind, is a mask by its name and its one channel."""
    has_one_channel = len(field.shape) == 2 or (len(field.shape) == 3 and 1 in field.shape[::2])
    return has_one_channel and field.kind is None and bool(re.fullmatch(MASK_WORDS, str(name), re.IGNORECASE))


def with_followers(chains: Sequence[Chain], fields_before: Sequence[Fields], unread: Collection[Any]) -> list[Chain]:
    """Return checked copies of `chains`, in which all but the `unread` fields stay in step with their images and boxes.

    `fields_before` has the fields before each chain.
    """
    copies = {chain.copy(): fields for chain, fields in zip(chains, fields_before, strict=True)}
    keys = {chain: chain.declared_key() for chain in copies}
    kinds = {name: field.kind for fields in fields_before[::-1] for name, field in fields.items() if field.kind}
    names = [name for name, kind in kinds.items() if kind in _FOLLOWER_KINDS]
    images = {
        chain: [
            name
            for place, name in enumerate(key)
            if name not in names and (not place or kinds.get(name) == "image") and name in copies[chain]
        ]
        for chain, key in keys.items()
    }
    moved = {name for chain, key in keys.items() if _geometry(chain) for name in key}
    for chain, fields in copies.items():
        if not images[chain]:
            continue
        for name in _partners(chain, fields):
            # A volume that has geometry under a key of its own is left to that.
            if name not in moved and name not in unread:
                _join_partner(name, images[chain][0], chain)
            if name not in images[chain] and (name in keys[chain] or name not in moved):
                images[chain].append(name)
    followers = {name: _Follower(name, images, keys) for name in names if name not in unread}
    for chain, fields in copies.items():
        outside = {name: field for name, field in fields.items() if name not in keys[chain] and name not in unread}
        for name, follower in followers.items():
            if name in outside and images[chain] and (steps := _geometry(chain)):
                follower.join(steps, fields)
        for place, transform in enumerate(chain.transforms):
            chain.followers[place] += [name for part in with_parts([transform]) for name in part.rows_to_drop(outside)]
    known: dict[str, Field | None] = dict(fields_before[0]) if chains else {}
    if known:
        for chain in copies:
            if not chain.check(known):
                break
    return list(copies)
