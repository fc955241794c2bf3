"""Masks that were saved in different modes agree, or are refused."""

import re

import numpy as np
import PIL
import pytest
from PIL import Image

import batchwell as bw
from tests.support import assert_same

LABELS = np.array([[0, 255, 0], [255, 255, 0]], np.uint8)
GREY = Image.fromarray(LABELS)
COLOUR = Image.fromarray(np.stack([LABELS, LABELS * 0, LABELS * 0], axis=-1))
MASKS = {"fields": {"mask": "image"}, "kinds": {"mask": "mask"}}


def paletted(colour):
    image = Image.fromarray(LABELS // 255)
    image.putpalette([0, 0, 0, *colour] + [9] * 762)
    return image


def saved(folder, *images):
    for row, image in enumerate(images):
        image.save(folder / f"{row}.png")
    return folder


@pytest.mark.parametrize("mode", [None, "L", "RGB", "unchanged"])
@pytest.mark.parametrize("modes", [("L", "RGB", "RGBA", "LA"), ("RGB", "L", "L"), ("RGBA", "RGB", "L")], ids="-".join)
def test_grey_saved_with_more_channels_gives_one_shape(modes, mode, tmp_path):
    data = bw.open(saved(tmp_path, *map(GREY.convert, modes)), mode=mode, **MASKS)
    assert_same(data[:]["mask"], [LABELS] * len(modes))
    bw.write(tmp_path / "packed.h5", data)
    assert_same(bw.open(tmp_path / "packed.h5")[:]["mask"], [LABELS] * len(modes))


def test_masks_that_start_in_rgb_stay_so_unless_grey_is_asked_for(tmp_path):
    saved(tmp_path, *[GREY.convert("RGB")] * 9, GREY)
    for mode in (None, "RGB"):
        assert_same(bw.open(tmp_path, mode=mode, **MASKS)[:]["mask"], [GREY.convert("RGB")] * 10)
    assert_same(bw.open(tmp_path, mode="L", **MASKS)[:]["mask"], [LABELS] * 10)


def test_indices_and_bits_agree_with_class_numbers(tmp_path):
    saved(tmp_path, Image.fromarray(LABELS // 255), paletted((128, 0, 0)), GREY.convert("1"))
    assert_same(bw.open(tmp_path, mode="L", **MASKS)[:]["mask"], [LABELS // 255] * 3)


@pytest.mark.parametrize("mode", [None, "L"])
@pytest.mark.parametrize(
    ("first", "other"),
    [
        (GREY, GREY.convert("1")),
        (GREY.convert("1"), GREY),
        (GREY, paletted((255, 255, 255))),
        (paletted((255, 0, 0)), COLOUR),
        (paletted((200, 200, 200)), Image.fromarray(LABELS // 255 * 200).convert("RGB")),
        (GREY.convert("RGB"), paletted((255, 255, 255))),
    ],
)
def test_other_spellings_of_the_labels_are_refused_with_a_fix_that_works(first, other, mode, tmp_path):
    with pytest.raises(bw.DataError, match=r"1\.png, row 1") as caught:
        bw.open(saved(tmp_path, first, other), mode=mode, **MASKS)[:]
    fix = re.search(r"as (PIL.*) does", str(caught.value))[1]
    eval(fix, {"PIL": PIL, "path": tmp_path / "1.png", "first_path": tmp_path / "0.png"})
    assert_same(*bw.open(tmp_path, mode=mode, **MASKS)[:]["mask"])


@pytest.mark.parametrize("other", [COLOUR, Image.fromarray(np.stack([LABELS * 0, LABELS], axis=-1))])
def test_labels_in_colour_or_in_alpha_are_never_blended(other, tmp_path):
    for order, row in (((GREY, other), 1), ((other, GREY), 0)):
        with pytest.raises(bw.DataError, match=rf"{row}\.png, row {row}: .*lose or blend"):
            bw.open(saved(tmp_path, *order), mode="L", **MASKS)[:]


def test_masks_that_are_all_in_colour_are_left_so(tmp_path):
    assert_same(bw.open(saved(tmp_path, COLOUR, COLOUR), mode="L", **MASKS)[:]["mask"], [COLOUR] * 2)


def test_the_images_beside_the_masks_keep_their_colours(tmp_path):
    saved(tmp_path, GREY.convert("RGB"), GREY, COLOUR)
    (tmp_path / "pairs.csv").write_text("image,mask\n2.png,0.png\n2.png,1.png\n")
    batch = bw.open(tmp_path / "pairs.csv", path_column="image", kinds={"mask": "mask"})[:]
    assert_same([batch["image"], batch["mask"]], [[COLOUR] * 2, [LABELS] * 2])
