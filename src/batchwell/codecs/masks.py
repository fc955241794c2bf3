"""Brings masks that were saved in different modes to one form, and refuses those whose labels would not agree.

A mask's traits say how it spells its labels. A field takes the traits of its first masks, and refuses their opposites.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from batchwell._native.arrays import Array
from batchwell.codecs.decoding import BadImageError, Decoding, MaskTrait, Picture

_WHITE = 255
_OPPOSITES: dict[MaskTrait, MaskTrait] = {
    "bits": "white",
    "white": "bits",
    "palette": "channels",
    "channels": "palette",
}
_AS_GREY = "Save it as 8-bit grey, as PIL.Image.open(path).convert('L').save(path) does."
_CLASHES: dict[MaskTrait, str] = {
    "bits": f"the mask has 1 for white, but the first masks are 8-bit, where white is 255. {_AS_GREY}",
    "white": "the mask has 255 for white, but the first masks have 1. "
    "Save it in 1 bit, as PIL.Image.open(path).convert('1', dither=0).save(path) does.",
    "palette": "the mask holds a palette's indices, but the first masks hold colours. "
    "Save it as colours, as PIL.Image.open(path).convert('RGB').save(path) does.",
    "channels": "the mask holds colours, but the first masks hold a palette's indices. Save it with their palette, as "
    "PIL.Image.open(path).convert('RGB').quantize(palette=PIL.Image.open(first_path), dither=0).save(path) does.",
}


def as_grey(picture: Picture) -> Array | None:
    """Return a mask as one channel, or None if that would lose or blend labels."""
    pixels, channels = picture.pixels, picture.channels
    if channels == 1:
        return pixels
    grey = pixels[..., 0]
    if channels > 4 or (channels > 2 and (pixels[..., 1:3] != grey[..., None]).any()):
        return None
    if channels != 3 and np.ptp(alpha := pixels[..., -1]):
        # Transparency may follow the labels, but may not tell apart pixels of one grey.
        _, first, inverse = np.unique(grey.ravel(), return_index=True, return_inverse=True)
        if (alpha.ravel()[first][inverse] != alpha.ravel()).any():
            return None
    return grey


def _traits(picture: Picture) -> list[MaskTrait]:
    pixels = picture.pixels
    if picture.one_bit:
        return ["bits"] if pixels.any() else []
    if picture.palette is not None:
        # Optimisers turn a mask of 0 and 255 into a palette of black and white.
        is_bilevel = picture.palette[:6] == [0] * 3 + [_WHITE] * 3 and pixels.max() == 1
        return ["palette", "bits"] if is_bilevel else ["palette"]
    colours = pixels[..., :-1] if picture.channels in (2, 4) else pixels
    traits: list[MaskTrait] = ["channels"] if picture.channels > 1 else []
    return [*traits, "white"] if pixels.dtype == np.uint8 and colours.max() == _WHITE else traits


def _clash(picture: Picture, traits: Collection[MaskTrait]) -> MaskTrait | None:
    return next((trait for trait in _traits(picture) if _OPPOSITES[trait] in traits), None)


def shared_form(pictures: Sequence[Picture], wants_grey: bool) -> tuple[int, tuple[MaskTrait, ...]]:
    """Return the channels and the traits of a field that starts with `pictures`."""
    traits: set[MaskTrait] = set()
    agreeing = []
    for picture in pictures:
        if _clash(picture, traits) is None:
            traits.update(_traits(picture))
            agreeing.append(picture)
    if not any(picture.pixels.any() for picture in agreeing) and pictures[0].palette is None:
        # Blank masks show only how they are stored.
        traits.add("bits" if pictures[0].one_bit else "white")
    has_grey = any(picture.channels == 1 for picture in agreeing)
    all_grey = (has_grey or wants_grey) and all(as_grey(picture) is not None for picture in agreeing)
    return 1 if all_grey or (has_grey and wants_grey) else pictures[0].channels, tuple(sorted(traits))


def conformed(picture: Picture, decoding: Decoding) -> Array:
    """Return a mask with the channels of its field if no label changes by that, and otherwise as it is."""
    if trait := _clash(picture, decoding.mask or ()):
        raise BadImageError(_CLASHES[trait])
    pixels, channels = picture.pixels, decoding.channels
    if channels in (None, picture.channels) or pixels.dtype.name != decoding.dtype.name:
        return pixels
    grey = as_grey(picture)
    if channels == 1:
        if grey is None:
            raise BadImageError(
                f"the mask has {picture.channels} channels that differ, but the field has one, which would lose or "
                "blend its labels. Save it as 8-bit grey with a number for each class, or save all the masks in colour."
            )
        return grey
    if grey is None or picture.palette is not None or (picture.one_bit and grey.any()):
        return pixels
    if channels == 3:
        return np.stack([grey] * 3, axis=-1)
    if channels in (2, 4) and pixels.dtype == np.uint8:
        alpha = pixels[..., -1] if picture.channels in (2, 4) else np.full_like(grey, _WHITE)
        return np.stack([grey] * (channels - 1) + [alpha], axis=-1)
    return pixels
