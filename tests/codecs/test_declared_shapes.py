"""Images whose source declares their shape and type get those, or are refused."""

import numpy as np
import pytest

from batchwell import DataError, Field
from tests.codecs.support import FILES, declared, encode, noise, pillow, random_png
from tests.support import assert_same

UINT8 = np.dtype(np.uint8)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
@pytest.mark.parametrize("size", [(37, 53), (None, 53), (None, None)])
def test_a_declared_field_gets_its_shape(tmp_path, size, channels, mode):
    files = [FILES[name] for name in ("png", "png grey", "jpeg", "jpeg grey", "webp")]
    data = declared(tmp_path, files, (*size, channels))
    images = data[:]["image"]
    assert data.fields["image"] == Field(UINT8, (*size, channels), "hwc", "image")
    assert isinstance(images, list if None in size else np.ndarray)
    assert_same(list(images), [pillow(file, mode).reshape(37, 53, channels) for file in files])


def test_what_does_not_fit_a_declaration_is_an_error(tmp_path):
    deep = noise(4, 5, 1, dtype=np.uint16)
    assert_same(declared(tmp_path, [encode(deep[..., 0], "PNG")], (4, 5, 1), "uint16")[:]["image"], deep[None])
    with pytest.raises(DataError, match=r"record 1, .*37 high and 53 wide.*\(4, 5, 3\)"):
        declared(tmp_path, [random_png(4, 5, 3), FILES["png"]], (4, 5, 3))[:]
    with pytest.raises(DataError, match="uint8, but the field has 3 of uint16"):
        declared(tmp_path, [FILES["png"]], (None, None, 3), "uint16")[:]


def test_a_mode_overrides_the_declared_channels(tmp_path):
    images = declared(tmp_path, [FILES["png grey"]], (37, 53, 1), mode="RGB")[:]["image"]
    assert_same(images, pillow(FILES["png grey"], "RGB")[None])
