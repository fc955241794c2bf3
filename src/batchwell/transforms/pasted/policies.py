"""Runs the policies whose operations are listed in the pasted step: torchvision's AutoAugment, and timm's policies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchwell._native.arrays import Array
from batchwell.transforms import kernels as codes
from batchwell.transforms.arguments import Fill, Interpolation, parse_count, parse_fill, parse_interpolation
from batchwell.transforms.augment import MOST_OPERATIONS, RAND_AUGMENT, operation_table, policy_op
from batchwell.transforms.base import BindSite, FieldOp
from batchwell.transforms.edits import WARP_INTERPOLATIONS
from batchwell.transforms.image import ImageTransform
from batchwell.transforms.transform import BatchContext

_AUTO_AUGMENT_BINS = 10
_DRAWS_PER_OPERATION = 5


class Operation(NamedTuple):
    """An edit of a policy, whose amount is `start + slope * level`, within `least` and `most`."""

    code: int = codes.IDENTITY
    start: float = 0.0
    slope: float = 0.0
    # Whether the slope is negated half the time.
    is_signed: bool = False
    # If this is not 0, `slope * level` is a number of such steps, and loses its fraction.
    step: float = 0.0
    least: float = -math.inf
    most: float = math.inf
    p: float = 1.0
    # Levels are normal about this one, or with `is_uniform` uniform up to it. They stay from 0 to `top_level`.
    level: float = 1.0
    level_std: float = 0.0
    is_uniform: bool = False
    top_level: float = 1.0


INVERT = Operation(codes.SOLARIZE, -math.inf)


def _drawn_edits(operations: Array, warps: Sequence[int], draws: Array) -> Array:
    """Return an edit for each of `operations`. Their last axis has the figures of an `Operation`."""
    code, start, slope, is_signed, step, least, most, p, level, std, is_uniform, top = np.moveaxis(operations, -1, 0)
    chance, sign, warp, radius, angle = np.moveaxis(draws, -1, 0)
    # The Box-Muller transform.
    normal = np.sqrt(-2 * np.log(1 - radius)) * np.cos(2 * np.pi * angle)
    change = slope * np.where(is_uniform, level * radius, level + std * normal).clip(0, top)
    change = np.where(step, step * np.trunc(change), change)
    change = np.where(np.logical_and(is_signed, sign < 0.5), -change, change)
    edits = np.empty((*code.shape, codes.EDIT_SIZE))
    edits[..., 0] = np.where(chance < p, code, codes.IDENTITY)
    edits[..., 1] = (start + change).clip(least, most)
    edits[..., 2] = np.take(warps, (warp * len(warps)).astype(np.intp))
    return edits


class ListedPolicy(ImageTransform):
    """Draw `count` of the `sub_policies`, and make their operations in turn, each with one of the `warps` at random.

    With `weights`, no sub-policy is drawn twice.
    """

    random = True

    def __init__(
        self,
        sub_policies: Sequence[Sequence[Operation]],
        warps: Sequence[int],
        fill: Fill | None,
        count: int = 1,
        weights: Sequence[float] | None = None,
    ) -> None:
        length = parse_count("The length of a sub-policy", max(map(len, sub_policies)), 1, MOST_OPERATIONS)
        # Short sub-policies are padded with the identity.
        self.sub_policies = tuple((*listed, *[Operation()] * (length - len(listed))) for listed in sub_policies)
        self.warps = tuple(warps)
        self.fill = None if fill is None else parse_fill(fill)
        self.count = parse_count("num_layers", count, 1, MOST_OPERATIONS // length)
        self.weights = None if weights is None else tuple(map(float, weights))
        if self.weights and (
            len(self.weights) != len(sub_policies) or min(self.weights) <= 0 or count > len(sub_policies)
        ):
            raise ValueError("Each sub-policy needs a weight above 0, and none can be drawn twice.")

    def _picks(self, stream: str, context: BatchContext) -> Array:
        if self.weights is None:
            return (context.uniform(stream, self.count) * len(self.sub_policies)).astype(np.intp)
        # The first of some exponential waits to end are a weighted sample without replacement.
        waits = -np.log(1 - context.uniform(stream, len(self.weights))) / self.weights
        return np.argsort(waits, axis=1)[:, : self.count]

    def bind_image(self, site: BindSite) -> FieldOp:
        if site.field.kind == "mask":
            raise ValueError("it takes only images, as the step that it stands in for does.")
        table = np.array(self.sub_policies, np.float64)

        def choose(context: BatchContext) -> Array:
            samples = len(context.positions)
            operations = table[self._picks(site.stream, context)].reshape(samples, -1, table.shape[-1])
            draws = context.uniform(f"{site.stream}/operations", operations.shape[1] * _DRAWS_PER_OPERATION)
            return _drawn_edits(operations, self.warps, draws.reshape(samples, -1, _DRAWS_PER_OPERATION))

        return policy_op(site, choose, self.fill, as_pillow=self.warps[0] >= codes.PILLOW_BILINEAR)


class AutoAugment(ListedPolicy):
    """Make one of torchvision's `policies`, which list the name, probability and strength of each operation."""

    def __init__(
        self,
        policies: Sequence[Sequence[tuple[str, float, int | None]]],
        interpolation: Interpolation,
        fill: Fill | None,
    ) -> None:
        table = operation_table(RAND_AUGMENT, _AUTO_AUGMENT_BINS)

        def operation(name: str, p: float, strength: int | None) -> Operation:
            if name == "Invert":
                return INVERT._replace(p=p)
            code, amounts = table[name]
            low, high = amounts[strength or 0].tolist()
            return Operation(code, (low + high) / 2, (high - low) / 2, is_signed=True, p=p)

        warp = WARP_INTERPOLATIONS[parse_interpolation(interpolation, WARP_INTERPOLATIONS)]
        super().__init__([[operation(*entry) for entry in listed] for listed in policies], [warp], fill)
