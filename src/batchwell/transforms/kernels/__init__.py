"""Holds the compiled loops of the transforms, in modules that import Numba and so are loaded on first use.

This module names the numbers that the kernels share with the transforms, and imports nothing from the package.
"""

from typing import TypeAlias

# A float32 or a float64 scalar. A kernel computes in the type that it gets: an argument `unit` is a 1 of that type.
Real: TypeAlias = float

# A random window or rectangle is drawn at most this many times, as in torchvision.
ATTEMPTS = 10

# The job of a resize is an array of (2, JOB_SIZE), for the height and the width. Along each, the LENGTH pixels from
# START are resized to RESIZED, and output place `i` of SIZE shows place `ORIGIN + i * STEP` of those.
START, LENGTH, RESIZED, SIZE, ORIGIN, STEP, JOB_SIZE = range(7)

# An edit is one of these codes and its numbers: six for a warp's matrix, two for a shift, at most one for the rest.
EDIT_SIZE = 7
IDENTITY, SHIFT, NEAREST, BILINEAR, PILLOW_BILINEAR, PILLOW_BICUBIC = range(6)
BRIGHTNESS, CONTRAST, SATURATION, HUE, SHARPNESS, POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE = range(6, 15)
SOLARIZE_ADD, PERMUTE_CHANNELS = range(15, 17)
# These operations of a policy become warps once the image's size is known. A relative shift is a share of that size.
SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, TRANSLATE_X_RELATIVE, TRANSLATE_Y_RELATIVE, ROTATE = range(-7, 0)
