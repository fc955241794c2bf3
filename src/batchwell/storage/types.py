"""Type aliases that every layer uses."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Rows: TypeAlias = NDArray[np.int64]
# One field of a batch: an array, or a list of arrays (shapes vary), of text, or of images still to be decoded.
Values: TypeAlias = Array | list[Any]
