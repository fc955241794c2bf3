"""Lays a picture that has transparency over a background on which it shows."""

from __future__ import annotations

from PIL import Image

# These greys are tried in order: white, black, and one for drawings that have both.
_BACKGROUNDS = (255, 0, 128)
# A background hides the greys this near to its own, and may hide this share of the drawing.
_NEAR, _HIDDEN_SHARE = 16, 0.05


def _background(greys: list[int]) -> int:
    """Return the first background that hides little of a drawing with this histogram, or else the best."""
    allowed = _HIDDEN_SHARE * sum(greys)
    return min(_BACKGROUNDS, key=lambda grey: max(allowed, sum(greys[max(0, grey - _NEAR) : grey + _NEAR + 1])))


def over_background(image: Image.Image) -> Image.Image:
    """Return the image as RGB. Dropping the transparency would leave a black drawing on black."""
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = image.getchannel("A")
    least, most = alpha.getextrema()
    # Some programs leave an alpha band that they do not use at zero.
    if least == 255 or (most == 0 and image.getcolors(1) is None):
        return image.convert("RGB")
    canvas = Image.new("RGB", image.size, (_background(image.convert("L").histogram(alpha)),) * 3)
    canvas.paste(image, mask=alpha)
    return canvas
