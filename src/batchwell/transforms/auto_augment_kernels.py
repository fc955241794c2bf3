"""Turns draws into the steps of TrivialAugmentWide and RandAugment."""

from __future__ import annotations

import math

import numpy as np

from batchwell._native.arrays import Array
from batchwell._native.jit import brief_kernel
from batchwell.transforms.affine_kernels import set_warp
from batchwell.transforms.auto_augment import ROTATE, SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y
from batchwell.transforms.image_table_kernels import size_at


@brief_kernel
def plan_augment(
    table: Array, draws: Array, operations: Array, amounts: Array, shifts_by_size: bool, bilinear: bool, steps: Array
) -> None:
    """Each step takes three draws, to choose from `amounts[operation, strength, sign]`."""
    for index in range(len(steps)):
        height, width = size_at(table, index)
        for number in range(steps.shape[1]):
            which = np.int64(draws[index, 3 * number] * len(operations))
            strength = np.int64(draws[index, 3 * number + 1] * amounts.shape[1])
            operation, amount = operations[which], amounts[which, strength, np.int64(draws[index, 3 * number + 2] * 2)]
            step = steps[index, number]
            if operation >= 0:
                step[0], step[1] = operation, amount
                continue
            shift_x = amount * (width if shifts_by_size else 1) if operation == TRANSLATE_X else 0.0
            shift_y = amount * (height if shifts_by_size else 1) if operation == TRANSLATE_Y else 0.0
            slant = math.atan(amount)
            set_warp(
                step,
                bilinear,
                (width / 2, height / 2) if operation == ROTATE else (0.0, 0.0),
                -amount if operation == ROTATE else 0.0,
                (np.trunc(shift_x), np.trunc(shift_y)),
                1.0,
                (slant if operation == SHEAR_X else 0.0, slant if operation == SHEAR_Y else 0.0),
            )
